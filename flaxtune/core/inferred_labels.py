"""Inferring labels by tracing a model: one group for each block, in execution order."""

import sys
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax

from flaxtune.core.blocks import Subtree, build_tree, find_blocks
from flaxtune.core.labels import Labels
from flaxtune.core.paths import PyTree
from flaxtune.core.patterns import Pattern, Stacked
from flaxtune.core.tracing import ParameterTrace, trace_parameters
from flaxtune.errors import InputError

_LINEN_COLLECTIONS = frozenset(
    {"params", "batch_stats", "cache", "constants", "intermediates", "params_axes"}
)


def infer_labels(apply_fn: Any, /, *arguments: Any) -> Labels:
    """Trace a model and return labels with one group for each block, in execution order.

    Call it as `infer_labels(apply_fn, params, inputs, *args)`, or as `infer_labels(nnx_model, inputs, *args)`
    to label `nnx.state(nnx_model, nnx.Param)`. Only shapes and dtypes are read. Each group is named after its
    path. Position embeddings and class tokens join the first group, a tied weight belongs to the group that
    uses it first, and parameters that do not affect the outputs form the group "unused", which sorts first.

    Args:
        apply_fn: a JAX function of `(params, inputs, *args)`, or an NNX module, which is not modified.
        *arguments: the arguments of one call. Any array may be a `jax.ShapeDtypeStruct`.

    Returns:
        A label function.

    >>> import numpy as np
    >>> params = {"stem": np.ones((3, 4)), "blocks": [np.ones((4, 4))] * 2, "fc": np.ones((4, 2))}
    >>> def apply_fn(params, x):
    ...     return x @ params["stem"] @ params["blocks"][0] @ params["blocks"][1] @ params["fc"]
    >>> infer_labels(apply_fn, params, np.ones((1, 3))).groups(params)
    ('stem', 'blocks/0', 'blocks/1', 'fc')
    """
    nnx = sys.modules.get("flax.nnx")  # an NNX module can exist only if Flax is already imported
    if nnx and isinstance(apply_fn, nnx.Module) and arguments:
        return infer_module_labels(apply_fn, arguments)
    if not callable(apply_fn) or len(arguments) < 2:
        raise InputError(
            "Call infer_labels(apply_fn, params, inputs, *args) or infer_labels(nnx_model, inputs). "
            f"Got a {type(apply_fn).__name__} and {len(arguments)} more arguments. "
            "For Linen, apply_fn is module.apply; for Equinox, it is lambda model, x: model(x)."
        )
    params = arguments[0]
    inputs = arguments[1:]
    other_collections = None
    if isinstance(params, Mapping) and {"params"} < set(params) <= _LINEN_COLLECTIONS:
        other_collections = {name: params[name] for name in params if name != "params"}
        params = {"params": params["params"]}

    def apply_model(params: PyTree, inputs: tuple[Any, ...], other_collections: PyTree) -> Any:
        variables = params if other_collections is None else {**params, **other_collections}
        return apply_fn(variables, *inputs)

    return _trace_labels(apply_model, params, inputs, other_collections)


def infer_module_labels(model: Any, arguments: tuple[Any, ...], fixed_paths: Collection[str] = ()) -> Labels:
    """Return `infer_labels(model, *arguments)`, with each subtree in `fixed_paths` kept as one group."""
    from flax import nnx

    graphdef, params, other_state = nnx.split(model, nnx.Param, ...)  # type: ignore[misc]

    def apply_model(params: PyTree, inputs: tuple[Any, ...], other_state: PyTree) -> Any:
        module = nnx.merge(graphdef, params, other_state)
        module.eval()
        return module(*inputs)

    return _trace_labels(apply_model, params, arguments, other_state, fixed_paths)


def _trace_labels(
    apply_fn: Callable[..., Any],
    params: PyTree,
    inputs: PyTree,
    constants: PyTree = None,
    fixed_paths: Collection[str] = (),
) -> Labels:
    trace = trace_parameters(apply_fn, params, inputs, constants)
    if not trace.first_uses:
        raise InputError(
            f"None of the {len(jax.tree.leaves(params))} parameter arrays affects the model's outputs. "
            "The model must use the `params` that it is called with."
        )
    root = build_tree(params, trace)
    blocks = find_blocks(root, fixed_paths)
    representatives = _assign_representatives(blocks, trace, fixed_paths)
    block_indices = {block: index for index, block in enumerate(blocks)}
    blocks.sort(key=lambda block: block_indices[representatives[block]])
    unused_subtrees = [
        child for child in root.children.values() if child.path in fixed_paths and not child.first_uses
    ]
    rules = (
        *((subtree.path, subtree.glob) for subtree in unused_subtrees),
        *((representatives[block].path, _make_pattern(block, fixed_paths)) for block in blocks),
    )
    default_group = "unused"
    while any(group == default_group for group, _ in rules):
        default_group += "_"
    return Labels(rules, default_group)


def _make_pattern(block: Subtree, fixed_paths: Collection[str]) -> Pattern:
    if block.scan is None or block.path in fixed_paths:
        return block.glob
    return Stacked(block.glob, block.scan.axis, block.scan.reverse)


def _assign_representatives(
    blocks: list[Subtree], trace: ParameterTrace, fixed_paths: Collection[str]
) -> dict[Subtree, Subtree]:
    """Map each of `blocks`, which are in execution order, to the block whose path names its group."""
    representatives = {block: block for block in blocks}
    layers = [block for block in blocks if not block.is_auxiliary]
    for block in blocks:
        if block.path not in fixed_paths:
            representatives[block] = representatives[_find_merge_target(block, layers, trace) or block]
    for block in blocks:  # a block may have merged into a later one, which then merged into another
        representatives[block] = representatives[representatives[block]]
    return representatives


def _find_merge_target(block: Subtree, layers: list[Subtree], trace: ParameterTrace) -> Subtree | None:
    """Return the layer whose group `block` merges into, if there is one."""
    if block.scan:
        return next((layer for layer in layers if layer.scan == block.scan), None)
    if block.is_auxiliary:
        upstream_layers = [layer for layer in layers if block.depends_on(layer)]
        later_layers = [layer for layer in layers if layer.first_op_index >= block.first_op_index]
        if not block.is_position_embedding:
            upstream_layers.reverse()
        target = next(iter(upstream_layers or later_layers or layers[::-1]), None)
        return None if target is None or target.scan else target
    for mask in trace.summed_embedding_masks:  # such as token, position and segment embeddings
        if mask & block.leaf_mask:
            return next((layer for layer in layers if mask & layer.leaf_mask and not layer.scan), None)
    # A normalization layer after the output layer is part of the head, and not the head by itself.
    if not block.matrix_count and block.first_op_index > trace.last_matmul_op_index:
        last_layer = next((layer for layer in reversed(layers) if layer.matrix_count), None)
        if (
            last_layer
            and last_layer.matrix_count == 1
            and not last_layer.scan
            and block.depends_on(last_layer)
        ):
            return last_layer
    return None
