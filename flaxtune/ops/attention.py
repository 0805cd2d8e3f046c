"""Multi-head self-attention."""

import jax
import jax.numpy as jnp
from jax import Array

from flaxtune.ops.backend import has_fused_attention, use_deterministic_ops
from flaxtune.ops.matmul import einsum

_MASK_BIAS = -1e30  # finite, so that a sequence of only padding gives no NaN
_CUDNN_HEAD_WIDTHS = range(8, 129, 8)


def attention(qkv: Array, head_count: int, mask: Array | None = None) -> Array:
    """Return the scaled dot-product self-attention of `qkv`, with shape (batch, tokens, width).

    Args:
        qkv: the concatenated queries, keys and values, (batch, tokens, 3 * width).
        head_count: the number of attention heads.
        mask: (batch, tokens), true for a real token and false for padding.
    """
    batch_size, token_count, qkv_width = qkv.shape
    width = qkv_width // 3
    head_width = width // head_count
    heads_shape = (batch_size, token_count, head_count, head_width)
    query, key, value = (projection.reshape(heads_shape) for projection in jnp.split(qkv, 3, axis=2))
    is_fusable = qkv.dtype == jnp.bfloat16 and mask is None and head_width in _CUDNN_HEAD_WIDTHS
    if not (is_fusable and has_fused_attention()):
        output = _unfused_attention(query, key, value, mask)
    elif use_deterministic_ops.value:
        output = _deterministic_cudnn_attention(query, key, value)
    else:
        output = _cudnn_attention(query, key, value)
    return output.reshape(batch_size, token_count, width)


def _unfused_attention(query: Array, key: Array, value: Array, mask: Array | None = None) -> Array:
    """Compute attention on (batch, tokens, heads, head_width) arrays, with the softmax in float32."""
    query = query * query.shape[-1] ** -0.5
    query, key, value = (array.swapaxes(1, 2) for array in (query, key, value))
    scores = einsum("nhqd,nhkd->nhqk", query, key, jnp.float32)
    if mask is not None:
        scores += jnp.where(mask, 0, _MASK_BIAS)[:, None, None]
    weights = _softmax(scores).astype(value.dtype)
    return einsum("nhqk,nhkd->nhqd", weights, value, value.dtype).swapaxes(1, 2)


def _cudnn_attention(query: Array, key: Array, value: Array) -> Array:
    """Compute attention with cuDNN's fused kernel."""
    batch_size, token_count = query.shape[:2]
    if token_count % 2 == 0:
        return jax.nn.dot_product_attention(query, key, value, implementation="cudnn")
    # cuDNN's gradient requires an even sequence length, so append one masked token.
    query, key, value = (jnp.pad(array, [(0, 0), (0, 1), (0, 0), (0, 0)]) for array in (query, key, value))
    lengths = jnp.full(batch_size, token_count, jnp.int32)
    output = jax.nn.dot_product_attention(
        query, key, value, key_value_seq_lengths=lengths, implementation="cudnn"
    )
    return output[:, :token_count]


@jax.custom_vjp
def _deterministic_cudnn_attention(query: Array, key: Array, value: Array) -> Array:
    """Compute attention with cuDNN, and its gradient without: cuDNN's fails in deterministic mode.

    The backward pass recomputes the scores, so they are not stored.
    """
    return _cudnn_attention(query, key, value)


def _deterministic_cudnn_attention_fwd(
    query: Array, key: Array, value: Array
) -> tuple[Array, tuple[Array, Array, Array]]:
    return _cudnn_attention(query, key, value), (query, key, value)


def _deterministic_cudnn_attention_bwd(
    residuals: tuple[Array, Array, Array], dy: Array
) -> tuple[Array, Array, Array]:
    _, vjp_fn = jax.vjp(_unfused_attention, *residuals)
    return vjp_fn(dy)


_deterministic_cudnn_attention.defvjp(_deterministic_cudnn_attention_fwd, _deterministic_cudnn_attention_bwd)


@jax.custom_jvp
def _softmax(scores: Array) -> Array:
    """Return the softmax over the last axis.

    Its derivative needs only the output, which halves the largest residuals of a training step.
    """
    exponentials = jnp.exp(scores - scores.max(-1, keepdims=True))
    return exponentials * (1 / exponentials.sum(-1, keepdims=True))


@_softmax.defjvp
def _softmax_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    probabilities = _softmax(*primals)
    (tangent,) = tangents
    return probabilities, probabilities * (tangent - (probabilities * tangent).sum(-1, keepdims=True))
