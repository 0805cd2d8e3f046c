"""Parsing delimited text, such as CSV and TSV."""

import csv
import io
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

from flaxtune.data.tables.formats import NumberedRow
from flaxtune.errors import InputError

_MAX_CELL_LENGTH = 2**31 - 1  # the largest limit that the csv module accepts on every platform
_SAMPLE_ROW_COUNT = 200


@contextmanager
def allow_long_cells() -> Iterator[None]:
    """Raise the csv module's global field size limit for the duration of the context."""
    previous_limit = csv.field_size_limit(_MAX_CELL_LENGTH)
    try:
        yield
    finally:
        csv.field_size_limit(previous_limit)


def list_delimiters(file: Path) -> str:
    """Return the candidate delimiters for `file`, most likely first."""
    return "\t,;|" if file.suffix.lower() in (".tsv", ".tab") else ",;\t|"


def preview_rows(text: str, delimiter: str) -> Iterator[NumberedRow]:
    """Parse rows lazily and leniently, in order to find the header and the delimiter."""
    return _parse_rows(text, delimiter, strict=False)


def choose_delimiter(text: str, column_count: int) -> str:
    """Return the delimiter that gives most rows `column_count` cells. Ties go to the rarest in prose."""

    def count_matching_rows(delimiter: str) -> int:
        parsers = [preview_rows(text, delimiter)]
        if delimiter == "\t":
            parsers.append(_parse_rows(text, delimiter, quoted=False))
        samples = [islice(rows, _SAMPLE_ROW_COUNT) for rows in parsers]
        return max(sum(len(cells) == column_count for _, cells in sample) for sample in samples)

    return max("\t|;,", key=count_matching_rows)


def read_rows(file: Path, text: str, delimiter: str) -> list[NumberedRow]:
    """Parse all rows. Tab-separated text may be quoted as CSV is, or have no quoting at all."""
    try:
        rows = list(_parse_rows(text, delimiter))
    except _QuoteError as error:
        if delimiter != "\t":
            raise InputError(
                f"{file}, {error}. Check for an unclosed quote at or before that line."
            ) from None
        return list(_parse_rows(text, delimiter, quoted=False))
    if delimiter == "\t" and '"' in text and _has_merged_rows(file, text, rows):
        return list(_parse_rows(text, delimiter, quoted=False))
    return rows


class _QuoteError(Exception):
    """The text is not valid under CSV's quoting rules."""


def _parse_rows(
    text: str, delimiter: str, *, strict: bool = True, quoted: bool = True
) -> Iterator[NumberedRow]:
    reader = csv.reader(
        io.StringIO(text, newline=""),
        delimiter=delimiter,
        skipinitialspace=True,
        strict=strict,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
    )
    try:
        for cells in reader:
            yield reader.line_num, cells
    except csv.Error as error:
        raise _QuoteError(f"line {reader.line_num}: {error}") from None


def _has_merged_rows(file: Path, text: str, rows: list[NumberedRow]) -> bool:
    """Return whether a pair of literal quote characters has enclosed whole rows of tab-separated text."""
    lines = io.StringIO(text, newline="").readlines()
    start = 0
    for end, cells in rows:
        if end - start > 1:
            if "\t" not in text:
                raise InputError(
                    f"{file}, lines {start + 1} to {end} are between quotes, and may be one row or several. "
                    "Save the table as .csv or .jsonl."
                )
            has_tab = ["\t" in line for line in lines[start:end] if line.strip()]
            are_separate_rows = has_tab[0] and has_tab[-1] and 2 * sum(has_tab) > len(has_tab)
            if are_separate_rows and any("\t" in cell for cell in cells):
                return True
        start = end
    return False
