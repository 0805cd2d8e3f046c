"""Merged ranges, error cells and sparse sheets in Excel and OpenDocument workbooks."""

import subprocess
import sys
import zipfile

import pytest
import xlsxwriter

from flaxtune.data.settings import CellReading, Reading
from flaxtune.data.sources import open_source
from flaxtune.errors import InputError
from tests.helpers.sources import TEXT_READING, list_text_rows

ODS_NAMESPACES = {
    **{name: f"urn:oasis:names:tc:opendocument:xmlns:{name}:1.0" for name in ("office", "table", "text")},
    "calcext": "urn:org:documentfoundation:names:experimental:calc:xmlns:calcext:1.0",
}


def write_workbook(file, rows, edit_worksheet=lambda worksheet: None, origin=(0, 0)):
    """Write `rows` to an .xlsx file, starting at the (row, column) `origin`."""
    with xlsxwriter.Workbook(file) as workbook:
        worksheet = workbook.add_worksheet()
        for index, row in enumerate(rows):
            worksheet.write_row(origin[0] + index, origin[1], row)
        edit_worksheet(worksheet)
    return file


def write_workbook_with_error_cell(file, column_index):
    rows = [["text", "label", "group", "note"], ["a", "x", "g", "n"], ["b", "y", "h", "n"]]
    return write_workbook(
        file, rows, lambda worksheet: worksheet.write_formula(2, column_index, "=NA()", None, "#N/A")
    )


def write_open_document(file, rows):
    """Write an .ods file with one sheet. `rows` are the results of `format_ods_row`."""
    namespaces = " ".join(f'xmlns:{name}="{uri}"' for name, uri in ODS_NAMESPACES.items())
    content = f"<office:document {namespaces}><table:table>{''.join(rows)}</table:table></office:document>"
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("content.xml", content)
    return file


def format_ods_row(*cells, attributes=""):
    return f"<table:table-row {attributes}>{''.join(cells)}</table:table-row>"


def format_ods_cell(text, attributes='office:value-type="string"'):
    return f"<table:table-cell {attributes}><text:p>{text}</text:p></table:table-cell>"


REPEATED_NUMBER_CELL = format_ods_cell(
    "7,00", 'office:value-type="float" office:value="7" table:number-columns-repeated="2"'
)
ODS_ROWS = [
    format_ods_row(*map(format_ods_cell, ["text", "group", "label"])),
    format_ods_row(
        format_ods_cell('a<text:s text:c="2"/><text:span>b</text:span>c'),
        format_ods_cell("ann", 'table:number-rows-spanned="2"'),
        format_ods_cell("x"),
    ),
    format_ods_row(format_ods_cell("d"), "<table:covered-table-cell/>", format_ods_cell("y")),
    format_ods_row("<table:table-cell/>", attributes='table:number-rows-repeated="1000000"'),
    format_ods_row(format_ods_cell("e"), REPEATED_NUMBER_CELL),
]


def test_columns_setting_applies_to_a_workbook_without_a_header(tmp_path):
    file = write_workbook(tmp_path / "table.xlsx", [["a", 1], ["b", 2]])
    assert list_text_rows(file, columns=["text", "label"]) == [("a", "1", None, None), ("b", "2", None, None)]


@pytest.mark.parametrize("origin", [(0, 0), (3, 2), (900_000, 16_000)])
def test_merged_cell_applies_to_its_whole_range(tmp_path, origin):
    def merge_ranges(worksheet):
        row, column = origin
        worksheet.merge_range(row, column, row, column + 3, "Survey")
        worksheet.merge_range(row + 1, column + 2, row + 1, column + 3, "label")
        worksheet.merge_range(row + 2, column + 1, row + 3, column + 1, "ann")
        worksheet.merge_range(row + 2, column + 2, row + 4, column + 3, "x")

    rows = [[], ["text", "group"], ["a"], ["b"], ["c"]]
    file = write_workbook(tmp_path / "table.xlsx", rows, merge_ranges, origin)
    assert list_text_rows(file) == [("a", "x", None, "ann"), ("b", "x", None, "ann"), ("c", "x", None, None)]
    assert open_source(file, TEXT_READING).examples[0].location.endswith(f"line {origin[0] + 3}")


def test_merged_title_is_not_copied_into_the_label_column(tmp_path):
    rows = [["text", "label"], [], ["a", "x"]]
    file = write_workbook(
        tmp_path / "table.xlsx", rows, lambda worksheet: worksheet.merge_range("A2:B2", "Batch 1")
    )
    with pytest.raises(InputError, match="line 2: 'label' is empty"):
        list_text_rows(file)


@pytest.mark.parametrize("reading_class", [Reading, CellReading])
@pytest.mark.parametrize(("column_index", "column_name"), list(enumerate(["text", "label", "group"])))
def test_error_cell_is_rejected_with_its_line_number(tmp_path, column_index, column_name, reading_class):
    file = write_workbook_with_error_cell(tmp_path / "table.xlsx", column_index)
    with pytest.raises(InputError, match=f"line 3: '{column_name}' is '#N/A'"):
        open_source(file, reading_class(text_column="text"))


@pytest.mark.parametrize("reading_class", [Reading, CellReading])
def test_error_cell_in_an_unused_column_is_ignored(tmp_path, reading_class):
    file = write_workbook_with_error_cell(tmp_path / "table.xlsx", column_index=3)
    assert len(open_source(file, reading_class(text_column="text")).examples) == 2


def test_open_document_expands_merged_and_repeated_cells(tmp_path):
    file = write_open_document(tmp_path / "table.ods", ODS_ROWS)
    assert list_text_rows(file) == [
        ("a  bc", "x", None, "ann"),
        ("d", "y", None, "ann"),
        ("e", "7", None, "7"),
    ]


def test_open_document_error_cell_is_rejected_with_its_line_number(tmp_path):
    error_row = format_ods_row(format_ods_cell("Err:502", 'calcext:value-type="error"'), REPEATED_NUMBER_CELL)
    file = write_open_document(tmp_path / "table.ods", [*ODS_ROWS, error_row])
    with pytest.raises(InputError, match="line 1000005: 'text' is 'Err:502'"):
        list_text_rows(file)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("cell_reference", ["T1048576", "XFD1048576"])
def test_memory_use_does_not_depend_on_the_bounding_box(tmp_path, cell_reference):
    rows = [["image", "label"], ["a", "x"]]
    file = write_workbook(
        tmp_path / "table.xlsx", rows, lambda worksheet: worksheet.write(cell_reference, " ")
    )
    code = (
        "import sys, pathlib; from flaxtune.data.tables.workbooks import read_workbook; "
        "print(read_workbook(pathlib.Path(sys.argv[1]))); "
        "print(pathlib.Path('/proc/self/status').read_text())"
    )
    output = subprocess.check_output([sys.executable, "-c", code, file], text=True)
    assert output.startswith("{'Sheet1': [(1, ['image', 'label']), (2, ['a', 'x'])]}")
    peak_memory_kb = int(output.split("VmHWM:")[1].split()[0])
    assert peak_memory_kb < 200_000
