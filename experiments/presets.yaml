# Every preset on three data sets, at a size that suits two cores. Run it from the data directory.
#   flaxtune compare experiments/presets.yaml
model: timm/resnet18.tv_in1k
image_size: 64
epochs: 4
batch_size: 32
out: runs/presets
compare:
  seeds: 3
  schedules: [full, default, discriminative, gradual_unfreeze, lp_ft, freeze_out, surgical, linear_probe]
  data:
    eurosat-10: {data: eurosat, split.per_class: 10}
    grocery-6: {data: grocery, split.per_class: 6}
    solar-ir-50: {data: solar-ir/labels.csv, split.per_class: 50}
