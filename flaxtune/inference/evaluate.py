"""Evaluating a trained model on labelled data, alone or in a paired comparison with another model."""

import dataclasses
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from flaxtune.config.schema import parse_config
from flaxtune.core.paths import PyTree
from flaxtune.data.batch_ops import concatenate_batches, get_example_spec, take_rows
from flaxtune.data.example import Example, format_names
from flaxtune.data.row_cache import Allowance
from flaxtune.data.scan import SINGLE_HOST, ScannedExamples
from flaxtune.data.splitting.evaluation import create_evaluation_dataset
from flaxtune.data.splitting.split import Dataset
from flaxtune.errors import InputError
from flaxtune.execution.stage_runner import MAX_BATCH_SIZE, StageOutput
from flaxtune.inference.abstention import AbstentionModel, read_abstention_model
from flaxtune.inference.trained_model import TrainedModel
from flaxtune.storage.run_directory import RunDirectory
from flaxtune.storage.schema import SPLITS_FILE
from flaxtune.tasks.coupling import check_per_example_functions
from flaxtune.tasks.metrics.intervals import compute_difference_intervals
from flaxtune.tasks.sources import open_for_task
from flaxtune.training.evaluation import (
    SplitOutputs,
    add_batch_metrics,
    collect_outputs,
    compute_scores,
    summarize_split,
)

DEFAULT_TARGET_ACCURACY = 0.95  # for counting abstentions on unknown classes, if `abstain` is not set
MAX_LISTED_CHANGES = 100  # in each of the lists `better` and `worse`


class ScoredExamples(NamedTuple):
    """A model's outputs for all the examples of `dataset`, with their targets."""

    trained_model: TrainedModel
    dataset: Dataset
    targets: PyTree
    split_outputs: SplitOutputs

    def compute_predictions(self) -> PyTree:
        """Return the calibrated probabilities or values."""
        return self.trained_model.compute_predictions(self.split_outputs.outputs)

    def compute_weighted_scores(self, sample_weights: np.ndarray) -> dict[str, float | None]:
        """Return the metrics of a resample in which example i occurs `sample_weights[i]` times."""
        indices = np.repeat(np.arange(len(sample_weights)), sample_weights.astype(int))
        outputs = SplitOutputs(self.split_outputs.outputs, self.split_outputs.example_metrics)
        return compute_scores(
            self.trained_model.model_spec.task,
            take_rows(outputs, indices),
            take_rows(self.targets, indices),
            self.trained_model.best_checkpoint.calibration,
        )


def evaluate_model(
    trained_model: TrainedModel,
    data: Any,
    settings: dict[str, Any],
    *,
    include_training: bool,
    abstain: float | None,
    against: TrainedModel | None,
) -> dict[str, Any]:
    """Return the scores of `trained_model` on `data`. See `Run.evaluate` for the arguments and the result."""
    task = trained_model.model_spec.task
    models = [trained_model, against] if against else [trained_model]
    splits_files = []
    if not include_training:
        splits_files = [file for model in models for file in model.directory.list_ancestor_splits_files()]
    if against and (against.model_spec.task.name != task.name or not task.outputs):
        raise InputError("`against` needs two runs of the same task, with named outputs such as classes.")
    abstention_model = None if abstain is None else read_abstention_model(trained_model.directory.path)
    datasets = [_open_dataset(model, data, settings, splits_files) for model in models]
    known_indices, unknown_indices = _partition_by_known_class(models, datasets)
    result: dict[str, Any] = {"examples": 0}
    if len(known_indices):
        scored = _score_examples(trained_model, _select_rows(datasets[0], known_indices))
        result = summarize_split(
            task, scored.split_outputs, scored.targets, trained_model.best_checkpoint.calibration
        )
        if abstention_model and abstain is not None:
            result["abstaining"] = _summarize_abstention(scored, abstention_model, abstain)
        if against:
            other_scored = _score_examples(against, _select_rows(datasets[1], known_indices))
            result["against"] = _compare_paired(scored, other_scored)
    notes = list(datasets[0].notes)
    if len(unknown_indices):
        unknown_dataset = _select_rows(datasets[0], unknown_indices)
        result["unknown"] = _summarize_unknown_classes(trained_model, unknown_dataset, abstain)
        classes = format_names(result["unknown"]["classes"])
        notes.append(
            f"{len(unknown_indices)} examples are not scored, because a model lacks their classes: {classes}."
        )
    return result | {"notes": notes}


def _open_dataset(
    trained_model: TrainedModel, data: Any, settings: dict[str, Any], splits_files: Sequence[Path]
) -> Dataset:
    """Read `data`. Its test split excludes what the runs of `splits_files` trained or validated on."""
    task = trained_model.model_spec.task
    inputs = trained_model.model_spec.inputs
    config = parse_config(None, _get_default_read_settings(trained_model, data), settings)
    if unsupported_keys := sorted(config.model_fields_set - {"reading", "target", "budget"}):
        raise InputError(
            f"evaluate takes only `reading`, `target` and `budget`, not {unsupported_keys[0]!r}."
        )
    source = task.parse_targets(open_for_task(task, data, config.reading, config.target))
    allowance = Allowance(config.budget)

    def scan_examples(examples: Sequence[Example], cached_count: int) -> ScannedExamples:
        return inputs.scan_examples(examples, allowance, cached_count, None, SINGLE_HOST)

    dataset = create_evaluation_dataset(source, scan_examples, splits_files)
    inputs.check_compatible(dataset)
    return dataset


def _get_default_read_settings(trained_model: TrainedModel, data: Any) -> dict[str, Any]:
    """Return the run's `reading` and `target` for its own data, and its column names for other data."""
    run_config = trained_model.directory.read_config()
    reading = run_config.reading
    target = run_config.target
    is_path = isinstance(data, str | os.PathLike)
    if is_path and run_config.data in (data, os.path.abspath(data)):
        return {"reading": reading, "target": target}
    is_single_label = trained_model.model_spec.task.is_single_label
    if is_path and Path(data).name == SPLITS_FILE and RunDirectory(Path(data).parent).has_run:
        target_settings = {"target": target, "reading.label_column": reading.label_column}
        return {"reading.text_column": reading.text_column} | ({} if is_single_label else target_settings)
    columns = {key: getattr(reading, key) for key in ("image_column", "text_column", "label_column")}
    if is_single_label and target and len(target) == 1:
        # Unlike `target`, a label column is also accepted for class directories, which have no table.
        return {"reading": columns | {"label_column": target[0]}}
    return {"reading": columns, "target": target}


def _partition_by_known_class(
    models: list[TrainedModel], datasets: list[Dataset]
) -> tuple[np.ndarray, np.ndarray]:
    """Split the test examples' indices into those whose class every model has, and the others."""
    if len({tuple(dataset.names) for dataset in datasets}) > 1:
        raise InputError("The two runs read different examples from this data, so they cannot be paired.")
    indices = np.intersect1d(datasets[0].splits["test"], datasets[-1].splits["test"])
    if not models[0].model_spec.task.is_single_label:
        return indices, indices[:0]
    shared_classes = set.intersection(*(set(model.model_spec.task.outputs) for model in models))
    is_known = np.array([datasets[0].rows[index].example.label in shared_classes for index in indices], bool)
    return indices[is_known], indices[~is_known]


def _select_rows(dataset: Dataset, indices: np.ndarray) -> Dataset:
    return dataclasses.replace(dataset, rows=[dataset.rows[index] for index in indices])


def _iterate_outputs(
    trained_model: TrainedModel, dataset: Dataset
) -> Iterator[tuple[np.ndarray, StageOutput]]:
    """Yield the row indices and the model's outputs for each chunk of `dataset`."""
    indices = np.arange(len(dataset.rows))
    # Variable-length examples are batched by length, so a larger chunk fills more batches.
    chunk_size = 8 * MAX_BATCH_SIZE if trained_model.model_spec.inputs.varies_in_length else MAX_BATCH_SIZE
    for chunk in np.split(indices, indices[chunk_size::chunk_size]):
        yield chunk, trained_model.run_batch(dataset.get_batch(chunk), len(indices))


def _score_examples(trained_model: TrainedModel, dataset: Dataset) -> ScoredExamples:
    task = trained_model.model_spec.task
    targets = task.stack_targets(dataset)
    chunk_outputs: list[SplitOutputs] = []
    for chunk, output in _iterate_outputs(trained_model, dataset):
        if not chunk_outputs:
            check_per_example_functions(task, get_example_spec(output.values), targets)
        collected = collect_outputs(task, output.values, take_rows(targets, chunk), trained_model.cache)
        chunk_outputs.append(collected._replace(pooled_features=output.pooled_features))
    split_outputs = add_batch_metrics(
        task,
        concatenate_batches(chunk_outputs),
        targets,
        trained_model.directory.read_config().batch_size,
        trained_model.cache,
        content_hashes=dataset.content_hashes,
    )
    return ScoredExamples(trained_model, dataset, targets, split_outputs)


def _summarize_abstention(
    scored: ScoredExamples, abstention_model: AbstentionModel, target_accuracy: float
) -> dict[str, Any]:
    """Return the result's `abstaining`: the coverage, and the accuracy of the accepted predictions."""
    probabilities = scored.compute_predictions()
    pooled_features = scored.split_outputs.pooled_features
    is_accepted = ~abstention_model.should_abstain(probabilities, pooled_features, target_accuracy)
    is_correct = probabilities.argmax(1) == scored.targets
    return {
        "threshold": abstention_model.find_confidence_threshold(target_accuracy),
        "declined": int((~is_accepted).sum()),
        "answered": float(is_accepted.mean()),
        "accuracy": float(is_correct[is_accepted].mean()) if is_accepted.any() else None,
    }


def _summarize_unknown_classes(
    trained_model: TrainedModel, dataset: Dataset, abstain: float | None
) -> dict[str, Any]:
    """Return the result's `unknown`, for a `dataset` of classes that a model lacks."""
    target_accuracy = DEFAULT_TARGET_ACCURACY if abstain is None else abstain
    try:
        abstention_count = _count_abstentions(trained_model, dataset, target_accuracy)
    except InputError:
        if abstain is not None:
            raise
        abstention_count = None  # the run cannot abstain, and the user did not ask for that
    return {
        "classes": sorted({row.example.label for row in dataset.rows}),
        "examples": len(dataset.rows),
        "abstain": target_accuracy,
        "declined": abstention_count,
    }


def _count_abstentions(trained_model: TrainedModel, dataset: Dataset, target_accuracy: float) -> int:
    abstention_model = read_abstention_model(trained_model.directory.path)
    count = 0
    for _, output in _iterate_outputs(trained_model, dataset):
        probabilities = trained_model.compute_predictions(output.values)
        count += int(
            abstention_model.should_abstain(probabilities, output.pooled_features, target_accuracy).sum()
        )
    return count


def _compare_paired(candidate: ScoredExamples, baseline: ScoredExamples) -> dict[str, Any]:
    """Return the result's `against`, from two models' outputs for the same examples."""
    task = candidate.trained_model.model_spec.task
    example_count = len(candidate.dataset.rows)
    candidate_scores = candidate.compute_weighted_scores(np.ones(example_count))
    baseline_scores = baseline.compute_weighted_scores(np.ones(example_count))
    differences = {}
    for name, candidate_score in candidate_scores.items():
        baseline_score = baseline_scores.get(name)
        differences[name] = (
            None if candidate_score is None or baseline_score is None else candidate_score - baseline_score
        )
    intervals = compute_difference_intervals(
        candidate.compute_weighted_scores,
        baseline.compute_weighted_scores,
        (example_count, len(task.outputs)),
        [metric for metric in task.metrics if metric.name not in task.batch_metrics],
        candidate.targets,
    )
    candidate_errors, candidate_rows = _compute_errors_and_rows(candidate)
    baseline_errors, baseline_rows = _compute_errors_and_rows(baseline)
    error_changes = candidate_errors - baseline_errors

    def list_largest_changes(changes: np.ndarray) -> list[dict[str, Any]]:
        count = min(MAX_LISTED_CHANGES, np.count_nonzero(changes > 0))
        return [
            {
                "image": candidate.dataset.names[index],
                "now": candidate_rows[index],
                "before": baseline_rows[index],
            }
            for index in np.argsort(-changes, kind="stable")[:count]
        ]

    return {
        "run": str(baseline.trained_model.directory.path),
        "scores": baseline_scores,
        "difference": differences,
        "interval": intervals,
        "got_better": int((error_changes < 0).sum()),
        "got_worse": int((error_changes > 0).sum()),
        "better": list_largest_changes(-error_changes),
        "worse": list_largest_changes(error_changes),
    }


def _compute_errors_and_rows(scored: ScoredExamples) -> tuple[np.ndarray, list[dict[str, Any]]]:
    """Return each example's error, and its row of predictions.csv without the per-class probabilities."""
    task = scored.trained_model.model_spec.task
    calibration = scored.trained_model.best_checkpoint.calibration
    predictions = scored.compute_predictions()
    probability_columns = {f"p_{name}" for name in task.outputs}
    columns = {
        name: cells
        for name, cells in task.reporter.get_prediction_columns(predictions, scored.targets, calibration)
        if name not in probability_columns
    }
    rows = [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]
    return task.reporter.compute_errors(predictions, scored.targets, calibration), rows
