"""Quoting, encodings, long cells and missing headers in delimited text."""

import csv

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from flaxtune.config.schema import parse_assignments, parse_config
from flaxtune.data.settings import Reading
from flaxtune.data.sources import open_source
from flaxtune.errors import InputError
from tests.helpers.sources import list_text_rows

deterministic_settings = settings(
    max_examples=60, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)


@deterministic_settings
@given(st.lists(st.sampled_from(['"a', 'a"', '"a" b', 'a "b"', "a, b", '" ']), min_size=1), st.booleans())
def test_unquoted_tsv_keeps_every_row(tmp_path, texts, is_text_first):
    rows = [("text", "label"), *((text, f"c{index}") for index, text in enumerate(texts))]
    file = tmp_path / "table.tsv"
    file.write_text("".join("\t".join(row if is_text_first else row[::-1]) + "\n" for row in rows))
    assert list_text_rows(file) == [(text.strip(), label, None, None) for text, label in rows[1:]]


@deterministic_settings
@given(
    st.lists(st.sampled_from(['"a', "a\nb", 'a"\n\n"b', "a\tb", "a\nb\n\tc\nd"]), min_size=1), st.booleans()
)
def test_quoted_tsv_keeps_line_breaks_and_quotes(tmp_path, texts, is_text_first):
    rows = [("text", "label"), *((text, "x") for text in texts)]
    file = tmp_path / "table.tsv"
    with open(file, "w", newline="") as stream:
        csv.writer(stream, delimiter="\t").writerows(row if is_text_first else row[::-1] for row in rows)
    assert [text for text, *_ in list_text_rows(file)] == texts


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_encoding_other_than_utf8_must_be_specified(tmp_path, encoding):
    file = tmp_path / "table.csv"
    file.write_text("text,label\nfee £5,livré\n", encoding)
    with pytest.raises(InputError, match=r"line [12] is not UTF-8.*reading\.encoding"):
        list_text_rows(file)
    assert list_text_rows(file, encoding=encoding) == [("fee £5", "livré", None, None)]


def test_binary_codec_is_not_accepted_as_an_encoding():
    with pytest.raises(InputError, match="encoding is 'hex'"):
        Reading(encoding="hex")


@pytest.mark.parametrize("delimiter", "\t;|")
def test_table_without_a_header_requires_the_columns_setting(tmp_path, delimiter):
    file = tmp_path / "table.txt"
    file.write_text(f"ham{delimiter}hello, you\nspam{delimiter}win, now\n")
    with pytest.raises(InputError, match=r"reading\.columns"):
        list_text_rows(file)
    columns = parse_config(None, parse_assignments(["reading.columns=label,text"])).reading.columns
    expected = [("hello, you", "ham", None, None), ("win, now", "spam", None, None)]
    assert list_text_rows(file, columns=columns) == expected


@pytest.mark.slow
@pytest.mark.parametrize("note", ["1 " * 100_000, "check\n", "a, b;"], ids=["long", "newline", "semicolon"])
def test_content_of_an_unused_column_does_not_affect_parsing(write_images, note):
    file = write_images("0.png") / "table.csv"
    initial_limit = csv.field_size_limit()
    with open(file, "w", newline="") as stream:
        rows = ([f"{index}.png", "washer", note if index == 3 else ""] for index in range(9000))
        csv.writer(stream).writerows([["image", "label", "note"], *rows])
    assert len(open_source(file).examples) == 9000
    assert csv.field_size_limit() == initial_limit
