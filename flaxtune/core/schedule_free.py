"""Evaluation parameters for schedule-free optimizers."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from flaxtune.core.paths import PyTree, find_nodes_of_type, flatten_with_keys, unbox
from flaxtune.core.precision import upcast_half
from flaxtune.core.stack import StackState
from flaxtune.core.state import find_grouped_states
from flaxtune.errors import InputError


def schedule_free_eval_params(state: PyTree, params: PyTree) -> PyTree:
    """Apply `optax.contrib.schedule_free_eval_params` to each trainable group.

    Args:
        state: any pytree that contains the state of `optimizer` or `scheduled`.
        params: the current parameters.

    Returns:
        The parameters to use for evaluation. Frozen parameters are unchanged.

    >>> import flaxtune as ft
    >>> params = {"body": jnp.ones(()), "head": jnp.ones(())}
    >>> tx = ft.optimizer(optax.contrib.schedule_free_sgd, ft.by_depth(["body", "head"]), {"head": 0.1})
    >>> jax.tree.map(float, schedule_free_eval_params(tx.init(params), params))
    {'body': 1.0, 'head': 1.0}
    """
    state_pairs = [
        (masked_state.inner_state, schedule_free_state)
        for grouped_state in find_grouped_states(state, "state")
        for masked_state in grouped_state.inner.inner_states.values()
        for schedule_free_state in find_nodes_of_type(masked_state, optax.contrib.ScheduleFreeState)
    ]
    if not state_pairs:
        raise InputError("No group in `state` has a schedule-free optimizer. Evaluate params directly.")
    paths, nodes, treedef = flatten_with_keys(params)
    nodes_by_path = dict(zip(paths, nodes, strict=True))
    for group_state, schedule_free_state in state_pairs:
        z_paths, z_leaves, _ = flatten_with_keys(schedule_free_state.z)
        for keys, z in zip(z_paths, z_leaves, strict=True):
            node = nodes_by_path[keys]
            leaf_state = schedule_free_state._replace(b1=unbox(schedule_free_state.b1), z=unbox(z))
            value = _compute_eval_leaf(jnp.asarray(unbox(node)), leaf_state, group_state)
            nodes_by_path[keys] = jax.tree.unflatten(jax.tree.structure(node), [value])
    return treedef.unflatten(nodes_by_path.values())


def _compute_eval_leaf(leaf: jax.Array, leaf_state: Any, group_state: Any) -> jax.Array:
    """Return the evaluation value of `leaf`. In a stack, only the layers with optimizer state change."""
    if not isinstance(group_state, StackState):
        return _compute_eval_tensor(leaf, leaf_state)
    layer_indices = unbox(group_state.layers)
    index = (*[slice(None)] * (layer_indices.ndim - 1), layer_indices.ravel())
    return leaf.at[index].set(_compute_eval_tensor(leaf[index], leaf_state._replace(b1=leaf_state.b1[0])))


def _compute_eval_tensor(tensor: jax.Array, leaf_state: Any) -> jax.Array:
    value = jnp.asarray(
        optax.contrib.schedule_free_eval_params(leaf_state, upcast_half(tensor)), tensor.dtype
    )
    # Rounding error would otherwise change a group that is currently frozen.
    return jnp.where(leaf_state.z == tensor, tensor, value)
