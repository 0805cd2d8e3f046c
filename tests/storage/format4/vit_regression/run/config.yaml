data: data/targets.csv
model: models/vit
out: vit_regression/run
schedule:
  phases:
  - rates:
      head: 0.0
    solve: true
  - rates:
      blocks/0: 0.01
      norm: 0.01
      head: 0.01
    epochs: 1
    curve:
      name: warmup_linear
      warmup: 0.15
      start: 0.1
      end: 0.0
    relative: true
precision: f32
image_size: 32
crop_mode: squash
crop_pct: 1.0
value_range: null
mean:
- 0.5
- 0.45
- 0.4
std:
- 0.25
- 0.24
- 0.23
seed: 3
batch_size: 8
accumulate: 1
optimizer: adamw
betas:
- 0.7
- 0.95
weight_decay: 0.01
clip_norm: null
l2_sp: 0.0
weight_average: null
batch_norm: auto
head_penalty: null
select: loss
calibrate: true
more_epochs: []
minutes: null
deterministic: true
shard_weights: false
cache: true
save_minutes: 10.0
task: regression
target:
- brightness
- contrast
label_smoothing: 0.1
class_weights: null
groups: null
lora: null
dropout: 0.0
keep_head: true
drop_classes: null
max_tokens: null
reading:
  image_column: image
  label_column: label
  split_column: split
  group_column: group
  group_pattern: null
  image_root: null
  decimal_mark: null
  tfds_train: null
  tfds_val: null
  tfds_test: null
  text_column: null
  encoding: utf-8
  columns: null
  allow_outliers: false
split:
  val: 0.15
  test: 0.15
  stratify: auto
  folds: null
  fold: 0
  per_class: null
  file: null
augment:
  flip: false
  flip_vertical: false
  crop: 1.0
  turns: false
  colour: 0.0
  views: 2
budget:
  memory_gb: 1.0
  disk_gb: 20.0
tensorboard: false
