"""The pipeline from a requested config to everything that the trainer needs."""
