"""Opens data for a task, and infers the task if none is named."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from flaxtune.data.batch_ops import index_by_example
from flaxtune.data.example import Source, format_names
from flaxtune.data.settings import CellReading, Reading
from flaxtune.data.sources import open_source
from flaxtune.errors import InputError, format_close_matches
from flaxtune.tasks.base import Task
from flaxtune.tasks.classification import Classification
from flaxtune.tasks.label_sets import read_label_sets
from flaxtune.tasks.registry import TASKS, infer_task_from_columns, infer_task_from_labels


def open_with_task(
    data: Any,
    task: Task | str | None,
    reading: Reading,
    target: tuple[str, ...] | None,
    *,
    has_custom_loss: bool,
) -> tuple[Task, Source]:
    """Open `data` for `task`, which may be a name. Without one, infer the only task that fits the targets."""
    if isinstance(task, str):
        if task not in TASKS:
            raise InputError(
                f"There is no task {task!r}. The nearest are {format_close_matches(task, TASKS)}."
            )
        task = TASKS[task]()
    if task is None and target:
        source = open_for_task(Task(), data, reading, target)
        if source.columns:
            task = infer_task_from_columns(source)()
        else:
            task = infer_task_from_labels(source, has_custom_loss)()
    source = open_for_task(task or Classification(), data, reading, target)
    return task or infer_task_from_labels(source, has_custom_loss)(), source


def open_for_task(task: Task, data: Any, reading: Reading, target: tuple[str, ...] | None) -> Source:
    """Open `data`, with class labels for a classification and with unparsed targets for any other task.

    `target` names the target columns of a table, or the columns of a target array.
    """
    is_classification = isinstance(task, Classification)
    if not is_classification or len(target or ()) > 1:
        reading = CellReading(**vars(reading), target_columns=target)
    elif target:
        reading = dataclasses.replace(reading, label_column=target[0])
    source = open_source(_make_indexable(data), reading)
    if target and not source.applicable_settings and source.examples[0].raw_target is None:
        raise InputError(f"--target names columns, but {source.description} has no table.")
    if not source.columns:
        return dataclasses.replace(source, array_columns=target or ())
    return _decode_one_hot_columns(source) if is_classification else source


def _make_indexable(data: Any) -> Any:
    """Wrap the pytrees of an (inputs, targets) pair, or of each split's pair, as sequences of examples."""
    if isinstance(data, Mapping):
        return {split: _make_indexable(split_data) for split, split_data in data.items()}
    return tuple(map(index_by_example, data)) if isinstance(data, tuple) and len(data) == 2 else data


def _decode_one_hot_columns(source: Source) -> Source:
    """Label each example with the name of its only positive column."""
    examples = []
    for example, labels in zip(source.examples, read_label_sets(source, ()).present, strict=True):
        if len(labels) != 1:
            raise InputError(
                f"{example.location}: {len(labels)} of {format_names(source.columns)} are positive, but "
                "classification needs exactly one. For multi-label classification, add --task multilabel."
            )
        examples.append(example._replace(label=labels.pop()))
    return dataclasses.replace(source, examples=examples, columns=())
