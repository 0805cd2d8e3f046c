"""Reads multi-label targets from indicator columns, from one column of label lists, or from Python."""

from collections import Counter
from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from flaxtune.data.example import Source, format_names
from flaxtune.data.labels import check_no_placeholder, unify_spellings
from flaxtune.data.tables.cells import Cell, format_cell
from flaxtune.data.tables.indicators import BINARY_INDICATORS, Indicator, parse_indicator
from flaxtune.errors import InputError
from flaxtune.tasks.label_cells import split_cells

_MULTI_HOT_VALUES = {"0", "1", "-1", "0.0", "1.0", "-1.0", "True", "False", "?", ""}


class LabelSets(NamedTuple):
    """The multi-label targets of a source.

    Attributes:
        present: for each example, the labels that it has.
        masked: for each example, the labels that it may or may not have.
        columns: all labels, if the data has a binary indicator for each.
    """

    present: list[set[str]]
    masked: list[set[str]]
    indicator_columns: tuple[str, ...] = ()


def read_label_sets(source: Source, model_labels: Sequence[str]) -> LabelSets:
    """Return the labels of each example.

    Args:
        source: the examples, with unparsed targets.
        model_labels: a trained model's labels. They name a multi-hot list's entries, unless `target` does.
    """
    rows = [example.raw_target for example in source.examples]
    if all(row is None for row in rows):
        raise InputError(
            f"{source.description} has no table of labels. Give a table as the data, with --target."
        )
    if len(source.columns) > 1 or (source.columns and _is_indicator_column([row[0] for row in rows])):
        texts = [list(map(format_cell, row)) for row in rows]
        return _resolve_indicators(_parse_indicators(texts), texts, source.locations, source.columns)
    cells = (
        [row[0] for row in rows] if source.columns else list(map(_convert_to_cell, rows, source.locations))
    )
    lists = split_cells(cells, source.locations, model_labels)
    is_named_array = source.array_columns[1:] and str not in set(map(type, chain.from_iterable(lists)))
    names = source.array_columns or model_labels
    if is_named_array or _is_multi_hot(lists, names):
        return _read_multi_hot(lists, source.locations, names)
    return _read_label_names(lists, source.locations, model_labels)


def _convert_to_cell(target: Any, location: str) -> Cell:
    """Return a target from Python as a typed cell."""
    if isinstance(target, str | dict):
        return target
    if isinstance(target, list | tuple | set | frozenset):
        return [item if type(item) in (str, int, float) else np.asarray(item).tolist() for item in target]
    if target is None or (isinstance(target, float) and np.isnan(target)):
        raise InputError(
            f"{location} has {target!r} as its labels. Remove it, or give [] if it has no labels."
        )
    return list(np.ravel(target).tolist())


def _is_indicator_column(cells: Sequence[Cell]) -> bool:
    indicators = set(map(parse_indicator, cells))
    return Indicator.INVALID not in indicators and not indicators.isdisjoint(
        {*BINARY_INDICATORS, Indicator.BLANK}
    )


def _is_multi_hot(lists: Sequence[list[Cell]], names: Sequence[str]) -> bool:
    """Return whether the lists hold a value for each label. Lists of IDs vary in length and repeat none."""
    distinct_rows = [(len(row), set(map(format_cell, set(row)))) for row in set(map(tuple, lists)) if row]
    lengths = {length for length, _ in distinct_rows}
    binary_count = sum(elements <= _MULTI_HOT_VALUES for _, elements in distinct_rows)
    if lengths == {1}:  # an array with one column, unless these are the IDs or names of a model's labels
        is_typed = all(row and not isinstance(row[0], str) for row in lists)
        return is_typed and binary_count == len(distinct_rows) and len(names) < 2
    is_mostly_binary = 2 * binary_count > len(distinct_rows)
    rows_with_repeats = [elements for length, elements in distinct_rows if len(elements) < length]
    if len(lengths) == 1:
        is_numeric = all(element.isdecimal() for _, elements in distinct_rows for element in elements)
        return is_mostly_binary or (is_numeric and bool(rows_with_repeats))
    return is_mostly_binary and any(elements <= _MULTI_HOT_VALUES for elements in rows_with_repeats)


def _read_multi_hot(lists: Sequence[list[Cell]], locations: Sequence[str], names: Sequence[str]) -> LabelSets:
    most_common_length = Counter(len(row) for row in lists if row).most_common(1)[0][0]
    names = tuple(names) or tuple(map(str, range(most_common_length)))
    for row, location in zip(lists, locations, strict=True):
        if len(row) != len(names):
            raise InputError(
                f"{location} has {row!r:.80}, but needs a 0 or a 1 for each of {len(names)} labels, "
                "or a list of label names."
            )
    codes = _parse_indicators(lists)
    codes[codes == Indicator.BLANK] = Indicator.UNKNOWN  # null or NaN
    return _resolve_indicators(codes, lists, locations, names)


def _parse_indicators(rows: Sequence[Sequence[Cell]]) -> np.ndarray:
    """Return an `Indicator` for each cell. Each distinct cell is parsed once, as there may be millions."""
    codes = {cell: int(parse_indicator(cell)) for cell in set(chain.from_iterable(rows))}
    return np.array([list(map(codes.__getitem__, row)) for row in rows], np.int8)


def _resolve_indicators(
    codes: np.ndarray, rows: Sequence[Sequence[Cell]], locations: Sequence[str], columns: Sequence[str]
) -> LabelSets:
    """Decide which entries are positive, negative and masked.

    A blank is negative unless its column has an explicit negative, and -1 is negative unless any column has
    one. Otherwise they are masked.
    """
    is_invalid = codes == Indicator.INVALID
    if is_invalid.any():
        row, column = np.argwhere(is_invalid)[0].tolist()
        raise InputError(
            f"{locations[row]}: {columns[column]!r} is {format_cell(rows[row][column])[:80]!r}; "
            "it must be 1 or 0, or ? if it is unknown."
        )
    is_blank = codes == Indicator.BLANK
    is_minus_one = codes == Indicator.MINUS_ONE
    has_negative = (codes == Indicator.NEGATIVE).any(axis=0)
    is_masked = (codes == Indicator.UNKNOWN) | (is_blank & has_negative)
    if has_negative.any():
        is_masked |= is_minus_one
    elif is_minus_one.any() and is_blank.any():
        row, column = np.argwhere(is_minus_one)[0].tolist()
        raise InputError(
            f"{locations[row]}: {columns[column]!r} is -1. {format_names(columns)} have blanks and no 0, so "
            "either a blank or -1 may be the negative. Write 0 for negative, and ? for unknown."
        )
    present = _select_names(codes == Indicator.POSITIVE, columns)
    return LabelSets(present, _select_names(is_masked, columns), tuple(columns))


def _select_names(mask: np.ndarray, names: Sequence[str]) -> list[set[str]]:
    return [{names[index] for index in np.flatnonzero(row).tolist()} for row in mask]


def _read_label_names(
    lists: Sequence[list[Cell]], locations: Sequence[str], model_labels: Sequence[str]
) -> LabelSets:
    first_locations: dict[str, str] = {}
    for row, location in zip(lists, locations, strict=True):
        for element in row:
            if element is None or (isinstance(element, float) and not element.is_integer()):
                raise InputError(
                    f"{location} has {element!r} among its labels. A label is a string or an integer."
                )
            first_locations.setdefault(format_cell(element), location)
    check_no_placeholder(
        {label: location for label, location in first_locations.items() if label not in model_labels}
    )
    spellings = unify_spellings(first_locations, model_labels)
    present = [{spellings[format_cell(element)] for element in row} - {""} for row in lists]
    return LabelSets(present, [set() for _ in lists])
