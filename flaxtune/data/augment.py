"""Image augmentation: `draw` samples the parameters on the host, and `apply` applies them on the device.

Each parameter is a deviation from the identity transform, so a row of zeros leaves an image unchanged.
"""

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from flaxtune.data.settings import Augment

# The columns of the parameter array. Along each axis, a crop is an offset and the fraction that it removes.
_COLUMN_COUNT = 10
_FLIP_X, _FLIP_Y, _TRANSPOSE, _LEFT, _TRIM_X, _TOP, _TRIM_Y, _BRIGHTNESS, _CONTRAST, _SATURATION = range(
    _COLUMN_COUNT
)
_MAX_ASPECT_RATIO = 4 / 3
_LUMA_WEIGHTS = (0.299, 0.587, 0.114)


def plain(n: int) -> np.ndarray:
    """Return the augmentation parameters with which `apply` leaves `n` images exactly unchanged."""
    return np.zeros((n, _COLUMN_COUNT), np.float32)


def draw(augment: Augment, seed: int, examples: ArrayLike, view: ArrayLike) -> np.ndarray:
    """Sample augmentation parameters. Each row depends only on `seed`, its example and its view.

    Args:
        augment: the enabled augmentations and their strengths.
        seed: the random seed.
        examples: the indices of the examples, of shape [n].
        view: the index of the augmented view: a scalar, or one for each example.

    Returns:
        A float32 array with a row for each example, to pass to `apply`.
    """
    examples, view = np.broadcast_arrays(np.asarray(examples, np.int64), np.asarray(view, np.int64))
    samples = _sample_uniform(seed, examples, view, 9)
    flip_sample, rotation_sample, area_sample, aspect_sample, left_sample, top_sample = samples[:6]
    color_samples = samples[6:].T
    draws = plain(len(examples))

    # The horizontal flip alternates between views, so that two views cover both orientations.
    is_first_view_flipped = _sample_uniform(seed, examples, np.full_like(view, -1), 1)[0] < 0.5
    flip_x = augment.flip & (is_first_view_flipped ^ (view % 2 == 1))
    flip_y = augment.flip_vertical & (flip_sample < 0.5)
    rotation_count = (rotation_sample * 4).astype(int) * augment.turns
    # A rotation by a multiple of 90 degrees is composed of flips and a transposition, so it reuses them.
    draws[:, _FLIP_X] = flip_x ^ ((rotation_count == 1) | (rotation_count == 2))
    draws[:, _FLIP_Y] = flip_y ^ (rotation_count >= 2)
    draws[:, _TRANSPOSE] = rotation_count % 2

    area = 1 - area_sample * (1 - augment.crop)
    max_aspect_ratio = np.minimum(_MAX_ASPECT_RATIO, 1 / area)  # the crop must fit in the image
    aspect_ratio = max_aspect_ratio ** (2 * aspect_sample - 1)
    trim_x = 1 - np.sqrt(area * aspect_ratio)
    trim_y = 1 - np.sqrt(area / aspect_ratio)
    draws[:, _LEFT] = left_sample * trim_x
    draws[:, _TRIM_X] = trim_x
    draws[:, _TOP] = top_sample * trim_y
    draws[:, _TRIM_Y] = trim_y
    draws[:, [_BRIGHTNESS, _CONTRAST, _SATURATION]] = augment.colour * (2 * color_samples - 1)
    return draws


def apply(augment: Augment, images: jax.typing.ArrayLike, draws: jax.typing.ArrayLike) -> jax.Array:
    """Augment a batch of images. Under `jax.jit`, `augment` must be a static argument.

    Args:
        augment: the enabled augmentations. A disabled one adds no operation.
        images: a uint8 array of shape [n, height, width, 3].
        draws: the augmentation parameters, from `draw` or `plain`.

    Returns:
        A float32 array of the same shape as `images`, with values from 0 to 255.
    """
    images = jnp.asarray(images)
    draws = jnp.asarray(draws)
    columns = draws.T[:, :, None, None, None]
    if augment.flip or augment.turns:
        images = jnp.where(columns[_FLIP_X] > 0, images[:, :, ::-1], images)
    if augment.flip_vertical or augment.turns:
        images = jnp.where(columns[_FLIP_Y] > 0, images[:, ::-1], images)
    if augment.turns:
        images = jnp.where(columns[_TRANSPOSE] > 0, images.swapaxes(1, 2), images)
    pixels = images.astype(jnp.float32)
    if augment.crop < 1:
        pixels = _crop_and_resize_rows(pixels, draws[:, _TOP], draws[:, _TRIM_Y])
        transposed = _crop_and_resize_rows(pixels.swapaxes(1, 2), draws[:, _LEFT], draws[:, _TRIM_X])
        pixels = transposed.swapaxes(1, 2)
    if augment.colour:
        luma = sum(weight * pixels[..., channel, None] for channel, weight in enumerate(_LUMA_WEIGHTS))
        pixels = pixels + columns[_SATURATION] * (pixels - luma)
        pixels = pixels + columns[_CONTRAST] * (pixels - jnp.mean(luma, axis=(1, 2), keepdims=True))
        pixels = jnp.clip(pixels + columns[_BRIGHTNESS] * pixels, 0, 255)
    return pixels


def _crop_and_resize_rows(images: jax.Array, offset: jax.Array, trim: jax.Array) -> jax.Array:
    """Crop each image vertically, and resize it to its original height by linear interpolation.

    `offset` is the top of each crop and `trim` is the amount removed, both as fractions of the height.
    """
    height = images.shape[1]
    output_rows = jnp.arange(height, dtype=jnp.float32)
    source_rows = output_rows + offset[:, None] * height - (output_rows + 0.5) * trim[:, None]
    source_rows = jnp.clip(source_rows, 0, height - 1)
    upper_indices = source_rows.astype(jnp.int32)
    gather_rows = jax.vmap(lambda image, indices: jnp.take(image, indices, axis=0, mode="clip"))
    upper_rows = gather_rows(images, upper_indices)
    lower_rows = gather_rows(images, upper_indices + 1)
    return upper_rows + (source_rows - upper_indices)[:, :, None, None] * (lower_rows - upper_rows)


def _sample_uniform(seed: int, examples: np.ndarray, view: np.ndarray, count: int) -> np.ndarray:
    """Return counter-based uniform samples in [0, 1), of shape [count, len(examples)].

    The mixing function of SplitMix64 is applied to each component of the counter in turn.
    """
    state = np.zeros((count, len(examples)), np.uint64)
    for component in (np.uint64(seed % 2**64), examples, view, np.arange(count)[:, None]):
        state = state + component.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
        state = (state ^ (state >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
        state = (state ^ (state >> 27)) * np.uint64(0x94D049BB133111EB)
        state ^= state >> 31
    return (state >> 11) / 2.0**53
