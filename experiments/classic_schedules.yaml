# ResNet-50 with a new 50-class head on the synthetic `parts`: three classic schedules against naive fine-tuning.
#   flaxtune compare experiments/classic_schedules.yaml
data: parts
model: timm/resnet50.tv_in1k
image_size: 96
batch_size: 32
betas: [0.9, 0.999]
out: runs/classic-schedules
compare:
  seeds: 1
  rate_factors: [1]  # the learning rates are part of each recipe, so there is no search
  schedules:
    naive:
      - rates: {stem: 1e-5, layer1: 1e-5, layer2: 1e-5, layer3: 1e-5, layer4: 1e-5, head: 1e-5}
        epochs: 15
    discriminative:
      - rates: &by_depth {stem: 1e-8, layer1: 1e-7, layer2: 1e-6, layer3: 1e-5, layer4: 1e-4, head: 1e-3}
        epochs: 15
    gradual:
      - &head_only {rates: {head: 1e-3}, epochs: 5}
      - &top {rates: {layer3: 1e-5, layer4: 1e-5, head: 1e-5}, epochs: 10}
    gradual_on_down:
      - *head_only
      - *top
      - rates: {layer2: 1e-5, layer3: 1e-5, layer4: 1e-5, head: 1e-5}
        epochs: 5
        until: &plateau {metric: loss, patience: 1, min_delta: 0.01}
      - rates: {stem: 1e-5, layer1: 1e-5, layer2: 1e-5, layer3: 1e-5, layer4: 1e-5, head: 1e-5}
        epochs: 5
        until: *plateau
    combined:
      - *head_only
      - {rates: {layer3: 1e-5, layer4: 1e-4, head: 1e-3}, epochs: 5}
      - {rates: *by_depth, epochs: 5}
