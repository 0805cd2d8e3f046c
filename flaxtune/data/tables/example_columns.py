"""Selecting and validating the input, target, split and group columns of a labeled table.

Tables of images and of texts share this code: `reading.image_column` names the input column of either.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

from flaxtune.data.settings import CellReading, Reading
from flaxtune.data.split_names import parse_unqualified_split
from flaxtune.data.splitting.splits_csv import escape_data_columns
from flaxtune.data.tables.columns import ErrorCell
from flaxtune.data.tables.label_columns import decode_one_hot_labels, find_binary_columns, read_class_labels
from flaxtune.data.tables.reader import (
    MissingColumnError,
    RawTable,
    Synonyms,
    open_raw_table,
    restore_surrogates,
)
from flaxtune.data.tables.split_columns import read_splits
from flaxtune.errors import InputError

# What error cells become when a spreadsheet is saved as text.
_ERROR_TEXTS = {"#N/A", "#DIV/0!", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!", "#SPILL!", "#CALC!"}
_IMAGE_TABLE_SYNONYMS: Synonyms = {
    "image": (
        (
            "filename",
            "file_name",
            "file",
            "filepath",
            "file_path",
            "path",
            "image_path",
            "image_name",
            "photo",
        ),
        ("images", "filenames", "filepaths", "fname", "img", "img_path", "img_name", "image_file"),
        ("image_id", "imageid", "img_id", "id_code"),
        ("id", "name"),
    ),
    "label": (("class", "class_name"), ("labels", "category", "choice")),
}
_TEXT_TABLE_SYNONYMS: Synonyms = {
    **_IMAGE_TABLE_SYNONYMS,
    "text": (("sentence", "texts"), ("review", "message", "comment", "question")),
}


class UnlabeledTableError(InputError):
    """No row of a table has a label, as in the test split of a competition."""


class Annotations(NamedTuple):
    """The class label, split and group of each row. A value is "" where the table has none."""

    labels: list[str]
    splits: list[str]
    groups: list[str]


def open_example_table(data: Any, reading: Reading) -> RawTable:
    """Open a Path or an in-memory table that has an input column. Target columns are optional."""
    synonyms = _TEXT_TABLE_SYNONYMS if reading.text_column else _IMAGE_TABLE_SYNONYMS
    target_names = _get_explicit_target_names(reading) or [reading.label_column]
    return escape_data_columns(open_raw_table(data, [reading.image_column], target_names, synonyms, reading))


def open_labeled_rows(data: Any, reading: Reading) -> tuple[RawTable, tuple[str, ...]]:
    """Open a table, and return its labeled rows with a note on any others. At least one row must remain."""
    table = open_example_table(data, reading)
    if not table.row_count:
        raise InputError(f"{table.file} has a header and no rows. Put an example and its label on each line.")
    labeled_table, notes = drop_placeholder_rows(table, reading)
    if not labeled_table.row_count:
        raise UnlabeledTableError(f"{table.file} has no labels: every row has the placeholder -1 or a null.")
    return labeled_table, notes


def drop_placeholder_rows(table: RawTable, reading: Reading) -> tuple[RawTable, tuple[str, ...]]:
    """Drop the rows whose targets are all ClassLabel placeholders (-1). Returns the table and any note."""
    target_names = _get_explicit_target_names(reading)
    if target_names is None:
        target_names = (reading.label_column,)
    column_indices = [table.find_column(name) for name in target_names]
    class_label_columns = [
        table.get_cells(index)
        for index in column_indices
        if index is not None and table.columns[index].class_names
    ]
    if not class_label_columns or len(class_label_columns) < len(column_indices):
        return table, ()
    target_rows = zip(*class_label_columns, strict=True)
    labeled_table = table.filter_rows(any(cell is not None for cell in row) for row in target_rows)
    dropped_count = table.row_count - labeled_table.row_count
    if not dropped_count:
        return table, ()
    return labeled_table, (f"{dropped_count} rows of {table.file} have no label, and are not used.",)


def read_inputs(table: RawTable, reading: Reading, *, verbatim: bool = False) -> list[str]:
    """Return each row's image path or text.

    With `verbatim`, which is for a run's splits.csv, whitespace and non-UTF-8 bytes are preserved.
    """
    column_index = table.require_column(reading.image_column)
    cells = table.get_cells(column_index)
    if has_instance(cells, (ErrorCell, list, dict)):
        row = next(row for row, cell in enumerate(cells) if isinstance(cell, ErrorCell | list | dict))
        if isinstance(cells[row], ErrorCell):
            raise _make_cell_error(table, column_index, [row])
        raise InputError(
            f"{table.format_location([row])}: {reading.image_column!r} is a {type(cells[row]).__name__}, "
            "but one string is expected."
        )
    texts = _read_verbatim_texts(table, column_index) if verbatim else table.get_stripped_texts(column_index)
    check_no_empty_cells(table, reading.image_column, texts)
    return texts


def read_annotations(
    table: RawTable, reading: Reading, directory_classes: set[str] | None = None
) -> Annotations:
    """Return each row's label, split and group.

    Args:
        table: the table to read.
        reading: names the columns. With a `CellReading` the labels are empty, as the task parses the targets.
        directory_classes: the names of the class directories next to the table, if any. Binary columns are
            then one-hot labels only if one of them has such a name, and are otherwise ignored as attributes.
    """
    _check_explicit_columns_exist(table, reading)
    label_column = table.find_column(reading.label_column)
    group_column = table.find_column(reading.group_column)
    empty_texts = [""] * table.row_count
    used_columns = {table.require_column(reading.image_column), label_column}
    _check_no_error_cells(table, [group_column])

    labels = empty_texts
    if isinstance(reading, CellReading):
        target_columns = find_target_columns(table, reading)
        _check_no_error_cells(table, target_columns)
        used_columns |= set(target_columns)
    elif label_column is not None:
        _check_no_error_cells(table, [label_column])
        labels = read_class_labels(table, label_column)
    elif reading.label_column == "label":
        positive_rows = find_binary_columns(table, find_non_label_columns(table, reading))
        column_names = {table.header[index].strip() for index in positive_rows}
        if positive_rows and (not directory_classes or column_names & directory_classes):
            labels = decode_one_hot_labels(table, positive_rows)
            used_columns |= positive_rows.keys()
    splits = read_splits(table, reading.split_column, used_columns) or empty_texts
    groups = empty_texts if group_column is None else table.get_stripped_texts(group_column)
    if any(splits) and all(map(parse_unqualified_split, set(groups))):  # the `group` column holds splits
        groups = empty_texts
    return Annotations(labels, splits, groups)


def read_verbatim_annotations(table: RawTable, reading: Reading) -> Annotations:
    """Return the annotations of a run's splits.csv, preserving whitespace and control characters."""
    _check_explicit_columns_exist(table, reading)
    splits = read_splits(table, reading.split_column, set()) or [""] * table.row_count
    label_column = None if isinstance(reading, CellReading) else table.find_column(reading.label_column)
    labels = _read_verbatim_texts(table, label_column)
    groups = _read_verbatim_texts(table, table.find_column(reading.group_column))
    return Annotations(labels, splits, groups)


def find_target_columns(table: RawTable, reading: CellReading) -> list[int]:
    """Return the indices of `reading.target_columns`, else the label column, else the binary columns."""
    names = reading.target_columns
    if names is None:
        if table.find_column(reading.label_column) is None:
            binary_columns = find_binary_columns(table, find_non_label_columns(table, reading))
            if binary_columns:
                return list(binary_columns)
        names = (reading.label_column,)
    try:
        return [table.require_column(name) for name in names]
    except MissingColumnError as error:
        if any(table.find_column(name) is not None for name in names):
            raise
        raise UnlabeledTableError(str(error)) from None


def find_non_label_columns(table: RawTable, reading: Reading) -> set[int | None]:
    """Return the indices of the columns that are not searched for binary labels."""
    names = (reading.image_column, reading.split_column, reading.group_column)
    non_scalar_columns = {index for index, column in enumerate(table.columns) if not column.is_scalar}
    return {table.find_column(name) for name in names} | non_scalar_columns


def check_all_labeled(table: RawTable, reading: Reading, labels: list[str]) -> None:
    """Reject rows without a class label. With a `CellReading`, the task validates the targets instead."""
    if isinstance(reading, CellReading):
        return
    if any(labels):
        check_no_empty_cells(table, reading.label_column, labels)
        return
    try:
        table.require_column(reading.label_column)
        check_no_empty_cells(table, reading.label_column, labels)
    except InputError as error:
        raise UnlabeledTableError(str(error)) from None


def check_no_empty_cells(table: RawTable, column_name: str, texts: list[str]) -> None:
    """Raise an InputError that names the rows in which `texts`, the values of a column, are empty."""
    if not all(texts):
        location = table.format_location([row for row, text in enumerate(texts) if not text])
        raise InputError(f"{location}: {column_name!r} is empty. Fill it in or remove the row.")


def has_instance(values: Iterable[Any], types: tuple[type, ...]) -> bool:
    """Return whether any of `values` is an instance of `types`, testing each distinct type only once."""
    return any(issubclass(value_type, types) for value_type in set(map(type, values)))


def _get_explicit_target_names(reading: Reading) -> tuple[str, ...] | None:
    return reading.target_columns if isinstance(reading, CellReading) else None


def _read_verbatim_texts(table: RawTable, column_index: int | None) -> list[str]:
    if column_index is None:
        return [""] * table.row_count
    return list(map(restore_surrogates, table.get_texts(column_index)))


def _check_explicit_columns_exist(table: RawTable, reading: Reading) -> None:
    """Reject a misspelled `split_column` or `group_column`, which would otherwise be silently ignored."""
    for name in (reading.split_column, reading.group_column):
        if name and name not in ("split", "group"):
            table.require_column(name)


def _check_no_error_cells(table: RawTable, column_indices: Iterable[int | None]) -> None:
    for column_index in column_indices:
        if column_index is None:
            continue
        texts = table.get_texts(column_index)
        if has_instance(texts, (ErrorCell,)) or not _ERROR_TEXTS.isdisjoint(texts):
            rows = [
                row for row, text in enumerate(texts) if isinstance(text, ErrorCell) or text in _ERROR_TEXTS
            ]
            raise _make_cell_error(table, column_index, rows)


def _make_cell_error(table: RawTable, column_index: int, rows: list[int]) -> InputError:
    column_name = table.header[column_index].strip()
    text = table.get_texts(column_index)[rows[0]]
    return InputError(
        f"{table.format_location(rows)}: {column_name!r} is {text!r}, which is a spreadsheet error. "
        "Correct it or remove the row."
    )
