"""The architectures of pretrained models, with one module for each family."""
