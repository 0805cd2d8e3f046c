"""Low-rank adapters (LoRA) for the linear layers of an NNX model, built on `nnx.LoRA` and `nnx.LoRAParam`.

An adapted layer's weights keep their paths. It gains `lora/lora_a` and `lora/lora_b`, as in `nnx.LoRALinear`.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from flaxtune.core.checks import check_count, check_number
from flaxtune.core.labels import LabelFn, Labels
from flaxtune.core.paths import PyTree, flatten_with_keys, format_path
from flaxtune.core.patterns import Stacked, compile_glob
from flaxtune.core.precision import has_trainable_dtype, upcast_half
from flaxtune.core.presets import ADAPTER_GROUP
from flaxtune.errors import InputError, format_close_matches
from flaxtune.models.layers import Dense
from flaxtune.ops.backend import full_precision

_LINEAR_CLASSES = (nnx.Linear, nnx.LinearGeneral, Dense)
_ADAPTER_GLOB = "**/lora_[ab]"


class _KernelShape(NamedTuple):
    """The shape of a kernel, viewed as one (in_features, out_features) matrix for each stacked layer.

    Attributes:
        stack_shape: the shape of the layer axes; empty unless the layer is stacked.
        layer_axis: the position of the layer axis in the kernel.
    """

    stack_shape: tuple[int, ...]
    layer_axis: int
    in_features: int
    out_features: int


class Adapter(nnx.LoRA):
    """An `nnx.LoRA` with a constant output scale, and with the layer axis of a stacked kernel."""

    def __init__(self, kernel_shape: _KernelShape, rank: int, scale: float, rngs: nnx.Rngs) -> None:
        stack_shape, layer_axis, in_features, out_features = kernel_shape

        def init_uniform(key: Array, shape: Any, dtype: Any = None) -> Array:
            bound = in_features**-0.5  # peft's initialization of A
            values = jax.random.uniform(key, (*stack_shape, *shape), dtype, -bound, bound)
            return jnp.moveaxis(values, 0, layer_axis)

        def init_zeros(key: Array, shape: Any, dtype: Any = None) -> Array:
            return jnp.moveaxis(jnp.zeros((*stack_shape, *shape), dtype), 0, layer_axis)

        super().__init__(
            in_features, rank, out_features, a_initializer=init_uniform, b_initializer=init_zeros, rngs=rngs
        )
        self.scale = scale
        self.axis = layer_axis

    def __call__(self, x: Array, **kwargs: Any) -> Array:
        return self.scale * super().__call__(x)


def add_lora(
    model: nnx.Module,
    patterns: str | Stacked | Sequence[str | Stacked],
    rank: int = 8,
    *,
    alpha: float | None = None,
    rngs: nnx.Rngs,
) -> None:
    """Add an adapter to each linear layer that matches a pattern, in place. The model's output is unchanged.

    An adapted layer computes `layer(x) + alpha / rank * x @ A @ B`. A and B are float32 `nnx.LoRAParam`s, and
    B starts at zero. Stacked layers get stacked adapters.

    Args:
        model: an NNX module.
        patterns: globs over module paths. Each selects every `nnx.Linear`, `nnx.LinearGeneral` and linear
            layer of flaxtune's models at or below a matching path. If a stack's layer axis is not 0, pass
            `stacked(glob, axis)`.
        rank: the number of columns of A.
        alpha: the numerator of the scale; by default `rank`, for a scale of 1.
        rngs: the random streams that initialize A.

    >>> model = nnx.Sequential(nnx.Linear(4, 6, rngs=nnx.Rngs(0)))
    >>> add_lora(model, ["layers/0"], rank=2, rngs=nnx.Rngs(1))
    >>> [leaf.shape for leaf in jax.tree.leaves(nnx.state(model, nnx.LoRAParam))]
    [(4, 2), (2, 6)]
    """
    rank = check_count("rank", rank)
    scale = 1.0 if alpha is None else check_number("alpha", alpha, positive=True) / rank
    if not isinstance(rngs, nnx.Rngs):
        raise InputError(f"rngs must be an nnx.Rngs, such as nnx.Rngs(0), not {rngs!r:.80}.")
    layers = find_linear_layers(model)
    # Validate all layers first, so that an error leaves the model unchanged.
    kernel_shapes = {}
    for name, layer_axis in _match_layers(patterns, layers).items():
        _check_can_adapt(name, layers[name])
        kernel_shapes[name] = _get_kernel_shape(name, layers[name], layer_axis)
    for name, kernel_shape in kernel_shapes.items():
        layer: Any = layers[name]
        layer.lora = nnx.data(Adapter(kernel_shape, rank, scale, rngs))
        base_class: Any = type(layer)
        _set_class(layer, _create_adapted_class(base_class))


def merge_lora(model: nnx.Module) -> None:
    """Merge each adapter into its layer's kernel and remove it, in place. Layers regain their original class.

    This also merges `nnx.LoRALinear`. A kernel keeps its dtype and sharding. A kernel that is tied to another
    weight is untied, so that the other weight is unchanged.

    Args:
        model: an NNX module. One without adapters is unchanged.

    >>> model = nnx.LoRALinear(4, 6, lora_rank=2, rngs=nnx.Rngs(0))
    >>> merge_lora(model)
    >>> type(model).__name__, list(nnx.state(model))
    ('Linear', ['bias', 'kernel'])
    """
    modules = _get_modules_by_path(model)
    adapted_layers = {name: module for name, module in modules.items() if _get_base_class(module)}
    _check_can_merge(modules, adapted_layers)
    for layer in adapted_layers.values():
        layer.kernel = layer.kernel.replace(_compute_merged_kernel(layer))
        del layer.lora
        _set_class(layer, _get_base_class(layer))


def find_linear_layers(model: nnx.Module) -> dict[str, Any]:
    """Return the linear layers of `model` by path."""
    modules = _get_modules_by_path(model)
    return {name: module for name, module in modules.items() if isinstance(module, _LINEAR_CLASSES)}


def add_adapter_labels(labels: LabelFn) -> LabelFn:
    """Return `labels` with every adapter moved to a group named "adapters", which comes first.

    Adapters are recognized by their parameter names, so this also works on a tree of plain arrays.

    >>> import flaxtune as ft
    >>> add_adapter_labels(ft.by_depth(["body"])).groups({"body": {"kernel": 0.0, "lora": {"lora_a": 0.0}}})
    ('adapters', 'body')
    """
    if isinstance(labels, Labels):
        return dataclasses.replace(labels, rules=((ADAPTER_GROUP, _ADAPTER_GLOB), *labels.rules))

    def label_params(params: PyTree) -> PyTree:
        paths, _, treedef = flatten_with_keys(params)
        groups = jax.tree.leaves(jax.tree.broadcast(labels(params), params))
        adapter_pattern = compile_glob(_ADAPTER_GLOB)
        return treedef.unflatten(
            ADAPTER_GROUP if adapter_pattern.match(format_path(path)) else group
            for path, group in zip(paths, groups, strict=True)
        )

    return label_params


@functools.cache
def _create_adapted_class(base_class: Any) -> type:
    """Return a subclass of `base_class` that adds the adapter's output to the layer's."""

    def call_with_adapter(self: Any, inputs: Array, *args: Any, **kwargs: Any) -> Array:
        outputs = base_class.__call__(self, inputs, *args, **kwargs)
        # The adapter uses the matmul precision of its layer.
        with full_precision() if base_class is Dense else contextlib.nullcontext():
            delta = self.lora(_flatten_contracted_axes(self, inputs))
        return outputs + delta.reshape(outputs.shape).astype(outputs.dtype)

    namespace = {"__call__": call_with_adapter, "__module__": __name__, "lora_base_class": base_class}
    return type(base_class)(f"Adapted{base_class.__name__}", (base_class,), namespace)


# Pickle looks a class up by its name in its module.
AdaptedLinear = _create_adapted_class(nnx.Linear)
AdaptedLinearGeneral = _create_adapted_class(nnx.LinearGeneral)
AdaptedDense = _create_adapted_class(Dense)


def _get_base_class(module: Any) -> Any:
    """Return the class that an adapted layer has after merging, or None for any other module."""
    return nnx.Linear if type(module) is nnx.LoRALinear else vars(type(module)).get("lora_base_class")


def _set_class(layer: Any, layer_class: type) -> None:
    # The layer is mutated, not replaced, so that every module that shares it is affected.
    object.__setattr__(layer, "__class__", layer_class)


def _flatten_contracted_axes(layer: Any, inputs: Array) -> Array:
    """Return `inputs` with the axes that `layer` contracts flattened into one last axis."""
    if not isinstance(layer, nnx.LinearGeneral):
        return inputs
    contracted_axes = sorted(axis % inputs.ndim for axis in layer.axis)
    batch_ndim = inputs.ndim - len(contracted_axes)
    return jax.lax.collapse(jnp.moveaxis(inputs, contracted_axes, range(batch_ndim, inputs.ndim)), batch_ndim)


def _get_modules_by_path(model: nnx.Module) -> dict[str, Any]:
    if not isinstance(model, nnx.Module):
        raise InputError(f"LoRA works on an NNX module, not on a {type(model).__name__}.")
    return {format_path(path): module for path, module in nnx.iter_modules(model)}


def _match_layers(patterns: Any, layers: dict[str, Any]) -> dict[str, int]:
    """Return path -> layer axis for the `layers` that match `patterns`. The first match sets the axis."""
    if not isinstance(patterns, list | tuple):
        patterns = [patterns]
    if not patterns:
        raise InputError("add_lora needs at least one pattern, such as '**/attention/*'.")
    layer_axes: dict[str, int] = {}
    for pattern in patterns:
        glob = pattern.pattern if isinstance(pattern, Stacked) else pattern
        layer_axis = pattern.axis if isinstance(pattern, Stacked) else 0
        if not isinstance(glob, str):
            raise InputError(f"add_lora takes globs over module paths, not {glob!r}.")
        matching_names = [name for name in layers if compile_glob(glob).match(name)]
        if not matching_names:
            hint = (
                f"The nearest are {format_close_matches(glob, layers)}." if layers else "The model has none."
            )
            raise InputError(f"The pattern {glob!r} matches no linear layer. {hint}")
        layer_axes = dict.fromkeys(matching_names, layer_axis) | layer_axes
    return {name: layer_axes[name] for name in layers if name in layer_axes}


def _get_kernel_shape(name: str, layer: Any, layer_axis: int) -> _KernelShape:
    shape = list(layer.kernel.shape)
    if layer_axis:  # move the layer axis to the front
        shape = shape[layer_axis : layer_axis + 1] + shape[:layer_axis] + shape[layer_axis + 1 :]
    input_shape = _normalize_shape(getattr(layer, "in_features", shape[-2]))
    output_shape = _normalize_shape(getattr(layer, "out_features", shape[-1]))
    stack_ndim = len(shape) - len(input_shape) - len(output_shape)
    is_valid_axis = layer_axis == 0 or (stack_ndim == 1 and layer_axis <= 2)
    if shape[stack_ndim:] != [*input_shape, *output_shape] or not is_valid_axis:
        raise InputError(
            f"The kernel of {name!r} has shape {layer.kernel.shape}, which is not "
            f"{(*input_shape, *output_shape)} stacked on axis {layer_axis}. "
            "Specify the layer axis, from 0 to 2, with flaxtune.stacked(glob, axis)."
        )
    return _KernelShape(
        tuple(shape[:stack_ndim]), layer_axis, math.prod(input_shape), math.prod(output_shape)
    )


def _normalize_shape(features: int | Sequence[int]) -> list[int]:
    return list(features) if isinstance(features, Sequence) else [features]


def _check_can_adapt(name: str, layer: Any) -> None:
    if hasattr(layer, "lora"):
        raise InputError(
            f"{name!r} already has an adapter. Call merge_lora first, or exclude it from the patterns."
        )
    if type(layer).__call__ not in [linear_class.__call__ for linear_class in _LINEAR_CLASSES]:
        raise InputError(
            f"{name!r} is a {type(layer).__name__}, which overrides __call__, so an adapter could not be "
            "merged into its kernel. Exclude it from the patterns."
        )
    if getattr(layer, "batch_axis", None):
        raise InputError(
            f"{name!r} has a batch_axis, which adapters do not support. Exclude it from the patterns."
        )


def _check_can_merge(modules: dict[str, Any], adapted_layers: dict[str, Any]) -> None:
    mergeable_adapter_ids = {id(layer.lora) for layer in adapted_layers.values()}
    for name, module in modules.items():
        if isinstance(module, nnx.LoRA) and id(module) not in mergeable_adapter_ids:
            raise InputError(
                f"The adapter {name!r} cannot be merged: it belongs neither to a layer that add_lora adapted "
                "nor to an nnx.LoRALinear."
            )
    for name, layer in adapted_layers.items():
        if not has_trainable_dtype(layer.kernel):
            raise InputError(
                f"The kernel of {name!r} is {layer.kernel.dtype}, so its adapter would be lost to rounding. "
                "Convert it to bfloat16 or float32 before merging."
            )


def _compute_merged_kernel(layer: Any) -> Array:
    """Return `kernel + scale * A @ B`, with the kernel's dtype and sharding."""
    kernel = layer.kernel[...]
    adapter = layer.lora
    layer_axis = adapter.axis if isinstance(adapter, Adapter) else 0
    scale = adapter.scale if isinstance(adapter, Adapter) else 1.0
    lora_a = jnp.moveaxis(upcast_half(adapter.lora_a[...]), layer_axis, 0)
    lora_b = jnp.moveaxis(upcast_half(adapter.lora_b[...]), layer_axis, 0)
    delta = scale * jnp.matmul(lora_a, lora_b, precision="highest")
    delta = jnp.moveaxis(delta.reshape(jnp.moveaxis(kernel, layer_axis, 0).shape), 0, layer_axis)
    merged = (upcast_half(kernel) + delta).astype(kernel.dtype)
    is_committed = not isinstance(merged, jax.core.Tracer) and getattr(kernel, "committed", False)
    return jax.device_put(merged, kernel.sharding) if is_committed else merged
