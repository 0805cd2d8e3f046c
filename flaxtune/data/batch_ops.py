"""Operations on batches: pytrees of arrays whose leading axis indexes the examples."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from flaxtune.data.tables.frames import index_by_position
from flaxtune.errors import InputError


class ExampleSequence(Sequence[Any]):
    """A view of a batch as the sequence of its examples."""

    def __init__(self, batch: Any) -> None:
        arrays = convert_to_arrays(batch)
        self._leaves, self._structure = jax.tree.flatten(arrays)
        if len({leaf.shape[:1] for leaf in self._leaves}) != 1 or not self._leaves[0].ndim:
            raise InputError(f"Each array needs a row for each example, but they are {format_spec(arrays)}.")

    def __len__(self) -> int:
        return len(self._leaves[0])

    def __getitem__(self, index: Any) -> Any:
        return jax.tree.unflatten(self._structure, [leaf[index] for leaf in self._leaves])


def index_by_example(data: Any) -> Any:
    """Return `data` as an object whose item `i` is example `i`.

    A pytree of batched arrays becomes an `ExampleSequence`. A NumPy array or a list is returned unchanged.
    """
    if hasattr(data, "to_numpy"):
        return index_by_position(data)
    if isinstance(data, jax.Array):
        return np.asarray(data)
    leaves = [] if isinstance(data, list) or hasattr(data, "shape") else jax.tree.leaves(data)
    is_batch = leaves and all(getattr(leaf, "ndim", 0) for leaf in leaves)
    return ExampleSequence(data) if is_batch or isinstance(data, Mapping) else data


def convert_to_arrays(tree: Any) -> Any:
    """Convert each leaf to a NumPy array of JAX's canonical dtype. A list of scalars is one leaf."""

    def is_scalar_list(node: Any) -> bool:
        return isinstance(node, list) and all(np.isscalar(item) or is_scalar_list(item) for item in node)

    def convert_leaf(leaf: Any) -> np.ndarray:
        array = np.asarray(leaf)
        if array.dtype.kind in "OSU":
            raise InputError(f"{leaf!r:.60} is not an array of numbers.")
        return array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)

    if isinstance(tree, Mapping):  # other mappings, such as a tokenizer's output, are not pytrees
        tree = dict(tree)
    return jax.tree.map(convert_leaf, tree, is_leaf=is_scalar_list)


def format_spec(tree: Any) -> str:
    """Return the path, dtype and shape of each leaf of `tree`, as text.

    >>> format_spec({"tokens": np.zeros(8, np.int32), "mask": np.ones(8, bool)})
    'mask: bool[8], tokens: int32[8]'
    """

    def format_leaf(path: Any, leaf: Any) -> str:
        name = jax.tree_util.keystr(path, simple=True, separator="/")
        return f"{name}: {leaf.dtype}{list(leaf.shape)}".removeprefix(": ")

    return ", ".join(format_leaf(path, leaf) for path, leaf in jax.tree.leaves_with_path(tree))


def stack_examples(examples: Sequence[Any]) -> Any:
    """Stack pytrees of the same structure into a batch of NumPy arrays."""
    structure: Any = jax.tree.structure(examples[0])
    values_by_leaf = zip(*map(structure.flatten_up_to, examples), strict=True)
    return jax.tree.unflatten(structure, [np.array(values) for values in values_by_leaf])


def take_rows(batch: Any, indices: Any) -> Any:
    """Index each leaf of `batch` along its leading axis."""
    return jax.tree.map(lambda leaf: leaf[indices], batch)


def count_rows(batch: Any) -> int:
    """Return the number of examples in `batch`."""
    return len(jax.tree.leaves(batch)[0])


def get_example_spec(batch: Any) -> Any:
    """Return the `jax.ShapeDtypeStruct` pytree of one example of `batch`."""
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), batch)


def make_batch_spec(example_spec: Any, batch_size: int) -> Any:
    """Return `example_spec` with a leading axis of `batch_size`."""
    return jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct((batch_size, *leaf.shape), leaf.dtype), example_spec
    )


def pad_or_truncate(batch: Any, example_spec: Any) -> Any:
    """Truncate or zero-pad each example of `batch`, at the end of each axis, to match `example_spec`.

    >>> [pad_or_truncate(np.array([[1, 2]]), jax.ShapeDtypeStruct((size,), int)).tolist() for size in (1, 3)]
    [[[1]], [[1, 2, 0]]]
    """

    def resize_leaf(leaf: Any, spec: jax.ShapeDtypeStruct) -> Any:
        if any(size > target_size for size, target_size in zip(leaf.shape[1:], spec.shape, strict=True)):
            leaf = leaf[:, *map(slice, spec.shape)]
        if leaf.shape[1:] == spec.shape:
            return leaf
        pad_widths = [
            (0, target_size - size) for size, target_size in zip(leaf.shape[1:], spec.shape, strict=True)
        ]
        return leaf.__array_namespace__().pad(leaf, [(0, 0), *pad_widths])

    return jax.tree.map(resize_leaf, batch, example_spec)


def concatenate_batches(batches: Sequence[Any]) -> Any:
    """Concatenate `batches`. The result is on a device if the first batch is, and otherwise on the host."""
    if len(batches) == 1:
        return batches[0]
    return jax.tree.map(lambda *leaves: leaves[0].__array_namespace__().concatenate(leaves), *batches)


def map_by_length(lengths: np.ndarray, compute: Callable[[np.ndarray, int], Any]) -> Any:
    """Call `compute(indices, length)` once for each distinct value of `lengths`.

    Returns:
        The results as one batch in the order of `lengths`, padded to the shapes of the longest.
    """
    batches = [compute(np.flatnonzero(lengths == length), length) for length in np.unique(lengths).tolist()]
    if len(batches) == 1:
        return batches[0]
    longest_spec = get_example_spec(batches[-1])
    sorted_batch = concatenate_batches([pad_or_truncate(batch, longest_spec) for batch in batches])
    return take_rows(sorted_batch, lengths.argsort(kind="stable").argsort())
