"""Resampling of a ViT's position embeddings for another image size."""

import numpy as np
from PIL import Image

_CUBIC_COEFFICIENT = -0.75  # of PyTorch's cubic convolution kernel; Pillow and jax.image use -0.5


def resample_position_embeddings(
    embeddings: np.ndarray, source_grid: tuple[int, int], target_grid: tuple[int, int], *, antialias: bool
) -> np.ndarray:
    """Resample patch position embeddings as PyTorch's bicubic `interpolate` does.

    Args:
        embeddings: (1, rows * columns, width).
        source_grid: the (rows, columns) of `embeddings`.
        target_grid: the (rows, columns) of the result.
        antialias: the argument of `interpolate`, which also selects its kernel.
    """
    build_matrix = _build_antialiased_matrix if antialias else _build_cubic_matrix
    row_matrix = build_matrix(source_grid[0], target_grid[0]).astype(np.float32)
    column_matrix = build_matrix(source_grid[1], target_grid[1]).astype(np.float32)
    width = embeddings.shape[2]
    resampled_rows = row_matrix @ embeddings.reshape(source_grid[0], -1)
    resampled = column_matrix @ resampled_rows.reshape(target_grid[0], source_grid[1], width)
    return resampled.reshape(1, -1, width)


def _build_antialiased_matrix(source_length: int, target_length: int) -> np.ndarray:
    """Return the (target_length, source_length) interpolation matrix of Pillow, which PyTorch matches."""
    identity = Image.fromarray(np.eye(source_length, dtype=np.float32))
    return np.asarray(identity.resize((source_length, target_length), Image.Resampling.BICUBIC))


def _build_cubic_matrix(source_length: int, target_length: int) -> np.ndarray:
    """Return the (target_length, source_length) matrix of cubic convolution, with replicated borders."""
    centers = (np.arange(target_length)[:, None] + 0.5) * source_length / target_length - 0.5
    neighbors = np.floor(centers).astype(int) + np.arange(-1, 3)
    distance = abs(neighbors - centers)
    inner_weights = ((_CUBIC_COEFFICIENT + 2) * distance - (_CUBIC_COEFFICIENT + 3)) * distance * distance + 1
    outer_weights = _CUBIC_COEFFICIENT * (distance - 1) * (distance - 2) ** 2
    weights = np.where(distance <= 1, inner_weights, outer_weights)
    one_hot_neighbors = np.eye(source_length)[neighbors.clip(0, source_length - 1)]
    return np.einsum("nt,nto->no", weights, one_hot_neighbors)
