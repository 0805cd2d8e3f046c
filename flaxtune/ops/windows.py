"""Sliding windows as contiguous slices, which XLA copies quickly in the forward and the backward pass."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def count_windows(length: int, size: int, stride: int, padding: int) -> int:
    """Return the number of windows of `size` along an axis of `length` with `padding` on each side."""
    return (length + 2 * padding - size) // stride + 1


def slice_windows(
    x: Array, axis: int, size: int, stride: int, start_padding: int, window_count: int, fill_value: float = 0
) -> list[Array]:
    """Return `size` arrays, of which array `i` holds element `i` of every window along `axis`.

    Args:
        x: the input.
        axis: the axis along which the window slides. In each result it has length `window_count`.
        size: the length of a window.
        stride: the distance between windows.
        start_padding: the padding before the first element. The end is padded or cropped as needed.
        window_count: the number of windows.
        fill_value: the value of the padding.
    """
    # Reshape the axis to (blocks, stride): the gradient of a strided slice is a slow interior padding.
    block_count = window_count + (size - 1) // stride
    padding_config = [(0, 0, 0)] * x.ndim
    padding_config[axis] = (start_padding, block_count * stride - start_padding - x.shape[axis], 0)
    x = lax.pad(x, jnp.asarray(fill_value, x.dtype), padding_config)
    x = x.reshape(*x.shape[:axis], block_count, stride, *x.shape[axis + 1 :])
    slices = []
    for offset in range(size):
        first_block, index_in_block = divmod(offset, stride)
        blocks = lax.slice_in_dim(x, first_block, first_block + window_count, axis=axis)
        slices.append(lax.index_in_dim(blocks, index_in_block, axis + 1, keepdims=False))
    return slices


def build_window_matrix(
    length: int, size: int, stride: int, start_padding: int, window_count: int
) -> np.ndarray:
    """Return `slice_windows` as a binary selection matrix of shape (size, window_count, length)."""
    offset, window, position = np.ogrid[:size, :window_count, :length]
    return (window * stride + offset - start_padding == position).astype(np.float64)


def build_window_matrix_2d(shape: tuple[int, ...], size: int, stride: int, padding: int) -> np.ndarray:
    """Return the (size * size, windows, pixels) selection matrix for a (height, width) `shape`."""
    height_matrix, width_matrix = (
        build_window_matrix(length, size, stride, padding, count_windows(length, size, stride, padding))
        for length in shape
    )
    return np.kron(height_matrix, width_matrix)
