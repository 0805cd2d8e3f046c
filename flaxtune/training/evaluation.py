"""Computing a model's outputs on a split, and their metrics."""

import functools
from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np

from flaxtune.config.schema import TrainingSettings
from flaxtune.core.paths import PyTree
from flaxtune.data.batch_ops import count_rows, take_rows
from flaxtune.execution import devices
from flaxtune.execution.process_cache import ProcessCache
from flaxtune.execution.stage_runner import StageRunner
from flaxtune.execution.staged_model import ModelState
from flaxtune.ops.backend import get_compiler_options, precise_jit, use_deterministic_ops
from flaxtune.tasks.base import Task
from flaxtune.tasks.calibration import Calibration
from flaxtune.tasks.losses import WeightedMean
from flaxtune.tasks.metrics.intervals import compute_intervals, finite_or_none
from flaxtune.training.batching import ProgressCallback, map_examples
from flaxtune.training.data import TrainingData
from flaxtune.training.feature_cache import FeatureCache


class SplitOutputs(NamedTuple):
    """What evaluation keeps of a model's outputs, with a row for each example.

    Attributes:
        outputs: the outputs in float32, or None if the task has no named outputs, as they may be large.
        example_metrics: the value for each example, of each metric that is a mean over examples.
        features: the inputs of the linear head.
        pooled_features: the pooled output of each stage before the head.
        raw_outputs: the unconverted outputs, which are kept only until `add_batch_metrics` has read them.
    """

    outputs: np.ndarray | None
    example_metrics: dict[str, np.ndarray | WeightedMean]
    features: np.ndarray | None = None
    pooled_features: tuple[np.ndarray, ...] = ()
    raw_outputs: PyTree = None


def compute_split_outputs(
    data: TrainingData,
    runner: StageRunner,
    features: FeatureCache,
    state: ModelState,
    split: str,
    *,
    batch_size: int,
    depths_to_store: Collection[int] = (),
    show_progress: ProgressCallback,
) -> SplitOutputs:
    """Run the model on the unaugmented examples of `split`.

    Args:
        batch_size: the default batch size of the `PerBatch` metrics.
        depths_to_store: the depths whose outputs are added to `features`.
    """
    task = data.task
    state = state._replace(weights=runner.sharding_policy.put_local(state.weights))
    keeps_features = split == "val" and task.outputs and runner.model.head_group

    def compute_chunk(chunk: np.ndarray) -> SplitOutputs:
        backbone_output = features.get_features(
            runner.stage_count - 1, state.weights, chunk, split, None, depths_to_store
        )
        outputs = runner.run_head(state, backbone_output, data.lengths[chunk[0]]).values
        targets = take_rows(data.targets, chunk)
        result = collect_outputs(task, outputs, targets, runner.cache, deterministic=runner.deterministic)
        if not keeps_features:
            return result
        return result._replace(
            features=np.asarray(backbone_output.values, np.float32),
            pooled_features=backbone_output.pooled_features,
        )

    indices = data.get_indices(split)
    return add_batch_metrics(
        task,
        map_examples(data, runner, compute_chunk, indices, f"evaluating, {split}", show_progress),
        data.get_targets(split),
        batch_size,
        runner.cache,
        content_hashes=data.dataset.content_hashes[indices],
        deterministic=runner.deterministic,
    )


def collect_outputs(
    task: Task, outputs: PyTree, targets: PyTree, cache: ProcessCache, *, deterministic: bool = True
) -> SplitOutputs:
    """Return what evaluation keeps of the model's `outputs` for one chunk."""
    example_metrics = {}
    if any(metric.function for metric in task.metrics):
        compute_metrics = cache.metric_functions.get_or_create(
            ("per example", task, deterministic),
            lambda: _jit_metrics(task.compute_example_metrics, deterministic),
        )
        example_metrics = compute_metrics(outputs, targets)
    return SplitOutputs(
        np.asarray(outputs, np.float32) if task.outputs else None,
        example_metrics,
        raw_outputs=outputs if task.batch_metrics else None,
    )


def add_batch_metrics(
    task: Task,
    split_outputs: SplitOutputs,
    targets: PyTree,
    batch_size: int,
    cache: ProcessCache,
    *,
    content_hashes: np.ndarray | None = None,
    deterministic: bool = True,
) -> SplitOutputs:
    """Add the `PerBatch` metrics to the outputs of a whole split, so that chunks and hosts have no effect.

    With the examples' `content_hashes`, their order has no effect either.
    """
    if not task.batch_metrics:
        return split_outputs
    compute_metrics = cache.metric_functions.get_or_create(
        ("per batch", task, batch_size, deterministic),
        lambda: _jit_metrics(
            functools.partial(task.compute_batch_metrics, batch_size=batch_size), deterministic
        ),
    )
    order = (
        np.arange(count_rows(targets)) if content_hashes is None else content_hashes.argsort(kind="stable")
    )
    sorted_metrics = compute_metrics(*take_rows((split_outputs.raw_outputs, targets), order))
    batch_metrics = take_rows(devices.copy_to_host(sorted_metrics), order.argsort())
    return split_outputs._replace(
        example_metrics=split_outputs.example_metrics | batch_metrics, raw_outputs=None
    )


def compute_scores(
    task: Task, split_outputs: SplitOutputs, targets: PyTree, calibration: Calibration | None = None
) -> dict[str, float | None]:
    """Return the value of each of the task's metrics, or None where it is undefined."""
    means = _compute_means(split_outputs)
    if split_outputs.outputs is None:
        return means
    if calibration is None:
        return task.scores(split_outputs.outputs, targets) | means
    return task.compute_calibrated_scores(split_outputs.outputs, targets, calibration) | means


def summarize_split(
    task: Task, split_outputs: SplitOutputs, targets: PyTree, calibration: Calibration
) -> dict[str, PyTree]:
    """Return a split's entry in summary.json: its metrics, with their confidence intervals."""
    summary = {}
    if split_outputs.outputs is not None:
        summary = task.compute_split_summary(split_outputs.outputs, targets, calibration)
    example_count = count_rows(targets)
    compute_means = functools.partial(_compute_means, split_outputs)
    intervals = summary.get("interval", {})
    if split_outputs.example_metrics:
        # Examples share their batch's value, so resampling them would give too narrow an interval.
        metrics = [metric for metric in task.metrics if metric.name not in task.batch_metrics]
        intervals = intervals | compute_intervals(compute_means, (example_count,), metrics)
    return (
        summary | compute_means(np.ones(example_count)) | {"examples": example_count, "interval": intervals}
    )


def fit_calibration(data: TrainingData, settings: TrainingSettings, val_outputs: SplitOutputs) -> Calibration:
    """Return the calibration that is fitted to `val_outputs`, or the task's default if calibration is off."""
    if val_outputs.outputs is None or not settings.calibrate:
        return data.task.default_calibration
    parent_calibration = data.warm_start.calibration if data.warm_start else None
    return data.task.calibrate(val_outputs.outputs, data.get_targets("val"), parent_calibration)


def _jit_metrics(function: Callable[..., PyTree], deterministic: bool) -> Callable[..., PyTree]:
    with use_deterministic_ops(deterministic):
        return precise_jit(function, compiler_options=get_compiler_options())


def _compute_means(
    split_outputs: SplitOutputs, sample_weights: np.ndarray | None = None
) -> dict[str, float | None]:
    return {
        name: _compute_mean(values, sample_weights) for name, values in split_outputs.example_metrics.items()
    }


def _compute_mean(values: np.ndarray | WeightedMean, sample_weights: np.ndarray | None) -> float | None:
    if isinstance(values, WeightedMean):
        weights = np.asarray(values.weights, float) * (1 if sample_weights is None else sample_weights)
        return finite_or_none(weights @ np.asarray(values.values) / weights.sum()) if weights.any() else None
    if sample_weights is None:
        return finite_or_none(values.mean(dtype=float))
    return finite_or_none(sample_weights @ values / len(values))
