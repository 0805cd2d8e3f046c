# The default schedule against a fitted head alone, for each model family. Run it from the data directory.
#   flaxtune compare experiments/model_families.yaml
epochs: 2
augment: {flip: true}
out: runs/model-families
compare:
  seeds: 1
  rate_factors: [1]
  schedules:
    solved_head: {preset: linear_probe, solve: true, epochs: 0}
    default: default
  data:
    eurosat-resnet: {data: eurosat, model: microsoft/resnet-50, image_size: 64}
    eurosat-dinov2: {data: eurosat, model: facebook/dinov2-small, image_size: 56}
    eurosat-vit: {data: eurosat, model: google/vit-base-patch16-224, image_size: 48}
    grocery-resnet: {data: grocery, model: microsoft/resnet-50, image_size: 64}
    grocery-dinov2: {data: grocery, model: facebook/dinov2-small, image_size: 70}
    grocery-vit: {data: grocery, model: google/vit-base-patch16-224, image_size: 64}
