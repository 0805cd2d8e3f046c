"""The implementation of `optimizer` and `scheduled`: an `optax.multi_transform` with one step counter."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from flaxtune.core.checks import check_label_fn, check_number
from flaxtune.core.group_transform import (
    GroupStepConfig,
    OptimizerFactory,
    Predicate,
    create_group_transform,
    select_tree,
)
from flaxtune.core.injected_hyperparams import has_injected_hyperparams
from flaxtune.core.labels import LabelFn, preserve_variable_types
from flaxtune.core.partition import LeafSet, Partition, create_partition
from flaxtune.core.paths import PyTree
from flaxtune.core.precision import cast_like, zero_untrainable_grads
from flaxtune.core.slices import take_layers
from flaxtune.core.stack import create_stack_transform
from flaxtune.core.state import GroupedState
from flaxtune.core.tensor_scales import compute_scales, refresh_scales_where
from flaxtune.errors import InputError

# Returns the config of one group, or one vectorized config for a tuple of groups. The vectorized form keeps
# the size of a stack's jaxpr independent of its number of layers.
GroupConfigFn = Callable[[str | tuple[str, ...]], GroupStepConfig]


def create_multi_group_transform(
    factory: OptimizerFactory,
    labels: LabelFn,
    trainable_groups: Collection[str],
    make_config_fn: Callable[[Any], GroupConfigFn],
    clip_norm: float | None,
) -> optax.GradientTransformationExtraArgs:
    """Return a transformation that runs a separate optimizer for each trainable group.

    Args:
        factory: a function from a learning rate to an optimizer.
        labels: a label function.
        trainable_groups: the groups that are trainable at any step. All others are always frozen.
        make_config_fn: a function from the step, which may be traced, to that step's `GroupConfigFn`.
        clip_norm: the maximum global norm of the trainable gradients, or None for no clipping.
    """
    if not callable(factory):
        raise InputError(
            "factory must be a function from a learning rate to an optimizer: "
            "pass optax.adamw or functools.partial(optax.adamw, ...), not optax.adamw(1e-3)."
        )
    check_label_fn(labels)
    if clip_norm is not None:
        check_number("clip_norm", clip_norm, positive=True)
    labels = preserve_variable_types(labels)

    def init_fn(params: PyTree) -> GroupedState:
        partition = create_partition(labels, params, trainable_groups)
        get_config = make_config_fn(0)
        configs = {leaf_set: get_config(leaf_set.groups) for leaf_set in partition.leaf_sets}
        scales = {
            leaf_set.name: compute_scales(partition.select_leaves(params, leaf_set))
            for leaf_set, config in configs.items()
            if leaf_set.axis is None and config.is_relative is not False
        }
        inner_state = _create_multi_transform(factory, partition, configs, scales).init(params)
        step = jnp.zeros((), jnp.int32)
        learning_rates = _gather_learning_rates(partition, trainable_groups, get_config)
        return GroupedState(step, learning_rates, scales, inner_state)

    def update_fn(
        grads: PyTree, state: GroupedState, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, GroupedState]:
        partition = create_partition(labels, grads if params is None else params, trainable_groups)
        get_config = make_config_fn(state.step)
        configs = {leaf_set: get_config(leaf_set.groups) for leaf_set in partition.leaf_sets}
        if has_injected_hyperparams(state.inner):
            configs = _add_previous_learning_rates(configs, partition, state, make_config_fn)
        grads = zero_untrainable_grads(grads, params)
        if clip_norm is not None:
            grads = _clip_by_trainable_norm(grads, partition, configs, clip_norm)
        scales = {
            leaf_set.name: _update_scales(config, state.scales[leaf_set.name], partition, params, leaf_set)
            for leaf_set, config in configs.items()
            if leaf_set.name in state.scales
        }
        tx = _create_multi_transform(factory, partition, configs, scales)
        updates, inner_state = tx.update(grads, state.inner, params, **extra_args)
        next_step = jnp.asarray(optax.safe_increment(state.step))
        next_learning_rates = _gather_learning_rates(partition, trainable_groups, make_config_fn(next_step))
        return updates, GroupedState(next_step, next_learning_rates, scales, inner_state)

    return optax.GradientTransformationExtraArgs(init_fn, update_fn)  # type: ignore[arg-type]


def _create_multi_transform(
    factory: OptimizerFactory,
    partition: Partition,
    configs: Mapping[LeafSet, GroupStepConfig],
    scales: Mapping[str, list[jax.Array]],
) -> optax.GradientTransformationExtraArgs:
    # Every group has an entry, even if its leaves are in a stack, because `current_rates` reads these keys.
    transforms = dict.fromkeys(partition.groups, optax.set_to_zero())
    for leaf_set, config in configs.items():
        if leaf_set.axis is None:
            tx = create_group_transform(factory, config, scales.get(leaf_set.name))
        else:
            tx = create_stack_transform(factory, config, leaf_set.layer_indices, leaf_set.axis)
        transforms[leaf_set.name] = tx
    return optax.multi_transform(transforms, lambda _: partition.name_tree)  # type: ignore[arg-type]


def _update_scales(
    config: GroupStepConfig, scales: list[jax.Array], partition: Partition, params: PyTree, leaf_set: LeafSet
) -> list[jax.Array]:
    may_refresh = config.refresh_scales is not False and params is not None
    selected_params = partition.select_leaves(params, leaf_set) if may_refresh else None
    return refresh_scales_where(config.refresh_scales, scales, selected_params)


def _gather_learning_rates(
    partition: Partition, trainable_groups: Collection[str], get_config: GroupConfigFn
) -> jax.Array:
    """Return the learning rate of each of `partition.groups`, with 0 for a frozen group."""
    groups = tuple(trainable_groups)
    learning_rates = jnp.append(get_config(groups).learning_rate if groups else jnp.zeros(0), 0.0)
    group_indices = {group: index for index, group in enumerate(groups)}
    frozen_index = len(groups)
    indices = np.array([group_indices.get(group, frozen_index) for group in partition.groups], int)
    return learning_rates[indices].astype(jnp.float32)


def _add_previous_learning_rates(
    configs: Mapping[LeafSet, GroupStepConfig],
    partition: Partition,
    state: GroupedState,
    make_config_fn: Callable[[Any], GroupConfigFn],
) -> dict[LeafSet, GroupStepConfig]:
    """Return `configs` with `previous_learning_rate` set.

    A training loop may rebuild the optimizer with other learning rates and reuse the state. That change is
    visible only in `state.rates`, so those are used wherever the schedule itself shows no change.
    """
    get_previous_config = make_config_fn(jnp.maximum(state.step - 1, 0))

    def get_previous_learning_rate(leaf_set: LeafSet, learning_rate: Any) -> jax.Array:
        scheduled_value = get_previous_config(leaf_set.groups).learning_rate
        has_changed = scheduled_value != learning_rate
        stored_value = state.rates[np.searchsorted(partition.groups, leaf_set.groups)]
        return jnp.where(has_changed, scheduled_value, stored_value)

    return {
        leaf_set: config._replace(
            previous_learning_rate=get_previous_learning_rate(leaf_set, config.learning_rate)
        )
        for leaf_set, config in configs.items()
    }


def _clip_by_trainable_norm(
    grads: PyTree, partition: Partition, configs: Mapping[LeafSet, GroupStepConfig], clip_norm: float
) -> PyTree:
    """Scale `grads` so that those trainable at this step have a global norm of at most `clip_norm`."""
    leaves, treedef = jax.tree.flatten(grads)
    named_leaves = list(zip(partition.leaf_names, leaves, strict=True))
    squared_norm = 0.0
    for leaf_set, config in configs.items():
        selected_leaves = [leaf for name, leaf in named_leaves if name == leaf_set.name]
        squared_norm += _compute_squared_norm(selected_leaves, leaf_set, config.is_trainable)
    multiplier = clip_norm / jnp.maximum(jnp.sqrt(squared_norm), clip_norm)
    trainable_names = {leaf_set.name for leaf_set in configs}
    clipped_leaves = [leaf * multiplier if name in trainable_names else leaf for name, leaf in named_leaves]
    return jax.tree.unflatten(treedef, cast_like(clipped_leaves, leaves))


def _compute_squared_norm(leaves: list[Any], leaf_set: LeafSet, is_trainable: Predicate) -> Any:
    # Squares can overflow in half precision.
    upcast_leaves = [jnp.asarray(leaf, jnp.result_type(leaf, jnp.float32)) for leaf in leaves]
    if leaf_set.axis is None:
        return select_tree(is_trainable, optax.tree.norm(upcast_leaves, squared=True), 0.0)
    slices = [take_layers(leaf, leaf_set.layer_indices, leaf_set.axis) for leaf in upcast_leaves]
    squared_norms = jax.vmap(lambda layer: optax.tree.norm(layer, squared=True), leaf_set.axis)(slices)
    return jnp.sum(select_tree(is_trainable, squared_norms, 0.0))
