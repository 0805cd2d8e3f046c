"""Max and average pooling of feature maps in the layout of `to_kernel_layout`."""

import functools

import jax.numpy as jnp
from jax import Array, lax

from flaxtune.ops.backend import use_cpu_kernels, use_deterministic_ops, use_native_kernels
from flaxtune.ops.layout import get_spatial_axes
from flaxtune.ops.windows import count_windows, slice_windows


def max_pool(x: Array, size: int, stride: int, padding: int) -> Array:
    """Return the maximum of each `size` x `size` window. In a tie, the first value receives the gradient."""
    if use_cpu_kernels() or (use_deterministic_ops.value and not use_native_kernels.value):
        return separable_max_pool(x, size, stride, padding)
    return native_max_pool(x, size, stride, padding)


def native_max_pool(x: Array, size: int, stride: int, padding: int) -> Array:
    """Compute `max_pool` with XLA's built-in operation."""
    is_spatial_axis = [axis in get_spatial_axes() for axis in range(4)]
    window_shape = tuple(size if is_spatial else 1 for is_spatial in is_spatial_axis)
    strides = tuple(stride if is_spatial else 1 for is_spatial in is_spatial_axis)
    paddings = [(padding, padding) if is_spatial else (0, 0) for is_spatial in is_spatial_axis]
    return lax.reduce_window(x, -jnp.inf, lax.max, window_shape, strides, paddings)


def separable_max_pool(x: Array, size: int, stride: int, padding: int) -> Array:
    """Compute `max_pool` along the width, and then along the height.

    The gradient avoids XLA's select-and-scatter, which is slow on a CPU and nondeterministic on a GPU.
    """
    for axis in reversed(get_spatial_axes()):
        window_count = count_windows(x.shape[axis], size, stride, padding)
        slices = slice_windows(x, axis, size, stride, padding, window_count, fill_value=-jnp.inf)
        x = lax.optimization_barrier(functools.reduce(lambda a, b: jnp.where(b > a, b, a), slices))
    return x


def avg_pool_2x2(x: Array) -> Array:
    """Return the mean of each 2x2 block. For an odd size, the last row or column forms its own blocks."""
    for axis in get_spatial_axes():
        length = x.shape[axis]
        if length % 2:
            x = jnp.concatenate([x, lax.slice_in_dim(x, length - 1, length, axis=axis)], axis)
        pairs = x.reshape(*x.shape[:axis], (length + 1) // 2, 2, *x.shape[axis + 1 :])
        first = lax.index_in_dim(pairs, 0, axis + 1, keepdims=False)
        second = lax.index_in_dim(pairs, 1, axis + 1, keepdims=False)
        x = (first + second) / 2
    return x
