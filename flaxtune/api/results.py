"""The end of a run: evaluating the best checkpoint, and writing the predictions, summary and report.

Exemplars are the head's input features for a few examples of each class, stored for a later run.
"""

import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from flaxtune.builder.build import BuiltRun
from flaxtune.data.tables.reader import write_csv
from flaxtune.execution import devices
from flaxtune.execution.stage_runner import StageRunner
from flaxtune.execution.staged_model import ModelState, StagedModel, Weights
from flaxtune.inference.abstention import AbstentionModel, write_abstention_model
from flaxtune.report.headline import get_headline_metrics
from flaxtune.storage.arrays import write_exemplars
from flaxtune.storage.checkpoints import Checkpoints
from flaxtune.storage.code_fingerprint import sample_module_outputs
from flaxtune.storage.progress import TrainingProgress
from flaxtune.storage.run_directory import RunDirectory
from flaxtune.system.atomic_files import atomic_write
from flaxtune.tasks.base import Task
from flaxtune.tasks.calibration import Calibration
from flaxtune.tasks.losses import WeightedMean
from flaxtune.tasks.replay import create_exemplars, select_extra_exemplars
from flaxtune.training.batching import ProgressCallback
from flaxtune.training.cost import Cost, estimate_stage_cost
from flaxtune.training.data import TrainingData
from flaxtune.training.evaluation import SplitOutputs, compute_split_outputs, fit_calibration, summarize_split
from flaxtune.training.feature_cache import FeatureCache
from flaxtune.training.head_fitting import compute_head_inputs, get_valid_exemplars, hash_merged_backbone
from flaxtune.training.trainer import TrainingResult

# Replay exemplars are stored features on which a warm start refits its head.
MAX_EXEMPLAR_FLOPS_FRACTION = (
    0.03  # the fraction of a run's FLOPs that computing those of training examples may take
)


class ExemplarFeatures(NamedTuple):
    """The head's inputs [examples, features] for the replay exemplars, and their dataset indices."""

    features: np.ndarray
    indices: np.ndarray


class FinalEvaluation(NamedTuple):
    """The evaluation of the best checkpoint.

    Attributes:
        selection: the `selected` entry of summary.json.
        weights: the checkpoint's weights, on the host.
        outputs_by_split: the outputs on "val", and on "test" unless that split is empty.
        total_cost: the cost of the training and of this evaluation.
    """

    selection: dict[str, Any]
    weights: Weights
    calibration: Calibration
    outputs_by_split: dict[str, SplitOutputs]
    exemplars: ExemplarFeatures | None
    total_cost: Cost


def evaluate_best_checkpoint(
    built_run: BuiltRun, result: TrainingResult, checkpoints: Checkpoints, show_progress: ProgressCallback
) -> FinalEvaluation:
    """Evaluate the best checkpoint in float32, as `predict` does. Nothing else scores the test split."""
    data = built_run.data
    runner = built_run.runner
    plan = built_run.plan
    progress = result.progress
    best = progress.find_best_checkpoint(plan.selection_metric, checkpoints.list_names())
    name, record = best or (progress.checkpoint_name, progress.history[-1])
    is_last_checkpoint = name == progress.checkpoint_name
    state = result.model_state
    if not is_last_checkpoint:
        weights = checkpoints.restore(name, "model", runner.model.initial_weights)
        state = ModelState(weights, checkpoints.read_kernel_head(name))
    can_reuse_val_outputs = is_last_checkpoint and runner.dtype == np.float32
    if runner.dtype != np.float32:
        runner = runner.with_float32()

    feature_cache = FeatureCache(data, runner, plan.settings, state.weights, plan.phases[-1].frozen_depth)
    outputs_by_split = {"val": result.val_outputs} if can_reuse_val_outputs and result.val_outputs else {}
    total_cost = Cost(progress.flops, progress.seconds)
    for split in ("val", "test"):
        if len(data.get_indices(split)) and split not in outputs_by_split:
            outputs_by_split[split] = compute_split_outputs(
                data,
                runner,
                feature_cache,
                state,
                split,
                batch_size=plan.settings.batch_size,
                show_progress=show_progress,
            )
        if split == "test" or not can_reuse_val_outputs:
            total_cost += _estimate_split_cost(data, runner, split)

    val_outputs = outputs_by_split["val"]
    calibration = fit_calibration(data, plan.settings, val_outputs)
    exemplars = None
    if state.kernel_head is None and val_outputs.features is not None:
        exemplars = ExemplarFeatures(val_outputs.features, data.get_indices("val"))
        extra_indices = _select_training_exemplars(data, runner, total_cost)
        if len(extra_indices):
            extra_features = compute_head_inputs(
                data, runner, feature_cache, state.weights, extra_indices, show_progress
            )
            total_cost += estimate_stage_cost(runner, data.lengths[extra_indices], 0, runner.stage_count)
            exemplars = ExemplarFeatures(
                np.concatenate([exemplars.features, extra_features]),
                np.concatenate([exemplars.indices, extra_indices]),
            )
    selection = {
        "checkpoint": name,
        "epoch": record["epoch"],
        "phase": record["phase"],
        "metric": plan.settings.select,
        "head": "linear" if state.kernel_head is None else "wide",  # "wide" is a kernel head's stored name
    }
    host_weights = devices.gather_to_host(state.weights)
    return FinalEvaluation(selection, host_weights, calibration, outputs_by_split, exemplars, total_cost)


def write_results(
    built_run: BuiltRun, result: TrainingResult, evaluation: FinalEvaluation, directory: RunDirectory
) -> None:
    """Write the run's final files. The summary is the last, so a directory that has one is complete."""
    from flaxtune.report.run import write_run_report

    data = built_run.data
    dataset = data.dataset
    task = data.task
    inputs = built_run.runner.inputs
    summary = _create_summary(built_run, result.progress, evaluation)
    _write_exemplars(built_run, evaluation, directory.path)
    predictions = {
        split: task.compute_predictions(split_outputs.outputs, evaluation.calibration)
        for split, split_outputs in evaluation.outputs_by_split.items()
        if split_outputs.outputs is not None
    }
    pooled_features = evaluation.outputs_by_split["val"].pooled_features
    if task.is_single_label and pooled_features:
        is_correct = predictions["val"].argmax(1) == data.get_targets("val")
        write_abstention_model(
            AbstentionModel.fit(predictions["val"], is_correct, pooled_features), directory.path
        )
    _write_predictions(data, evaluation, predictions, directory.predictions_file)

    report_split = "test" if "test" in evaluation.outputs_by_split else "val"

    def get_name_and_image(position: int) -> tuple[str, np.ndarray | None]:
        index = data.get_indices(report_split)[position]
        return dataset.names[index], inputs.picture(dataset.get_batch([index]))

    sections = []
    if predictions:
        sections = task.sections(
            summary[report_split], predictions[report_split], data.get_targets(report_split)
        )
    if built_run.options.use_estimated_time:
        seconds = evaluation.total_cost.seconds
    else:
        seconds = result.progress.seconds + time.perf_counter() - result.end_time
    summary["seconds"] = round(seconds, 3)
    write_run_report(directory.path, summary, result.progress.history, task, sections, get_name_and_image)
    directory.write_summary(summary)


def format_final_summary(directory: RunDirectory, summary: dict[str, Any], task: Task) -> str:
    """Return the lines that end a run's console output: the main metrics, and the report's path."""
    selection = summary["selected"]
    if selection["phase"] is None:
        title = "No checkpoint improved on the starting model"
    elif selection["epoch"]:
        title = f"Best after epoch {selection['epoch']}"
    else:
        title = "With the fitted head"
    lines = [f"\n{title}:"]
    for split in filter(summary.get, ("val", "test")):
        primary, *others = get_headline_metrics(summary, split, task)
        line = f"  {split} {primary.title} {primary.value} ({primary.annotation})"
        if others:
            line += f"; {others[0].title} {others[0].value}"
        lines.append(line)
    return "\n".join([*lines, f"Report: {directory.report_file}"])


def _estimate_split_cost(data: TrainingData, runner: StageRunner, split: str) -> Cost:
    return estimate_stage_cost(runner, data.lengths[data.get_indices(split)], 0, runner.stage_count)


def _select_training_exemplars(data: TrainingData, runner: StageRunner, run_cost: Cost) -> np.ndarray:
    """Return the indices of the training exemplars that fit within `MAX_EXEMPLAR_FLOPS_FRACTION`."""
    flops_per_example = _estimate_split_cost(data, runner, "val").flops / len(data.get_indices("val"))
    max_count = MAX_EXEMPLAR_FLOPS_FRACTION * run_cost.flops / max(flops_per_example, 1)
    return select_extra_exemplars(data.task, data.dataset, max_count)


def _create_summary(
    built_run: BuiltRun, progress: TrainingProgress, evaluation: FinalEvaluation
) -> dict[str, Any]:
    """Return the content of summary.json, except the duration."""
    data = built_run.data
    dataset = data.dataset
    runner = built_run.runner
    model = runner.model
    split_summaries = {
        split: summarize_split(data.task, split_outputs, data.get_targets(split), evaluation.calibration)
        for split, split_outputs in evaluation.outputs_by_split.items()
    }
    split_summaries["val"]["chose_the_checkpoint"] = True
    phase_indices = {record["phase"] for record in progress.history} - {None}
    executed_phases = [built_run.plan.phases[index] for index in phase_indices]
    summary: dict[str, Any] = {
        "task": data.task.name,
        "data": dataset.source.description,
        "model": built_run.config.model,
        "classes": list(data.task.outputs),
        **split_summaries,
        "selected": evaluation.selection,
        "calibration": evaluation.calibration.to_dict(),
        "groups": [_summarize_group(model, evaluation.weights, group) for group in model.groups],
        "notes": dataset.notes,
        "decisions": [record["decision"] for record in progress.history if "decision" in record],
        "cost": {
            "steps": progress.step,
            "flops": evaluation.total_cost.flops,
            "peak_memory": progress.peak_memory,
            "trainable_parameters": max(model.count_parameters(phase.groups) for phase in executed_phases),
        },
    }
    if built_run.model_spec.architecture is None:
        sample_inputs = runner.inputs.create_sample_batch(runner.example_spec)
        local_weights = runner.sharding_policy.put_local(evaluation.weights)
        # Sample outputs detect a change in a custom module's code.
        summary["module_answers"] = sample_module_outputs(model, local_weights, sample_inputs)
    return summary


def _summarize_group(model: StagedModel, weights: Weights, group: str) -> dict[str, Any]:
    return {
        "name": group,
        "parameters": model.count_parameters([group]),
        "moved": model.compute_relative_change(weights.params, group),
    }


def _write_exemplars(built_run: BuiltRun, evaluation: FinalEvaluation, directory: Path) -> None:
    """Write this run's replay exemplars, and its parent runs' exemplars whose backbone hash still matches."""
    if evaluation.exemplars is None:
        return
    data = built_run.data
    has_adapters = built_run.plan.has_adapters
    backbone_hash = hash_merged_backbone(built_run.runner, evaluation.weights, has_adapters=has_adapters)
    features, indices = evaluation.exemplars
    exemplars = create_exemplars(data.task, backbone_hash, features, indices, data.dataset)
    if not exemplars:
        return
    if inherited := get_valid_exemplars(
        data, built_run.runner, evaluation.weights, has_adapters=has_adapters
    ):
        exemplars = exemplars.concatenate(inherited)
    write_exemplars(exemplars.limit_per_class(), directory)


def _write_predictions(
    data: TrainingData, evaluation: FinalEvaluation, predictions: dict[str, np.ndarray], file: Path
) -> None:
    reporter = data.task.reporter
    example_names = data.dataset.names
    rows: list[tuple[Any, ...]] = []
    for split, split_outputs in evaluation.outputs_by_split.items():
        columns = []
        if predictions:
            columns += reporter.get_prediction_columns(
                predictions[split], data.get_targets(split), evaluation.calibration
            )
        columns += [(name, _to_csv_cells(values)) for name, values in split_outputs.example_metrics.items()]
        names = [example_names[index] for index in data.get_indices(split)]
        split_rows = zip(names, [split] * len(names), *(cells for _, cells in columns), strict=True)
        rows += sorted(split_rows, key=lambda row: row[0])
    with atomic_write(file) as temporary_path:
        write_csv(temporary_path, ["image", "split", *(name for name, _ in columns)], rows)


def _to_csv_cells(values: np.ndarray | WeightedMean) -> list[Any]:
    """Return each example's metric value, or an empty cell for an example of weight 0."""
    if isinstance(values, WeightedMean):
        return [value if weight else "" for value, weight in np.column_stack(values).tolist()]
    return values.tolist()
