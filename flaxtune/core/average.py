"""An exponential moving average (EMA) of the trainable weights."""

from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from flaxtune.core.checks import check_group_names, check_label_fn, check_number, check_params_provided
from flaxtune.core.labels import LabelFn, preserve_variable_types
from flaxtune.core.members import label_tree, own_slices, with_slices
from flaxtune.core.paths import PyTree, find_nodes_of_type
from flaxtune.core.precision import cast_like, check_trainable_dtypes, upcast_half
from flaxtune.errors import InputError


class AverageState(NamedTuple):
    """The state of `weight_average`."""

    groups: dict[str, optax.EmptyState]  # stores only the group names, which `carry_state` compares
    steps: jax.Array
    average: PyTree  # covers only the averaged groups, in at least float32


class WeightAverage(optax.GradientTransformation):
    """The transformation that `weight_average` returns, with a method to read the averaged weights."""

    labels: LabelFn
    groups: Collection[str]

    def read(self, state: PyTree, params: PyTree) -> PyTree:
        """Return `params` with each averaged group replaced by its moving average.

        Args:
            state: any pytree that contains this transformation's state, such as that of `optax.chain`.
            params: the current parameters, which supply the other groups and the dtypes.
        """
        states = find_nodes_of_type(state, AverageState)
        if len(states) != 1:
            raise InputError(
                f"`state` must contain exactly one state of flaxtune.weight_average, not {len(states)}."
            )
        param_labels = label_tree(self.labels, params)
        selected_params = jax.tree.leaves(own_slices(params, param_labels, self.groups))
        averaged_params = cast_like(jax.tree.leaves(states[0].average), selected_params)
        return with_slices(params, averaged_params, param_labels, self.groups)


def weight_average(decay: float, labels: LabelFn, groups: Collection[str]) -> WeightAverage:
    """Track an exponential moving average (EMA) of the weights after each step. Chain it after the optimizer.

    The average equals that of `optax.ema` with `debias=True`. `carry_state` preserves it across phases.

    Args:
        decay: the EMA decay, in [0, 1).
        labels: a label function.
        groups: the groups to average, typically all that are trainable in any phase. Other groups have no
            state and add no computation.

    Returns:
        A transformation that leaves updates unchanged. `read(state, params)` returns the averaged weights.

    >>> import flaxtune as ft
    >>> average = weight_average(0.5, ft.by_depth(["body", "head"]), ["head"])
    >>> params = {"body": 1.0, "head": 0.0}
    >>> updates = {"body": 0.0, "head": 3.0}
    >>> state = average.init(params)
    >>> for _ in range(2):
    ...     _, state = average.update(updates, state, params)
    ...     params = optax.apply_updates(params, updates)
    >>> jax.tree.map(float, average.read(state, params))
    {'body': 1.0, 'head': 5.0}
    """
    decay = check_number("decay", decay, below=1)
    labels = preserve_variable_types(check_label_fn(labels))
    groups = check_group_names("groups", groups)

    def init_fn(params: PyTree) -> AverageState:
        selected_params = own_slices(params, label_tree(labels, params, groups), groups)
        check_trainable_dtypes(selected_params)
        # Copy, because the caller may donate the parameters' buffers.
        average = jax.tree.map(lambda leaf: jnp.copy(upcast_half(leaf)), selected_params)
        return AverageState(dict.fromkeys(groups, optax.EmptyState()), jnp.zeros((), jnp.int32), average)

    def update_fn(updates: PyTree, state: Any, params: PyTree = None) -> tuple[PyTree, AverageState]:
        check_params_provided("weight_average", params)
        param_labels = label_tree(labels, params)
        selected_params = jax.tree.map(upcast_half, own_slices(params, param_labels, groups))
        selected_updates = jax.tree.map(upcast_half, own_slices(updates, param_labels, groups))
        step_count = jnp.asarray(optax.safe_increment(state.steps))
        step_size = optax.tree.bias_correction(jnp.asarray(1 - decay), decay, step_count)
        new_params = optax.apply_updates(selected_params, selected_updates)
        # Unlike the weighted sum in optax.ema, this form is exact for a weight that has not changed yet.
        average = jax.tree.map(lambda old, new: old + step_size * (new - old), state.average, new_params)
        return updates, AverageState(state.groups, step_count, cast_like(average, state.average))

    tx = WeightAverage(init_fn, update_fn)  # type: ignore[arg-type]
    tx.labels = labels
    tx.groups = groups
    return tx
