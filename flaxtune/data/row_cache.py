"""A cache of equally shaped rows that fills a memory budget first, then a disk budget, then drops rows."""

import math
import shutil
import tempfile
import threading
import weakref
from contextlib import ExitStack
from io import FileIO
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from flaxtune.data.settings import Budget
from flaxtune.system.atomic_files import get_cache_directory

StorageTier = Literal["memory", "disk"]
MIN_FREE_DISK_BYTES = 10**9  # a cache must leave enough disk space for the next checkpoint
_NO_SLOT = -1


class Allowance:
    """A thread-safe counter of the unused bytes of a `Budget`, which several caches can share."""

    def __init__(self, budget: Budget) -> None:
        self.free_bytes = {"memory": int(budget.memory_gb * 1e9), "disk": int(budget.disk_gb * 1e9)}
        # Reentrant, because the garbage collector may finalize a RowCache while this thread holds the lock.
        self._lock = threading.RLock()

    def reserve_rows(self, tier: StorageTier, row_count: int, row_bytes: int) -> int:
        """Reserve space in `tier` for up to `row_count` rows, and return the number of rows reserved."""
        with self._lock:
            reserved_count = min(row_count, self.free_bytes[tier] // row_bytes)
            self.free_bytes[tier] -= reserved_count * row_bytes
            return reserved_count

    def release_bytes(self, tier: StorageTier, byte_count: int) -> None:
        """Make `byte_count` reserved bytes of `tier` available again."""
        with self._lock:
            self.free_bytes[tier] += byte_count


class RowCache:
    """A thread-safe cache of `row_count` rows, each an array of `shape` and `dtype`.

    `put` drops the rows that exceed `allowance`, so call `has` before `get`. A row is never evicted, and
    the space returns to `allowance` when the cache is garbage-collected.
    """

    def __init__(
        self, row_count: int, shape: tuple[int, ...], dtype: DTypeLike, allowance: Allowance
    ) -> None:
        self.shape = tuple(shape)
        self.dtype = np.dtype(dtype)
        self._row_bytes = math.prod(shape) * self.dtype.itemsize
        self._allowance = allowance
        # Slots below the memory capacity are in memory, and the rest are in the file. Both fill from the
        # start, and the OS commits a page on its first write, so resident memory equals reserved memory.
        self._memory_capacity = min(row_count, allowance.free_bytes["memory"] // self._row_bytes)
        self._memory = np.empty((self._memory_capacity, self._row_bytes), np.uint8)
        self._file: FileIO | None = None
        self._slots = np.full(row_count, _NO_SLOT)
        self._row_counts: dict[StorageTier, int] = {"memory": 0, "disk": 0}
        self._lock = threading.Lock()
        self._cleanup = ExitStack()
        self._cleanup.callback(_release_rows, allowance, self._row_counts, self._row_bytes)
        weakref.finalize(self, self._cleanup.close)

    def has(self, indices: ArrayLike) -> np.ndarray:
        """Return whether each row is cached, as a boolean array."""
        with self._lock:
            return self._slots[np.asarray(indices, np.intp)] != _NO_SLOT

    def put(self, indices: ArrayLike, array: ArrayLike) -> None:
        """Cache the rows of `array` at `indices`, as far as the budget allows. No row is overwritten."""
        indices = np.asarray(indices, np.intp)
        array = np.ascontiguousarray(array, self.dtype)
        if array.shape != (len(indices), *self.shape):
            raise ValueError(f"Expected an array of shape {(len(indices), *self.shape)}, not {array.shape}.")
        rows = array.reshape(-1).view(np.uint8).reshape(len(indices), self._row_bytes)
        with self._lock:
            unique_positions = np.unique(indices, return_index=True)[1]
            new_positions = unique_positions[self._slots[indices[unique_positions]] == _NO_SLOT]
            first_slot = self._row_counts["memory"]
            requested_count = min(len(new_positions), self._memory_capacity - first_slot)
            reserved_count = self._allowance.reserve_rows("memory", requested_count, self._row_bytes)
            memory_positions = new_positions[:reserved_count]
            disk_positions = new_positions[reserved_count:]
            self._memory[first_slot : first_slot + reserved_count] = rows[memory_positions]
            self._slots[indices[memory_positions]] = np.arange(first_slot, first_slot + reserved_count)
            self._row_counts["memory"] += reserved_count
            self._spill_to_disk(indices[disk_positions], rows[disk_positions])

    def get(self, indices: ArrayLike) -> np.ndarray:
        """Return a copy of the rows at `indices`, or raise a KeyError if any of them is not cached."""
        indices = np.asarray(indices, np.intp)
        with self._lock:
            slots = self._slots[indices]
            if (slots == _NO_SLOT).any():
                raise KeyError(
                    f"Rows {indices[slots == _NO_SLOT].tolist()} are not cached; call `has` first."
                )
            if self._file is None:
                rows = self._memory[slots]
            else:
                rows = np.empty((len(slots), self._row_bytes), np.uint8)
                for row, slot in zip(rows, slots.tolist(), strict=True):
                    if slot < self._memory_capacity:
                        row[:] = self._memory[slot]
                    else:
                        self._file.seek((slot - self._memory_capacity) * self._row_bytes)
                        self._file.readinto(row)
        return rows.view(self.dtype).reshape(len(indices), *self.shape)

    def _spill_to_disk(self, indices: np.ndarray, rows: np.ndarray) -> None:
        reserved_count = self._allowance.reserve_rows("disk", len(rows), self._row_bytes)
        try:
            written_count = self._append_rows(rows[:reserved_count]) if reserved_count else 0
        except OSError:  # a full or read-only disk only slows the run down
            written_count = 0
        self._allowance.release_bytes("disk", (reserved_count - written_count) * self._row_bytes)
        first_slot = self._memory_capacity + self._row_counts["disk"]
        self._slots[indices[:written_count]] = first_slot + np.arange(written_count)
        self._row_counts["disk"] += written_count

    def _append_rows(self, rows: np.ndarray) -> int:
        """Append `rows` to the temporary file, and return the number that were written completely."""
        directory = get_cache_directory()
        directory.mkdir(parents=True, exist_ok=True)
        if shutil.disk_usage(directory).free < rows.nbytes + MIN_FREE_DISK_BYTES:
            return 0
        if self._file is None:
            self._file = self._cleanup.enter_context(tempfile.TemporaryFile(dir=directory, buffering=0))  # noqa: SIM115
        self._file.seek(self._row_counts["disk"] * self._row_bytes)
        return self._file.write(rows.data) // self._row_bytes


def _release_rows(allowance: Allowance, row_counts: dict[StorageTier, int], row_bytes: int) -> None:
    for tier, row_count in row_counts.items():
        allowance.release_bytes(tier, row_count * row_bytes)
