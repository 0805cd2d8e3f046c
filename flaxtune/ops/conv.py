"""2D convolution, with an implementation chosen by backend and shape."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from flaxtune.ops.backend import get_matmul_precision, use_cpu_kernels
from flaxtune.ops.layout import get_layout_spec
from flaxtune.ops.matmul import matmul, transform_first_axis
from flaxtune.ops.windows import build_window_matrix_2d, count_windows, slice_windows
from flaxtune.ops.winograd import MAX_SMALL_MAP_PIXELS, should_use_winograd, winograd_conv

# With fewer output channels, XLA's rounding depends on an example's index in the batch, so a cached result
# would differ from a recomputed one.
MIN_OUTPUT_CHANNELS = 32


@functools.partial(jax.jit, static_argnums=(2, 3))  # so that layers of equal shape are traced once
def conv(x: Array, kernel: Array, stride: int = 1, padding: int = 0) -> Array:
    """Return the 2D convolution of `x` with `kernel`, in the dtype and layout of `x`.

    Args:
        x: feature maps with C channels, in the layout of `to_kernel_layout`.
        kernel: float32, (K, K, C, O).
        stride: along both spatial axes.
        padding: the number of zeros on each side of both spatial axes.
    """
    if not use_cpu_kernels():
        return native_conv(x, kernel, stride, padding)
    height, width, batch_size, channel_count = x.shape
    if channel_count < 8:
        return few_channel_conv(x, kernel, stride, padding)
    supports_winograd = (len(kernel), stride, padding) == (3, 1, 1)
    if supports_winograd and should_use_winograd(height, width, batch_size, x.dtype.itemsize):
        return winograd_conv(x, kernel)
    return im2col_conv(x, kernel, stride, padding)


def native_conv(x: Array, kernel: Array, stride: int, padding: int, group_count: int = 1) -> Array:
    """Convolve with XLA's built-in operation."""
    layout = get_layout_spec()
    return lax.conv_general_dilated(
        x,
        kernel.astype(x.dtype),
        (stride, stride),
        [(padding, padding)] * 2,
        dimension_numbers=(layout, "HWIO", layout),
        feature_group_count=group_count,
        precision=get_matmul_precision(x.dtype),
    )


def im2col_conv(x: Array, kernel: Array, stride: int, padding: int) -> Array:
    """Convolve (H, W, N, C) feature maps as one matmul over their flattened windows."""
    windows = jnp.moveaxis(_extract_windows(x, len(kernel), stride, padding), 0, 3)
    return matmul(windows.reshape(*windows.shape[:3], -1), kernel.reshape(-1, kernel.shape[-1]))


def _extract_windows(x: Array, size: int, stride: int, padding: int) -> Array:
    """Return the windows of (H, W, ...) `x`, with shape (size * size, output_height, output_width, ...)."""
    height, width, *trailing_shape = x.shape
    window_counts = [count_windows(length, size, stride, padding) for length in (height, width)]
    if size > 1 and height * width <= MAX_SMALL_MAP_PIXELS:
        matrix = build_window_matrix_2d((height, width), size, stride, padding)
        x = transform_first_axis(matrix.reshape(-1, height * width), x.reshape(-1, *trailing_shape))
    else:
        for window_count in reversed(window_counts):  # stacking moves the next spatial axis to position 1
            x = jnp.stack(slice_windows(x, 1, size, stride, padding, window_count))
    return x.reshape(size * size, *window_counts, *trailing_shape)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def few_channel_conv(x: Array, kernel: Array, stride: int, padding: int) -> Array:
    """Convolve inputs with few channels, such as RGB images.

    XLA's forward pass is fast for this shape. The backward pass is that of `im2col_conv`.
    """
    output_channels = kernel.shape[-1]
    padded_kernel = jnp.pad(kernel, [(0, 0)] * 3 + [(0, max(0, MIN_OUTPUT_CHANNELS - output_channels))])
    y = native_conv(x.astype(jnp.float32), padded_kernel, stride, padding)
    return y[..., :output_channels].astype(x.dtype)


def _few_channel_conv_fwd(
    x: Array, kernel: Array, stride: int, padding: int
) -> tuple[Array, tuple[Array, Array]]:
    return few_channel_conv(x, kernel, stride, padding), (x, kernel)


def _few_channel_conv_bwd(
    stride: int, padding: int, residuals: tuple[Array, Array], dy: Array
) -> tuple[Array, Array]:
    _, vjp_fn = jax.vjp(lambda x, kernel: im2col_conv(x, kernel, stride, padding), *residuals)
    return vjp_fn(dy)


few_channel_conv.defvjp(_few_channel_conv_fwd, _few_channel_conv_bwd)
