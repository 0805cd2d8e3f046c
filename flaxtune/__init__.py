"""Fine-tuning for Flax and Optax. The public names are those of __init__.pyi, and load on first use."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
