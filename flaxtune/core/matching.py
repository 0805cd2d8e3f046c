"""Matching patterns, including NNX filters, against the leaves of a pytree."""

import dataclasses
import sys
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from flaxtune.core.paths import Keys, format_path, unbox
from flaxtune.core.patterns import Pattern, Stacked, compile_glob
from flaxtune.errors import InputError


class _Stack(NamedTuple):
    """A subtree whose leaves have a layer axis."""

    path: str
    axis: int


class LeafMatcher:
    """Matches patterns against the leaves of one pytree. Leaves are identified by their index."""

    def __init__(self, paths: list[Keys], leaves: list[Any], stack_patterns: Sequence[Stacked]) -> None:
        self.path_strings = [format_path(keys) for keys in paths]
        self._paths = paths
        self._leaves = leaves
        self._specs: dict[int, jax.ShapeDtypeStruct] = {}
        self._stacks: dict[int, _Stack] = {}  # the stack that contains each leaf, if any
        for pattern in reversed(stack_patterns):
            subtree_paths = self.match_pattern(pattern, range(len(paths)))
            self._stacks.update({index: _Stack(path, pattern.axis) for index, path in subtree_paths.items()})

    def match_pattern(self, pattern: Pattern, leaf_indices: Iterable[int]) -> dict[int, str]:
        """Map each of `leaf_indices` that `pattern` matches to the path of the matching subtree."""
        leaf_pattern: Any = pattern.pattern if isinstance(pattern, Stacked) else pattern
        if isinstance(leaf_pattern, str):
            match_glob = compile_glob(leaf_pattern).match
            return {
                index: match.group()
                for index in leaf_indices
                if (match := match_glob(self.path_strings[index]))
            }
        get_spec = self._get_spec if isinstance(pattern, Stacked) else self._get_layer_spec
        return {
            index: self.path_strings[index]
            for index in leaf_indices
            if leaf_pattern(self._paths[index], get_spec(index))
        }

    def find_layer_axes(self, stacked_indices: Iterable[int]) -> dict[int, tuple[int, int]]:
        """Map the index of each stacked leaf to its layer axis and its number of layers.

        `stacked_indices` are the leaves whose first matching pattern is a `Stacked`. A leaf of a stack that
        an earlier pattern matched also counts as stacked if it has the stack's number of layers, so that it
        is updated as it would be in the unrolled model.
        """
        first_indices: dict[str, int] = {}
        for index in stacked_indices:
            self._check_layer_count(index, first_indices.setdefault(self._stacks[index].path, index))
        layer_counts = {path: self._count_layers(index) for path, index in first_indices.items()}
        return {
            index: (stack.axis, layer_counts[stack.path])
            for index, stack in self._stacks.items()
            if stack.path in layer_counts and self._count_layers(index) == layer_counts[stack.path]
        }

    def _count_layers(self, index: int) -> int:
        """Return the length of a leaf's layer axis, or 0 if it has no such axis."""
        shape = self._get_spec(index).shape
        axis = self._stacks[index].axis
        return shape[axis] if axis < len(shape) else 0

    def _check_layer_count(self, index: int, reference_index: int) -> None:
        layer_count = self._count_layers(index)
        if layer_count and layer_count == self._count_layers(reference_index):
            return
        stack = self._stacks[index]
        shapes = " and ".join(
            f"{self.path_strings[leaf_index]!r} has shape {self._get_spec(leaf_index).shape}"
            for leaf_index in dict.fromkeys([reference_index, index])
        )
        raise InputError(
            f"Every leaf of the stack {stack.path!r} must have the same number of layers on axis "
            f"{stack.axis}, but {shapes}. Pass the correct axis to stacked, or list a pattern for the "
            "unstacked leaves before it."
        )

    def _get_spec(self, index: int) -> jax.ShapeDtypeStruct:
        if index not in self._specs:
            self._specs[index] = _make_spec(self._leaves[index])
        return self._specs[index]

    def _get_layer_spec(self, index: int) -> jax.ShapeDtypeStruct:
        """Return the shape and dtype of a leaf, or of one of its layers if it is stacked."""
        spec = self._get_spec(index)
        if index not in self._stacks:
            return spec
        axis = self._stacks[index].axis
        return jax.ShapeDtypeStruct(spec.shape[:axis] + spec.shape[axis + 1 :], spec.dtype)


def is_variable_type(pattern: Any) -> bool:
    """Return whether `pattern` is a subclass of `nnx.Variable`, such as `nnx.LoRAParam`."""
    nnx = _get_imported_nnx()
    return nnx is not None and isinstance(pattern, type) and issubclass(pattern, nnx.Variable)


def has_nnx_variables(leaves: list[Any]) -> bool:
    """Return whether any of `leaves` is an NNX Variable."""
    return any(is_variable_type(leaf_type) for leaf_type in set(map(type, leaves)))


def resolve_pattern(pattern: Any, paths: list[Keys], leaves: list[Any]) -> Any:
    """Return an equivalent of `pattern` in which NNX type and tag filters are replaced by sets of paths.

    The result matches the same leaves, and also works on a pytree of plain arrays.
    """
    nnx = _get_imported_nnx()
    if nnx is None or isinstance(pattern, str):
        return pattern
    if isinstance(pattern, Stacked):
        return dataclasses.replace(pattern, pattern=resolve_pattern(pattern.pattern, paths, leaves))
    if isinstance(pattern, nnx.Any | nnx.All):
        return type(pattern)(*(resolve_pattern(operand, paths, leaves) for operand in pattern.predicates))
    if isinstance(pattern, nnx.Not):
        return nnx.Not(resolve_pattern(pattern.predicate, paths, leaves))
    if not isinstance(pattern, type | nnx.OfType | nnx.WithTag):
        return pattern
    if not has_nnx_variables(leaves):
        raise InputError(
            f"The pattern {pattern!r} requires NNX Variables, but this pytree contains plain arrays. "
            "Use labels.resolve(nnx.state(model, nnx.Param)), which works on both."
        )
    predicate = nnx.filterlib.to_predicate(pattern)
    matching_paths = [keys for keys, leaf in zip(paths, leaves, strict=True) if predicate(keys, leaf)]
    if not matching_paths and isinstance(pattern, nnx.WithTag):  # NNX converts a string in a filter to a tag
        matching_paths = _match_tag_as_glob(pattern.tag, paths)
    return nnx.filterlib.PathIn(*matching_paths)


def _match_tag_as_glob(tag: str, paths: list[Keys]) -> list[Keys]:
    matching_paths = [keys for keys in paths if compile_glob(tag).match(format_path(keys))]
    if not matching_paths:
        raise InputError(f"{tag!r}, inside an NNX filter, matches neither a Variable's tag nor a path.")
    return matching_paths


def _get_imported_nnx() -> Any:
    # An NNX filter can exist only if NNX is already imported, so the core never has to import it.
    return sys.modules.get("flax.nnx")


def _make_spec(leaf: Any) -> jax.ShapeDtypeStruct:
    # Parameters, gradients and tracers must get the same labels, so predicates never receive values.
    value = unbox(leaf)
    if not hasattr(value, "dtype"):
        return jax.ShapeDtypeStruct((), jax.dtypes.canonicalize_dtype(np.asarray(value).dtype))
    return jax.ShapeDtypeStruct(value.shape, value.dtype)
