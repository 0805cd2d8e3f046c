"""Caches of what the runs of one process can reuse: data, compiled functions and features."""

import threading
from collections.abc import Callable, Hashable
from typing import NamedTuple

from flaxtune.core.paths import PyTree
from flaxtune.data.example import Source
from flaxtune.data.row_cache import Allowance
from flaxtune.data.scan import ScannedExamples
from flaxtune.data.settings import Budget
from flaxtune.data.splitting.split import Dataset
from flaxtune.data.tree_row_cache import TreeRowCache
from flaxtune.execution.compiled import CompiledFunction
from flaxtune.inputs.base import Inputs
from flaxtune.tasks.base import Task


class KeyedCache[T]:
    """A thread-safe cache that creates each value once."""

    def __init__(self) -> None:
        self._values: dict[Hashable, T] = {}
        self._locks: dict[Hashable, threading.Lock] = {}

    def __getitem__(self, key: Hashable) -> T:
        return self._values[key]

    def get_or_create(self, key: Hashable, create: Callable[[], T]) -> T:
        """Return the value of `key`. If another thread is creating it, wait for that thread."""
        with self._locks.setdefault(key, threading.Lock()):
            if key not in self._values:
                self._values[key] = create()
            return self._values[key]

    def clear(self) -> None:
        """Remove all values."""
        self._values.clear()
        self._locks.clear()


class FeatureKey(NamedTuple):
    """Everything that determines a set of cached features.

    Attributes:
        prefix: identifies the data, the preprocessing, and the stages and weights that computed them.
        length: the sequence length, or 0 for inputs of a fixed shape.
        view: the augmented view, or None for unaugmented examples.
        seed: the seed of the augmentation, or None for unaugmented examples.
    """

    prefix: Hashable
    length: int
    split: str
    view: int | None
    seed: int | None


class ProcessCache:
    """The caches of a process, with one budget for the memory and disk space of all cached rows.

    Args:
        budget: the limits on cached examples and features.
        keep_features_across_runs: also store and keep the features that only a later run would read.
    """

    def __init__(self, budget: Budget | None = None, *, keep_features_across_runs: bool = False) -> None:
        self.allowance = Allowance(budget or Budget())
        self.keep_features_across_runs = keep_features_across_runs
        self.opened_sources = KeyedCache[tuple[Task, Source]]()
        self.parsed_sources = KeyedCache[Source]()
        self.scans = KeyedCache[ScannedExamples]()
        self.datasets = KeyedCache[tuple[Inputs, Dataset]]()
        self.compiled_functions = KeyedCache[CompiledFunction]()
        self.metric_functions = KeyedCache[Callable[..., PyTree]]()
        self.features: dict[FeatureKey, TreeRowCache] = {}

    def clear_data_and_functions(self) -> None:
        """Remove everything except the features."""
        self.opened_sources.clear()
        self.parsed_sources.clear()
        self.scans.clear()
        self.datasets.clear()
        self.compiled_functions.clear()
        self.metric_functions.clear()
