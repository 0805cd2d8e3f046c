"""Warm starts: the classes, calibration and exemplars that a run inherits from its parent run.

A parent run is the earlier run whose weights this run starts from.
A kernel head is a kernel ridge regression model that replaces the linear head.
Exemplars are the head's input features for a few examples of each class, stored for a later run.
"""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from flax import nnx

from flaxtune.builder.arguments import Request
from flaxtune.data.example import SPLITS, format_names, sort_class_names
from flaxtune.data.splitting.split import Dataset
from flaxtune.errors import InputError
from flaxtune.execution.staged_model import split_module
from flaxtune.inference.trained_model import TrainedModel
from flaxtune.models.stages import get_linear_head, get_stage_names
from flaxtune.storage.arrays import read_exemplars
from flaxtune.storage.model_spec import ModelSpec
from flaxtune.storage.output_directories import get_output_directory
from flaxtune.storage.run_directory import RunDirectory
from flaxtune.tasks.base import Task
from flaxtune.tasks.calibration import Calibration
from flaxtune.tasks.exemplars import ReplayExemplars
from flaxtune.training.data import WarmStart
from flaxtune.training.head_fitting import hash_backbone

DropClasses = str | Sequence[str] | None


@dataclasses.dataclass(frozen=True)
class ParentRun:
    """The run that trained the starting model.

    Attributes:
        task_name: the stored task name. `model_spec.task` lacks it if the task's class is unavailable.
        has_trained_head: False if the user replaced the linear head, or the parent run fitted a kernel head.
    """

    directory: RunDirectory
    model_spec: ModelSpec
    task_name: str
    has_trained_head: bool
    has_kernel_head: bool

    def get_matching_task(self, task: Task) -> Task | None:
        """Return the parent's task if it has the same name as `task` and its trained head is in use."""
        return self.model_spec.task if self.has_trained_head and self.task_name == task.name else None

    def load_backbone(self) -> nnx.Module:
        """Return the module in the parent's best checkpoint, without any kernel head."""
        return TrainedModel(self.directory, None, self.model_spec).create_backbone()


def open_parent_run(path: Path, request: Request) -> ParentRun | None:
    """Return the run at the model path `path`, or None if `path` is not a run directory."""
    directory = RunDirectory(path)
    if not directory.has_run:
        return None
    if request.config.out and path.resolve() == get_output_directory(request.config):
        raise InputError(
            f"{path} is both the model and --out. To continue training that run, repeat its command "
            "with a higher --epochs. To train it on other data, pass a new --out."
        )
    objects = request.objects
    model_spec = directory.read_model_spec(objects.task, objects.inputs)
    head = None if objects.model is None else get_linear_head(objects.model)
    output_count = len(model_spec.task.outputs)
    is_head_replaced = head is not None and output_count not in (0, head.out_features)
    has_kernel_head = TrainedModel(directory, None, model_spec).has_kernel_head
    task_name = directory.read_kind_names()["task"]
    return ParentRun(
        directory, model_spec, task_name, not (is_head_replaced or has_kernel_head), has_kernel_head
    )


def check_no_classes_dropped(
    parent: ParentRun, data_outputs: Sequence[str], drop_classes: DropClasses
) -> None:
    """Raise `InputError` if an output of `parent` is in neither `data_outputs` nor `drop_classes`.

    This applies to a parent with a kernel head, which is refitted and cannot keep a class without data.
    """
    if drop_classes == "absent":
        return
    dropped_names = drop_classes or ()
    parent_outputs = parent.model_spec.task.outputs
    _validate_dropped_names(dropped_names, data_outputs, parent_outputs)
    present_or_dropped_names = {*data_outputs, *dropped_names}
    if missing_outputs := [name for name in parent_outputs if name not in present_or_dropped_names]:
        raise InputError(
            f"{parent.directory.path} has a kernel head, so this run fits a new one on its own data, which "
            f"has no {format_names(missing_outputs)}. Add the parent run's data, or set drop_classes=absent."
        )


def merge_output_names(
    data_outputs: tuple[str, ...],
    parent_outputs: tuple[str, ...],
    drop_classes: DropClasses,
    *,
    is_ordered: bool,
) -> tuple[str, ...]:
    """Return the data's outputs together with those of the parent that `drop_classes` does not name.

    If either set of names contains the other, its order is kept. Otherwise, the new outputs follow the
    parent's if `is_ordered`, and all names are sorted if not.

    >>> merge_output_names(("cat", "emu"), ("cat", "dog"), None, is_ordered=False)
    ('cat', 'dog', 'emu')
    """
    if drop_classes == "absent":
        return data_outputs
    dropped_names = drop_classes or ()
    _validate_dropped_names(dropped_names, data_outputs, parent_outputs)
    inherited_names = [name for name in parent_outputs if name not in dropped_names]
    if set(data_outputs) <= set(inherited_names):
        return tuple(inherited_names)
    if set(inherited_names) <= set(data_outputs):
        return data_outputs
    names = tuple(dict.fromkeys([*inherited_names, *data_outputs]))
    return names if is_ordered else sort_class_names(names)


def create_warm_start(parent: ParentRun, task: Task, dataset: Dataset) -> WarmStart:
    """Return the trained-output mask, training example count, calibration and exemplars of `parent`."""
    train_count = int(np.count_nonzero(dataset.parent_history.splits == SPLITS.index("train")))
    return WarmStart(
        np.isin(task.outputs, parent.model_spec.task.outputs),
        train_count,
        _load_calibration(parent, task),
        _load_exemplars(parent, train_count),
    )


def _load_calibration(parent: ParentRun, task: Task) -> Calibration | None:
    """Return the parent's calibration, with its per-output values in the order of `task.outputs`."""
    parent_outputs = parent.model_spec.task.outputs
    if not (parent.directory.is_finished and parent_outputs):
        return None
    calibration = Calibration.from_record(parent.directory.read_summary())
    if calibration == Calibration():
        return None

    def reorder_values(values: tuple[float, ...], defaults: tuple[float, ...]) -> tuple[float, ...]:
        if len(values) != len(parent_outputs):
            return values
        values_by_name = dict(zip(parent_outputs, values, strict=True))
        return tuple(
            map(values_by_name.get, task.outputs, np.broadcast_to(defaults, len(task.outputs)).tolist())
        )

    return Calibration(*map(reorder_values, calibration, task.default_calibration))


def _load_exemplars(parent: ParentRun, train_count: int) -> ReplayExemplars | None:
    """Read the parent's exemplars. For storage formats 2 and 3, derive `class_counts` and `backbone_hash`."""
    exemplars = read_exemplars(parent.directory.path)
    if exemplars is None or exemplars.class_counts.any():
        return exemplars
    _, class_indices, exemplar_counts = np.unique(exemplars.labels, return_inverse=True, return_counts=True)
    class_counts = exemplar_counts[class_indices] * train_count // len(class_indices)
    exemplars = exemplars._replace(class_counts=class_counts)
    spec = parent.model_spec
    if spec.lora and spec.architecture:  # the stored hash was computed before merging the LoRA adapters
        model = parent.load_backbone()
        exemplars = exemplars._replace(
            backbone_hash=hash_backbone(
                split_module(model)[1], get_stage_names(model), spec.inputs.feature_key
            )
        )
    return exemplars


def _validate_dropped_names(
    dropped_names: Sequence[str], data_outputs: Sequence[str], parent_outputs: Sequence[str]
) -> None:
    """Raise unless each of `dropped_names` is a class of the parent that the data lacks."""
    if unknown_names := [name for name in dropped_names if name not in parent_outputs]:
        raise InputError(
            f"drop_classes names {format_names(unknown_names)}, but the starting model has no such class."
        )
    if names_in_data := [name for name in dropped_names if name in data_outputs]:
        raise InputError(
            f"drop_classes names {format_names(names_in_data)}, but the data has that class. "
            "Remove the class from drop_classes or from the data."
        )
