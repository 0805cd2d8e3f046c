"""Rejecting settings, modules and functions that would have no effect or give a wrong result."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from flaxtune.builder.arguments import Request
from flaxtune.config.schema import Config
from flaxtune.core.paths import PyTree
from flaxtune.core.schedule import Schedule, is_error_metric_name
from flaxtune.data.batch_ops import format_spec
from flaxtune.errors import InputError
from flaxtune.execution.devices import ShardingPolicy
from flaxtune.execution.stage_runner import StageRunner
from flaxtune.execution.staged_model import StagedModel, Weights
from flaxtune.inputs.base import Inputs
from flaxtune.inputs.registry import INPUTS
from flaxtune.models.stages import run_stages
from flaxtune.ops.backend import precise_jit
from flaxtune.tasks.base import Task
from flaxtune.tasks.coupling import check_per_example_functions
from flaxtune.tasks.losses import PerBatch
from flaxtune.tasks.metrics.metric import Metric, find_metric
from flaxtune.tasks.registry import TASKS
from flaxtune.training.data import TrainingData
from flaxtune.training.plan import PhasePlan
from flaxtune.training.train_step import list_pretrained_groups


def check_metric_names(config: Config, schedule: Schedule, task: Task) -> None:
    """Raise if `select`, or a phase's `until`, names a metric that the task lacks."""
    _find_monitored_metrics(config, schedule, task)


def check_metric_directions(config: Config, schedule: Schedule, task: Task) -> None:
    """Raise if `select` or `until` would maximize a custom metric whose name denotes an error."""
    for metric in _find_monitored_metrics(config, schedule, task):
        if metric.function and not metric.lower_is_better and is_error_metric_name(metric.name):
            raise InputError(
                f"The metric {metric.name!r} is named like an error, but `select` or `until` would maximize "
                f"it. Pass flaxtune.Metric({metric.name!r}, function, lower_is_better=True) in `metrics`, "
                "or rename it if higher is better."
            )


def check_custom_module(
    model: StagedModel, sharding_policy: ShardingPolicy, task: Task, sample_inputs: PyTree
) -> None:
    """Raise unless the module has the task's outputs and equals its stages, on two `sample_inputs`."""

    def apply_whole_and_by_stage(weights: Weights, inputs: PyTree) -> tuple[PyTree, PyTree]:
        module = model.create_module(weights)
        return module(inputs), run_stages(module, model.stages, inputs)

    weights = sharding_policy.put_local(model.initial_weights)
    outputs, staged_outputs = precise_jit(apply_whole_and_by_stage)(weights, sample_inputs)
    expected_shape = (2, len(task.outputs))
    if task.outputs and getattr(outputs, "shape", None) != expected_shape:
        raise InputError(
            f"For 2 examples and {len(task.outputs)} outputs the model must give an array {expected_shape}, "
            f"not {format_spec(outputs)}."
        )
    leaf_pairs = zip(jax.tree.leaves(staged_outputs), jax.tree.leaves(outputs), strict=False)
    if format_spec(staged_outputs) != format_spec(outputs) or not all(
        _is_close(*pair) for pair in leaf_pairs
    ):
        raise InputError(
            f"The stages {model.stages}, applied in turn, differ from calling the model. "
            "Move each step of __call__, such as pooling or an activation, into a stage."
        )


def check_user_functions(data: TrainingData, runner: StageRunner, accumulate: int) -> None:
    """Raise if the user's loss or metrics would give a wrong result with the run's settings."""
    task = data.task
    if isinstance(task.loss, PerBatch):
        if accumulate > 1:
            raise InputError(
                f"A PerBatch loss needs the whole batch, but accumulate={accumulate} divides it "
                "into microbatches. Set accumulate=1, and lower batch_size if memory is short."
            )
        if getattr(task, "class_weights", None):
            raise InputError(
                "class_weights cannot weight the examples of a PerBatch loss. Apply them in `loss`."
            )
        if data.host_sharding.batch_size < 2:
            raise InputError("A PerBatch loss needs a batch_size of at least 2.")
    if task.loss or any(metric.function for metric in task.metrics):
        check_per_example_functions(task, runner.get_output_spec(data.lengths[0]), data.get_targets("train"))


def check_unused_settings(
    request: Request, data: TrainingData, runner: StageRunner, phases: Sequence[PhasePlan]
) -> None:
    """Raise if a setting differs from its default and has no effect.

    In a comparison, a setting that only this run's schedule or data ignores may serve the other runs.
    """
    causes = _find_inapplicable_settings(request, data.task, runner.inputs)
    if not request.options.allow_unused_settings:
        causes |= _find_settings_unused_by_run(request.config, data, runner.model, phases)
    for key, cause in causes.items():
        if _get_setting(request.config, key) != _get_setting(Config(), key):
            raise InputError(f"The setting {key} would do nothing with {cause}. Remove it.")


def _find_monitored_metrics(config: Config, schedule: Schedule, task: Task) -> list[Metric]:
    names = [config.select, *(phase.until.metric for phase in schedule.phases if phase.until)]
    return [find_metric(name, task.metrics) for name in names if name != "auto"]


def _find_inapplicable_settings(request: Request, task: Task, inputs: Inputs) -> dict[str, str]:
    """Return setting -> cause, for the settings that the caller's objects, the inputs or the task exclude."""
    objects = request.objects
    causes: dict[str, str] = {}
    if objects.model is not None:
        causes["dropout"] = "a custom module: put nnx.Dropout in it"
    if objects.loss is not None:
        causes["label_smoothing"] = "a custom loss"
    if objects.labels is not None:
        causes["groups"] = "a custom label function"
    if objects.optimizer is not None:
        causes |= dict.fromkeys(("betas", "weight_decay"), "a custom optimizer")
    for kind in INPUTS.values():
        for key in set(kind.setting_names) - set(inputs.setting_names):
            causes[key] = f"inputs that are not {kind.name}"
    task_settings = {key for task_type in TASKS.values() for key in task_type.setting_names}
    for key in task_settings - set(task.setting_names):
        causes[key] = f"the task {task.name}"
    return causes


def _find_settings_unused_by_run(
    config: Config, data: TrainingData, model: StagedModel, phases: Sequence[PhasePlan]
) -> dict[str, str]:
    """Return setting -> cause, for the settings that this schedule, model or data ignores."""
    causes = {}
    if not any(phase.fits_head and not phase.fits_kernel_head for phase in phases):
        causes["head_penalty"] = "a schedule that fits no linear head"
    trained_groups = [group for phase in phases if not phase.fits_head for group in phase.groups]
    if not trained_groups:
        causes["weight_average"] = "a schedule that takes no steps"
    if not list_pretrained_groups(model, trained_groups):
        causes["l2_sp"] = "a schedule that trains no pretrained weights"
    if not jax.tree.leaves(model.initial_weights.stats):
        causes["batch_norm"] = "a model that has no BatchNorm"
    provided_splits = {example.split for example in data.dataset.source.examples}
    if None not in provided_splits and not (config.data or "").endswith("splits.csv"):
        causes["split.test"] = "data that has its own splits"
        if "val" in provided_splits:
            causes["split.val"] = "data that has its own val split"
    return causes


def _get_setting(config: Config, dotted_key: str) -> object:
    return functools.reduce(getattr, dotted_key.split("."), config)


def _is_close(actual: Any, expected: Any) -> bool:
    expected = np.asarray(expected, np.float32)
    return np.allclose(
        np.asarray(actual, np.float32), expected, rtol=1e-2, atol=1e-3 * np.abs(expected).max()
    )
