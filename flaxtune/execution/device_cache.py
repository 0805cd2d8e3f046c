"""A cache of features in an accelerator's memory."""

import functools
import weakref
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from flaxtune.core.paths import PyTree
from flaxtune.data.batch_ops import get_example_spec, make_batch_spec, pad_or_truncate, take_rows
from flaxtune.data.row_cache import Allowance, RowCache
from flaxtune.data.tree_row_cache import TreeRowCache
from flaxtune.execution.devices import get_sharding
from flaxtune.ops.backend import get_device_memory

MAX_MEMORY_FRACTION = 0.25  # of a device's memory, for all caches together
_live_caches: weakref.WeakSet["DeviceRowCache"] = weakref.WeakSet()


class DeviceRowCache(TreeRowCache):
    """Rows in device memory. One compiled function reads or writes all the leaves of a row.

    Args:
        example_count: the number of examples in the dataset.
        cached_indices: the indices of the examples for which memory is allocated.
        row_spec: the shapes and dtypes of one row. A shorter row is padded when it is stored.
    """

    def __init__(self, example_count: int, cached_indices: np.ndarray, row_spec: PyTree) -> None:
        self._capacity = len(cached_indices)
        self._slots = np.full(example_count, self._capacity)
        self._slots[cached_indices] = np.arange(self._capacity)
        self._is_stored = np.zeros(example_count, bool)
        leaf_specs, treedef = jax.tree.flatten(make_batch_spec(row_spec, self._capacity))
        self.arrays = jax.tree.unflatten(treedef, _create_allocator(*leaf_specs)())
        _live_caches.add(self)

    def has(self, indices: np.ndarray) -> np.ndarray:
        """Return whether the row of each of `indices` is stored."""
        return self._is_stored[indices]

    def put(self, indices: np.ndarray, rows: PyTree) -> None:
        """Store `rows`, except those of repeated indices and of indices that have no slot."""
        _, first_positions = np.unique(indices, return_index=True)
        slots = np.full(len(indices), self._capacity)  # the scatter drops an out-of-bounds slot
        slots[first_positions] = self._slots[indices[first_positions]]
        self.arrays = _scatter_rows(self.arrays, slots, rows)
        self._is_stored[indices] = self._slots[indices] < self._capacity

    def get(self, indices: np.ndarray) -> PyTree:
        """Return the stored rows of `indices`."""
        return _gather_rows(self.arrays, self._slots[indices])

    def get_or_compute(self, indices: np.ndarray, compute: Callable[[np.ndarray], PyTree]) -> PyTree:
        """Return the rows of `indices`, all of which are computed if any is missing.

        Computing only the missing rows would compile a function for each row count.
        """
        if self.has(indices).all():
            return self.get(indices)
        rows = compute(indices)
        self.put(indices, rows)
        # Reading the rows back compiles `get` in this epoch, so that later epochs compile nothing.
        return self.get(indices) if self.has(indices).all() else rows


def get_free_cache_bytes() -> float:
    """Return the device memory that is still available to caches."""
    used_bytes = sum(count_bytes(cache.arrays) for cache in _live_caches)
    return MAX_MEMORY_FRACTION * get_device_memory() - used_bytes


def create_row_cache(
    example_count: int, cached_indices: np.ndarray, row_spec: PyTree, allowance: Allowance
) -> TreeRowCache:
    """Return a cache on the device if it fits there, and otherwise one on the host, within `allowance`."""
    if 0 < len(cached_indices) * count_bytes(row_spec) <= get_free_cache_bytes():
        return DeviceRowCache(example_count, cached_indices, row_spec)
    return TreeRowCache(row_spec, lambda leaf: RowCache(example_count, leaf.shape, leaf.dtype, allowance))


def count_bytes(tree: PyTree) -> int:
    """Return the total size of a tree of arrays, or of their specs."""
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


@functools.cache
def _create_allocator(*specs: jax.ShapeDtypeStruct) -> Callable[[], list[Array]]:
    return jax.jit(lambda: list(map(jnp.zeros_like, specs)), out_shardings=get_sharding(local=True))


@functools.partial(jax.jit, donate_argnums=0)
def _scatter_rows(arrays: PyTree, slots: Array, rows: PyTree) -> PyTree:
    rows = pad_or_truncate(rows, get_example_spec(arrays))
    return jax.tree.map(lambda array, values: array.at[slots].set(values, mode="drop"), arrays, rows)


_gather_rows = jax.jit(take_rows)
