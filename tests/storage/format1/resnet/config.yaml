data: python:dict
model: tiny
out: run
schedule:
  phases:
  - rates:
      head: 0.0
    solve: true
  - rates:
      layer3: 0.035
      layer4: 0.035
      head: 0.035
    epochs: 1
    curve:
      name: warmup_linear
      warmup: 0.15
      start: 0.1
      end: 0.0
    relative: true
image_size: 32
crop_mode: squash
crop_pct: 1.0
value_range: null
precision: f32
mean:
- 0.5
- 0.45
- 0.4
std:
- 0.25
- 0.24
- 0.23
seed: 0
batch_size: 32
accumulate: 1
optimizer: adamw
betas:
- 0.7
- 0.95
weight_decay: 0.01
label_smoothing: 0.1
clip_norm: null
class_weights: null
batch_norm: auto
head_penalty: null
select: accuracy
augment:
  flip: true
  flip_vertical: false
  crop: 1.0
  turns: false
  colour: 0.0
  views: 1
cache: true
save_minutes: 10.0
groups: null
dropout: 0.0
reading:
  image_column: image
  label_column: label
  split_column: split
  group_column: group
  group_pattern: null
  image_root: null
  tfds_train: null
  tfds_val: null
  tfds_test: null
split:
  val: 0.15
  test: 0.15
  stratify: stable
  folds: null
  fold: 0
  per_class: null
  file: null
budget:
  memory_gb: 1.0
  disk_gb: 20.0
tensorboard: false
