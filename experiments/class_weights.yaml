# Thermal images with a class imbalance of 73 to 1. Run it from the data directory.
#   flaxtune compare experiments/class_weights.yaml
data: solar-ir/labels.csv
image_size: 64
select: macro_f1
epochs: 2
augment: {flip: true}
out: runs/class-weights
compare:
  seeds: 3
  rate_factors: [1]
  schedules: [default]
  data:
    unweighted: {}
    weighted: {class_weights: balanced}
