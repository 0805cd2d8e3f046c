"""Partitioning a pytree's trainable leaves among optimizers: one for each group, and one for each stack."""

from collections.abc import Collection
from typing import NamedTuple

import jax

from flaxtune.core.labels import LabelFn
from flaxtune.core.members import groups_in, has_any_group, list_leaf_labels, whole_leaves
from flaxtune.core.paths import PyTree
from flaxtune.core.slices import Label, StackedLabel


class LeafSet(NamedTuple):
    """The leaves that one optimizer updates: those of a group, or those of a stack of scanned layers."""

    name: str  # its key in the optimizer state
    groups: str | tuple[str, ...]  # its group, or for a stack the group of each of `layer_indices`
    layer_indices: tuple[int, ...] = ()  # a stack's trainable layers
    axis: int | None = None  # a stack's layer axis


class Partition(NamedTuple):
    """The assignment of one pytree's leaves to optimizers."""

    groups: list[str]  # all groups, including frozen ones, sorted
    leaf_sets: list[LeafSet]
    name_tree: PyTree  # a pytree prefix with the name of each leaf's `LeafSet`, or of its frozen group
    leaf_names: list[str]  # the same names, in the order of `jax.tree.leaves`

    def select_leaves(self, tree: PyTree, leaf_set: LeafSet) -> PyTree:
        """Return `tree` with None for each leaf outside `leaf_set`."""
        return whole_leaves(tree, self.name_tree, {leaf_set.name})


def create_partition(labels: LabelFn, tree: PyTree, trainable_groups: Collection[str]) -> Partition:
    """Return the partition of `tree` in which only `trainable_groups` have optimizers."""

    def get_state_key(label: Label) -> str:
        if not isinstance(label, StackedLabel):
            return label
        if not has_any_group(label, trainable_groups):
            return label.groups[0]
        # This key is stored in checkpoints, so its format must not change.
        return f"{label.groups[0]} to {label.groups[-1]}, {len(label.groups)} layers on axis {label.axis}"

    param_labels = labels(tree)
    leaf_labels = list_leaf_labels(lambda _: param_labels, tree, trainable_groups)
    leaf_names = list(map(get_state_key, leaf_labels))
    labels_by_name = dict(zip(leaf_names, leaf_labels, strict=True))
    leaf_sets = [LeafSet(group, group) for group in trainable_groups if group in labels_by_name]
    for name, label in labels_by_name.items():
        if isinstance(label, StackedLabel) and has_any_group(label, trainable_groups):
            layer_indices = label.get_layer_indices(trainable_groups)
            layer_groups = tuple(label.groups[index] for index in layer_indices)
            leaf_sets.append(LeafSet(name, layer_groups, layer_indices, label.axis))
    name_tree = jax.tree.map(get_state_key, param_labels)
    return Partition(sorted(groups_in(leaf_labels)), leaf_sets, name_tree, leaf_names)
