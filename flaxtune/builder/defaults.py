"""The defaults that depend on the task, the model and the amount of data."""

import math
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from flaxtune.builder.resolve import ResolvedRun
from flaxtune.config.schedule_spec import PresetSpec
from flaxtune.config.schema import Config, ResolvedConfig
from flaxtune.core.presets import DEFAULT_RELATIVE_LR
from flaxtune.core.schedule import Schedule
from flaxtune.data.example import SPLITS
from flaxtune.data.splitting.split import Dataset
from flaxtune.execution.stage_runner import StageRunner
from flaxtune.heads.linear import DEFAULT_L2_PENALTY
from flaxtune.ops.backend import get_compute_dtype, is_cpu_backend
from flaxtune.tasks.base import Task
from flaxtune.training.data import WarmStart

MAX_EPOCHS = 8
# On small examples a step's time depends mostly on the weights, so a larger batch is nearly free.
SMALL_EXAMPLE_SIZE = 96 * 96 * 3
MIN_EXAMPLES_FOR_LARGE_BATCH = 1500
# BatchNorm makes a kernel's scale irrelevant, so large relative steps are safe. Without it they are not.
LR_WITHOUT_BATCH_NORM = 0.01
# On a CPU, bfloat16 saves about as much time on this many FLOPs as compiling one operation takes.
FLOPS_PER_COMPILED_OPERATION = 2e9


class DefaultHyperparameters(NamedTuple):
    """Hyperparameters of the default schedule.

    Attributes:
        top: the fraction of the groups that train.
        lr: the relative learning rate, or None to choose it by whether the model has BatchNorm.
        fits_head_closely: whether the head gets a small L2 penalty, since few steps follow to refine it.
    """

    min_epochs: int = 2
    min_steps: int = 48
    top: float = 0.4
    lr: float | None = None
    fits_head_closely: bool = False
    allows_large_batch: bool = True


# The recipe of the inputs takes precedence. Targets that depend on fine detail need earlier stages.
RECIPES_BY_INPUTS = {
    "texts": DefaultHyperparameters(
        min_epochs=1, min_steps=200, top=0.3, lr=0.02, fits_head_closely=True, allows_large_batch=False
    )
}
RECIPES_BY_TASK = {
    "multilabel": DefaultHyperparameters(top=0.6),
    "regression": DefaultHyperparameters(min_epochs=3, top=0.6),
}


def resolve_config(
    run: ResolvedRun, task: Task, runner: StageRunner, dataset: Dataset, warm_start: WarmStart | None
) -> ResolvedConfig:
    """Return the run's config with a value for each setting that the request left unset."""
    config = run.request.config
    recipe = RECIPES_BY_INPUTS.get(runner.inputs.name) or RECIPES_BY_TASK.get(
        task.name, DefaultHyperparameters()
    )
    values: dict[str, Any] = {
        "task": task.name,
        "target": run.data_spec.target,
        "reading": run.data_spec.reading,
        "lora": run.model_spec.lora,
        "precision": _get_precision(runner),
        "batch_size": _resolve_batch_size(config, recipe, runner, len(dataset.splits["train"])),
    }
    if config.select == "auto":
        has_new_outputs = bool(warm_start and warm_start.has_new_outputs)
        values["select"] = task.get_selection_metric(dataset.source, has_new_outputs)
    if config.preset:
        values |= _resolve_preset(
            run, config.preset, recipe, task, runner, dataset, warm_start, values["batch_size"]
        )
    return ResolvedConfig.model_construct(config.model_fields_set | values.keys(), **dict(config) | values)


def select_dtype(
    float32_runner: StageRunner, schedule: Schedule, example_count: int, *, ignore_compile_time: bool
) -> Any:
    """Return the dtype for `precision: auto`, which is bfloat16 only where that shortens the whole run.

    The final scores are computed in float32, so a run in bfloat16 compiles its stages twice.
    """
    if not is_cpu_backend() or ignore_compile_time or float32_runner.inputs.varies_in_length:
        return get_compute_dtype("auto")
    stages = float32_runner.list_stages()
    pass_count = 1 + sum((phase.epochs or 0) * (0.5 if phase.if_it_pays else 1) for phase in schedule.phases)
    flops = (
        pass_count * example_count * sum(stage.function.counts.flops / stage.batch_size for stage in stages)
    )
    operation_count = sum(function.counts.operations for function in {stage.function for stage in stages})
    return get_compute_dtype("auto" if flops > FLOPS_PER_COMPILED_OPERATION * operation_count else "f32")


def _get_precision(runner: StageRunner) -> Literal["f32", "bf16"]:
    return "f32" if runner.dtype == np.float32 else "bf16"


def _resolve_batch_size(
    config: Config, recipe: DefaultHyperparameters, runner: StageRunner, train_count: int
) -> int:
    if "batch_size" in config.model_fields_set:
        return config.batch_size
    is_small = sum(leaf.size for leaf in jax.tree.leaves(runner.example_spec)) <= SMALL_EXAMPLE_SIZE
    is_large_batch = recipe.allows_large_batch and is_small and train_count >= MIN_EXAMPLES_FOR_LARGE_BATCH
    return config.accumulate * math.ceil((64 if is_large_batch else 32) / config.accumulate)


def _resolve_preset(
    run: ResolvedRun,
    preset: PresetSpec,
    recipe: DefaultHyperparameters,
    task: Task,
    runner: StageRunner,
    dataset: Dataset,
    warm_start: WarmStart | None,
    batch_size: int,
) -> dict[str, Any]:
    """Return the preset with its default options, and the settings whose defaults depend on it."""
    config = run.request.config
    train_count = len(dataset.splits["train"])
    if preset.name == "auto" and run.missing_outputs:  # a kernel head would forget those outputs
        preset = PresetSpec("default", preset.options)
    is_default = preset.name in ("default", "auto")
    fits_head = preset.options.get("solve", True)
    values: dict[str, Any] = {}
    if is_default:
        values["schedule"] = preset.with_defaults(top=recipe.top)
        if config.epochs is None and "epochs" not in preset.options:
            # Steps would change the features of the missing outputs, and no validation example would show it.
            is_head_only = warm_start and run.missing_outputs and fits_head
            values["epochs"] = (
                0 if is_head_only else _count_epochs(recipe, math.ceil(train_count / batch_size))
            )
    if preset.name == "lora" and task.outputs and runner.model.head_group:
        values["schedule"] = preset.with_defaults(solve=True)
    if recipe.fits_head_closely and (is_default or preset.name == "lora") and fits_head and not warm_start:
        examples_per_output = train_count / max(2, len(task.outputs))
        values["head_penalty"] = config.head_penalty or task.penalty_scale * max(
            DEFAULT_L2_PENALTY, examples_per_output
        )
    if preset.options.get("relative", is_default) and not config.lr and "lr" not in preset.options:
        has_batch_norm = bool(jax.tree.leaves(runner.model.initial_weights.stats))
        values["lr"] = recipe.lr or (DEFAULT_RELATIVE_LR if has_batch_norm else LR_WITHOUT_BATCH_NORM)
        if is_default and warm_start:
            # New data that is a small fraction of all training data so far should change the model little.
            new_fraction = train_count / np.count_nonzero(dataset.history.splits == SPLITS.index("train"))
            values["lr"] = float(f"{values['lr'] * min(new_fraction, 1):.2g}")
            if new_fraction < 0.5 and has_batch_norm and "batch_norm" not in config.model_fields_set:
                values["batch_norm"] = "fixed"
    return values


def _count_epochs(recipe: DefaultHyperparameters, steps_per_epoch: int) -> int:
    return min(max(recipe.min_epochs, math.ceil(recipe.min_steps / steps_per_epoch)), MAX_EPOCHS)
