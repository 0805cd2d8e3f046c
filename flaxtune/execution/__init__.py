"""Running a model's stages on the devices."""
