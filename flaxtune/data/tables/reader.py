"""Opening a table of any supported format as a header and columns of typed cells, and writing CSV."""

import csv
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from flaxtune.data.example import format_names
from flaxtune.data.settings import Reading
from flaxtune.data.tables import delimited, formats
from flaxtune.data.tables.cells import Cell, format_cell
from flaxtune.data.tables.class_labels import decode_class_ids
from flaxtune.data.tables.columns import Column, ColumnTable, convert_to_cell
from flaxtune.data.tables.formats import NumberedRow
from flaxtune.data.tables.frames import describe_frame, read_frame
from flaxtune.data.tables.parquet import read_parquet
from flaxtune.data.tables.workbooks import read_workbook
from flaxtune.errors import InputError

# Maps a column name to its alternative names, in tiers of decreasing priority.
Synonyms = Mapping[str, Sequence[Sequence[str]]]

_HEADER_SEARCH_ROW_COUNT = 50
_MAX_REPORTED_ROW_COUNT = 20
# Text that a spreadsheet would evaluate is escaped with an apostrophe. Text that already has apostrophes
# before the sign gets one more, so that unescaping can always remove exactly one.
_FORMULA = re.compile(r"'*\s*[=+\-@]")
# Unquoted, a semicolon starts a new cell in many locales, and a leading space is dropped on reading.
_NEEDS_QUOTES = re.compile(r"\0 |[;\t\r]")  # matched against a row with a NUL before each cell
_WORD_SEPARATORS = re.compile(r"[\s_]+")
_ESCAPED_SURROGATE = re.compile(r"\\u(dc[89a-f][0-9a-f])")


class MissingColumnError(InputError):
    """A table has no header that contains the required columns."""


@dataclass(frozen=True)
class RawTable:
    """An open table. Each column is converted to cells on first access.

    The methods return one value for each entry of `row_indices`, and a `row` is an index into that sequence.

    Attributes:
        file: the path of the table, or a description of an in-memory table.
        header: the column names as written.
        names: the normalized column names, with synonyms replaced by the names that they stand for.
        columns: the columns, including any rows that are filtered out.
        source_line_numbers: the line number of each row of `columns`.
        row_indices: the indices, in `columns`, of the rows that are not filtered out.
        is_semicolon_delimited: whether the table is text with semicolons as delimiters.
        settings: the `reading` settings that apply to the table's format.
    """

    file: Path | str
    header: list[str]
    names: list[str]
    columns: list[Column]
    source_line_numbers: Sequence[int]
    row_indices: Sequence[int]
    is_semicolon_delimited: bool = False
    settings: frozenset[str] = frozenset()
    _cell_cache: dict[int, list[Cell]] = field(default_factory=dict, init=False, repr=False)

    @property
    def row_count(self) -> int:
        """The number of rows that are not filtered out."""
        return len(self.row_indices)

    @cached_property
    def line_numbers(self) -> list[int]:
        """The line number of each row."""
        return [self.source_line_numbers[index] for index in self.row_indices]

    def find_column(self, name: str | None) -> int | None:
        """Return the index of the column `name`, or None if there is none."""
        if not name:
            return None
        normalized_name = normalize_column_name(name)
        matches = [index for index, candidate in enumerate(self.names) if candidate == normalized_name]
        # Identical columns are allowed, because a range merged across columns is read as copies of one.
        if any(self.get_cells(index) != self.get_cells(matches[0]) for index in matches[1:]):
            raise InputError(f"{self.file} has more than one column named {name!r}. Rename or remove one.")
        return matches[0] if matches else None

    def require_column(self, name: str) -> int:
        """Return the index of the column `name`, or raise a MissingColumnError."""
        column_index = self.find_column(name)
        if column_index is None:
            raise _make_missing_column_error(self.file, [name], self.header)
        return column_index

    def get_cells(self, column_index: int) -> list[Cell]:
        """Return a column's typed cells, with class IDs replaced by their names."""
        if column_index not in self._cell_cache:
            self._cell_cache[column_index] = self._read_cells(column_index)
        return self._cell_cache[column_index]

    def get_texts(self, column_index: int) -> list[str]:
        """Return a column's cells as text."""
        return [cell if isinstance(cell, str) else format_cell(cell) for cell in self.get_cells(column_index)]

    def get_stripped_texts(self, column_index: int) -> list[str]:
        """Return a column's cells as text, without leading or trailing whitespace."""
        return list(map(str.strip, self.get_texts(column_index)))

    def sample_texts(self, column_index: int, count: int) -> set[str]:
        """Return the distinct texts in about `count` evenly spaced rows, without converting other rows."""
        column = self.columns[column_index]
        values = column.read_values(1 + self.row_count // count)
        return {*column.class_names, *(format_cell(convert_to_cell(value)) for value in values)}

    def filter_rows(self, mask: Iterable[bool]) -> "RawTable":
        """Return a table of the rows for which `mask` is true."""
        row_indices = [index for index, is_kept in zip(self.row_indices, mask, strict=True) if is_kept]
        return replace(self, row_indices=row_indices)

    def format_location(self, rows: Sequence[int]) -> str:
        """Return the file name and the line numbers of `rows`, for an error message."""
        line_numbers = ", ".join(str(self.line_numbers[row]) for row in rows[:_MAX_REPORTED_ROW_COUNT])
        noun = "lines" if len(rows) > 1 else "line"
        ellipsis = ", ..." if len(rows) > _MAX_REPORTED_ROW_COUNT else ""
        return f"{self.file}, {noun} {line_numbers}{ellipsis}"

    def _read_cells(self, column_index: int) -> list[Cell]:
        column = self.columns[column_index]
        values = column.read_values(1)
        if len(values) != self.row_count:
            values = [values[index] for index in self.row_indices]
        cells = [
            (_unescape_formula(value) or None) if isinstance(value, str) else convert_to_cell(value)
            for value in values
        ]
        if not column.class_names:
            return cells
        for row, cell in enumerate(cells):
            try:
                cells[row] = decode_class_ids(cell, column.class_names)
            except IndexError:
                raise InputError(
                    f"{self.format_location([row])}: {self.header[column_index]!r} is {cell}, but its "
                    f"ClassLabel has only {len(column.class_names)} names. Correct the value or the feature."
                ) from None
        return cells


class _HeaderQuery(NamedTuple):
    """The column names by which the header row is identified."""

    required_names: Sequence[str]
    expected_names: Sequence[str]  # the required names, then the optional ones
    synonyms: Synonyms
    explicit_header: Sequence[str] | None  # `reading.columns`, for a table that has no header row


class _HeaderCandidate(NamedTuple):
    """A row that may be the header."""

    variant: str  # the delimiter that it was parsed with, or the name of its worksheet
    row_index: int  # -1 for an explicit header
    cells: list[str]
    missing_names: list[str]  # the expected names that it lacks


def write_csv(
    file: str | os.PathLike[str] | TextIO, header: Sequence[str], rows: Iterable[Iterable[object]]
) -> None:
    """Stream `header` and `rows` to `file` as CSV.

    To prevent formula injection, text that a spreadsheet would evaluate is prefixed with an apostrophe.
    Numbers, including negative ones, are written unchanged.
    """
    if isinstance(file, str | os.PathLike):
        with open(file, "w", encoding="utf-8", errors="backslashreplace", newline="") as stream:
            return write_csv(stream, header, rows)
    default_writer = csv.writer(file, lineterminator="\n")
    quoting_writer = csv.writer(file, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    for row in chain([header], rows):
        cells = [format_cell(cell) if isinstance(cell, list | dict) else cell for cell in row]
        cells = [f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell for cell in cells]
        joined_text = "".join([f"\0{cell}" for cell in cells if isinstance(cell, str)])
        writer = quoting_writer if _NEEDS_QUOTES.search(joined_text) else default_writer
        writer.writerow(cells)


def restore_surrogates(text: str) -> str:
    """Restore the surrogates that `write_csv` escapes in a file name that is not valid UTF-8."""
    if "\\" not in text:
        return text
    return _ESCAPED_SURROGATE.sub(lambda match: chr(int(match[1], 16)), text)


def normalize_column_name(name: str) -> str:
    """Return `name` case-folded, with each run of whitespace and underscores replaced by one underscore."""
    return _WORD_SEPARATORS.sub("_", _unescape_formula(name).strip()).casefold()


def read_table_rows(
    file: str | os.PathLike[str], required: Sequence[str], optional: Sequence[str] = ()
) -> dict[int, dict[str, str]]:
    """Return the rows by line number, with the text of the `required` and existing `optional` columns."""
    table = open_raw_table(Path(file), required, (), {}, Reading())
    column_indices = {name: table.find_column(name) for name in (*required, *optional)}
    columns = {name: table.get_texts(index) for name, index in column_indices.items() if index is not None}
    return {
        line_number: {name: texts[row] for name, texts in columns.items()}
        for row, line_number in enumerate(table.line_numbers)
    }


def open_raw_table(
    data: Any, required: Sequence[str], optional: Sequence[str], synonyms: Synonyms, reading: Reading
) -> RawTable:
    """Open a table, and locate its header, which may be preceded by title rows.

    Args:
        data: a Path, or an in-memory table.
        required: the names of the columns that the header must have.
        optional: further column names. The header is the row that has the most of them.
        synonyms: alternative names for those columns.
        reading: provides the `encoding`, and the `columns` of a table that has no header row.
    """
    query = _HeaderQuery(required, [*required, *optional], synonyms, reading.columns)
    if not isinstance(data, Path):
        return _open_column_table(describe_frame(data), read_frame(data), query)
    suffix = data.suffix.lower()
    if suffix in formats.PARQUET_SUFFIXES:
        return _open_column_table(data, read_parquet(data), query)
    if suffix in formats.JSON_LINES_SUFFIXES:
        table = _open_column_table(data, formats.read_json_lines(data, reading.encoding), query)
        return replace(table, settings=frozenset({"encoding"}))
    if suffix in formats.WORKBOOK_SUFFIXES:
        return replace(_open_workbook(data, query), settings=frozenset({"columns"}))
    with delimited.allow_long_cells():
        table = _open_delimited_text(data, formats.read_text(data, reading.encoding), query)
    return replace(table, settings=frozenset({"columns", "encoding"}))


def _open_column_table(file: Path | str, column_table: ColumnTable, query: _HeaderQuery) -> RawTable:
    header_cells, columns, line_numbers = column_table
    variants = {"": [(0, header_cells)]} if header_cells else {}
    candidates = _list_header_candidates(variants, query._replace(explicit_header=None))
    header = _select_header(file, candidates, query)
    names = _resolve_column_names(header.cells, query)
    table = RawTable(file, header.cells, names, columns, line_numbers, range(len(line_numbers)))
    key_column = table.require_column(query.required_names[0])
    if not columns[key_column].is_scalar or all(table.get_stripped_texts(key_column)):
        return table
    # Empty rows are skipped, like the empty lines of a text file.
    texts = [table.get_stripped_texts(index) for index, column in enumerate(columns) if column.is_scalar]
    return table.filter_rows(map(any, zip(*texts, strict=True)))


def _open_workbook(file: Path, query: _HeaderQuery) -> RawTable:
    worksheets = {name: rows for name, rows in read_workbook(file).items() if rows}
    candidates = _list_header_candidates(worksheets, query)
    header = _select_header(file, candidates, query)
    matching_worksheets = dict.fromkeys(
        candidate.variant for candidate in candidates if candidate.missing_names == header.missing_names
    )
    if len(matching_worksheets) > 1:
        raise InputError(
            f"{file} has a table on each of the sheets {format_names(matching_worksheets)}. "
            "Keep one, with a split column if they are splits."
        )
    return _build_table(file, worksheets[header.variant], header, query)


def _open_delimited_text(file: Path, text: str, query: _HeaderQuery) -> RawTable:
    if query.explicit_header:
        delimiters = delimited.choose_delimiter(text, len(query.explicit_header))
    else:
        delimiters = delimited.list_delimiters(file)
    variants = {delimiter: delimited.preview_rows(text, delimiter) for delimiter in delimiters}
    header = _select_header(file, _list_header_candidates(variants, query), query)
    return _build_table(file, delimited.read_rows(file, text, header.variant), header, query)


def _list_header_candidates(
    variants: Mapping[str, Iterable[NumberedRow]], query: _HeaderQuery
) -> list[_HeaderCandidate]:
    """Return a candidate for each leading row of `variants`, which has the rows by delimiter or worksheet."""

    def make_candidate(variant: str, row_index: int, cells: Sequence[Cell]) -> _HeaderCandidate:
        texts = list(map(format_cell, cells))
        names = _resolve_column_names(texts, query)
        missing_names = [name for name in query.expected_names if normalize_column_name(name) not in names]
        return _HeaderCandidate(variant, row_index, texts, missing_names)

    if query.explicit_header:
        return [make_candidate(variant, -1, query.explicit_header) for variant in variants]
    return [
        make_candidate(variant, row_index, cells)
        for variant, rows in variants.items()
        for row_index, (_, cells) in enumerate(islice(rows, _HEADER_SEARCH_ROW_COUNT))
    ]


def _select_header(
    file: Path | str, candidates: list[_HeaderCandidate], query: _HeaderQuery
) -> _HeaderCandidate:
    """Return the first candidate with the fewest missing names. A row with a single cell loses ties."""

    def get_sort_key(candidate: _HeaderCandidate) -> tuple[int, bool, int]:
        is_title = sum(map(bool, candidate.cells)) < 2
        return len(candidate.missing_names), is_title, candidate.row_index

    if not candidates:
        raise MissingColumnError(f"{file} is empty. It needs a header, and a row for each example.")
    header = min(candidates, key=get_sort_key)
    if set(header.missing_names) & set(query.required_names):
        raise _make_missing_column_error(file, header.missing_names, header.cells)
    return header


def _make_missing_column_error(
    file: Path | str, missing_names: Sequence[str], header: Sequence[str]
) -> MissingColumnError:
    flags = " ".join(
        f"--set reading.{name}_column=NAME" for name in missing_names if name in ("image", "text", "label")
    )
    hint = f"Rename them, or add {flags}" if flags else "Correct the name."
    if "label" in missing_names:
        hint += "; for other tasks, add --task multilabel or --task regression, and --target A,B"
    row_based_suffixes = (*formats.TEXT_SUFFIXES, *formats.WORKBOOK_SUFFIXES)
    if "image" in missing_names and "text" in map(normalize_column_name, header):
        hint = "To train on its texts, add a text model, as in --model sentence-transformers/all-MiniLM-L6-v2"
    elif isinstance(file, Path) and file.suffix.lower() in row_based_suffixes:
        example = "text,label" if "text" in missing_names else "image,label"
        hint = hint.rstrip(".")
        hint += f". If it has no header, name its columns, as in --set reading.columns={example}"
    return MissingColumnError(
        f"{file} has no column {format_names(missing_names)}; its columns are {format_names(header)}. {hint}"
    )


def _build_table(
    file: Path, rows: list[NumberedRow], header: _HeaderCandidate, query: _HeaderQuery
) -> RawTable:
    """Return a table of the `rows` after `header`, without empty rows and repetitions of the header."""
    names = _resolve_column_names(header.cells, query)
    matched_columns = [
        names.index(normalize_column_name(name))
        for name in query.expected_names
        if name not in header.missing_names
    ]
    header_names = {index: normalize_column_name(header.cells[index]) for index in matched_columns}
    key_column = matched_columns[0]
    key_name_ending = header_names[key_column][-1:]
    column_count = len(names)

    def repeats_header(cells: list[Cell]) -> bool:
        return all(
            normalize_column_name(format_cell(cells[index])) == name for index, name in header_names.items()
        )

    line_numbers = []
    data_rows = []
    for line_number, cells in islice(rows, header.row_index + 1, None):
        if len(cells) != column_count:
            if not _are_blank(cells[column_count:]):
                header_source = "reading.columns names" if query.explicit_header else "the header"
                is_delimiter = len(header.variant) == 1
                hint = (
                    f"Quote text that contains {header.variant!r}." if is_delimiter else "Name every column."
                )
                raise InputError(f"{file}, line {line_number}: more cells than {header_source}. {hint}")
            cells += [None] * (column_count - len(cells))
        key_text = format_cell(cells[key_column]).strip()
        if not key_text and _are_blank(cells):
            continue
        # Comparing the last character first avoids normalizing nearly every row.
        if key_text[-1:].casefold() == key_name_ending and repeats_header(cells):
            continue
        line_numbers.append(line_number)
        data_rows.append(cells)

    def read_values(column_index: int, step: int) -> list[Any]:
        return [cells[column_index] for cells in data_rows[::step]]

    return RawTable(
        file,
        header=list(map(_unescape_formula, header.cells)),
        names=names,
        columns=[Column(partial(read_values, index)) for index in range(column_count)],
        source_line_numbers=line_numbers,
        row_indices=range(len(data_rows)),
        is_semicolon_delimited=header.variant == ";",
    )


def _are_blank(cells: Iterable[Cell]) -> bool:
    return not "".join(map(format_cell, cells)).strip()


def _resolve_column_names(header: list[str], query: _HeaderQuery) -> list[str]:
    """Return the normalized names of `header`, with synonyms replaced.

    An expected name that is absent replaces its synonym, if the first tier that matches has exactly one.
    """
    names = list(map(normalize_column_name, header))
    reserved_names = set(map(normalize_column_name, query.expected_names))
    for expected_name in query.expected_names:
        if expected_name in names:
            continue
        for tier in query.synonyms.get(expected_name, ()):
            matches = [
                index for index, name in enumerate(names) if name in tier and name not in reserved_names
            ]
            if len(matches) == 1:
                names[matches[0]] = expected_name
            if matches:
                break
    return names


def _unescape_formula(text: str) -> str:
    """Remove the apostrophe that `write_csv` puts before a formula."""
    return text[1:] if text.startswith("'") and _FORMULA.match(text) else text
