"""The text that the trainer prints."""

import jax
import numpy as np

from flaxtune.core.describe import describe
from flaxtune.execution.stage_runner import StageRunner
from flaxtune.execution.staged_model import StagedModel
from flaxtune.storage.progress import EpochRecord
from flaxtune.tasks.base import Task
from flaxtune.training.data import TrainingData
from flaxtune.training.plan import PhasePlan, TrainingPlan


def list_resolution_warnings(model: StagedModel, phase: PhasePlan) -> list[str]:
    """Return a warning if the updates of any group in `phase` would be lost to float32 rounding."""

    def estimate_weight_scale(group: str) -> float:
        if phase.phase.relative:
            return 1.0
        tensors = model.list_group_tensors(model.initial_weights.params, group)
        return float(np.median([np.abs(tensor.flat[:4096]).mean(dtype=float) for tensor in tensors]))

    groups = [
        group
        for group, peak_rate in zip(phase.groups, phase.learning_rates.max(0, initial=0), strict=True)
        if 0 < peak_rate < np.finfo(np.float32).eps * estimate_weight_scale(group)
    ]
    if not groups:
        return []
    return [
        f"Updates in {', '.join(groups)} are below the resolution of float32, so many weights will not "
        "change. Raise those learning rates."
    ]


def format_phase_table(model: StagedModel, phase: PhasePlan) -> str:
    """Return the title of `phase`, a table of its groups, and any warnings."""
    table = describe(model.initial_weights.params, model.labels, phase.phase)
    return "\n".join([f"\nPhase {phase.index}", table, *list_resolution_warnings(model, phase)])


def format_epoch_line(task: Task, plan: TrainingPlan, record: EpochRecord) -> str:
    """Return one line with the main metrics in `record`."""

    def format_metrics(split: str) -> str:
        names = ("loss", task.running_metric, plan.settings.select)
        values = {name: record.get(f"{split}_{name}") for name in names}
        return ", ".join(f"{name} {value:.3f}" for name, value in values.items() if value is not None)

    if record["phase"] is None:
        return f"starting model: val {format_metrics('val')}"
    if record["solved"]:
        title = "kernel head fitted" if "wide" in record else "head fitted"
    else:
        epoch_count = sum(sum(phase.completes_epochs) for phase in plan.phases)
        title = f"epoch {record['epoch']}/{epoch_count}"
    return f"{title}: train {format_metrics('train')}; val {format_metrics('val')}; {record['seconds']:.0f} s"


def format_data_summary(data: TrainingData, runner: StageRunner) -> str:
    """Return two lines on the data source, the task, the split sizes, the inputs and the devices."""
    dataset = data.dataset
    task_text = data.task.name
    if output_count := len(data.task.outputs):
        task_text += f", {output_count} {'outputs' if output_count > 1 else 'output'}"
    split_sizes = ", ".join(f"{len(indices):,} {split}" for split, indices in dataset.splits.items())
    device_text = (
        f"{np.dtype(runner.dtype).name} on {jax.device_count()} x {jax.local_devices()[0].device_kind}"
    )
    return f"{dataset.source.description}\n{task_text}; {split_sizes}; {runner.inputs}; {device_text}"
