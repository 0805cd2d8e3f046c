"""Converting a labeled table of texts, image paths or embedded images to a `Source`."""

import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from flaxtune.data.example import Example, Source, format_names
from flaxtune.data.settings import CellReading, Reading
from flaxtune.data.split_names import assign_splits_from_paths, parse_unqualified_split
from flaxtune.data.splitting.splits_csv import ROOT_COLUMN, get_original_name, resolve_column_names
from flaxtune.data.tables.cells import Cell, format_cell
from flaxtune.data.tables.columns import is_missing, unwrap_image
from flaxtune.data.tables.example_columns import (
    Annotations,
    check_all_labeled,
    check_no_empty_cells,
    drop_placeholder_rows,
    find_non_label_columns,
    find_target_columns,
    has_instance,
    open_example_table,
    open_labeled_rows,
    read_annotations,
    read_inputs,
    read_verbatim_annotations,
)
from flaxtune.data.tables.label_columns import describe_ignored_columns
from flaxtune.data.tables.path_resolution import ImagesNotFoundError, PathQuery, resolve_paths
from flaxtune.data.tables.reader import MissingColumnError, RawTable, restore_surrogates
from flaxtune.errors import InputError

_TABLE_SETTINGS = frozenset({"split_column", "group_column", "decimal_mark"})
_MAX_EXCERPT_LENGTH = 160  # characters of a text in its example's name


def open_image_table(data: Any, reading: Reading) -> Source:
    """Return the examples of a table of image paths or embedded images.

    `data` is a Path or an in-memory table. The paths in an in-memory table are relative to the working
    directory by default.
    """
    table, notes = open_labeled_rows(data, reading)
    reading = resolve_column_names(reading, table.header)
    root = _get_image_root(table, reading)
    is_splits_csv = table.find_column("content") is not None and table.find_column("left_out") is not None
    annotations = (
        read_verbatim_annotations(table, reading) if is_splits_csv else read_annotations(table, reading)
    )
    check_all_labeled(table, reading, annotations.labels)
    if get_image := _find_embedded_image_getter(table, reading):
        fetchers = (partial(_fetch_embedded_image, get_image, index, root) for index in table.row_indices)
        examples = _build_examples(table, reading, map(str, table.row_indices), fetchers, annotations)
        return _build_source(table, reading, examples, None, notes)

    paths = read_inputs(table, reading, verbatim=is_splits_csv)
    if is_splits_csv and os.path.isfile(root / paths[0]) and not os.path.isabs(paths[0]):
        resolved_root = root
        names = paths
    else:
        table_split = parse_unqualified_split(data.stem) if isinstance(data, Path) else None
        query = _build_path_query(table, paths, annotations, table_split)
        resolved_root, names = resolve_paths(
            query, root, is_root_explicit=bool(reading.image_root), search_all_directories=False
        )
    examples = _build_file_examples(table, reading, resolved_root, names, annotations)
    if not isinstance(reading, CellReading):
        # A run has already resolved the conflicts in its splits.csv, by excluding those rows from its scores.
        examples = _drop_identical_rows(examples) if is_splits_csv else _merge_rows_by_file(table, examples)
    if reading.split_column:
        examples = assign_splits_from_paths(examples)
    if resolved_root != root:
        notes += (f"The images of {table.file} are read from {resolved_root}.",)
    return _build_source(table, reading, examples, resolved_root, notes)


def open_metadata_table(
    file: Path, root: Path, split: str | None, reading: Reading, directory_classes: set[str]
) -> Source | None:
    """Return the examples of a table in an image directory, or None if it does not describe those images.

    The labels of the examples may all be empty.

    Args:
        file: the table's path.
        root: the directory that its paths are expected to be relative to.
        split: the split that its file name specifies, if any.
        reading: the column settings.
        directory_classes: the names of the class directories, if there are any.
    """
    try:
        table = open_example_table(file, reading)
    except MissingColumnError:
        return None
    if not table.row_count or _find_embedded_image_getter(table, reading):
        return None
    table, notes = drop_placeholder_rows(table, reading)
    if not table.row_count:
        return None
    paths = read_inputs(table, reading)
    annotations = read_annotations(table, reading, directory_classes)
    if any(annotations.labels):
        check_no_empty_cells(table, reading.label_column, annotations.labels)
    query = _build_path_query(table, paths, annotations, split)
    try:
        resolved_root, names = resolve_paths(query, root, is_root_explicit=False, search_all_directories=True)
    except ImagesNotFoundError:
        has_targets = any(annotations.labels) or isinstance(reading, CellReading)
        input_column_name = table.header[table.require_column(reading.image_column)].lower()
        if not has_targets or input_column_name in ("id", "name"):  # a table of class names has those too
            return None
        raise InputError(
            f"{file} lists images that are not in {root}, such as {paths[0]!r}. Correct its paths, move it "
            "out of the directory, or pass it as the data with --set reading.image_root=DIR"
        ) from None
    examples = _build_file_examples(table, reading, resolved_root, names, annotations)
    if not isinstance(reading, CellReading):
        examples = _merge_rows_by_file(table, examples)
    return _build_source(table, reading, examples, resolved_root, notes)


def open_text_table(data: Any, reading: Reading) -> Source:
    """Return the examples of a table of texts. `data` is a Path or an in-memory table."""
    assert reading.text_column
    reading = replace(reading, image_column=reading.text_column)
    table, notes = open_labeled_rows(data, reading)
    reading = resolve_column_names(reading, table.header)
    texts = read_inputs(table, reading)
    annotations = read_annotations(table, reading)
    check_all_labeled(table, reading, annotations.labels)
    names = (
        format_text_name(f"line {line_number}", text)
        for line_number, text in zip(table.line_numbers, texts, strict=True)
    )
    fetchers = (partial(str, text) for text in texts)
    examples = _build_examples(table, reading, names, fetchers, annotations)
    return _build_source(table, reading, examples, None, notes)


def format_text_name(location: str, text: object) -> str:
    """Return the name of a text example: its `location`, then the start of `text` on one line.

    >>> format_text_name("line 2", "Where is\\nmy card?")
    'line 2: Where is my card?'
    """
    excerpt = " ".join(str(text).split())[:_MAX_EXCERPT_LENGTH]
    return f"{location}: {excerpt}"


def _get_image_root(table: RawTable, reading: Reading) -> Path:
    """Return `reading.image_root`, else the root that a splits.csv records, else the table's directory."""
    root = table.file.parent if isinstance(table.file, Path) else Path()
    if (root_column := table.find_column(ROOT_COLUMN)) is not None:
        root /= restore_surrogates(table.get_texts(root_column)[0])
    return Path(reading.image_root).expanduser() if reading.image_root else root


def _find_embedded_image_getter(table: RawTable, reading: Reading) -> Callable[[int], Any] | None:
    """Return a function from an entry of `table.row_indices` to its image, or None for a column of paths."""
    column = table.columns[table.require_column(reading.image_column)]
    if column.get_value:
        return column.get_value
    values = column.read_values(1)
    return values.__getitem__ if has_instance(values, (dict, list)) else None


def _fetch_embedded_image(get_image: Callable[[int], Any], row_index: int, root: Path) -> Any:
    image = unwrap_image(get_image(row_index))
    if is_missing(image):
        raise InputError(f"The image of row {row_index} is empty")
    return os.path.join(root, image) if isinstance(image, str) else image


def _build_path_query(
    table: RawTable, paths: list[str], annotations: Annotations, default_split: str | None
) -> PathQuery:
    splits = [split or default_split or "" for split in annotations.splits]
    return PathQuery(table.file, paths, annotations.labels, splits)


def _build_file_examples(
    table: RawTable, reading: Reading, root: Path, names: list[str], annotations: Annotations
) -> list[Example]:
    fetchers = (partial(os.path.join, root, name) for name in names)
    return _build_examples(table, reading, names, fetchers, annotations)


def _build_examples(
    table: RawTable,
    reading: Reading,
    names: Iterable[str],
    fetchers: Iterable[Callable[[], Any]],
    annotations: Annotations,
) -> list[Example]:
    """Return an example for each row.

    With a `CellReading`, each example has its target cells, and identical rows are dropped. A file that is
    listed with different targets keeps all its rows, which the task then merges or rejects.
    """
    location_prefix = f"{table.file}, line "
    rows = zip(names, fetchers, table.line_numbers, *annotations, strict=True)
    examples = [
        Example(
            name, label, read_content, split or None, group or None, None, f"{location_prefix}{line_number}"
        )
        for name, read_content, line_number, label, split, group in rows
    ]
    if not isinstance(reading, CellReading):
        return examples
    columns = [
        list(map(_strip_cell, table.get_cells(index))) for index in find_target_columns(table, reading)
    ]
    distinct_examples: dict[tuple[Any, ...], Example] = {}
    for row, example in enumerate(examples):
        target_cells = tuple(column[row] for column in columns)
        key = (example.name, example.split, *map(format_cell, target_cells))
        distinct_examples.setdefault(key, example._replace(raw_target=target_cells))
    return list(distinct_examples.values())


def _strip_cell(cell: Cell) -> Cell:
    return (cell.strip() or None) if isinstance(cell, str) else cell


def _drop_identical_rows(examples: list[Example]) -> list[Example]:
    distinct_examples = {
        (example.name, example.label, example.split, example.group): example for example in examples
    }
    return list(distinct_examples.values())


def _merge_rows_by_file(table: RawTable, examples: list[Example]) -> list[Example]:
    """Keep one example for each file, whose rows must agree. Detection tables have a row for each box."""
    first_by_name: dict[str, Example] = {}
    for example in examples:
        first_example = first_by_name.setdefault(example.name, example)
        if first_example is example:
            continue
        for field in ("label", "split", "group"):
            if getattr(first_example, field) != getattr(example, field):
                rows = [row for row, candidate in enumerate(examples) if candidate.name == example.name]
                values = dict.fromkeys(getattr(examples[row], field) or "" for row in rows)
                raise InputError(
                    f"{table.format_location(rows)}: {example.name!r} is listed with different {field}s, "
                    f"{format_names(values)}. An image has one {field}: correct these rows or remove them."
                )
    return list(first_by_name.values())


def _build_source(
    table: RawTable, reading: Reading, examples: list[Example], root: Path | None, notes: tuple[str, ...]
) -> Source:
    target_columns: list[int] = []
    class_order: tuple[str, ...] = ()
    if isinstance(reading, CellReading):
        target_columns = find_target_columns(table, reading)
        if reading.target_columns is None and len(target_columns) > 1:
            notes += describe_ignored_columns(table, target_columns, find_non_label_columns(table, reading))
    elif (label_column := table.find_column(reading.label_column)) is not None:
        class_order = table.columns[label_column].class_names
    settings = _TABLE_SETTINGS | table.settings
    if not reading.text_column:
        settings |= {"image_root"}
    return Source(
        str(table.file),
        examples,
        root,
        notes,
        class_order=class_order,
        applicable_settings=settings,
        columns=tuple(get_original_name(table.header, index) for index in target_columns),
        is_semicolon_delimited=table.is_semicolon_delimited,
    )
