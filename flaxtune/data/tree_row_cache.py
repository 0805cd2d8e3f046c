"""A row cache for examples that are pytrees of arrays."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np


class TreeRowCache:
    """A cache with the interface of `RowCache` that delegates each leaf to a cache of its own.

    Args:
        example_spec: the `jax.ShapeDtypeStruct` pytree of one example.
        create_leaf_cache: returns the cache for a leaf of `example_spec`.
    """

    def __init__(self, example_spec: Any, create_leaf_cache: Callable[[jax.ShapeDtypeStruct], Any]) -> None:
        leaves, self._structure = jax.tree.flatten(example_spec)
        self._leaf_caches = [create_leaf_cache(leaf) for leaf in leaves]

    def has(self, indices: np.ndarray) -> np.ndarray:
        """Return whether every leaf of each row is cached, as a boolean array."""
        return np.logical_and.reduce([cache.has(indices) for cache in self._leaf_caches])

    def put(self, indices: np.ndarray, batch: Any) -> None:
        """Cache the rows of `batch` at `indices`, as far as the budget allows."""
        for cache, leaf in zip(self._leaf_caches, jax.tree.leaves(batch), strict=True):
            cache.put(indices, leaf)

    def get(self, indices: np.ndarray) -> Any:
        """Return the rows at `indices` as a batch. All of them must be cached."""
        return jax.tree.unflatten(self._structure, [cache.get(indices) for cache in self._leaf_caches])

    def get_or_compute(self, indices: np.ndarray, compute: Callable[[np.ndarray], Any]) -> Any:
        """Return the rows at `indices`, calling `compute(missing_indices)` for the uncached ones.

        The computed rows are cached as far as the budget allows.
        """
        is_cached = self.has(indices)
        if is_cached.all():
            return self.get(indices)
        computed_batch = compute(indices[~is_cached])
        self.put(indices[~is_cached], computed_batch)
        if not is_cached.any():
            return computed_batch

        def merge_rows(cached_rows: Any, computed_rows: Any) -> np.ndarray:
            rows = np.empty((len(indices), *computed_rows.shape[1:]), computed_rows.dtype)
            rows[is_cached] = cached_rows
            rows[~is_cached] = computed_rows
            return rows

        return jax.tree.map(merge_rows, self.get(indices[is_cached]), computed_batch)
