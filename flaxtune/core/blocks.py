"""Splitting a traced parameter tree into blocks, the subtrees that become groups."""

import dataclasses
import functools
import itertools
import math
import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

import jax

from flaxtune.core.paths import PyTree, flatten_with_keys, format_path
from flaxtune.core.patterns import escape_glob
from flaxtune.core.tracing import FirstUse, ParameterTrace, ScanAxis, is_array

# A trace cannot distinguish a multi-layer head from the last layers of the backbone, so names decide.
_HEAD_NAME_PATTERN = re.compile(r"head|classif|readout|^fc$|^output$", re.IGNORECASE)


class Parameter(NamedTuple):
    """One parameter array, and how the traced function uses it."""

    leaf_index: int
    shape: tuple[int, ...]
    first_use: FirstUse | None  # None if the parameter does not affect the outputs
    scan: ScanAxis | None  # None unless the parameter stacks the layers of a scan

    @property
    def layer_rank(self) -> int:
        """The number of axes, excluding the scanned axis."""
        return len(self.shape) - bool(self.scan)

    @property
    def is_matrix(self) -> bool:
        """Whether this is a kernel or an embedding table, as opposed to a bias or a normalization scale."""
        if self.first_use is None or self.first_use.is_additive:
            return False
        return self.layer_rank > 1 or self.first_use.primitive == "dot_general"


@dataclasses.dataclass(eq=False)
class Subtree:
    """A subtree of the parameters. Its properties are valid once `build_tree` has returned."""

    path: str
    glob: str
    parameters: list[Parameter] = dataclasses.field(default_factory=list)
    children: dict[str, "Subtree"] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def first_uses(self) -> list[FirstUse]:
        """The first use of each parameter that affects the outputs, in execution order."""
        return sorted(parameter.first_use for parameter in self.parameters if parameter.first_use)

    @functools.cached_property
    def used_children(self) -> dict[str, "Subtree"]:
        """The children that affect the outputs, in execution order."""
        items = [(key, child) for key, child in self.children.items() if child.first_uses]
        return dict(sorted(items, key=lambda item: item[1].first_op_index))

    @property
    def first_op_index(self) -> int:
        """The index of the first operation that uses one of the parameters."""
        return self.first_uses[0].op_index

    @functools.cached_property
    def leaf_mask(self) -> int:
        """The leaf indices of the parameters, as a bitmask."""
        return sum(1 << parameter.leaf_index for parameter in self.parameters)

    @property
    def size(self) -> int:
        """The number of elements in the parameters that affect the outputs."""
        return sum(math.prod(parameter.shape) for parameter in self.parameters if parameter.first_use)

    @functools.cached_property
    def matrix_count(self) -> int:
        """The number of kernels and embedding tables."""
        return sum(parameter.is_matrix for parameter in self.parameters)

    @functools.cached_property
    def scan(self) -> ScanAxis | None:
        """The scan that iterates over every parameter of this subtree, if there is one."""
        scans = {parameter.scan for parameter in self.parameters}
        return scans.pop() if len(scans) == 1 else None

    @property
    def has_submodules(self) -> bool:
        """Whether any child that affects the outputs has children itself."""
        return any(child.children for child in self.used_children.values())

    @property
    def is_auxiliary(self) -> bool:
        """Whether this is not a layer by itself, such as a bias, a class token or a temperature."""
        return all(use.is_additive for use in self.first_uses) or (self.size == 1 and not self.matrix_count)

    @property
    def is_position_embedding(self) -> bool:
        """Whether an auxiliary subtree is a class token or has a row for each position, unlike a bias."""
        non_unit_axis_counts = (sum(size > 1 for size in parameter.shape) for parameter in self.parameters)
        return self.first_uses[0].is_insertion or max(non_unit_axis_counts) > 1

    def depends_on(self, other: "Subtree") -> bool:
        """Return whether this subtree's input depends on the parameters of `other`."""
        return any(use.upstream_mask & other.leaf_mask for use in self.first_uses)

    def iterate_subtrees(self) -> Iterator["Subtree"]:
        """Yield this subtree and its descendants that affect the outputs, in preorder."""
        yield self
        for child in self.used_children.values():
            yield from child.iterate_subtrees()


def build_tree(params: PyTree, trace: ParameterTrace) -> Subtree:
    """Return the tree of the arrays in `params`. A flat key such as "layers.0.weight" is split at dots."""
    root = Subtree("", "")
    leaf_indices = itertools.count()
    paths, boxed_leaves, _ = flatten_with_keys(params)
    for keys, boxed_leaf in zip(paths, boxed_leaves, strict=True):
        indexed_leaves = [(next(leaf_indices), leaf) for leaf in jax.tree.leaves(boxed_leaf)]
        parameters = [
            _make_parameter(index, leaf.shape, trace) for index, leaf in indexed_leaves if is_array(leaf)
        ]
        node = root
        node.parameters += parameters
        for match in re.finditer(r"([^/.]+)([/.]?)", format_path(keys)):
            path = match.string[: match.end(1)]
            glob = escape_glob(path) + (".*" if match[2] == "." else "")
            node = node.children.setdefault(match[1], Subtree(path, glob))
            node.parameters += parameters
    return root


def _make_parameter(leaf_index: int, shape: tuple[int, ...], trace: ParameterTrace) -> Parameter:
    scan = trace.scans.get(leaf_index)
    scans_entire_axis = scan is not None and shape[scan.axis] == scan.length
    return Parameter(leaf_index, shape, trace.first_uses.get(leaf_index), scan if scans_entire_axis else None)


def find_blocks(root: Subtree, fixed_paths: Collection[str]) -> list[Subtree]:
    """Return the blocks that affect the outputs, in execution order. Subtrees in `fixed_paths` stay whole."""
    matrix_op_indices = {
        parameter.leaf_index: parameter.first_use.op_index
        for parameter in root.parameters
        if parameter.is_matrix and parameter.first_use
    }
    last_matrix_op_index = max(matrix_op_indices.values(), default=root.first_uses[-1].op_index)

    def is_interleaved(node: Subtree) -> bool:
        """Return whether other layers run between those of `node`, as with a list of all the biases."""
        first_op_index = node.first_op_index
        last_op_index = node.first_uses[-1].op_index
        return any(
            first_op_index < op_index < last_op_index and not node.leaf_mask >> leaf_index & 1
            for leaf_index, op_index in matrix_op_indices.items()
        )

    def should_split(key: str, node: Subtree, is_repeated: bool) -> bool:
        if node.path in fixed_paths or node.scan or not node.children:
            return False
        if any(parameter.scan for parameter in node.parameters):
            return True
        if is_repeated:  # split a stage into blocks, but not a block into layers
            return _has_repeated_blocks(node)
        if is_interleaved(node):
            return True
        is_last = node.first_uses[-1].op_index >= last_matrix_op_index
        if is_last and _HEAD_NAME_PATTERN.search(key) and node.matrix_count < root.matrix_count:
            return _has_repeated_blocks(node)
        is_majority = node.size > root.size / 2 or node.matrix_count > root.matrix_count / 2
        if is_last and is_majority and _has_multiple_layers(node):
            # This is probably a wrapped model, unless it is the only block of a list.
            return node.size == root.size or key != "0" or _has_repeated_blocks(node)
        return _has_repeated_blocks(node) or _has_layer_list(node, is_list_item=key.isdigit())

    def split_subtree(node: Subtree) -> Iterator[Subtree]:
        repeated_children = set(itertools.chain(*_find_repeated_pairs(node)))
        for key, child in node.used_children.items():
            if should_split(key, child, child in repeated_children):
                yield from split_subtree(child)
            else:
                yield child

    if not root.children:
        return [Subtree("params", "**", root.parameters)]
    return sorted(split_subtree(root), key=lambda block: block.first_op_index)


def _has_multiple_layers(node: Subtree) -> bool:
    layer_count = sum(not child.is_auxiliary for child in node.used_children.values())
    return node.matrix_count > 1 or (node.has_submodules and layer_count > 1)


def _find_repeated_pairs(node: Subtree) -> list[tuple[Subtree, Subtree]]:
    """Return the pairs of children that differ by a number, have similar structure and run sequentially."""
    pairs = []
    children_by_template: dict[str, list[Subtree]] = {}
    for key, child in node.used_children.items():
        siblings = children_by_template.setdefault(re.sub(r"\d+", "0", key), [])
        predecessor = next((sibling for sibling in reversed(siblings) if _is_repeat_of(child, sibling)), None)
        if predecessor:
            pairs.append((predecessor, child))
        siblings.append(child)
    return pairs


def _is_repeat_of(node: Subtree, predecessor: Subtree) -> bool:
    # The first block of a stage may have more children than the others, such as a downsampling layer.
    fewer_keys, more_keys = sorted((set(node.children), set(predecessor.children)), key=len)
    return fewer_keys <= more_keys and node.depends_on(predecessor)


def _has_repeated_blocks(node: Subtree) -> bool:
    """Return whether blocks of two or more matrices repeat anywhere under `node`."""
    pairs = (pair for subtree in node.iterate_subtrees() for pair in _find_repeated_pairs(subtree))
    return any(min(first.matrix_count, second.matrix_count) > 1 for first, second in pairs)


def _has_layer_list(node: Subtree, is_list_item: bool) -> bool:
    """Return whether single-matrix blocks repeat under `node`, or it contains a list of layers."""
    for subtree in node.iterate_subtrees():
        pairs = [
            (first, second)
            for first, second in _find_repeated_pairs(subtree)
            if first.matrix_count and second.matrix_count
        ]
        if any(first.has_submodules for first, _ in pairs):
            return True
        if is_list_item:  # a block may itself contain a list of layers, such as its MLP
            continue
        list_items = [child for key, child in subtree.used_children.items() if key.isdigit()]
        # Two numbered layers, such as fc1 and fc2, are usually one block.
        if len(pairs) > 1 or sum(item.matrix_count for item in list_items) > 1:
            return True
    return False
