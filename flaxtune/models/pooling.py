"""The Pooling, Dense and Normalize modules of sentence-transformers, which compute a sentence embedding."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from flaxtune.models.layers import create_zeros_param, gelu
from flaxtune.ops.matmul import matmul

# Each pooling mode, and the flag that selects it in the older config layout, in concatenation order.
POOLING_FLAGS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
# The activations of a Dense module, by their class names in torch.nn.
ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "Identity": lambda x: x,
    "Tanh": jnp.tanh,
    "ReLU": jax.nn.relu,
    "GELU": gelu,
    "SiLU": jax.nn.silu,
    "Sigmoid": jax.nn.sigmoid,
}


@dataclasses.dataclass(frozen=True)
class ProjectionSpec:
    """The config of one Dense module. `normalize_input` is set if a Normalize module precedes it."""

    in_features: int
    out_features: int
    bias: bool = True
    activation: str = "Identity"
    use_residual: bool = False
    normalize_input: bool = False


class _Linear(nnx.Module):
    def __init__(self, spec: ProjectionSpec, *, use_bias: bool) -> None:
        self.kernel = create_zeros_param(spec.in_features, spec.out_features)
        self.bias = create_zeros_param(spec.out_features) if use_bias else None

    def __call__(self, x: Array) -> Array:
        product = matmul(x, self.kernel[...])
        return product if self.bias is None else product + self.bias[...]


class Projection(nnx.Module):
    """A Dense module. Its attributes have the names of the tensors in that module's weights file."""

    def __init__(self, spec: ProjectionSpec) -> None:
        self.spec = spec
        self.linear = _Linear(spec, use_bias=spec.bias)
        has_residual_weights = spec.use_residual and spec.in_features != spec.out_features
        self.residual = _Linear(spec, use_bias=False) if has_residual_weights else None

    def __call__(self, x: Array) -> Array:
        if self.spec.normalize_input:
            x = normalize_rows(x)
        output = ACTIVATIONS[self.spec.activation](self.linear(x))
        if not self.spec.use_residual:
            return output
        return output + (x if self.residual is None else self.residual(x))


def normalize_rows(x: Array) -> Array:
    """Scale each row to unit L2 norm."""
    return x * jax.lax.rsqrt((x * x).sum(1, keepdims=True) + 1e-24)


def average_tokens(values: Array, weights: Array) -> Array:
    """Return the float32 mean of (batch, tokens, width) `values`, weighted by (batch, tokens) `weights`."""
    weights = weights.astype(jnp.float32)[:, :, None]
    return (values * weights).sum(1) / jnp.maximum(weights.sum(1), 1)


def pool_tokens(values: Array, mask: Array, mode: str, prompt_length: int) -> Array:
    """Return the float32 (batch, width) pooling of right-padded token embeddings.

    Args:
        values: (batch, tokens, width).
        mask: (batch, tokens), true for a real token and false for padding.
        mode: a key of `POOLING_FLAGS`.
        prompt_length: the number of leading tokens to exclude.
    """
    if mode == "cls" and not prompt_length:
        return values[:, 0].astype(jnp.float32)
    positions = jnp.arange(mask.shape[1])
    pooling_mask = mask & (positions >= prompt_length) if prompt_length else mask
    match mode:
        case "mean":
            return average_tokens(values, pooling_mask)
        case "cls":
            return average_tokens(values, pooling_mask & (positions == prompt_length))
        case "lasttoken":
            return average_tokens(values, positions == mask.astype(jnp.int32).sum(1, keepdims=True) - 1)
        case "weightedmean":
            return average_tokens(values, pooling_mask.astype(jnp.int32) * (positions + 1))
        case "max":
            return jnp.where(pooling_mask[:, :, None], values.astype(jnp.float32), -1e9).max(1)
        case "mean_sqrt_len_tokens":
            token_counts = pooling_mask.astype(jnp.float32).sum(1, keepdims=True)
            return average_tokens(values, pooling_mask) * jnp.sqrt(token_counts)
    raise ValueError(f"Unknown pooling mode {mode!r}.")
