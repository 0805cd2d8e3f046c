"""Stacked leaves, which hold one slice for each layer of a scan: their labels, and access to their slices.

Every `layer_indices` argument is in increasing order.
"""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from flaxtune.errors import InputError


@dataclasses.dataclass(frozen=True)
class StackedLabel:
    """The Optax label of a leaf with a layer axis: one parameter group name per index along `axis`.

    >>> StackedLabel(("blocks/0", "blocks/1"), axis=0).get_layer_indices({"blocks/1", "head"})
    (1,)
    """

    groups: tuple[str, ...]
    axis: int

    def get_layer_indices(self, groups: Collection[str]) -> tuple[int, ...]:
        """Return the indices of the slices that belong to `groups`."""
        return tuple(index for index, group in enumerate(self.groups) if group in groups)

    def __hash__(self) -> int:
        # optax.multi_transform hashes the labels before anything else, so the misuse is detected here.
        raise InputError(
            f"A stacked leaf has several groups ({self.groups[0]!r} to {self.groups[-1]!r}), but "
            "optax.multi_transform requires one label per leaf. Use flaxtune.optimizer(factory, labels, "
            "rates) or flaxtune.scheduled(factory, labels, schedule)."
        )


Label = str | StackedLabel


def get_label_groups(label: Label) -> tuple[str, ...]:
    """Return the group of each slice of a stacked leaf, or the single group of any other leaf."""
    return label.groups if isinstance(label, StackedLabel) else (label,)


def take_layers(leaf: Any, layer_indices: Sequence[int], axis: int) -> Any:
    """Return the slices of `leaf` at `layer_indices` along `axis`.

    >>> take_layers(np.arange(4), (1, 3), axis=0)
    array([1, 3])
    """
    if len(layer_indices) == leaf.shape[axis]:
        return leaf
    return leaf[_make_indexer(layer_indices, axis)]


def put_layers(leaf: Any, slices: Any, layer_indices: Sequence[int], axis: int) -> jax.Array:
    """Return `leaf` with `slices` written at `layer_indices` along `axis`.

    >>> put_layers(np.arange(4), np.array([7, 8]), (1, 3), axis=0).tolist()
    [0, 7, 2, 8]
    """
    if len(layer_indices) == leaf.shape[axis]:
        return slices
    if _is_contiguous(layer_indices):
        return jax.lax.dynamic_update_slice_in_dim(leaf, slices, layer_indices[0], axis)
    return jnp.asarray(leaf).at[_make_indexer(layer_indices, axis)].set(slices)


def pad_layers(
    slices: jax.Array, layer_indices: Sequence[int], layer_count: int, axis: int, fill_value: float
) -> jax.Array:
    """Return an array of `layer_count` layers, with `slices` at `layer_indices` and `fill_value` elsewhere.

    >>> pad_layers(jnp.array([7, 8]), (1, 2), layer_count=4, axis=0, fill_value=0).tolist()
    [0, 7, 8, 0]
    """
    if len(layer_indices) == layer_count:
        return slices
    # If XLA fused `slices` with the padding, it would copy the entire leaf instead of updating it in place.
    slices = jax.lax.optimization_barrier(slices)
    if not _is_contiguous(layer_indices):
        shape = (*slices.shape[:axis], layer_count, *slices.shape[axis + 1 :])
        return put_layers(jnp.full_like(slices, fill_value, shape=shape), slices, layer_indices, axis)
    pad_widths = [(0, 0)] * slices.ndim
    pad_widths[axis] = (layer_indices[0], layer_count - 1 - layer_indices[-1])
    return jnp.pad(slices, pad_widths, constant_values=fill_value)


def get_state_layer_axis(state_leaf: Any, axis: int) -> int:
    """Return the layer axis of an optimizer state leaf: the parameters' `axis`, or else its last axis."""
    return min(axis, state_leaf.ndim - 1)


def _is_contiguous(layer_indices: Sequence[int]) -> bool:
    return layer_indices[-1] - layer_indices[0] + 1 == len(layer_indices)


def _make_indexer(layer_indices: Sequence[int], axis: int) -> tuple[Any, ...]:
    leading_axes = (slice(None),) * axis
    if _is_contiguous(layer_indices):
        return (*leading_axes, slice(layer_indices[0], layer_indices[-1] + 1))
    return (*leading_axes, np.array(layer_indices))
