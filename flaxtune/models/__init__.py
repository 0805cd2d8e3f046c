"""Pretrained models: their architectures, configs, weights and adapters."""
