"""The registered tasks, and the inference of a task from the targets."""

import re
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from flaxtune.data.example import Source, format_names
from flaxtune.data.tables.cells import Cell, format_cell
from flaxtune.data.tables.indicators import Indicator, parse_indicator
from flaxtune.data.tables.number_parsing import is_number, parse_number
from flaxtune.errors import InputError
from flaxtune.tasks.base import Task
from flaxtune.tasks.classification import Classification
from flaxtune.tasks.label_cells import HASH_SEPARATOR, LABEL_SEPARATOR
from flaxtune.tasks.label_sets import read_label_sets
from flaxtune.tasks.multilabel import Multilabel
from flaxtune.tasks.regression import Regression

# A task that is listed here can be named in the `task` setting, and its runs load without `task=`.
TASKS: dict[str, type[Task]] = {task.name: task for task in (Classification, Multilabel, Regression, Task)}
_INTEGER_LIST = re.compile(r"[0-9]+(?:, ?[0-9]+)*")


def infer_task_from_columns(source: Source) -> type[Task]:
    """Return the task for the columns that `target` names. Raise if they fit several tasks."""
    cells = {format_cell(cell): cell for example in source.examples for cell in example.raw_target}
    subject = f"The target {format_names(source.columns)} of {source.description}"
    if len(source.columns) > 1:
        return _infer_multi_column_task(source, cells.values(), subject)
    indicators = set(map(parse_indicator, cells))
    if Indicator.INVALID not in indicators and not indicators >= {Indicator.MINUS_ONE, Indicator.NEGATIVE}:
        return Classification
    if id_list := _find_label_id_list(cells, source):
        raise _create_ambiguity_error(
            f"{subject} holds {id_list!r}, which may be label IDs", "multilabel", "regression"
        )
    numbers = [cell for cell in cells.values() if is_number(cell)]
    if 2 * len(numbers) <= len(cells):
        return infer_task_from_labels(source)
    if all(map(_is_integer, numbers)):
        raise _create_ambiguity_error(f"{subject} holds integers", "classification", "regression")
    return Regression


def _infer_multi_column_task(source: Source, cells: Collection[Cell], subject: str) -> type[Task]:
    non_indicators = [cell for cell in cells if parse_indicator(cell) == Indicator.INVALID]
    if any(map(is_number, non_indicators)) or 2 * len(non_indicators) >= len(cells):
        return Regression
    if any(parse_indicator(cell) == Indicator.MINUS_ONE for cell in cells) and all(map(is_number, cells)):
        raise _create_ambiguity_error(f"{subject} holds only -1, 0 or 1", "multilabel", "regression")
    label_sets = read_label_sets(source, ())  # raises with the location of an invalid cell
    if all(len(labels) == 1 for labels in label_sets.present):
        raise _create_ambiguity_error(f"{subject} is one-hot in every row", "classification", "multilabel")
    return Multilabel


def _find_label_id_list(cells: Collection[str], source: Source) -> str | None:
    """Return a cell such as "4,27", unless the column shows that its comma is a decimal mark."""
    nonempty_cells = sorted(cell for cell in cells if cell)
    if source.decimal_mark or not all(map(_INTEGER_LIST.fullmatch, nonempty_cells)):
        return None
    parts_by_cell = {cell: cell.replace(" ", "").split(",") for cell in nonempty_cells}
    comma_cells = [cell for cell in nonempty_cells if "," in cell]
    first_parts = {parts[0] for parts in parts_by_cell.values()}
    second_parts = {parts_by_cell[cell][1] for cell in comma_cells}
    is_decimal = (
        (second_parts <= {"5"} and len(comma_cells) > 1)  # multiples of 0.5
        or any(len(part) > 1 and part.startswith("0") for part in second_parts)
        or any(len(set(parts)) < len(parts) for parts in parts_by_cell.values())
        or (source.is_semicolon_delimited and second_parts.isdisjoint(first_parts))
    )
    return next((cell for cell in comma_cells if not is_decimal or not is_number(cell)), None)


def infer_task_from_labels(source: Source, has_custom_loss: bool = False) -> type[Task]:
    """Return the task for a label column, class directories or Python labels. Raise if it is ambiguous.

    Strings and integers are classes.
    """
    if source.columns or all(example.label for example in source.examples):
        labels = {
            format_cell(example.raw_target[0]) if source.columns else example.label
            for example in source.examples
        }
        label_list = next((label for label in sorted(labels) if _is_label_list(label, labels)), None)
        if label_list := label_list or _find_label_id_list(labels, source):
            raise _create_ambiguity_error(
                f"{source.description} has labels such as {label_list!r}", "classification", "multilabel"
            )
        return Classification
    if has_custom_loss:
        return Task
    for example in source.examples:
        if example.raw_target is None:
            raise InputError(f"Example {example.name} has no label. Give it one, or remove it.")
    return _infer_task_from_objects([example.raw_target for example in source.examples])


def _infer_task_from_objects(targets: Sequence[Any]) -> type[Task]:
    """Return the task for targets that were given in Python."""
    if all(map(_holds_only_strings, targets)) and not all(isinstance(target, str) for target in targets):
        return Multilabel
    if not all(map(_is_numeric_scalar_or_vector, targets)):
        if any(isinstance(target, str) for target in targets):
            return Classification  # its error names the example that has no label
        raise InputError(
            "These targets are not class names, label lists or numbers. Give a custom `loss` for them."
        )
    if all(np.size(target) == 1 for target in targets):
        has_fraction = any(np.isfinite(value).all() and value % 1 for value in map(np.asarray, targets))
        return Regression if has_fraction else Classification
    if len({np.size(target) for target in targets}) > 1:
        raise InputError(
            'These targets differ in length. If they are lists of label IDs, give task="multilabel".'
        )
    values = np.unique(np.concatenate([np.ravel(target) for target in targets]).astype(float))
    if not np.isin(values[~np.isnan(values)], (-1, 0, 1)).all():
        return Regression
    if -1 in values:
        raise InputError('These targets are only -1, 0 or 1. Give task="multilabel" or task="regression".')
    if all(np.sum(target) == 1 for target in targets):
        raise InputError(
            'For one-hot labels, pass labels.argmax(-1). If they are multi-label, give task="multilabel".'
        )
    return Multilabel


def _is_integer(cell: Cell) -> bool:
    value = parse_number(cell, ".")
    return value is not None and value.is_integer()


def _is_numeric_scalar_or_vector(target: Any) -> bool:
    return np.asarray(target, object).ndim < 2 and np.asarray(target).dtype.kind in "biuf"


def _holds_only_strings(target: Any) -> bool:
    if isinstance(target, str):
        return True
    is_vector = isinstance(target, np.ndarray) and target.ndim == 1
    is_collection = is_vector or isinstance(target, list | tuple | set)
    return is_collection and all(isinstance(element, str) for element in target)


def _is_label_list(label: str, labels: set[str]) -> bool:
    """Return whether `label` consists of several other `labels` and separators."""
    candidates = (separator.split(label) for separator in (LABEL_SEPARATOR, HASH_SEPARATOR))
    return any(len(parts) > 1 and all(part.strip() in labels for part in parts) for parts in candidates)


def _create_ambiguity_error(reason: str, *task_names: str) -> InputError:
    return InputError(f"{reason}. Add {' or '.join(f'--task {name}' for name in task_names)}.")
