"""Depthwise convolution. On a CPU it uses shifted sums or dense matrices: XLA's is 30 times slower."""

import functools
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from flaxtune.ops.backend import use_cpu_kernels
from flaxtune.ops.conv import native_conv
from flaxtune.ops.windows import build_window_matrix_2d, count_windows

Padding = tuple[int, int]  # the zeros on each side of the height axis, and of the width axis
_MAX_UNROLLED_COLUMNS = 16  # in one sum of the filter gradient


@functools.partial(jax.jit, static_argnums=2)  # so that layers of equal shape are traced once
def depthwise_conv(x: Array, kernel: Array, stride: int = 1) -> Array:
    """Convolve each channel of `x` with one filter of `kernel`, padding each side by K // 2.

    Args:
        x: feature maps with C channels, in the layout of `to_kernel_layout`.
        kernel: float32, (K, K, 1, C).
        stride: along both spatial axes.
    """
    radius = len(kernel) // 2
    if not use_cpu_kernels():
        return native_conv(x, kernel, stride, radius, group_count=x.shape[-1])
    if _should_use_matrices(x, len(kernel)):
        return _convolve_with_matrices(x, kernel, stride)
    if stride > 1:
        return _convolve_strided(x, kernel[:, :, 0], stride)
    # Crop the filters: on a small feature map, their outer weights multiply only padding.
    row_radius, column_radius = (min(radius, length - 1) for length in x.shape[:2])
    rows = slice(radius - row_radius, radius + row_radius + 1)
    columns = slice(radius - column_radius, radius + column_radius + 1)
    return _correlate(x, kernel[rows, columns, 0], (row_radius, column_radius))


def _should_use_matrices(x: Array, kernel_size: int) -> bool:
    """Return whether dense matrices at most double the FLOPs, and the batch amortizes building them."""
    height, width, batch_size, _ = x.shape
    return height * width <= min(2 * kernel_size**2, 8 * batch_size)


def _convolve_with_matrices(x: Array, kernel: Array, stride: int) -> Array:
    """Multiply each channel by a dense matrix from input pixels to output pixels.

    This compiles five times faster than the shifted sums.
    """
    size = len(kernel)
    batch_size, channel_count = x.shape[2:]
    window_counts = [count_windows(length, size, stride, size // 2) for length in x.shape[:2]]
    window_matrix = build_window_matrix_2d(x.shape[:2], size, stride, size // 2).astype(np.float32)
    matrices = jnp.tensordot(kernel.reshape(-1, channel_count).T.astype(jnp.float32), window_matrix, 1)
    pixels = x.reshape(-1, batch_size, channel_count).transpose(2, 0, 1).astype(jnp.float32)
    y = (matrices @ pixels).transpose(1, 2, 0)
    return y.reshape(*window_counts, batch_size, channel_count).astype(x.dtype)


def _convolve_strided(x: Array, filters: Array, stride: int) -> Array:
    """Convolve by polyphase decomposition: sum one unstrided correlation for each offset in the stride."""
    size = len(filters)
    padding = size // 2
    window_counts = [count_windows(length, size, stride, padding) for length in x.shape[:2]]
    phase_lengths = [count + (size - 1) // stride for count in window_counts]
    spatial_padding = [
        (padding, phase_length * stride - padding - length, 0)
        for phase_length, length in zip(phase_lengths, x.shape[:2], strict=True)
    ]
    phases = lax.pad(x, jnp.zeros((), x.dtype), [*spatial_padding, (0, 0, 0), (0, 0, 0)])
    phases = phases.reshape(phase_lengths[0], stride, phase_lengths[1], stride, *x.shape[2:])
    total = jnp.zeros((), jnp.float32)
    for row, column in itertools.product(range(stride), repeat=2):
        phase_filters = filters[row::stride, column::stride]
        height = window_counts[0] + phase_filters.shape[0] - 1
        width = window_counts[1] + phase_filters.shape[1] - 1
        total += _correlate(phases[:height, row, :width, column], phase_filters, (0, 0))
    return total.astype(x.dtype)


def _pad_spatial_axes(x: Array, padding: Padding) -> Array:
    return jnp.pad(x, [(padding[0],) * 2, (padding[1],) * 2, (0, 0), (0, 0)])


def _sum_shifted_products(x: Array, filters: Array, padding: Padding) -> Array:
    """Return the sum, over all filter positions, of the shifted `x` times that position's weights."""
    padded = _pad_spatial_axes(x, padding)
    height = padded.shape[0] - filters.shape[0] + 1
    width = padded.shape[1] - filters.shape[1] + 1
    products = (
        lax.slice(padded, (row, column, 0, 0), (row + height, column + width, *x.shape[2:]))
        * filters[row, column]
        for row, column in np.ndindex(filters.shape[:2])
    )
    return functools.reduce(jnp.add, products).astype(x.dtype)


def _compute_filter_gradient(padded: Array, dy: Array, filter_height: int, filter_width: int) -> Array:
    """Return the (filter_height, filter_width, C) gradient, from the padded input and the cotangent `dy`.

    Products are first summed within short chunks of each row, which XLA does in one vectorized pass.
    """
    height, width = dy.shape[:2]
    chunk_count = math.ceil(width / _MAX_UNROLLED_COLUMNS)
    chunk_width = math.ceil(width / chunk_count)
    padded_width = chunk_count * chunk_width
    padded, dy = (
        jnp.pad(array, [(0, 0), (0, padded_width - width), (0, 0), (0, 0)]) for array in (padded, dy)
    )
    dy_chunks = dy.reshape(height, chunk_count, chunk_width, *dy.shape[2:])
    starts = range(0, padded_width, chunk_width)
    input_chunks = jnp.stack(
        [padded[:, start : start + chunk_width + filter_width - 1] for start in starts], 1
    )
    input_chunks = lax.optimization_barrier(input_chunks)

    def compute_row_gradient(row: int) -> Array:
        shifted = input_chunks[row : row + height].astype(jnp.float32)
        products = (
            shifted[:, :, column : column + filter_width] * dy_chunks[:, :, column : column + 1]
            for column in range(chunk_width)
        )
        return lax.optimization_barrier(functools.reduce(jnp.add, products)).sum((0, 1, 3))

    return jnp.stack([compute_row_gradient(row) for row in range(filter_height)])


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _correlate(x: Array, filters: Array, padding: Padding) -> Array:
    """Cross-correlate (H, W, N, C) `x` with (filter_height, filter_width, C) `filters`, at stride 1."""
    return _sum_shifted_products(x, filters, padding)


def _correlate_fwd(x: Array, filters: Array, padding: Padding) -> tuple[Array, tuple[Array, Array]]:
    return _sum_shifted_products(x, filters, padding), (x, filters)


def _correlate_bwd(padding: Padding, residuals: tuple[Array, Array], dy: Array) -> tuple[Array, Array]:
    x, filters = residuals
    filter_height, filter_width = filters.shape[:2]
    transposed_padding = (filter_height - 1 - padding[0], filter_width - 1 - padding[1])
    dx = _sum_shifted_products(dy, filters[::-1, ::-1], transposed_padding)
    return dx, _compute_filter_gradient(_pad_spatial_axes(x, padding), dy, filter_height, filter_width)


_correlate.defvjp(_correlate_fwd, _correlate_bwd)
