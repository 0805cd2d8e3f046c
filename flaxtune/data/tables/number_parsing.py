"""Parsing numbers in table cells, with a decimal point or comma and optional thousands separators."""

import math
import re
from collections.abc import Sequence

from flaxtune.data.tables.cells import Cell, format_cell
from flaxtune.errors import InputError

_THOUSANDS_SEPARATORS = "\u0020\u00a0\u202f\u2009'\u2019"  # spaces and apostrophes


def _compile_number_pattern(decimal_mark: str, thousands_mark: str) -> re.Pattern[str]:
    # Groups of two digits allow Indian notation, as in 1,23,456.
    grouped_integer = rf"[1-9]\d{{0,2}}([{thousands_mark}{_THOUSANDS_SEPARATORS}])(?:\d{{2,3}}\1)*\d{{3}}"
    mantissa = rf"(?:{grouped_integer}|\d+)(?:[{decimal_mark}]\d*)?|[{decimal_mark}]\d+"
    return re.compile(rf"[-+]?(?:{mantissa})(?:[eE][-+]?\d+)?", re.ASCII)


_PATTERN_BY_DECIMAL_MARK = {".": _compile_number_pattern(".", ","), ",": _compile_number_pattern(",", ".")}


def parse_number(cell: Cell, decimal_mark: str) -> float | None:
    """Return the value of `cell`, or None if it is not a finite number. `decimal_mark` applies only to text.

    >>> parse_number("1,234.5", "."), parse_number("1.234,5", ","), parse_number("1 234", ",")
    (1234.5, 1234.5, 1234.0)
    >>> parse_number("1,5", ".") is None
    True
    """
    if isinstance(cell, list) and len(cell) == 1:
        cell = cell[0]
    if isinstance(cell, float):
        return cell if math.isfinite(cell) else None
    text = format_cell(cell).strip().replace("\u2212", "-")
    if not _PATTERN_BY_DECIMAL_MARK[decimal_mark].fullmatch(text):
        return None
    ungrouped_text = re.sub(rf"[^-+\deE{decimal_mark}]", "", text)
    value = float(ungrouped_text.replace(decimal_mark, "."))
    return value if math.isfinite(value) else None


def is_number(cell: Cell) -> bool:
    """Return whether `cell` is a finite number under either decimal mark."""
    return any(parse_number(cell, decimal_mark) is not None for decimal_mark in _PATTERN_BY_DECIMAL_MARK)


def parse_number_column(
    column_name: str,
    cells: Sequence[Cell],
    locations: Sequence[str],
    decimal_mark: str | None,
    is_semicolon_delimited: bool,
) -> list[float]:
    """Parse a column of numbers that all use the same decimal mark.

    Args:
        column_name: the column's name, for error messages.
        cells: the column's cells.
        locations: the file and line of each cell, for error messages.
        decimal_mark: "." or ",", or None to infer it from the cells.
        is_semicolon_delimited: whether the table has semicolons as delimiters. Only then is 1.234
            ambiguous, because its point may be a thousands separator.

    Raises:
        InputError: if a cell is not a finite number, or if the decimal mark is ambiguous.
    """
    candidate_marks = [decimal_mark] if decimal_mark else list(_PATTERN_BY_DECIMAL_MARK)
    values_by_mark = {mark: [parse_number(cell, mark) for cell in cells] for mark in candidate_marks}
    decimal_mark = min(candidate_marks, key=lambda mark: values_by_mark[mark].count(None))
    values = values_by_mark[decimal_mark]
    if None in values:
        row = next((row for row, cell in enumerate(cells) if not is_number(cell)), values.index(None))
        text = format_cell(cells[row]).strip()
        if is_number(text):
            cause = f"{text!r}, which does not fit {decimal_mark!r} as the decimal mark"
        else:
            cause = f"{text!r}, which is not a finite number" if text else "empty"
        raise InputError(f"{locations[row]}: {column_name!r} is {cause}. Correct it or remove the row.")
    comma_values = values_by_mark.get(",", values)
    if None not in comma_values and comma_values != values:
        row = next(row for row, value in enumerate(values) if value != comma_values[row])
        text = format_cell(cells[row]).strip()
        if is_semicolon_delimited or "," in text:
            raise InputError(
                f"{locations[row]}: {column_name!r} is {text!r}, which may be {values[row]:g} or "
                f"{comma_values[row]:g}. "
                "Add --set reading.decimal_mark=point or --set reading.decimal_mark=comma"
            )
    return [value or 0.0 for value in values]
