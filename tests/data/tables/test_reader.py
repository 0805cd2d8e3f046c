"""Writing CSV that is safe to open in a spreadsheet, and reading it back."""

import csv
import io

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from flaxtune.data.tables.reader import read_table_rows, write_csv

SPECIAL_TEXTS = st.lists(st.text("=+-@'\",; \t\r\na\u00e9", max_size=4), min_size=1, max_size=30)


def test_formulas_are_escaped_and_negative_numbers_are_not():
    stream = io.StringIO()
    write_csv(stream, ["=a", "b"], [["+1", -1.5], ["-x", np.float32(-0.25)], ["@y", -3], ["a;=b", -1]])
    assert stream.getvalue() == "'=a,b\n'+1,-1.5\n'-x,-0.25\n'@y,-3\n\"a;=b\",-1\n"


@given(SPECIAL_TEXTS)
def test_any_text_round_trips(tmp_path_factory, texts):
    file = tmp_path_factory.getbasetemp() / "round_trip.csv"
    write_csv(file, ["index", "text"], enumerate(texts))
    assert [row["text"] for row in read_table_rows(file, ["index", "text"]).values()] == texts


@given(SPECIAL_TEXTS)
def test_no_written_text_starts_like_a_formula(texts):
    stream = io.StringIO(newline="")
    write_csv(stream, ["index", "text"], enumerate(texts))
    stream.seek(0)
    assert not any(text.lstrip().startswith(tuple("=+-@")) for _, text in csv.reader(stream))
