"""3x3 convolution at stride 1 with a quarter of the multiplications (Winograd's F(4x4, 3x3)).

Along each axis, a tile of outputs is `output_matrix @ ((input_matrix @ inputs) * (kernel_matrix @ weights))`.
The sum over channels is then one batched matmul, and so is each gradient. In shapes, `points` is the number
of elementwise products for each tile.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from flaxtune.ops.matmul import compute_weight_gradient, multiply_weights, transform_first_axis
from flaxtune.ops.windows import build_window_matrix, slice_windows

# Up to this size, one matmul over the whole feature map runs and compiles faster than slicing it.
MAX_SMALL_MAP_PIXELS = 64
# Bytes per element -> the cost of transforming one weight, counted in multiplications by that weight. It is
# higher for bfloat16, whose multiplications are much cheaper.
_KERNEL_TRANSFORM_COST = {4: 48, 2: 128}


class _AxisTransform(NamedTuple):
    """The one-dimensional Winograd algorithm for one spatial axis.

    Attributes:
        input_matrix: (points, tile_size + 2).
        kernel_matrix: (points, 3).
        output_matrix: (tile_size, points).
        length: the length of the axis.
    """

    input_matrix: np.ndarray
    kernel_matrix: np.ndarray
    output_matrix: np.ndarray
    length: int

    @property
    def tile_size(self) -> int:
        return len(self.output_matrix)

    @property
    def tile_count(self) -> int:
        return math.ceil(self.length / self.tile_size)

    def flip_kernel(self) -> "_AxisTransform":
        """Return the algorithm that applies the flipped kernel, from the same transformed weights."""
        return self._replace(input_matrix=self.input_matrix[:, ::-1], output_matrix=self.output_matrix[::-1])


def _create_axis_transform(length: int) -> _AxisTransform:
    if length == 1:
        return _AxisTransform(np.array([[0, 1, 0]]), np.array([[0, 1, 0]]), np.ones((1, 1)), 1)
    if length == 2:  # both ends are padding, which leaves a 2x2 Toeplitz matrix: three products
        input_matrix = np.array([[0, 1, 1, 0], [0, 0, 1, 0], [0, 1, 0, 0]])
        kernel_matrix = np.array([[0, 1, 0], [0, -1, 1], [1, -1, 0]])
        return _AxisTransform(input_matrix, kernel_matrix, np.array([[1, 1, 0], [1, 0, 1]]), 2)
    # These interpolation points, with infinity, keep rounding errors small, and make the input and output
    # matrices exact in bfloat16.
    points = np.array([0, 1, -1, 0.5, -2])

    def build_vandermonde(column_count: int) -> np.ndarray:
        return np.vstack([np.vander(points, column_count, increasing=True), np.eye(column_count)[-1]])

    scale = np.append([np.prod(point - points[points != point]) for point in points], 1)[:, None]
    input_matrix = (np.linalg.inv(build_vandermonde(6)).T * scale).round(6)
    return _AxisTransform(input_matrix, build_vandermonde(3) / scale, build_vandermonde(4).T, length)


def should_use_winograd(height: int, width: int, batch_size: int, itemsize: int = 4) -> bool:
    """Return whether the saved multiplications outweigh the cost of transforming the kernel.

    >>> should_use_winograd(7, 7, batch_size=1), should_use_winograd(7, 7, batch_size=32)
    (False, True)
    """
    vertical = _create_axis_transform(height)
    horizontal = _create_axis_transform(width)
    point_count = len(vertical.input_matrix) * len(horizontal.input_matrix)
    direct_multiplications = 9 * height * width
    winograd_multiplications = point_count * vertical.tile_count * horizontal.tile_count
    saved_multiplications = batch_size * (direct_multiplications - winograd_multiplications)
    return saved_multiplications > _KERNEL_TRANSFORM_COST[min(itemsize, 4)] * point_count


def _is_small_map(vertical: _AxisTransform, horizontal: _AxisTransform) -> bool:
    return vertical.length * horizontal.length <= MAX_SMALL_MAP_PIXELS


def _combine_axis_matrices(vertical: np.ndarray, horizontal: np.ndarray) -> np.ndarray:
    """Combine two (points, tiles, length) matrices into one of shape (all points * all tiles, pixels)."""
    pixel_count = vertical.shape[2] * horizontal.shape[2]
    return np.einsum("iah,jbw->ijabhw", vertical, horizontal).reshape(-1, pixel_count)


def _build_dense_input_matrix(vertical: _AxisTransform, horizontal: _AxisTransform) -> np.ndarray:
    """Return the input transform of a whole feature map, (points * tiles, pixels)."""
    matrices = []
    for axis in (vertical, horizontal):
        tiling = build_window_matrix(axis.length, axis.tile_size + 2, axis.tile_size, 1, axis.tile_count)
        matrices.append(np.tensordot(axis.input_matrix, tiling, 1))
    return _combine_axis_matrices(*matrices)


def _build_dense_output_matrix(vertical: _AxisTransform, horizontal: _AxisTransform) -> np.ndarray:
    """Return the output transform of a whole feature map, (pixels, points * tiles)."""
    matrices = []
    for axis in (vertical, horizontal):
        tiling = build_window_matrix(axis.length, axis.tile_size, axis.tile_size, 0, axis.tile_count)
        matrices.append(np.tensordot(axis.output_matrix.T, tiling, 1))
    return _combine_axis_matrices(*matrices).T


def _transform_input(x: Array, vertical: _AxisTransform, horizontal: _AxisTransform) -> Array:
    """Map (H, W, N, C) feature maps to transformed tiles, (points, tiles, N, C)."""
    trailing_shape = x.shape[2:]
    if _is_small_map(vertical, horizontal):
        matrix = _build_dense_input_matrix(vertical, horizontal)
        tiles = transform_first_axis(matrix, x.reshape(-1, *trailing_shape))
    else:
        tiles = x
        for axis in (horizontal, vertical):  # each pass prepends an axis, which moves the next to position 1
            slices = slice_windows(tiles, 1, axis.tile_size + 2, axis.tile_size, 1, axis.tile_count)
            coefficients = axis.input_matrix.T.astype(np.float32).reshape(len(slices), -1, *[1] * tiles.ndim)
            total = sum(
                coefficient * values[None].astype(jnp.float32)
                for coefficient, values in zip(coefficients, slices, strict=True)
            )
            tiles = lax.optimization_barrier(jnp.asarray(total, x.dtype))
    return tiles.reshape(-1, vertical.tile_count * horizontal.tile_count, *trailing_shape)


def _transform_output(products: Array, vertical: _AxisTransform, horizontal: _AxisTransform) -> Array:
    """Map (points, tiles, N, C) `products` to feature maps, (H, W, N, C)."""
    trailing_shape = products.shape[2:]
    if _is_small_map(vertical, horizontal):
        matrix = _build_dense_output_matrix(vertical, horizontal)
        y = transform_first_axis(matrix, products.reshape(-1, *trailing_shape))
        return y.reshape(vertical.length, horizontal.length, *trailing_shape)
    y = transform_first_axis(np.kron(vertical.output_matrix, horizontal.output_matrix), products)
    y = y.reshape(
        vertical.tile_size, horizontal.tile_size, vertical.tile_count, horizontal.tile_count, *trailing_shape
    )
    y = y.transpose(2, 0, 3, 1, 4, 5).reshape(vertical.tile_count * vertical.tile_size, -1, *trailing_shape)
    return y[: vertical.length, : horizontal.length]


def _transform_output_transpose(y: Array, vertical: _AxisTransform, horizontal: _AxisTransform) -> Array:
    """Apply the linear transpose of `_transform_output`: from (H, W, N, C) to (points, tiles, N, C)."""
    trailing_shape = y.shape[2:]
    if _is_small_map(vertical, horizontal):
        matrix = _build_dense_output_matrix(vertical, horizontal).T
        tiles = transform_first_axis(matrix, y.reshape(-1, *trailing_shape))
    else:
        y = jnp.pad(y, [(0, -axis.length % axis.tile_size) for axis in (vertical, horizontal)] + [(0, 0)] * 2)
        y = y.reshape(
            vertical.tile_count,
            vertical.tile_size,
            horizontal.tile_count,
            horizontal.tile_size,
            *trailing_shape,
        )
        y = y.transpose(1, 3, 0, 2, 4, 5).reshape(
            vertical.tile_size * horizontal.tile_size, -1, *trailing_shape
        )
        tiles = transform_first_axis(np.kron(vertical.output_matrix, horizontal.output_matrix).T, y)
    return tiles.reshape(-1, vertical.tile_count * horizontal.tile_count, *trailing_shape)


@jax.custom_vjp
def winograd_conv(x: Array, kernel: Array) -> Array:
    """Convolve (H, W, N, C) `x` with a (3, 3, C, O) `kernel`, at stride 1 and padding 1."""
    return _winograd_conv_fwd(x, kernel)[0]


def _winograd_conv_fwd(x: Array, kernel: Array) -> tuple[Array, tuple[Array, Array]]:
    vertical, horizontal = map(_create_axis_transform, x.shape[:2])
    kernel_matrix = np.kron(vertical.kernel_matrix, horizontal.kernel_matrix)
    weights = transform_first_axis(kernel_matrix, kernel.astype(x.dtype).reshape(9, *kernel.shape[2:]))
    products = multiply_weights(_transform_input(x, vertical, horizontal), weights)
    return _transform_output(products, vertical, horizontal), (x, weights)


def _winograd_conv_bwd(residuals: tuple[Array, Array], dy: Array) -> tuple[Array, Array]:
    x, weights = residuals
    vertical, horizontal = (_create_axis_transform(length).flip_kernel() for length in x.shape[:2])
    dy_tiles = _transform_input(dy, vertical, horizontal)
    dx = _transform_output(multiply_weights(dy_tiles, weights, transposed=True), vertical, horizontal)
    x_tiles = _transform_output_transpose(x, vertical, horizontal)
    weight_gradient = compute_weight_gradient(x_tiles, dy_tiles, x.dtype, stacked=True)
    kernel_matrix = np.kron(vertical.kernel_matrix, horizontal.kernel_matrix)
    kernel_gradient = transform_first_axis(kernel_matrix.T, weight_gradient, jnp.float32)
    return dx, kernel_gradient.reshape(3, 3, *weights.shape[1:])


winograd_conv.defvjp(_winograd_conv_fwd, _winograd_conv_bwd)
