"""Synthetic images that are smooth, like photos."""

import numpy as np
from PIL import Image


def make_scene(seed, size=128):
    """Return a square RGB Pillow image of upsampled noise, which depends only on `seed` and `size`."""
    noise = np.random.default_rng(seed).integers(30, 220, (7, 7, 3), np.uint8)
    return Image.fromarray(noise).resize((size, size), Image.Resampling.BICUBIC)
