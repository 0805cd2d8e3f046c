"""Reading spreadsheet workbooks, with memory use proportional to the number of non-empty cells."""

import io
import re
import zipfile
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError

from flaxtune.data.tables.columns import ErrorCell, convert_to_cell
from flaxtune.data.tables.formats import NumberedRow
from flaxtune.data.tables.open_document import MAX_CELL_COUNT, CellRange, SparseSheet, read_open_document
from flaxtune.errors import InputError

_MAX_UNCOMPACTED_AREA = 2_000_000  # cells, at 32 bytes each
_CELL_REFERENCE = re.compile(rb"""(<(?:\w+:)?(?:c|row)\s(?:[^>]*?\s)?r=["'])([A-Z]{0,3})(\d{1,7})""")


def read_workbook(file: Path) -> dict[str, list[NumberedRow]]:
    """Return the non-empty rows of each visible sheet, by sheet name. Empty columns are omitted."""
    from python_calamine import CalamineError

    try:
        sheets = read_open_document(file) if file.suffix.lower() == ".ods" else _read_excel(file)
        return {name: _build_rows(sheet) for name, sheet in sheets.items()}
    except (CalamineError, OSError, zipfile.BadZipFile, ParseError, KeyError, ValueError) as error:
        raise InputError(f"Cannot read {file} as a workbook: {error}. Save it again as .xlsx.") from None


def _read_excel(file: Path) -> dict[str, SparseSheet]:
    from python_calamine import CalamineWorkbook, CellError, SheetTypeEnum, SheetVisibleEnum

    compacted_file, row_indices, column_indices = _compact_references(file)
    sheets = {}
    with CalamineWorkbook.from_object(compacted_file or file) as workbook:
        for metadata in workbook.sheets_metadata:
            if metadata.typ != SheetTypeEnum.WorkSheet or metadata.visible != SheetVisibleEnum.Visible:
                continue
            sheet = workbook.get_sheet_by_name(metadata.name, load_merged_cells=True)
            first_column = sheet.start[1] if sheet.start else 0
            dense_rows: Iterable[list[Any]] = sheet.iter_rows(preserve_errors=True) if sheet.start else ()
            rows: dict[int, dict[int, Any]] = {}
            for row, values in enumerate(dense_rows):
                cells = {
                    column_indices[column]: ErrorCell(value.value) if isinstance(value, CellError) else value
                    for column, value in enumerate(values, first_column)
                    if value != ""
                }
                if cells:
                    rows[row_indices[row]] = cells
            sheets[metadata.name] = SparseSheet(rows, sheet.merged_cell_ranges)
    return sheets


def _compact_references(file: Path) -> tuple[io.BytesIO | None, Sequence[int], Sequence[int]]:
    """Renumber the cells of a sparse .xlsx file, so that it has no empty rows or columns.

    calamine allocates a sheet's whole bounding box, which a single distant cell makes huge.

    Returns:
        The renumbered workbook, or None if it is small or dense enough to read directly; the original
        index of each row; and the original index of each column.
    """
    identity_mapping = None, range(MAX_CELL_COUNT), range(MAX_CELL_COUNT)
    if not zipfile.is_zipfile(file):  # an .xls sheet is small
        return identity_mapping
    with zipfile.ZipFile(file) as archive:
        sheet_parts = [name for name in archive.namelist() if re.search(r"worksheets/[^/]+\.xml$", name)]
        row_names = set()
        column_names = set()
        for part in sheet_parts:
            for match in _CELL_REFERENCE.finditer(archive.read(part)):
                column_names.add(match[2])
                row_names.add(match[3])
        index_by_name = {name: _parse_column_name(name) for name in column_names if name}
        row_indices = sorted({int(name) - 1 for name in row_names})
        column_indices = sorted(index_by_name.values())
        area = (row_indices[-1] + 1) * (column_indices[-1] + 1) if index_by_name else 0
        if area <= max(_MAX_UNCOMPACTED_AREA, 2 * len(row_indices) * len(column_indices)):
            return identity_mapping
        new_names = {
            name: _format_column_name(bisect_left(column_indices, index))
            for name, index in index_by_name.items()
        }

        def renumber_reference(match: re.Match[bytes]) -> bytes:
            row_number = bisect_right(row_indices, int(match[3]) - 1)
            return b"%s%s%d" % (match[1], new_names.get(match[2], b""), row_number)

        compacted_file = io.BytesIO()
        with zipfile.ZipFile(compacted_file, "w") as output_archive:
            for part in archive.namelist():
                content = archive.read(part)
                if part in sheet_parts:
                    content = _CELL_REFERENCE.sub(renumber_reference, content)
                output_archive.writestr(part, content)
    compacted_file.seek(0)
    return compacted_file, row_indices, column_indices


def _parse_column_name(name: bytes) -> int:
    """Return the zero-based index of a column name in A1 notation.

    >>> _parse_column_name(b"A"), _parse_column_name(b"XFD")
    (0, 16383)
    """
    return sum((letter - ord("A") + 1) * 26**power for power, letter in enumerate(reversed(name))) - 1


def _format_column_name(index: int) -> bytes:
    prefix = _format_column_name(index // 26 - 1) if index >= 26 else b""
    return prefix + bytes([ord("A") + index % 26])


def _build_rows(sheet: SparseSheet) -> list[NumberedRow]:
    rows = {index: cells for index, cells in sheet.rows.items() if not all(map(_is_blank, cells.values()))}
    columns = sorted({column for cells in rows.values() for column in cells})
    if len(rows) * len(columns) > MAX_CELL_COUNT:
        raise ValueError(f"a sheet has more than {MAX_CELL_COUNT:,} cells")
    _fill_merged_ranges(rows, columns, sheet.merged_ranges)
    return [
        (index + 1, [convert_to_cell(cells.get(column)) for column in columns])
        for index, cells in rows.items()
    ]


def _is_blank(value: Any) -> bool:
    return isinstance(value, str) and not value.strip()


def _fill_merged_ranges(
    rows: dict[int, dict[int, Any]], columns: list[int], ranges: Iterable[CellRange]
) -> None:
    """Copy the first cell of each range to the rest of it, within the rows and columns that have content."""
    row_indices = list(rows)
    # A merged cell that is alone in its row is a title, and must not be copied into the label column.
    title_rows = {index for index, cells in rows.items() if len(cells) == 1}
    for (top, left), (bottom, right) in ranges:
        value = rows.get(top, {}).get(left)
        if value is None or (top in title_rows and top == bottom):
            continue
        covered_columns = columns[bisect_left(columns, left) : bisect_right(columns, right)]
        for index in row_indices[bisect_left(row_indices, top) : bisect_right(row_indices, bottom)]:
            rows[index].update(dict.fromkeys(covered_columns, value))
