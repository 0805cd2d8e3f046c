"""The optimizer state: reading its learning rates, and carrying it over from one phase to the next."""

import operator
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from flaxtune.core.average import AverageState
from flaxtune.core.injected_hyperparams import replace_hyperparams
from flaxtune.core.l2_sp import PretrainedState
from flaxtune.core.labels import LabelFn
from flaxtune.core.partition import create_partition
from flaxtune.core.paths import PyTree, find_nodes_of_type, flatten_with_keys, unbox
from flaxtune.core.slices import get_state_layer_axis
from flaxtune.core.stack import StackState
from flaxtune.errors import InputError


class _ScheduleFreeAttributeError(InputError, AttributeError):
    """An `InputError` that is also an `AttributeError`, so that `hasattr` and debuggers keep working."""


class GroupedState(NamedTuple):
    """The state of `optimizer` and `scheduled`."""

    step: jax.Array  # the step counter at which all learning rates are evaluated
    rates: jax.Array  # the learning rates of the next update, in the sorted order of the group names
    scales: dict[str, list[jax.Array]]  # the tensor scales of each group with a relative learning rate
    inner: optax.MultiTransformState  # one entry for each group, and one for each trainable stack

    @property
    def b1(self) -> Any:
        """Raise a helpful error in `optax.contrib.schedule_free_eval_params`, which reads `b1` first."""
        raise _ScheduleFreeAttributeError(
            "This state has one optimizer state per group, which optax.contrib.schedule_free_eval_params "
            "cannot read. Use flaxtune.schedule_free_eval_params(state, params)."
        )


def current_rates(state: PyTree) -> dict[str, jax.Array]:
    """Return the learning rate that each group's next update will use.

    Args:
        state: any pytree that contains the state of `optimizer` or `scheduled`. It may be traced.

    Returns:
        A dict from each group to its learning rate, which is 0 for a frozen group.

    >>> import flaxtune as ft
    >>> tx = ft.optimizer(optax.adam, ft.by_depth(["*"]), {"head": 0.5})
    >>> learning_rates = current_rates(tx.init({"body": 1.0, "head": 1.0}))
    >>> jax.tree.map(float, learning_rates)
    {'body': 0.0, 'head': 0.5}
    """
    learning_rates: dict[str, jax.Array] = {}
    for grouped_state in find_grouped_states(state, "state"):
        values = jnp.unstack(unbox(grouped_state.rates), axis=-1)
        learning_rates.update(zip(_list_groups(grouped_state), values, strict=True))
    return learning_rates


def get_largest_tensor_scales(
    state: GroupedState, labels: LabelFn, params: PyTree, groups: Collection[str]
) -> dict[str, float]:
    """Return the scale of the largest tensor in each of `groups`, whose learning rates must be relative."""
    partition = create_partition(labels, params, groups)
    scales = {}
    for leaf_set in partition.leaf_sets:
        largest_index = np.argmax([np.size(leaf) for leaf in partition.select_leaves(params, leaf_set)])
        if isinstance(leaf_set.groups, str):
            scales[leaf_set.groups] = float(state.scales[leaf_set.name][largest_index])
        else:
            (stack_state,) = find_nodes_of_type(state.inner.inner_states[leaf_set.name], StackState)
            layer_scales = np.ravel(stack_state.scales[largest_index]).tolist()
            scales.update(zip(leaf_set.groups, layer_scales, strict=True))
    return scales


def carry_state(old: PyTree | None, new: PyTree) -> PyTree:
    """Return the initial state `new`, with the optimizer state from `old` of each group that stays trainable.

    The step counter is reset, and so is the state of other transformations in an enclosing `optax.chain` or
    `optax.MultiSteps`, except for `l2_sp` and `weight_average`, which are carried over. Injected
    hyperparameters come from `new`.

    Args:
        old: the state at the end of the previous phase, or None before the first phase.
        new: the next phase's `tx.init(params)`.

    Returns:
        A state with the structure of `new`.

    >>> import flaxtune as ft
    >>> labels = ft.by_depth(["*"])
    >>> params = {"body": 1.0, "head": 1.0}
    >>> first_tx = ft.optimizer(optax.adam, labels, {"head": 0.1})
    >>> _, state = first_tx.update(params, first_tx.init(params))
    >>> second_tx = ft.optimizer(optax.adam, labels, {"body": 0.1, "head": 0.1})
    >>> state = carry_state(state, second_tx.init(params))
    >>> {group: int(optax.tree.get(state.inner.inner_states[group], "count")) for group in params}
    {'body': 0, 'head': 1}
    """
    new_count = len(find_grouped_states(new, "new"))
    if old is None:
        return new
    old_count = len(find_grouped_states(old, "old"))
    if old_count != new_count:
        raise InputError(f"`old` contains {old_count} flaxtune optimizer states, but `new` has {new_count}.")
    new = _carry_nodes(old, new, GroupedState, _carry_grouped_state)
    new = _carry_nodes(old, new, PretrainedState, _carry_entire_state)
    return _carry_nodes(old, new, AverageState, _carry_entire_state)


def find_grouped_states(tree: PyTree, argument_name: str) -> list[GroupedState]:
    """Return the states of `optimizer` and `scheduled` in `tree`. Raise `InputError` if there are none."""
    states = find_nodes_of_type(tree, GroupedState)
    if not states:
        raise InputError(
            f"`{argument_name}` contains no state of flaxtune.optimizer or flaxtune.scheduled. If it came "
            "from a checkpoint, restore it into the structure that tx.init(params) returns."
        )
    return states


def _list_groups(state: GroupedState) -> list[str]:
    inner_states = state.inner.inner_states
    return sorted(str(name) for name, inner_state in inner_states.items() if not _is_stack(inner_state))


def _is_stack(masked_state: Any) -> bool:
    return isinstance(getattr(masked_state, "inner_state", None), StackState)


def _carry_nodes(old: PyTree, new: PyTree, node_type: type, carry_fn: Callable[[Any, Any], Any]) -> PyTree:
    """Pair the `node_type` nodes of both trees in order, and replace each in `new` by `carry_fn`'s result."""
    old_nodes = find_nodes_of_type(old, node_type)

    def carry_node(node: Any) -> Any:
        return carry_fn(old_nodes.pop(0), node) if old_nodes and isinstance(node, node_type) else node

    return jax.tree.map(carry_node, new, is_leaf=lambda node: isinstance(node, node_type))


def _carry_entire_state(old: PyTree, new: PyTree) -> PyTree:
    if set(old.groups) != set(new.groups) or not _have_same_paths_and_shapes(old, new):
        raise InputError(
            "l2_sp and weight_average require the same groups in every phase, such as schedule.groups."
        )
    return _unflatten_like(old, new)


def _carry_grouped_state(old: GroupedState, new: GroupedState) -> GroupedState:
    scales = {
        name: _carry_group_state(name, old.scales.get(name), new_scales)
        for name, new_scales in new.scales.items()
    }
    inner_states = {}
    for name, new_state in new.inner.inner_states.items():
        carry_fn = _carry_stack_state if _is_stack(new_state) else _carry_group_state
        inner_states[name] = carry_fn(str(name), old.inner.inner_states.get(name), new_state)
    return new._replace(scales=scales, inner=optax.MultiTransformState(inner_states))


def _carry_group_state(name: str, old: PyTree, new: PyTree) -> PyTree:
    if not jax.tree.leaves(old) or not jax.tree.leaves(new):
        return new
    if not _have_same_paths_and_shapes(old, new):
        raise InputError(
            f"The state of group {name!r} cannot be carried over: its optimizer or its parameters "
            "differ between the phases. To reset every group, use tx.init(params) without carry_state."
        )
    return replace_hyperparams(_unflatten_like(old, new), new)


def _carry_stack_state(name: str, old: Any, new: Any) -> optax.MaskedState:
    """Copy the state of each layer that stays trainable to that layer's index in the new state."""
    if old is None:
        return new
    old_stack = old.inner_state
    new_stack = new.inner_state
    axis = unbox(new_stack.layers).ndim - 1
    is_same_layer = unbox(new_stack.layers).reshape(-1, 1) == unbox(old_stack.layers).reshape(1, -1)
    has_old_state = is_same_layer.any(axis=1)
    old_indices = is_same_layer.argmax(axis=1)

    def gather_layers(old_leaf: jax.Array) -> jax.Array:
        return jnp.take(old_leaf, old_indices, get_state_layer_axis(old_leaf, axis))

    def select_layers(old_leaf: jax.Array, new_leaf: jax.Array) -> jax.Array:
        trailing_axis_count = new_leaf.ndim - 1 - get_state_layer_axis(new_leaf, axis)
        result = jnp.where(has_old_state.reshape(-1, *[1] * trailing_axis_count), old_leaf, new_leaf)
        is_committed = not isinstance(result, jax.core.Tracer) and getattr(new_leaf, "committed", False)
        return jax.device_put(result, new_leaf.sharding) if is_committed else result

    def carry_layers(old_tree: PyTree, new_tree: PyTree) -> PyTree:
        gathered_tree = _carry_group_state(name, jax.tree.map(gather_layers, old_tree), new_tree)
        return jax.tree.map(select_layers, gathered_tree, new_tree)

    scales = carry_layers(old_stack.scales, new_stack.scales)
    inner_state = carry_layers(old_stack.inner, new_stack.inner)
    return optax.MaskedState(StackState(new_stack.layers, scales, inner_state))


def _have_same_paths_and_shapes(old: PyTree, new: PyTree) -> bool:
    old_leaves, old_treedef = jax.tree.flatten(old)
    new_leaves, new_treedef = jax.tree.flatten(new)
    # Equal treedefs imply equal paths, and are much faster to compare.
    if not operator.eq(old_treedef, new_treedef) and flatten_with_keys(old)[0] != flatten_with_keys(new)[0]:
        return False
    return list(map(_get_shape, old_leaves)) == list(map(_get_shape, new_leaves))


def _unflatten_like(tree: PyTree, reference: PyTree) -> PyTree:
    """Return the leaves of `tree` in the structure of `reference`."""
    return jax.tree.unflatten(jax.tree.structure(reference), jax.tree.leaves(tree))


def _get_shape(leaf: Any) -> tuple[int, ...]:
    return getattr(leaf, "shape", ())
