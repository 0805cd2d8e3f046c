"""Keeping the statistics of frozen layers fixed, whatever a module does with its mode flag."""

import functools
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from flaxtune.core.members import has_any_group
from flaxtune.core.paths import Keys, PyTree, get_path_keys
from flaxtune.core.slices import Label, StackedLabel
from flaxtune.execution.staged_model import StagedModel


def restore_frozen_stats(
    model: StagedModel, groups: Collection[str], batch_norm: str, old_stats: PyTree, new_stats: PyTree
) -> PyTree:
    """Return `new_stats`, with the values of `old_stats` for each frozen layer and each frozen slice."""
    new_by_path = _index_by_path(new_stats)

    def select_value(key_path: jax.tree_util.KeyPath, old: jax.Array) -> jax.Array:
        path = get_path_keys(key_path)
        mask = _get_update_mask(model, groups, batch_norm, path, old.shape)
        if mask.all():
            return new_by_path[path]
        return jnp.where(mask, new_by_path[path], old) if mask.any() else old

    return jax.tree.map_with_path(select_value, old_stats)


def force_running_averages(
    module: nnx.Module, model: StagedModel, groups: Collection[str], batch_norm: str
) -> None:
    """Make the frozen BatchNorm layers of `module` ignore a `use_running_average=False` in the call.

    A layer that uses batch statistics in evaluation mode too is not changed, so that both modes agree.
    """
    if model.sample_inputs is None:
        return
    frozen_layers = {
        path[:-1]
        for path, value in _index_by_path(model.initial_weights.stats).items()
        if not _get_update_mask(model, groups, batch_norm, path, value.shape).any()
    }
    if not frozen_layers:
        return
    frozen_layers -= _find_layers_updated_in_evaluation(model)
    for path, submodule in nnx.iter_modules(module):
        if isinstance(submodule, nnx.BatchNorm) and path in frozen_layers:
            object.__setattr__(submodule, "__class__", _subclass_batch_norm(type(submodule)))
        elif isinstance(submodule, nnx.bridge.ToNNX):
            inner_paths = frozenset(
                layer[len(path) :] for layer in frozen_layers if layer[: len(path)] == path
            )
            object.__setattr__(submodule, "__class__", _subclass_bridge(type(submodule), inner_paths))


def _index_by_path(tree: PyTree) -> dict[Keys, Any]:
    return {get_path_keys(key_path): leaf for key_path, leaf in jax.tree.leaves_with_path(tree)}


def _get_update_mask(
    model: StagedModel, groups: Collection[str], batch_norm: str, path: Keys, shape: tuple[int, ...]
) -> np.ndarray:
    """Return a boolean array, broadcastable to `shape`, that is true where the variable may change."""
    if batch_norm == "adapt":
        return np.array(True)
    if batch_norm == "fixed" and path in model.batch_stat_paths:
        return np.array(False)
    masks = (_get_trainable_mask(label, groups, shape) for label in _get_enclosing_labels(model, path))
    return functools.reduce(np.logical_or, masks, np.array(False))


def _get_enclosing_labels(model: StagedModel, path: Keys) -> list[Label]:
    """Return the labels of the innermost module around `path` that has parameters."""
    node = model.label_tree
    for key in path[:-1]:
        if key not in node:
            break
        node = node[key]
    return jax.tree.leaves(node)


def _get_trainable_mask(label: Label, groups: Collection[str], shape: tuple[int, ...]) -> np.ndarray:
    if isinstance(label, StackedLabel) and shape[label.axis : label.axis + 1] == (len(label.groups),):
        mask = np.array([group in groups for group in label.groups])
        return mask.reshape(-1, *[1] * (len(shape) - label.axis - 1))
    return np.array(has_any_group(label, groups))


def _find_layers_updated_in_evaluation(model: StagedModel) -> set[Keys]:
    def get_stats(weights: Any, inputs: PyTree) -> PyTree:
        module = model.create_module(weights)
        module(inputs)
        return nnx.to_pure_dict(nnx.state(module, nnx.Not((nnx.Param, nnx.RngState))))

    jaxpr, stats = jax.make_jaxpr(get_stats, return_shape=True)(model.initial_weights, model.sample_inputs)
    input_ids = set(map(id, jaxpr.invars))
    outputs = zip(_index_by_path(stats), jaxpr.outvars, strict=True)
    return {path[:-1] for path, variable in outputs if id(variable) not in input_ids}


# The classes are cached because a compiled step is looked up by its graph definition.
@functools.cache
def _subclass_batch_norm(base: Any) -> type:
    def call_module(
        self: Any, x: jax.Array, use_running_average: bool | None = None, **kwargs: Any
    ) -> jax.Array:
        return base.__call__(self, x, use_running_average=True, **kwargs)

    return type(base)(base.__name__, (base,), {"__call__": call_module})


@functools.cache
def _subclass_bridge(base: Any, frozen_paths: frozenset[Keys]) -> type:
    from flax import linen

    def intercept_method(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        layer = context.module
        is_norm_call = isinstance(layer, linen.BatchNorm) and context.method_name == "__call__"
        if not is_norm_call or layer.path not in frozen_paths:
            return method(*args, **kwargs)
        # Linen rejects a flag that is given both to the constructor and in the call.
        object.__setattr__(layer, "use_running_average", None)
        return method(*args[:1], **kwargs | {"use_running_average": True})

    def call_module(self: Any, *args: Any, **kwargs: Any) -> Any:
        with linen.intercept_methods(intercept_method):
            return base.__call__(self, *args, **kwargs)

    return type(base)(base.__name__, (base,), {"__call__": call_module})
