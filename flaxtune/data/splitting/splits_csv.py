"""The columns of a run's splits.csv, which may share their names with the user's text or target columns."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from flaxtune.data.settings import CellReading, Reading
from flaxtune.data.tables.reader import RawTable, normalize_column_name, open_raw_table, read_table_rows

ROOT_COLUMN = "image_root"  # lets a run's splits.csv find the images from the run directory
_FIXED_COLUMNS = ("split", "group", "left_out", "content")
_ESCAPE_PREFIX = "data."


def build_header(target_columns: Sequence[str], text_column: str | None) -> list[str]:
    """Return the header, with a prefix on each data column that has the name of a fixed column.

    >>> build_header(["group"], "content")
    ['image', 'data.group', 'split', 'group', 'left_out', 'content', 'data.content']
    """
    reserved_names = {"image", *_FIXED_COLUMNS}
    if not target_columns:
        reserved_names.add("label")
    if not text_column:
        reserved_names.add(ROOT_COLUMN)

    def escape_name(name: str) -> str:
        return _ESCAPE_PREFIX + name if normalize_column_name(name) in reserved_names else name

    label_columns = list(map(escape_name, target_columns)) or ["label"]
    return [
        "image",
        *label_columns,
        *_FIXED_COLUMNS,
        escape_name(text_column) if text_column else ROOT_COLUMN,
    ]


def escape_data_columns(table: RawTable) -> RawTable:
    """Return `table` with unique column names if it is a splits.csv. Format 3 could repeat a name."""
    if not _is_written_by_run(table.header) or len(set(table.names)) == len(table.names):
        return table
    label_columns = table.header[1:-5]
    text_column = None if table.header[-1] == ROOT_COLUMN else table.header[-1]
    header = build_header([] if label_columns == ["label"] else label_columns, text_column)
    return replace(table, header=header, names=list(map(normalize_column_name, header)))


def resolve_column_names[R: Reading](reading: R, header: Sequence[str]) -> R:
    """Return `reading`, with the names that its columns have in `header` if that is a splits.csv header."""
    if not _is_written_by_run(header):
        return reading

    def resolve_name(name: str, columns: Sequence[str]) -> str:
        escaped_name = _ESCAPE_PREFIX + name
        return (
            escaped_name
            if normalize_column_name(escaped_name) in map(normalize_column_name, columns)
            else name
        )

    label_columns = header[1:-5]
    if reading.text_column:
        reading = replace(reading, image_column=resolve_name(reading.text_column, header[-1:]))
    elif header[-1] == ROOT_COLUMN:
        reading = replace(reading, image_column="image")
    if isinstance(reading, CellReading) and reading.target_columns:
        return replace(
            reading,
            target_columns=tuple(resolve_name(name, label_columns) for name in reading.target_columns),
        )
    if list(label_columns) == ["label"]:  # the name of every class column
        return replace(reading, label_column="label")
    return replace(reading, label_column=resolve_name(reading.label_column, label_columns))


def get_original_name(header: Sequence[str], index: int) -> str:
    """Return the name of a table's column, without the prefix that `build_header` may have added."""
    name = header[index].strip()
    original_name = name.removeprefix(_ESCAPE_PREFIX)
    return (
        original_name
        if _is_written_by_run(header) and normalize_column_name(original_name) in header
        else name
    )


def read_splits_csv(path: str | os.PathLike[str]) -> dict[int, dict[str, str]]:
    """Return the rows by line number, with `image`, `split` and those of the other columns that exist.

    These are `group`, `left_out`, `content`, and either `image_root` or, whatever its header, `text`.
    """
    table = open_raw_table(Path(path), ["image", "split"], (), {}, Reading())
    if not _is_written_by_run(table.header):
        return read_table_rows(path, ["image", "split"], [*_FIXED_COLUMNS, ROOT_COLUMN])
    # By position, because a run of format 3 or earlier may have repeated a name.
    names = ["image", *_FIXED_COLUMNS, ROOT_COLUMN if table.header[-1] == ROOT_COLUMN else "text"]
    column_count = len(table.header)
    columns = map(table.get_texts, [0, *range(column_count - 5, column_count)])
    rows = (dict(zip(names, cells, strict=True)) for cells in zip(*columns, strict=True))
    return dict(zip(table.line_numbers, rows, strict=True))


def _is_written_by_run(header: Sequence[str]) -> bool:
    return header[0] == "image" and tuple(header[-5:-1]) == _FIXED_COLUMNS
