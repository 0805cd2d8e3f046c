"""Behavior that the typed file formats share: Excel, Parquet and JSON Lines."""

import json
import sys

import pyarrow
import pyarrow.parquet
import pytest
import xlsxwriter

from flaxtune.data.sources import open_source
from flaxtune.errors import InputError
from tests.helpers.sources import list_image_rows, list_text_rows

RECORDS = [
    {"image": "a.png", "label": 7.0, "is_valid": False},
    {"image": "b.png", "label": 7.5, "is_valid": True},
]


def write_workbook(file, records, worksheet_names=("Labels",)):
    """Write `records` below a title on each named worksheet, after an unrelated first worksheet."""
    with xlsxwriter.Workbook(file) as workbook:
        workbook.add_worksheet("About").write_row(0, 0, ["Taken in spring", "by Ann"])
        for name in worksheet_names:
            worksheet = workbook.add_worksheet(name)
            worksheet.write(0, 0, "Survey")
            for row_index, row in enumerate([records[0], *(record.values() for record in records)], 2):
                worksheet.write_row(row_index, 1, list(row))


def write_parquet(file, records):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), file)


def write_json_lines(file, records):
    file.write_text("".join(json.dumps(record) + "\r\n" for record in records))


WRITERS = {"xlsx": write_workbook, "parquet": write_parquet, "jsonl": write_json_lines}


@pytest.mark.parametrize("extension", WRITERS)
def test_numbers_and_booleans_are_read_identically(write_images, extension):
    file = write_images("a.png", "b.png") / f"metadata.{extension}"
    WRITERS[extension](file, RECORDS)
    expected = [("a.png", "7", "train"), ("b.png", "7.5", "val")]
    assert list_image_rows(file) == expected
    assert list_image_rows(file.parent) == expected


@pytest.mark.parametrize("extension", WRITERS)
def test_string_labels_are_not_converted(write_images, extension):
    file = write_images("a.png", "b.png") / f"metadata.{extension}"
    WRITERS[extension](file, [{"image": "a.png", "label": "007"}, {"image": "b.png", "label": "NA"}])
    assert list_image_rows(file) == [("a.png", "007", None), ("b.png", "NA", None)]


@pytest.mark.parametrize(("extension", "line_number"), [("xlsx", 5), ("parquet", 2), ("jsonl", 2)])
def test_missing_label_is_rejected_with_its_line_number(write_images, extension, line_number):
    file = write_images("a.png") / f"table.{extension}"
    WRITERS[extension](file, [RECORDS[0], RECORDS[1] | {"label": None}])
    with pytest.raises(InputError, match=f"line {line_number}: 'label' is empty"):
        open_source(file)


@pytest.mark.parametrize("extension", WRITERS)
def test_truncated_file_is_rejected(write_images, extension):
    file = write_images("a.png") / f"table.{extension}"
    WRITERS[extension](file, RECORDS)
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(InputError, match=f"table.{extension}"):
        open_source(file)


@pytest.mark.parametrize("extension", ["parquet", "jsonl"])
def test_error_for_a_list_of_labels_suggests_the_multilabel_task(write_images, extension):
    file = write_images("a.png") / f"table.{extension}"
    WRITERS[extension](file, [{"image": "a.png", "label": [1]}, {"image": "b.png", "label": [1, 2]}])
    with pytest.raises(InputError, match=r"line 2.*--task multilabel"):
        open_source(file)


def test_workbook_with_two_matching_worksheets_is_rejected(tmp_path):
    write_workbook(tmp_path / "table.xlsx", RECORDS, worksheet_names=("train", "test"))
    with pytest.raises(InputError, match="sheets 'train', 'test'"):
        open_source(tmp_path / "table.xlsx")


def test_columns_setting_is_rejected_for_json_lines(tmp_path):
    write_json_lines(tmp_path / "table.jsonl", [{"text": "a", "label": 1}])
    with pytest.raises(InputError, match=r"reading\.columns .* does not apply"):
        list_text_rows(tmp_path / "table.jsonl", columns=["text", "label"])


def test_error_for_missing_pyarrow_names_the_extra(tmp_path, monkeypatch):
    file = tmp_path / "table.parquet"
    write_parquet(file, [{"image": {"bytes": b"x", "path": "a.png"}, "label": 1}])
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(InputError, match=r"pip install '\.\[parquet\]'"):
        open_source(file)
