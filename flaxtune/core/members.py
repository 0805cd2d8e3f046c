"""Selecting the leaves and slices that belong to groups. Every function supports stacked labels.

Most take `labelled`, a pytree of labels as `label_tree` returns it.
"""

from collections.abc import Collection, Iterable
from typing import Any

import jax
import numpy as np

from flaxtune.core.checks import check_groups
from flaxtune.core.labels import LabelFn
from flaxtune.core.paths import PyTree, is_box
from flaxtune.core.slices import Label, StackedLabel, get_label_groups, put_layers, take_layers


def label_tree(labels: LabelFn, params: PyTree, named: Iterable[str] = ()) -> PyTree:
    """Return `params` with each leaf replaced by its group name, or a `StackedLabel` if stacked.

    Args:
        labels: a label function. It may return a pytree prefix, with one name for an entire subtree.
        params: the parameters.
        named: groups that must exist. A missing one raises `InputError`.

    Returns:
        The pytree that the other functions of this module take as `labelled`.

    >>> label_tree(lambda _: {"a": "body", "b": "head"}, {"a": [0.0, 0.0], "b": 0.0}, named=["head"])
    {'a': ['body', 'body'], 'b': 'head'}
    """

    def broadcast_label(label: Label, subtree: PyTree) -> PyTree:
        return jax.tree.map(lambda _: label, subtree, is_leaf=is_box)

    param_labels = jax.tree.map(broadcast_label, labels(params), params)
    check_groups(named, groups_in(param_labels))
    return param_labels


def list_leaf_labels(labels: LabelFn, tree: PyTree, required_groups: Iterable[str] = ()) -> list[Label]:
    """Return the label of each of `jax.tree.leaves(tree)`, after checking that `required_groups` exist.

    >>> list_leaf_labels(lambda _: {"a": "body", "b": "head"}, {"a": [0.0, 0.0], "b": 0.0}, ["head"])
    ['body', 'body', 'head']
    """
    leaf_labels = jax.tree.leaves(jax.tree.broadcast(labels(tree), tree))
    check_groups(required_groups, groups_in(leaf_labels))
    return leaf_labels


def groups_in(labelled: PyTree) -> tuple[str, ...]:
    """Return the distinct groups in a pytree of labels, or in any subtree of one, in leaf order.

    >>> groups_in({"blocks": StackedLabel(("blocks/0", "blocks/1"), axis=0), "head": "head"})
    ('blocks/0', 'blocks/1', 'head')
    """
    groups = (group for label in jax.tree.leaves(labelled) for group in get_label_groups(label))
    return tuple(dict.fromkeys(groups))


def has_any_group(label: Label, groups: Collection[str]) -> bool:
    """Return whether a leaf with `label`, or any slice of it, is in one of `groups`."""
    return any(group in groups for group in get_label_groups(label))


def whole_leaves(tree: PyTree, labelled: PyTree, groups: Collection[str]) -> PyTree:
    """Return `tree` with None for each leaf that has no slice in `groups`. Stacked leaves are not sliced.

    >>> labelled = [StackedLabel(("blocks/0", "blocks/1"), axis=0), "head"]
    >>> whole_leaves([np.arange(2), 1.0], labelled, ["blocks/1"])
    [array([0, 1]), None]
    """
    return jax.tree.map(lambda label, leaf: leaf if has_any_group(label, groups) else None, labelled, tree)


def other_leaves(tree: PyTree, labelled: PyTree, groups: Collection[str]) -> PyTree:
    """Return `tree` with None for each leaf that has a slice in `groups`: the complement of `whole_leaves`.

    >>> labelled = [StackedLabel(("blocks/0", "blocks/1"), axis=0), "head"]
    >>> other_leaves([np.arange(2), 1.0], labelled, ["blocks/1"])
    [None, 1.0]
    """
    return jax.tree.map(lambda label, leaf: None if has_any_group(label, groups) else leaf, labelled, tree)


def own_slices(tree: PyTree, labelled: PyTree, groups: Collection[str]) -> PyTree:
    """Return the values of `groups` in `tree`. Stacked leaves are sliced, and other groups' leaves are None.

    >>> labelled = [StackedLabel(("blocks/0", "blocks/1"), axis=0), "head"]
    >>> own_slices([np.arange(2), 1.0], labelled, ["blocks/1"])
    [array([1]), None]
    """

    def select_slices(label: Label, node: Any) -> Any:
        if not has_any_group(label, groups):
            return None
        if not isinstance(label, StackedLabel):
            return node
        return jax.tree.map(lambda leaf: take_layers(leaf, label.get_layer_indices(groups), label.axis), node)

    return jax.tree.map(select_slices, labelled, tree)


def with_slices(tree: PyTree, slices: PyTree, labelled: PyTree, groups: Collection[str]) -> PyTree:
    """Return `tree` with the values of `groups` replaced by `slices`, shaped as `own_slices` returns them.

    >>> labelled = [StackedLabel(("blocks/0", "blocks/1"), axis=0)]
    >>> with_slices([np.arange(2)], [np.array([7])], labelled, ["blocks/1"])[0].tolist()
    [0, 7]
    """
    leaves, treedef = jax.tree.flatten(tree)
    replacements = iter(jax.tree.leaves(slices))

    def replace_slices(label: Label, leaf: Any) -> Any:
        if not has_any_group(label, groups):
            return leaf
        if not isinstance(label, StackedLabel):
            return next(replacements)
        return put_layers(leaf, next(replacements), label.get_layer_indices(groups), label.axis)

    leaf_labels = list_leaf_labels(lambda _: labelled, tree)
    return jax.tree.unflatten(treedef, map(replace_slices, leaf_labels, leaves))


def count_params(params: PyTree, labelled: PyTree, groups: Collection[str]) -> int:
    """Return the number of parameters in `groups`. Only shapes are read.

    >>> labelled = [StackedLabel(("blocks/0", "blocks/1"), axis=0), "head"]
    >>> count_params([np.ones((2, 5)), 1.0], labelled, ["blocks/1", "head"])
    6
    """
    return sum(size for group, size in list_tensor_sizes(params, labelled) if group in groups)


def list_tensor_sizes(params: PyTree, param_labels: PyTree) -> list[tuple[str, int]]:
    """Return the group and the size of each tensor. Each slice of a stacked leaf counts as one tensor."""
    groups_by_leaf = map(get_label_groups, list_leaf_labels(lambda _: param_labels, params))
    return [
        (group, int(np.size(leaf)) // len(groups))
        for groups, leaf in zip(groups_by_leaf, jax.tree.leaves(params), strict=True)
        for group in groups
    ]
