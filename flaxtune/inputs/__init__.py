"""Input types: how arrays, images and texts are decoded and passed to a model."""
