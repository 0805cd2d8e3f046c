"""Matrix products in the dtype of the activations, accumulated in float32."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from flaxtune.ops.backend import get_matmul_precision, use_cpu_kernels

_MAX_CHUNK_ROWS = 2048  # so that a chunk of a weight gradient's operand fits in the CPU cache


def einsum(subscripts: str, a: Array, b: Array, dtype: DTypeLike) -> Array:
    """Return `jnp.einsum(subscripts, a, b)` as `dtype`, at the full precision of the operands."""
    return jnp.einsum(subscripts, a, b, precision=get_matmul_precision(a.dtype), preferred_element_type=dtype)


def _collapse_axes(x: Array, start: int, stop: int) -> Array:
    """Merge the axes `start:stop` on a single CPU device, where that avoids a transposed copy.

    With several devices `x` is returned unchanged, because a sharded batch axis must stay separate.
    """
    return lax.collapse(x, start, stop) if use_cpu_kernels() and jax.device_count() == 1 else x


def multiply_weights(x: Array, weights: Array, transposed: bool = False) -> Array:
    """Multiply the last axis of `x` by `weights`, in the dtype of `x`.

    Args:
        x: (..., C), or (P, ..., C) for a stack of P matrices.
        weights: (C, O), or (P, C, O).
        transposed: whether the last two axes of `weights` are (O, C).
    """
    stack_subscript = "p" * (weights.ndim - 2)
    weight_subscripts = "oc" if transposed else "co"
    subscripts = f"{stack_subscript}...c,{stack_subscript}{weight_subscripts}->{stack_subscript}...o"
    y = einsum(subscripts, _collapse_axes(x, len(stack_subscript), x.ndim - 1), weights, x.dtype)
    return y.reshape(*x.shape[:-1], weights.shape[-2 if transposed else -1])


def compute_weight_gradient(x: Array, dy: Array, dtype: DTypeLike, stacked: bool = False) -> Array:
    """Return the gradient of `multiply_weights` with respect to its weights, as `dtype`.

    Args:
        x: the input, (..., C).
        dy: the cotangent of the output, (..., O).
        dtype: the dtype of the result.
        stacked: whether the first axis of `x` and `dy` indexes a stack of matrices.
    """
    stack_subscript = "p" if stacked else ""
    x, dy = (_collapse_axes(array, len(stack_subscript), array.ndim - 1) for array in (x, dy))
    if use_cpu_kernels() and x.ndim == 2 and len(x) > 4 * _MAX_CHUNK_ROWS:
        return _compute_chunked_weight_gradient(x, dy, dtype)
    leading_subscripts = stack_subscript + "hwntuv"[: x.ndim - len(stack_subscript) - 1]
    return einsum(f"{leading_subscripts}c,{leading_subscripts}o->{stack_subscript}co", x, dy, dtype)


def _compute_chunked_weight_gradient(x: Array, dy: Array, dtype: DTypeLike) -> Array:
    """Return `x.T @ dy` as a sum over chunks of rows.

    XLA reads the left operand column by column, so that operand is the narrower one, in cache-sized chunks.
    """
    row_count = len(x)
    candidate_sizes = range(_MAX_CHUNK_ROWS, _MAX_CHUNK_ROWS // 8, -1)
    chunk_size = next((size for size in candidate_sizes if row_count % size == 0), row_count)
    left, right = sorted((x, dy), key=jnp.size)
    left_chunks = left.reshape(-1, chunk_size, left.shape[1])
    right_chunks = right.reshape(-1, chunk_size, right.shape[1])
    gradient = einsum("rnc,rno->rco", left_chunks, right_chunks, jnp.float32).sum(0).astype(dtype)
    return gradient if left is x else gradient.T


def transform_first_axis(matrix: ArrayLike, x: Array, dtype: DTypeLike | None = None) -> Array:
    """Apply a constant (I, J) `matrix` to (J, ...) `x`. The result has `dtype`, by default that of `x`."""
    y = einsum("ij,j...->i...", jnp.asarray(matrix, x.dtype), _collapse_axes(x, 1, x.ndim), dtype or x.dtype)
    return y.reshape(-1, *x.shape[1:])


@jax.custom_vjp
def matmul(x: Array, kernel: Array) -> Array:
    """Return `x @ kernel` in the dtype of `x`. The gradient of `kernel` has the dtype of `kernel`."""
    return _matmul_fwd(x, kernel)[0]


def _matmul_fwd(x: Array, kernel: Array) -> tuple[Array, tuple[Array, Array]]:
    return multiply_weights(x, kernel.astype(x.dtype)), (x, kernel)


def _matmul_bwd(residuals: tuple[Array, Array], dy: Array) -> tuple[Array, Array]:
    x, kernel = residuals
    dx = multiply_weights(dy, kernel.astype(x.dtype), transposed=True)
    return dx, compute_weight_gradient(x, dy, kernel.dtype)


matmul.defvjp(_matmul_fwd, _matmul_bwd)
