"""Freezing the BatchNorm statistics of frozen groups."""

from collections.abc import Collection
from typing import Any

from flaxtune.core.labels import LabelFn
from flaxtune.core.members import has_any_group, list_leaf_labels
from flaxtune.core.paths import flatten_with_keys, format_path
from flaxtune.core.slices import Label, get_label_groups
from flaxtune.errors import InputError


def freeze_stats(model: Any, labels: LabelFn, rates: Collection[str]) -> None:
    """Make an NNX model's frozen BatchNorm layers use running statistics, and the others batch statistics.

    A layer is trainable if its scale or its bias is. A layer with neither is trainable if the nearest
    enclosing module that has parameters is. `model.train()` and `model.eval()` also set
    `use_running_average`, so call this after `model.train()` and before `nnx.split`.

    Stacked BatchNorm layers share that attribute, so it is an error if only some of them are trainable.

    Args:
        model: an NNX module, which is modified in place.
        labels: a label function.
        rates: the trainable groups, or a dict from them to their learning rates.

    >>> import flaxtune as ft
    >>> from flax import nnx
    >>> model = nnx.Sequential(*(nnx.BatchNorm(2, rngs=nnx.Rngs(0)) for _ in range(2)))
    >>> freeze_stats(model, ft.by_depth(["layers/*"]), {"layers/1": 1e-3})
    >>> [layer.use_running_average for layer in model.layers]
    [True, False]
    """
    from flax import nnx

    if not isinstance(model, nnx.Module):
        raise InputError(
            f"freeze_stats takes an NNX module, not a {type(model).__name__}. "
            "In Linen, pass use_running_average=True to the BatchNorm layers of frozen groups."
        )
    params = nnx.state(model, nnx.Param)
    leaf_labels = list_leaf_labels(labels, params, rates)
    # The enclosing list stops `flatten_with_keys` from dropping a sole top-level attribute named "params".
    paths = [keys[1:] for keys in flatten_with_keys([params])[0]]
    labels_by_prefix: dict[str, list[Label]] = {}
    for leaf_keys, label in zip(paths, leaf_labels, strict=True):
        for prefix in _list_path_prefixes(leaf_keys):
            labels_by_prefix.setdefault(prefix, []).append(label)
    # Validate every layer before modifying any.
    layer_modes = []
    for keys, module in nnx.iter_modules(model):
        if isinstance(module, nnx.BatchNorm):
            prefixes = _list_path_prefixes(keys)
            nearest_labels = next(filter(None, map(labels_by_prefix.get, prefixes)), [])
            layer_modes.append((module, _is_layer_trainable(format_path(keys), nearest_labels, rates)))
    for module, is_trainable in layer_modes:
        module.use_running_average = not is_trainable


def _is_layer_trainable(path: str, labels: list[Label], trainable_groups: Collection[str]) -> bool:
    if any(all(group in trainable_groups for group in get_label_groups(label)) for label in labels):
        return True
    if any(has_any_group(label, trainable_groups) for label in labels):
        raise InputError(
            f"The BatchNorm {path!r} is stacked, so its layers share one mode, but only some of them are "
            "trainable. Train all or none of them, or assign the BatchNorm layers to a frozen group that is "
            "listed before the stack."
        )
    return False


def _list_path_prefixes(keys: tuple[Any, ...]) -> list[str]:
    """Return the prefixes of a path as strings, from the full path to the root."""
    return [format_path(keys[:end]) for end in range(len(keys), -1, -1)]
