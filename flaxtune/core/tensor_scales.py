"""Tensor scales: multipliers that make each tensor's learning rate proportional to its RMS."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax

from flaxtune.core.checks import check_params_provided
from flaxtune.core.decay import is_weight_matrix
from flaxtune.core.paths import PyTree, flatten_with_keys

MIN_SCALE = 0.01  # so that a zero-initialized tensor, such as a new bias, still gets updates


def compute_tensor_scale(tensor: jax.Array, is_matrix: bool = False) -> jax.Array:
    """Return the multiplier of a tensor's learning rate: its root mean square, and at least `MIN_SCALE`.

    A zero-initialized weight matrix, such as LoRA's B, must grow to a typical magnitude. It gets the scale of
    LeCun initialization, `1 / sqrt(fan_in)`, where `fan_in` is its number of rows.

    >>> float(compute_tensor_scale(jnp.array([3.0, -3.0])))
    3.0
    >>> float(compute_tensor_scale(jnp.zeros((4, 9)), is_matrix=True))
    0.5
    """
    rms = jnp.sqrt(jnp.mean(jnp.square(jnp.abs(tensor).astype(jnp.float32))))
    scale = jnp.maximum(rms, MIN_SCALE)
    # Class tokens and position embeddings have a batch axis of size 1, and act like biases.
    if not is_matrix or (tensor.ndim > 2 and len(tensor) == 1):
        return scale
    fan_in = max(tensor.shape[-2], 1)
    return jnp.where(rms == 0, max(fan_in**-0.5, MIN_SCALE), scale)


def compute_scales(params: PyTree, axis: int | None = None) -> list[jax.Array]:
    """Return the scale of each leaf, or with a layer `axis`, a vector of the scales of its slices."""
    return _compute_scales_jit(jax.tree.leaves(params), _flag_weight_matrices(params, axis), axis)


def refresh_scales_where(
    should_refresh: Any, scales: list[jax.Array], params: PyTree, axis: int | None = None
) -> list[jax.Array]:
    """Return the current scales of `params` where `should_refresh` is true, and `scales` elsewhere."""
    if should_refresh is False:
        return scales
    check_params_provided("A relative learning rate", params)
    matrix_flags = _flag_weight_matrices(params, axis)
    return _refresh_scales_jit(should_refresh, scales, jax.tree.leaves(params), matrix_flags, axis)


def _flag_weight_matrices(params: PyTree, axis: int | None) -> tuple[bool, ...]:
    paths, nodes, _ = flatten_with_keys(params)
    return tuple(
        is_weight_matrix(keys, jnp.ndim(leaf) - (axis is not None))
        for keys, node in zip(paths, nodes, strict=True)
        for leaf in jax.tree.leaves(node)
    )


# Without jit, an eager `init` would compile five operations for each distinct shape.
@functools.partial(jax.jit, static_argnums=(1, 2))
def _compute_scales_jit(
    tensors: list[jax.Array], matrix_flags: tuple[bool, ...], axis: int | None
) -> list[jax.Array]:
    def compute_layer_scales(tensors: list[jax.Array]) -> list[jax.Array]:
        return list(map(compute_tensor_scale, tensors, matrix_flags))

    return compute_layer_scales(tensors) if axis is None else jax.vmap(compute_layer_scales, axis)(tensors)


@functools.partial(jax.jit, static_argnums=(3, 4))
def _refresh_scales_jit(
    should_refresh: jax.Array,
    scales: list[jax.Array],
    tensors: list[jax.Array],
    matrix_flags: tuple[bool, ...],
    axis: int | None,
) -> list[jax.Array]:
    def recompute_scales() -> list[jax.Array]:
        return optax.tree.where(should_refresh, _compute_scales_jit(tensors, matrix_flags, axis), scales)

    return jax.lax.cond(jnp.any(should_refresh), recompute_scales, lambda: scales)
