# The classic presets with and without a fitted head and relative learning rates.
# Run it from the data directory.
#   flaxtune compare experiments/solved_heads.yaml
model: timm/resnet18.tv_in1k
image_size: 64
epochs: 4
batch_size: 32
out: runs/solved-heads
compare:
  seeds: 3
  schedules:
    full: full
    default: default
    quick: quick
    discriminative: discriminative
    gradual_unfreeze: gradual_unfreeze
    lp_ft: lp_ft
    surgical: surgical
    discriminative_solved: {preset: discriminative, solve: true, relative: true}
    gradual_unfreeze_solved: {preset: gradual_unfreeze, solve: true, relative: true}
    lp_ft_solved: {preset: lp_ft, solve: true, relative: true}
  data:
    eurosat-10: {data: eurosat, split.per_class: 10}
