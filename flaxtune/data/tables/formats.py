"""Recognizing table files by name, and reading plain text and JSON Lines."""

import json
import os
from functools import partial
from pathlib import Path
from typing import Any

from flaxtune.data.split_names import parse_unqualified_split, tokenize_name
from flaxtune.data.tables.columns import Column, ColumnTable
from flaxtune.errors import InputError

TEXT_SUFFIXES = (".csv", ".tsv", ".tab", ".txt")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
PARQUET_SUFFIXES = (".parquet",)
TABLE_SUFFIXES = (*TEXT_SUFFIXES, *WORKBOOK_SUFFIXES, *JSON_LINES_SUFFIXES, *PARQUET_SUFFIXES)
_METADATA_WORDS = {"metadata", "meta", "labels", "label", "classes", "annotations", "truth", "manifest"}
_PREDICTION_WORDS = {"submission", "predicted", "prediction", "predictions"}

NumberedRow = tuple[int, list[Any]]  # a row's line number and its cells


def is_table_file(name: str) -> bool:
    """Return whether a file in a data directory may be a table of labels, judging by its `name`.

    Excel's lock files, .txt files (which are mostly prose) and tables of predictions are excluded.
    """
    if name.startswith("~$") or name.lower().endswith(".txt"):
        return False
    return name.lower().endswith(TABLE_SUFFIXES) and not _PREDICTION_WORDS & set(tokenize_name(name))


def is_metadata_file(name: str) -> bool:
    """Return whether `name` denotes a table of labels or of one split, like `_classes.csv` or `train.csv`."""
    if not is_table_file(name):
        return False
    stem = os.path.splitext(name)[0]
    return bool(set(tokenize_name(stem)) & _METADATA_WORDS or parse_unqualified_split(stem))


def read_text(file: Path, encoding: str = "utf-8") -> str:
    """Return the text of `file`, without a byte order mark."""
    try:
        return file.read_bytes().decode(encoding).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        line_number = error.object[: error.start].count(b"\n") + 1
        raise InputError(
            f"{file}, line {line_number} is not {encoding.upper()} text. Save it as UTF-8 (in a spreadsheet, "
            "'CSV UTF-8'), or specify the encoding of labeled data, as in --set reading.encoding=cp1252"
        ) from None
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}.") from None


def read_json_lines(file: Path, encoding: str) -> ColumnTable:
    """Return a table with a row for each JSON object in `file`, and a column for each key."""
    records = []
    line_numbers = []
    for line_number, line in enumerate(read_text(file, encoding).split("\n"), 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", error)
            raise InputError(
                f"{file}, line {line_number}: {cause}. Put one JSON object on each line."
            ) from None
        if not isinstance(record, dict):
            raise InputError(f"{file}, line {line_number} is not a JSON object. Put one object on each line.")
        records.append(record)
        line_numbers.append(line_number)

    def read_values(key: str, step: int) -> list[Any]:
        return [record.get(key) for record in records[::step]]

    keys = list(dict.fromkeys(key for record in records for key in record))
    return ColumnTable(keys, [Column(partial(read_values, key)) for key in keys], line_numbers)
