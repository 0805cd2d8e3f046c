"""The gradient transformation of stacked layers: a group's transformation, vmapped over trainable layers."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import NamedSharding

from flaxtune.core.group_transform import (
    GroupStepConfig,
    OptimizerFactory,
    create_group_transform,
    select_tree,
)
from flaxtune.core.paths import PyTree
from flaxtune.core.slices import get_state_layer_axis, pad_layers, take_layers
from flaxtune.core.tensor_scales import compute_scales, refresh_scales_where
from flaxtune.errors import InputError

ZERO_UPDATE = -0.0  # adding +0.0 would turn a weight of -0.0 into +0.0


class StackState(NamedTuple):
    """The optimizer state of a stack. Each array has one slice for each trainable layer."""

    layers: jax.Array  # the layer indices, with leading unit axes so that `ndim - 1` is the layer axis
    scales: list[jax.Array] | None  # the scale of each slice of each leaf, if learning rates are relative
    inner: optax.OptState


def create_stack_transform(
    factory: OptimizerFactory, config: GroupStepConfig, layer_indices: tuple[int, ...], axis: int
) -> optax.GradientTransformationExtraArgs:
    """Return a transformation that updates each trainable layer as a separate group.

    Args:
        factory: a function from a learning rate to an optimizer.
        config: the configuration at this step, with one entry per trainable layer in each array.
        layer_indices: the trainable layers, in increasing order. The other layers get zero updates.
        axis: the layer axis of every leaf.
    """

    def take_trainable_layers(tree: PyTree) -> PyTree:
        return jax.tree.map(lambda leaf: take_layers(leaf, layer_indices, axis), tree)

    def pad_updates(grad: jax.Array, updates: jax.Array) -> jax.Array:
        return pad_layers(updates, layer_indices, grad.shape[axis], axis, ZERO_UPDATE)

    def init_layer(config: GroupStepConfig, params: PyTree) -> PyTree:
        return create_group_transform(factory, config, None).init(params)

    def init_fn(params: PyTree) -> StackState:
        _check_layer_axis_sliceable(params, axis)
        params = take_trainable_layers(params)
        scales = None if config.is_relative is False else compute_scales(params, axis)
        inner_state = _init_sharded(params, functools.partial(_vmap_layers, init_layer, axis, config))
        return StackState(jnp.array(layer_indices, jnp.int32, ndmin=axis + 1), scales, inner_state)

    def update_fn(
        grads: PyTree, state: StackState, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, Any]:
        def update_layer(
            config: GroupStepConfig, scales: Any, grads: PyTree, state: PyTree, params: PyTree
        ) -> tuple[PyTree, PyTree]:
            grads = select_tree(config.is_trainable, grads, optax.tree.zeros_like(grads))
            tx = create_group_transform(factory, config, scales, reset_before_step=True)
            updates, new_state = tx.update(grads, state, params, **extra_args)
            zero_updates = optax.tree.full_like(updates, ZERO_UPDATE)
            return select_tree(config.is_trainable, updates, zero_updates), new_state

        params = take_trainable_layers(params)
        scales = state.scales
        if scales is not None:
            scales = refresh_scales_where(config.refresh_scales, scales, params, axis)
        trainable_grads = take_trainable_layers(grads)
        updates, inner_state = _vmap_layers(
            update_layer, axis, config, scales, trainable_grads, state.inner, params
        )
        return jax.tree.map(pad_updates, grads, updates), StackState(state.layers, scales, inner_state)

    return optax.GradientTransformationExtraArgs(init_fn, update_fn)  # type: ignore[arg-type]


def _vmap_layers(function: Callable[..., PyTree], axis: int, *trees: PyTree) -> PyTree:
    """Map `function` over the layer axis of the arrays in `trees`. Python bools stay static."""
    leaves, treedef = jax.tree.flatten(trees)
    arrays = {
        index: jnp.moveaxis(leaf, get_state_layer_axis(leaf, axis), 0)
        for index, leaf in enumerate(leaves)
        if not isinstance(leaf, bool)
    }

    def apply_to_layer(slices: dict[int, jax.Array]) -> PyTree:
        layer_leaves = [slices.get(index, leaf) for index, leaf in enumerate(leaves)]
        return function(*jax.tree.unflatten(treedef, layer_leaves))

    outputs = jax.vmap(apply_to_layer)(arrays)
    return jax.tree.map(lambda leaf: jnp.moveaxis(leaf, 0, get_state_layer_axis(leaf, axis)), outputs)


def _init_sharded(params: PyTree, init_fn: Callable[[PyTree], PyTree]) -> PyTree:
    """Return `init_fn(params)` with each moment sharded like its parameter, which vmap alone does not do."""
    sharded_params = {
        path: leaf
        for path, leaf in jax.tree.leaves_with_path(params)
        if not isinstance(leaf, jax.core.Tracer)
        and isinstance(getattr(leaf, "sharding", None), NamedSharding)
    }
    if not sharded_params:
        return init_fn(params)

    def find_sharding(state_path: Any, moment: Any) -> NamedSharding | None:
        # A moment's path in the state ends with the path of its parameter.
        suffixes = (state_path[start:] for start in range(len(state_path) + 1))
        candidates = (sharded_params[suffix] for suffix in suffixes if suffix in sharded_params)
        return next((param.sharding for param in candidates if param.shape == moment.shape), None)

    moments, treedef = jax.tree.flatten_with_path(jax.eval_shape(init_fn, params))
    shardings = [find_sharding(path, moment) for path, moment in moments]
    leaves = jax.jit(lambda params: jax.tree.leaves(init_fn(params)), out_shardings=shardings)(params)
    return jax.tree.unflatten(treedef, leaves)


def _check_layer_axis_sliceable(params: PyTree, axis: int) -> None:
    for leaf in jax.tree.leaves(params):
        if not isinstance(leaf, np.ndarray) and any(jax.typeof(leaf).sharding.spec[axis : axis + 1]):
            raise InputError(
                f"The layer axis (axis={axis}) is sharded over an explicit mesh axis, and cannot be sliced. "
                "Shard another axis, or create the mesh with axis_types=(jax.sharding.AxisType.Auto, ...)."
            )
