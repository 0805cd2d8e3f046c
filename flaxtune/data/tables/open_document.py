"""A reader for OpenDocument spreadsheets (.ods), whose merged ranges and error cells calamine omits."""

import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element, iterparse

from flaxtune.data.tables.columns import ErrorCell

MAX_CELL_COUNT = 20_000_000  # per sheet
_OFFICE = "{urn:oasis:names:tc:opendocument:xmlns:office:1.0}"
_STYLE = "{urn:oasis:names:tc:opendocument:xmlns:style:1.0}"
_TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"
_TEXT = "{urn:oasis:names:tc:opendocument:xmlns:text:1.0}"
_CALC = "{urn:org:documentfoundation:names:experimental:calc:xmlns:calcext:1.0}"
_MAX_SPACE_COUNT = 32_767  # the maximum length of a cell's text

CellRange = tuple[tuple[int, int], tuple[int, int]]  # the first and the last (row, column)


class SparseSheet(NamedTuple):
    """The non-empty cells of a worksheet, by zero-based row and column index."""

    rows: dict[int, dict[int, Any]]
    merged_ranges: Sequence[CellRange]


def read_open_document(file: Path) -> dict[str, SparseSheet]:
    """Return each visible sheet of `file` by its name."""
    sheets = {}
    hidden_styles = set()
    builder = _SheetBuilder()
    with zipfile.ZipFile(file) as archive, archive.open("content.xml") as stream:
        for _, element in iterparse(stream):
            if element.tag == f"{_TABLE}table-row":
                builder.add_row(element)
                element.clear()
            elif element.tag == f"{_STYLE}style":
                if any(child.get(f"{_TABLE}display") == "false" for child in element):
                    hidden_styles.add(element.get(f"{_STYLE}name"))
            elif element.tag == f"{_TABLE}table":
                if element.get(f"{_TABLE}style-name") not in hidden_styles:
                    sheets[element.get(f"{_TABLE}name", "")] = SparseSheet(
                        builder.rows, builder.merged_ranges
                    )
                builder = _SheetBuilder()
    return sheets


class _SheetBuilder:
    """Accumulates the rows of one worksheet. Repeated rows and cells are expanded only if non-empty."""

    def __init__(self) -> None:
        self.rows: dict[int, dict[int, Any]] = {}
        self.merged_ranges: list[CellRange] = []
        self._row_index = 0
        self._cell_count = 0

    def add_row(self, row_element: Element) -> None:
        """Append the rows that one `table-row` element represents."""
        row_count = _get_count(row_element, "number-rows-repeated")
        cells: dict[int, Any] = {}
        column = 0
        for element in row_element:
            column_count = _get_count(element, "number-columns-repeated")
            if (value := _read_cell_value(element)) != "":
                self._cell_count += row_count * column_count
                if self._cell_count > MAX_CELL_COUNT:
                    raise ValueError(f"a sheet has more than {MAX_CELL_COUNT:,} cells")
                cells.update(dict.fromkeys(range(column, column + column_count), value))
                bottom = self._row_index + _get_count(element, "number-rows-spanned") - 1
                right = column + _get_count(element, "number-columns-spanned") - 1
                if (bottom, right) != (self._row_index, column):
                    self.merged_ranges.append(((self._row_index, column), (bottom, right)))
            column += column_count
        if cells:
            self.rows.update((self._row_index + offset, dict(cells)) for offset in range(row_count))
        self._row_index += row_count


def _get_count(element: Element, attribute: str) -> int:
    return max(1, int(element.get(_TABLE + attribute, 1)))


def _read_cell_value(cell: Element) -> Any:
    text = "\n".join("".join(_iterate_text(paragraph)) for paragraph in cell.findall(f"{_TEXT}p"))
    if cell.get(f"{_CALC}value-type") == "error":
        return ErrorCell(text)
    match cell.get(f"{_OFFICE}value-type"):
        case "float" | "percentage" | "currency":
            return float(cell.attrib[f"{_OFFICE}value"])
        case "boolean":
            return cell.get(f"{_OFFICE}boolean-value", "").lower() == "true"
        case "date":
            return cell.get(f"{_OFFICE}date-value", text).replace("T", " ")
    return cell.get(f"{_OFFICE}string-value") or text


def _iterate_text(element: Element) -> Iterator[str]:
    if element.tag == f"{_TEXT}s":
        yield " " * min(int(element.get(f"{_TEXT}c", 1)), _MAX_SPACE_COUNT)
    yield {f"{_TEXT}tab": "\t", f"{_TEXT}line-break": "\n"}.get(element.tag, element.text or "")
    for child in element:
        yield from _iterate_text(child)
        yield child.tail or ""
