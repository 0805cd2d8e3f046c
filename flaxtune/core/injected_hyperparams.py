"""Support for `optax.inject_hyperparams`, whose state would otherwise keep the initial learning rate."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from flaxtune.core.paths import PyTree, find_nodes_of_type


def has_injected_hyperparams(state: PyTree) -> bool:
    """Return whether `state` contains a state of `optax.inject_hyperparams`."""
    return bool(find_nodes_of_type(state, optax.InjectStatefulHyperparamsState))


def update_injected_learning_rate(
    state: PyTree, init_state: Callable[[Any], PyTree], previous_learning_rate: Any, learning_rate: Any
) -> PyTree:
    """Return `state` with the hyperparameters that depend on the learning rate updated, if it has changed.

    Comparing the initial states at both learning rates finds those hyperparameters under any name. A value
    that the user has written into the state is preserved until the learning rate changes.

    Args:
        state: the optimizer state.
        init_state: a function from a learning rate to the optimizer's initial state.
        previous_learning_rate: the learning rate of the previous step.
        learning_rate: the learning rate of this step.
    """
    has_changed = jnp.asarray(previous_learning_rate, jnp.float32) != jnp.asarray(learning_rate, jnp.float32)

    def select_value(stored: jax.Array, previous: jax.Array, current: jax.Array) -> jax.Array:
        return jnp.where(has_changed & (previous != current), current, stored)

    return _map_hyperparams(
        select_value, state, init_state(previous_learning_rate), init_state(learning_rate)
    )


def replace_hyperparams(state: PyTree, source_state: PyTree) -> PyTree:
    """Return `state` with the injected hyperparameters of `source_state`."""
    return _map_hyperparams(lambda _, value: value, state, source_state)


def _map_hyperparams(function: Callable[..., Any], state: PyTree, *other_states: PyTree) -> PyTree:
    """Apply `function` as `jax.tree.map` does, but only to injected hyperparameters, at any nesting depth."""

    def map_node(node: Any, *other_nodes: Any) -> Any:
        if not _is_injected_state(node):
            return node
        other_hyperparams = [other.hyperparams for other in other_nodes]
        other_inner_states = [other.inner_state for other in other_nodes]
        return node._replace(
            hyperparams=jax.tree.map(function, node.hyperparams, *other_hyperparams),
            inner_state=_map_hyperparams(function, node.inner_state, *other_inner_states),
        )

    return jax.tree.map(map_node, state, *other_states, is_leaf=_is_injected_state)


def _is_injected_state(node: Any) -> bool:
    return isinstance(node, optax.InjectStatefulHyperparamsState)
