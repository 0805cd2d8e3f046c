# The presets and LoRA on a text encoder, with ten texts per class. Run it from the data directory.
#   flaxtune compare experiments/text.yaml
model: sentence-transformers/all-MiniLM-L6-v2
epochs: 4
out: runs/text
compare:
  seeds: 1
  schedules: [full, default, quick, lora, discriminative, gradual_unfreeze]
  data:
    banking-10: {data: banking/labels.csv, split.per_class: 10}
