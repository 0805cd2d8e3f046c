"""Thumbnails of examples, for embedding in a report."""

import base64
import io

import numpy as np
from PIL import Image

MAX_THUMBNAIL_SIZE = (256, 256)


def encode_thumbnail(image: np.ndarray) -> str:
    """Return a JPEG data URL of a downscaled uint8 image of shape (height, width, channels)."""
    pixels = np.asarray(image)
    thumbnail = Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels).convert("RGB")
    thumbnail.thumbnail(MAX_THUMBNAIL_SIZE)
    buffer = io.BytesIO()
    thumbnail.save(buffer, "JPEG", quality=88)
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()
