"""Extracting the texts from the argument of `predict`."""

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from flaxtune.data.listing import iterate_files
from flaxtune.data.settings import CellReading
from flaxtune.data.sources.prediction_inputs import list_split_data, select_input
from flaxtune.data.sources.text_directory import is_text_file
from flaxtune.data.tables.examples import open_text_table
from flaxtune.data.tables.formats import TABLE_SUFFIXES, is_table_file, read_text
from flaxtune.data.tables.frames import describe_frame, index_by_position, is_frame
from flaxtune.data.tables.reader import MissingColumnError
from flaxtune.errors import InputError

NamedText = tuple[str | None, Any]  # (path, text); the path is None unless the text is a whole file


def parse_argument(argument: str) -> str | Path:
    """Return a Path if `argument` has a table's extension or exists, and otherwise the text itself."""
    is_path = argument.lower().endswith(TABLE_SUFFIXES) or os.path.lexists(argument)
    return Path(argument) if is_path else argument


def iterate_named_texts(data: Any, column: str) -> Iterator[NamedText]:
    """Yield (path, text) for each text in `data`.

    Args:
        data: a text, a path, a table, a dict of splits, or an iterable of texts, Paths or records. A string
            inside an iterable is always a text, so that untrusted input cannot open a file.
        column: the text column of a table, or the key of a record.
    """
    if isinstance(data, str):
        data = [parse_argument(data)]
    elif isinstance(data, Mapping) and not is_frame(data):
        for split_data in list_split_data(data, column):
            yield from iterate_named_texts(split_data, column)
        return
    is_single_item = is_frame(data) or isinstance(data, os.PathLike) or not isinstance(data, Iterable)
    for item in [data] if is_single_item else index_by_position(data):
        if isinstance(item, str):
            yield None, item
        elif isinstance(item, os.PathLike):
            yield from _read_path(Path(item), column)
        elif is_single_item and is_frame(item):
            yield from _read_table(item, column)
        else:
            yield None, select_input(item, column)


def _read_path(path: Path, column: str) -> Iterable[NamedText]:
    if path.is_dir():
        return _read_directory(path, column)
    if path.suffix.lower() not in TABLE_SUFFIXES:
        raise InputError(
            f"{path} is neither a table ({', '.join(TABLE_SUFFIXES)}) nor a directory of .txt files. "
            "Save the texts in one of those formats."
        )
    if path.suffix.lower() == ".txt":
        text = read_text(path)
        # Several lines could be one text or one text per line, so they need a header.
        if len(text.strip().splitlines()) == 1:
            return [(str(path), text)]
    return _read_table(path, column)


def _read_directory(directory: Path, column: str) -> Iterator[NamedText]:
    paths = list(iterate_files(str(directory)))
    table_paths = [path for path in paths if is_table_file(os.path.basename(path))]
    text_paths = list(filter(is_text_file, paths))
    if table_paths and text_paths:
        raise InputError(
            f"{directory} has both .txt files and tables. Pass a table, or move the tables elsewhere."
        )
    if not table_paths and not text_paths:
        raise InputError(f"The directory {directory} has no .txt files and no tables. Pass texts or a table.")
    for path in table_paths:
        yield from _read_table(Path(path), column)
    for path in text_paths:
        yield path, read_text(Path(path))


def _read_table(table: Any, column: str) -> list[NamedText]:
    reading = CellReading(text_column=column, split_column=None, group_column=None, target_columns=())
    try:
        return [(None, example.read_content()) for example in open_text_table(table, reading).examples]
    except MissingColumnError:
        if not isinstance(table, Path):
            raise InputError(
                f"{describe_frame(table)} has no column {column!r}. Put the texts in a column of that name."
            ) from None
        hint = " If the file is one text, pass its directory." if table.suffix.lower() == ".txt" else ""
        raise InputError(
            f"{table} has no column {column!r}. Save the texts as a table, such as a CSV or an "
            f"Excel file, with that column name in its header.{hint}"
        ) from None
