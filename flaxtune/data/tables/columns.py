"""Table columns, which are converted to Python values lazily."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from itertools import islice
from typing import Any, NamedTuple

from flaxtune.data.tables.cells import Cell


class Column(NamedTuple):
    """One column of a table.

    Attributes:
        read_values: takes a step, and returns every step-th value.
        is_scalar: whether the values are strings, numbers or booleans. Only such columns are searched for
            splits and binary labels.
        get_value: takes a row index, and returns its value. Only a column that may hold
            images has this function.
        class_names: the names that its integers index, if it is a Hugging Face `ClassLabel`.
    """

    read_values: Callable[[int], list[Any]]
    is_scalar: bool = True
    get_value: Callable[[int], Any] | None = None
    class_names: tuple[str, ...] = ()


class ColumnTable(NamedTuple):
    """A table whose format has a schema, so that no header row needs to be searched for."""

    header: list[str]
    columns: list[Column]
    line_numbers: Sequence[int]  # identify the rows in error messages


class ErrorCell(str):
    """The text of a workbook's error cell, such as "#N/A"."""

    __slots__ = ()


def make_column(values: Any) -> Column:
    """Return a column over a sequence that is indexed by position."""

    def read_values(step: int) -> list[Any]:
        return list(islice(values, 0, None, step))

    first_value = next((value for value in values if not is_missing(value)), None)
    has_scalar_type = isinstance(first_value, str | int | float | os.PathLike | None)
    is_scalar = has_scalar_type or getattr(first_value, "ndim", 1) == 0
    return Column(read_values, is_scalar, None if is_scalar else values.__getitem__)


def is_missing(value: Any) -> bool:
    """Return whether `value` is None, NaN, or pandas' NA or NaT."""
    if isinstance(value, float):
        return math.isnan(value)
    return value is None or type(value).__name__ in ("NAType", "NaTType")


def convert_to_cell(value: Any) -> Cell:
    """Convert a Python, NumPy or data frame value to a `Cell`.

    >>> import numpy as np
    >>> [convert_to_cell(value) for value in (np.int64(3), np.array([0, 1]), ("a",), float("nan"), "")]
    [3, [0, 1], ['a'], None, None]
    """
    if isinstance(value, str):
        return value or None
    if hasattr(value, "tolist"):
        return convert_to_cell(value.tolist())
    if is_missing(value):
        return None
    if isinstance(value, int | float):
        return value
    if isinstance(value, Decimal):
        return convert_to_cell(float(value))
    if isinstance(value, Mapping):
        return {str(key): convert_to_cell(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        items = sorted(value, key=str) if isinstance(value, set | frozenset) else value
        return [item if isinstance(item, str) else convert_to_cell(item) for item in items]
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def unwrap_image(value: Any) -> Any:
    """Return the bytes or the path in a Hugging Face image struct, and any other value unchanged."""
    if isinstance(value, dict) and value and value.keys() <= {"bytes", "path"}:
        return value.get("bytes") or value.get("path")
    return value
