"""Parameter groups, fine-tuning schedules and optimizers for any pytree. Depends only on jax and optax."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(__name__, submodules=["curves", "presets"])
