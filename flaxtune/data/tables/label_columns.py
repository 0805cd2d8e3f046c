"""Reading a table's labels from one column of class names, or from a binary column for each label."""

import re
from collections import Counter
from collections.abc import Collection

from flaxtune.data.example import format_names
from flaxtune.data.labels import parse_class_labels
from flaxtune.data.split_names import tokenize_name
from flaxtune.data.tables.cell_lists import is_list_cell
from flaxtune.data.tables.cells import format_cell
from flaxtune.data.tables.indicators import BINARY_INDICATORS, Indicator, parse_indicator
from flaxtune.data.tables.number_parsing import is_number
from flaxtune.data.tables.reader import RawTable
from flaxtune.data.tables.split_columns import parse_flag_column_name
from flaxtune.errors import InputError

_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f]")
_UNKNOWN_VALUE_CODE = re.compile(r"-?9+(?:\.0)?|0\.5")
_MULTILABEL_HINT = "For multi-label classification, add --task multilabel."
_LABEL_COLUMN_HINT = "If one column holds the class, add --set reading.label_column=NAME"


def read_class_labels(table: RawTable, column_index: int) -> list[str]:
    """Return the class of each row, or "" where its cell is empty."""
    cells = table.get_cells(column_index)
    labels = parse_class_labels(cells)
    # Checking the distinct labels first avoids a pass over the rows of a valid column.
    if all(label and not _CONTROL_CHARACTER.search(label) for label in set(labels)):
        return labels
    for row, (cell, label) in enumerate(zip(cells, labels, strict=True)):
        if not label and is_list_cell(text := format_cell(cell).strip()) and text != "[]":
            location = table.format_location([row])
            raise InputError(f"{location}: the label {text[:80]} holds several values. {_MULTILABEL_HINT}")
        if _CONTROL_CHARACTER.search(label):
            location = table.format_location([row])
            raise InputError(f"{location}: the label {label[:80]!r} contains a control character. Remove it.")
    return labels


def find_binary_columns(table: RawTable, excluded_columns: set[int | None]) -> dict[int, set[int]]:
    """Map the index of each binary label column to its positive rows.

    The result is empty unless there are at least two such columns outside `excluded_columns`.
    """
    positive_rows = {}
    for column_index in _list_candidate_columns(table, excluded_columns):
        texts = table.get_stripped_texts(column_index)
        counts = Counter(texts)
        if _is_binary_column(counts):
            positive_texts = {text for text in counts if parse_indicator(text) == Indicator.POSITIVE}
            positive_rows[column_index] = {row for row, text in enumerate(texts) if text in positive_texts}
    # A column such as `train` is a class if it is part of a one-hot encoding, and otherwise a split flag.
    if sum(map(len, positive_rows.values())) > table.row_count:
        positive_rows = {
            index: rows
            for index, rows in positive_rows.items()
            if not parse_flag_column_name(table.header[index])
        }
    return positive_rows if len(positive_rows) > 1 else {}


def describe_ignored_columns(
    table: RawTable, label_columns: Collection[int], excluded_columns: set[int | None]
) -> tuple[str, ...]:
    """Return a note on the columns that resemble the binary `label_columns` but are not read, if any."""
    ignored_names = []
    for column_index in _list_candidate_columns(table, excluded_columns | set(label_columns)):
        indicators = set(map(parse_indicator, set(table.get_stripped_texts(column_index))))
        is_similar = indicators & BINARY_INDICATORS or Indicator.INVALID not in indicators
        if is_similar and not parse_flag_column_name(table.header[column_index]):
            ignored_names.append(table.header[column_index].strip())
    if not ignored_names:
        return ()
    return (
        "These columns are not read as labels, as they are empty or not binary: "
        f"{format_names(ignored_names, 30)}. To choose the columns, add --target A,B",
    )


def decode_one_hot_labels(table: RawTable, positive_rows: dict[int, set[int]]) -> list[str]:
    """Return the class of each row, from the result of `find_binary_columns`.

    Raises an InputError unless every cell is binary or empty, and every row has exactly one positive.
    """
    row_classes: list[list[str]] = [[] for _ in range(table.row_count)]
    for column_index, rows in positive_rows.items():
        class_name = table.header[column_index].strip()
        texts = table.get_stripped_texts(column_index)
        invalid_texts = {
            text for text in set(texts) if text and parse_indicator(text) not in BINARY_INDICATORS
        }
        if invalid_rows := [row for row, text in enumerate(texts) if text in invalid_texts]:
            location = table.format_location(invalid_rows)
            raise InputError(f"{location}: {class_name!r} is {texts[invalid_rows[0]]!r}; it must be 1 or 0.")
        for row in rows:
            row_classes[row].append(class_name)
    if multilabel_rows := [row for row, classes in enumerate(row_classes) if len(classes) > 1]:
        raise InputError(
            f"{table.format_location(multilabel_rows)}: several label columns are 1, such as "
            f"{format_names(row_classes[multilabel_rows[0]])}. {_MULTILABEL_HINT} {_LABEL_COLUMN_HINT}"
        )
    if unlabeled_rows := [row for row, classes in enumerate(row_classes) if not classes]:
        column_names = format_names(table.header[index].strip() for index in positive_rows)
        raise InputError(
            f"{table.format_location(unlabeled_rows)}: none of {column_names} is 1. "
            f"Set one of them or remove the row. {_LABEL_COLUMN_HINT}"
        )
    return [classes[0] for classes in row_classes]


def _list_candidate_columns(table: RawTable, excluded_columns: set[int | None]) -> list[int]:
    """Return the indices of the named columns, without `excluded_columns` and flags such as `is_valid`."""

    def is_split_flag(name: str) -> bool:
        return bool(parse_flag_column_name(name)) and tokenize_name(name)[0] == "is"

    return [
        index
        for index, name in enumerate(table.header)
        if index not in excluded_columns and name.strip() and not is_split_flag(name)
    ]


def _is_binary_column(counts: Counter[str]) -> bool:
    """Return whether a column with these value `counts` is binary, allowing for unknown or mistyped cells."""
    indicators = {text: parse_indicator(text) for text in counts}
    binary_count = sum(counts[text] for text in counts if indicators[text] in BINARY_INDICATORS)
    invalid_texts = [text for text in counts if indicators[text] == Indicator.INVALID]
    # An error such as #N/A, or a code such as 9, is reported later. A value such as 2 makes it numeric.
    is_numeric = any(is_number(text) and not _UNKNOWN_VALUE_CODE.fullmatch(text) for text in invalid_texts)
    return not is_numeric and sum(counts[text] for text in invalid_texts) < binary_count
