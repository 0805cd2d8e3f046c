data: python:dict
model: python:Staged
out: /example/run
schedule:
  phases:
  - rates:
      head: 0.0
    solve: true
  - rates:
      head: 0.01
      middle: 0.01
    epochs: 2
    curve:
      name: warmup_linear
      warmup: 0.15
      start: 0.1
      end: 0.0
    relative: true
  - rates:
      head: 0.003
      middle: 0.003
      first: 0.001
    epochs: 2
image_size: 4
crop_mode: squash
crop_pct: 1.0
value_range: null
precision: f32
mean:
- 0.0
- 0.0
- 0.0
std:
- 1.0
- 1.0
- 1.0
seed: 0
batch_size: 43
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
  flip: false
  flip_vertical: false
  crop: 1.0
  turns: false
  colour: 0.0
  views: 2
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
