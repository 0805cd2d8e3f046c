"""Pytree paths in one format for all container types.

A box is a Flax wrapper around an array: an NNX `Variable`, or a Linen `AxisMetadata` such as `Partitioned`.
"""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import jax

PyTree = Any
Keys = tuple[str | int, ...]

_BOX_TYPE_NAMES = (("flax.nnx.variablelib", "Variable"), ("flax.core.meta", "AxisMetadata"))


def flatten_with_keys(tree: PyTree) -> tuple[list[Keys], list[Any], Any]:
    """Return the keys of each leaf, the leaves and the treedef.

    A box counts as one leaf. If Linen's `params` is the only top-level key, it is omitted from the paths.

    >>> flatten_with_keys({"params": {"layers": [{"w": 1.0}], "head": 2.0}})[:2]
    ([('head',), ('layers', 0, 'w')], [2.0, 1.0])
    """
    box_types = _get_box_types()
    pairs, treedef = jax.tree.flatten_with_path(tree, is_leaf=lambda node: isinstance(node, box_types))
    paths = [get_path_keys(path) for path, _ in pairs]
    if isinstance(tree, Mapping) and list(tree) == ["params"] and paths != [("params",)]:
        paths = [keys[1:] for keys in paths]
    return paths, [leaf for _, leaf in pairs], treedef


def get_path_keys(path: jax.tree_util.KeyPath) -> Keys:
    """Convert a JAX key path to a tuple of dict keys, attribute names and indices.

    >>> [get_path_keys(path) for path, _ in jax.tree.leaves_with_path({"layers": [1.0]})]
    [('layers', 0)]
    """
    return tuple(map(_unwrap_key, path))


def format_path(keys: Sequence[Any]) -> str:
    """Join `keys` into the string that globs are matched against.

    >>> format_path(("layers", 0, "kernel"))
    'layers/0/kernel'
    """
    return "/".join(map(str, keys))


def unbox(leaf: Any) -> Any:
    """Return the array inside a box, or any other leaf unchanged.

    >>> unbox(1.0)
    1.0
    """
    return next(iter(jax.tree.leaves(leaf)), None)


def is_box(node: Any) -> bool:
    """Return whether `node` is an NNX Variable or a Linen metadata box."""
    return isinstance(node, _get_box_types())


def find_nodes_of_type(tree: PyTree, node_type: type | tuple[type, ...]) -> list[Any]:
    """Return the outermost nodes of `tree` that are instances of `node_type`.

    >>> find_nodes_of_type({"a": [(1, 2)], "b": 3}, tuple)
    [(1, 2)]
    """
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, node_type))
    return [node for node in nodes if isinstance(node, node_type)]


def _get_box_types() -> tuple[type, ...]:
    # A box can exist only if Flax is already imported, so the core never has to import it.
    return tuple(
        getattr(sys.modules[module], name) for module, name in _BOX_TYPE_NAMES if module in sys.modules
    )


def _unwrap_key(entry: Any) -> Any:
    for attribute in ("key", "name", "idx"):
        if hasattr(entry, attribute):
            return getattr(entry, attribute)
    return entry
