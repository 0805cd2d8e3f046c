"""The assignment of examples to hosts. It is fixed for a run, so each host caches only its own shard."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from flaxtune.core.paths import PyTree
from flaxtune.data.batch_order import order_by_length
from flaxtune.data.splitting.split import Dataset
from flaxtune.execution.devices import allgather_rows, round_to_device_count


class EpochBatches(NamedTuple):
    """This host's part of each training batch of an epoch.

    Attributes:
        indices: [steps, local batch size] indices into the dataset.
        mask: [steps, local batch size], false for the examples that only pad the last batch.
        lengths: [steps] the sequence length of each batch.
    """

    indices: np.ndarray
    mask: np.ndarray
    lengths: np.ndarray


class HostSharding:
    """Each host reads a contiguous slice of every training batch, and of every other split.

    Attributes:
        batch_size: the number of examples in a step, over all hosts.
        steps_per_epoch: the number of batches, of which the last may be padded.
        batch_lengths: [steps] the sequence length of each batch of the first epoch.
    """

    def __init__(self, dataset: Dataset, lengths: np.ndarray, batch_size: int, seed: int) -> None:
        self._train_indices = dataset.splits["train"]
        self._train_lengths = lengths[self._train_indices]
        self._seed = seed
        self.batch_size = batch_size
        self.steps_per_epoch = math.ceil(len(self._train_indices) / batch_size)
        host_count = jax.process_count()
        positions_by_host = np.arange(round_to_device_count(batch_size)).reshape(host_count, -1)
        self._local_positions = positions_by_host[jax.process_index()].clip(max=batch_size - 1)
        self._host_by_example = np.zeros(len(dataset.rows), int)
        for indices in dataset.splits.values():
            self._host_by_example[indices] = np.linspace(0, host_count, len(indices), endpoint=False)
        first_epoch_indices, self.batch_lengths = self._get_epoch_order(0)
        self._host_by_example[first_epoch_indices] = np.arange(batch_size) // positions_by_host.shape[1]

    def select_local(self, indices: np.ndarray) -> np.ndarray:
        """Return those of `indices` that are assigned to this host."""
        return indices[self._host_by_example[indices] == jax.process_index()]

    def get_epoch_batches(self, epoch: int) -> EpochBatches:
        """Return this host's part of each batch of `epoch`."""
        indices, lengths = self._get_epoch_order(epoch)
        mask = np.arange(indices.size).reshape(indices.shape) < len(self._train_indices)
        return EpochBatches(indices[:, self._local_positions], mask[:, self._local_positions], lengths)

    def map_across_hosts(self, compute: Callable[[np.ndarray], PyTree], indices: np.ndarray) -> PyTree:
        """Return `compute(indices)` on every host, each of which computes only its own shard."""
        if jax.process_count() == 1:
            return compute(indices)
        local_indices = self.select_local(indices)
        # A host with an empty shard still needs the structure of the result.
        local_rows = compute(local_indices if len(local_indices) else indices[:1])
        inverse_permutation = self._host_by_example[indices].argsort(kind="stable").argsort()

        def gather_leaf(leaf: np.ndarray) -> np.ndarray:
            return np.concatenate(allgather_rows(leaf[: len(local_indices)]))[inverse_permutation]

        return jax.tree.map(gather_leaf, local_rows)

    def _get_epoch_order(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        order, lengths = order_by_length(self._train_lengths, self.batch_size, self._seed, epoch)
        return self._train_indices[order], lengths
