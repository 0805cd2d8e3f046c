"""Passing examples through the frozen stages: as training batches, or as chunks of a split.

A stage is one of the submodules that a model applies in sequence.
"""

from collections.abc import Callable, Generator, Iterator
from typing import Any, NamedTuple

import numpy as np

from flaxtune.core.paths import PyTree
from flaxtune.data.batch_ops import concatenate_batches, pad_or_truncate, take_rows
from flaxtune.execution import devices
from flaxtune.execution.device_cache import DeviceRowCache
from flaxtune.execution.stage_runner import StageRunner
from flaxtune.execution.staged_model import Weights
from flaxtune.ops.backend import is_cpu_backend
from flaxtune.training.data import TrainingData
from flaxtune.training.feature_cache import FeatureCache
from flaxtune.training.plan import CachePlan

ProgressCallback = Callable[[str, int, int], None]  # a label, the completed count and the total count
_BatchFunction = Callable[[np.ndarray], PyTree]  # from dataset indices to a row for each


class Batch(NamedTuple):
    """The arrays of one training step.

    Attributes:
        inputs: the output of the leading frozen stages.
        weights: [batch] the weight of each example in the loss, which is 0 for padding.
    """

    inputs: PyTree
    targets: PyTree
    weights: Any


class SizedBatch(NamedTuple):
    """A batch with its example count, which excludes the padding, and its sequence length."""

    batch: Batch
    example_count: int
    length: int


def iterate_training_batches(
    data: TrainingData,
    runner: StageRunner,
    features: FeatureCache,
    weights: Weights,
    epoch: int,
    batch_range: range,
    cache_plan: CachePlan,
) -> Generator[SizedBatch]:
    """Yield the batches `batch_range` of `epoch`, on the devices.

    The last batch of an epoch is padded to the shape of the others. The `weights` of the frozen stages must
    be on this host's devices.
    """
    task = data.task
    depth = features.frozen_depth
    batch_size = data.host_sharding.batch_size
    train_count = len(data.get_indices("train"))
    batch_indices, masks, lengths = (
        table[batch_range] for table in data.host_sharding.get_epoch_batches(epoch)
    )

    def get_inputs(indices: np.ndarray) -> PyTree:
        output = features.get_features(
            depth, weights, indices, "train", cache_plan.view, cache_plan.depths_to_store
        )
        # Cached and computed features get one sharding, so that they share their compiled functions.
        return output.values if is_cpu_backend() else devices.shard_local_batch(output.values)

    if runner.inputs.varies_in_length:
        inputs = (
            _get_padded_inputs(data, runner, get_inputs, indices, runner.get_activation_spec(depth, length))
            for indices, length in zip(batch_indices, lengths.tolist(), strict=True)
        )
    else:
        inputs = _iterate_fixed_shape_inputs(runner, get_inputs, batch_indices)
    for step, indices, mask, length in zip(batch_range, batch_indices, masks, lengths.tolist(), strict=True):
        targets = take_rows(data.targets, indices)
        batch = Batch(
            next(inputs), task.get_training_targets(targets), task.get_example_weights(targets) * mask
        )
        example_count = min(batch_size, train_count - step * batch_size)
        yield SizedBatch(devices.make_global_batch(batch), example_count, length)


def iterate_chunks(data: TrainingData, runner: StageRunner, indices: np.ndarray) -> Iterator[np.ndarray]:
    """Yield `indices` in chunks that each have one sequence length, shortest first."""
    return (
        indices[row_indices]
        for row_indices, _ in _iterate_row_indices_by_length(runner, data.lengths[indices])
    )


def map_examples(
    data: TrainingData,
    runner: StageRunner,
    compute: _BatchFunction,
    indices: np.ndarray,
    label: str,
    show_progress: ProgressCallback,
) -> PyTree:
    """Apply `compute` to `indices` in chunks, and return all rows in the order of `indices` on every host."""

    def compute_shard(local_indices: np.ndarray) -> PyTree:
        results = []
        done_count = 0
        for chunk in iterate_chunks(data, runner, local_indices):
            result = compute(runner.pad_to_batch_size(chunk, data.lengths[chunk[0]]))
            results.append(take_rows(devices.copy_to_host(result), slice(len(chunk))))
            done_count += len(chunk)
            show_progress(label, done_count, len(local_indices))
        if not runner.inputs.varies_in_length:
            return concatenate_batches(results)
        inverse_permutation = data.lengths[local_indices].argsort(kind="stable").argsort()
        return take_rows(concatenate_batches(results), inverse_permutation)

    return data.host_sharding.map_across_hosts(compute_shard, indices)


def _iterate_fixed_shape_inputs(
    runner: StageRunner, get_inputs: _BatchFunction, batch_indices: np.ndarray
) -> Generator[PyTree]:
    """Yield the inputs of each batch. Several batches pass through the frozen stages together."""
    batch_size = batch_indices.shape[1]
    for chunk in runner.split_into_chunks(batch_indices.ravel(), batch_size):
        inputs = get_inputs(runner.pad_to_batch_size(chunk))
        for start in range(0, len(chunk), batch_size):
            yield take_rows(inputs, slice(start, start + batch_size))


def _get_padded_inputs(
    data: TrainingData, runner: StageRunner, get_inputs: _BatchFunction, indices: np.ndarray, row_spec: PyTree
) -> PyTree:
    """Return the inputs of a batch of mixed sequence lengths, padded to `row_spec`."""
    if is_cpu_backend():
        return pad_or_truncate(get_inputs(indices), row_spec)
    # Full chunks are scattered into a buffer, as concatenating them would compile for each mix of sizes.
    buffer = DeviceRowCache(len(indices), np.arange(len(indices)), row_spec)
    for row_indices, length in _iterate_row_indices_by_length(runner, data.lengths[indices]):
        padded_row_indices = runner.pad_to_batch_size(row_indices, length)
        buffer.put(padded_row_indices, get_inputs(indices[padded_row_indices]))
    return buffer.arrays


def _iterate_row_indices_by_length(
    runner: StageRunner, lengths: np.ndarray
) -> Iterator[tuple[np.ndarray, int]]:
    """Yield chunks of indices into `lengths`, each with the length that all of its examples have."""
    for length in np.unique(lengths).tolist():
        for row_indices in runner.split_into_chunks(np.flatnonzero(lengths == length), length=length):
            yield row_indices, length
