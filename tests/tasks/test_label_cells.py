"""Parsing of class labels and label lists from table cells, and their round trip through splits.csv."""

import csv
import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flaxtune.data.labels import parse_class_labels
from flaxtune.data.settings import Reading
from flaxtune.data.tables.cell_lists import parse_list
from flaxtune.data.tables.reader import write_csv
from flaxtune.errors import InputError
from flaxtune.tasks.classification import Classification
from flaxtune.tasks.multilabel import Multilabel
from flaxtune.tasks.regression import Regression
from flaxtune.tasks.sources import open_for_task
from tests.helpers.task_data import infer_task_name, parse_text_data

LABEL_SETS = [{"a"}, {"a", "b"}, set(), {"b"}]


def write_table(path, cells, texts=None):
    """Write a table with a `label` column. JSON Lines keeps the types of `cells`."""
    rows = list(zip(texts or [f"text {index}" for index in range(len(cells))], cells, strict=True))
    if path.suffix == ".jsonl":
        path.write_text("".join(json.dumps({"text": text, "label": cell}) + "\n" for text, cell in rows))
    else:
        with open(path, "w", newline="", encoding="utf-8") as stream:
            csv.writer(stream).writerows([("text", "label"), *rows])
    return path


def parse_label_sets(data, target=None, outputs=()):
    task, source = parse_text_data(Multilabel, data, target, outputs)
    return [
        {task.outputs[index] for index in np.flatnonzero(example.target == 1)} for example in source.examples
    ]


@pytest.mark.parametrize(
    "cells",
    [
        ["a", "a#b", "", "b"],
        ["a", "a\nb", "", "b"],
        ["a", '{"choices": ["a", "b"]}', "", "b"],
        ["a", "{'choices': ['a', 'b']}", "", "b"],
        ["['a']", "['a' 'b']", "[]", "['b']"],
        ["['a']", "['a'\n 'b']", "[]", "['b']"],
        ["('a',)", "('a', 'b')", "()", "('b',)"],
        ["{'a'}", "{'b', 'a'}", "set()", "{'b'}"],
        ["frozenset({'a'})", "frozenset({'b', 'a'})", "frozenset()", "frozenset({'b'})"],
        ["[np.str_('a')]", "[np.str_('a'), np.str_('b')]", "[]", "[np.str_('b')]"],
        [repr(np.array(sorted(labels), object)) for labels in LABEL_SETS],
        [repr(np.array(sorted(labels), "<U1")) for labels in LABEL_SETS],
        ["a", 'c("a", "b")', "character(0)", "b"],
    ],
)
def test_list_formats_of_common_tools_are_parsed(tmp_path, cells):
    assert parse_label_sets(write_table(tmp_path / "t.csv", cells)) == LABEL_SETS


@pytest.mark.parametrize(
    "format_row",
    [
        str,
        repr,
        lambda row: str(row.astype(float)),
        lambda row: str(row.astype(bool)),
        lambda row: str(list(row)),
        lambda row: str(list(row.astype(bool))),
        lambda row: str(tuple(row.tolist())),
        lambda row: json.dumps(row.astype(bool).tolist()),
        lambda row: json.dumps(list(map(str, row))),
        lambda row: ",".join(map(str, row)),
        lambda row: " ".join(map(str, row)),
    ],
)
def test_multi_hot_cells_are_parsed(tmp_path, format_row):
    cells = list(map(format_row, np.array([[0, 1, 1], [1, 0, 0], [0, 0, 0]])))
    assert parse_label_sets(write_table(tmp_path / "t.csv", cells)) == [{"1", "2"}, {"0"}, set()]


@pytest.mark.parametrize(
    ("suffix", "cells", "expected"),
    [
        ("csv", ["C#", "C#,F#", "C", "F"], [{"C#"}, {"C#", "F#"}, {"C"}, {"F"}]),
        ("csv", ["C#", "C##Go", "Go#C#"], [{"C#"}, {"C#", "Go"}, {"C#", "Go"}]),
        ("csv", ["#a", "#a #b", "#b"], [{"#a"}, {"#a", "#b"}, {"#b"}]),
        ("csv", ["issue#1", "issue#2"], [{"issue#1"}, {"issue#2"}]),
        ("csv", ["a, b#c d", "c d"], [{"a, b", "c d"}, {"c d"}]),
        ("csv", ["a, b", '{"choices": ["c", "d"]}'], [{"a, b"}, {"c", "d"}]),
        ("csv", ["(none)", "R&B"], [{"(none)"}, {"R&B"}]),
        ("csv", ["27", "4,27", "4.0"], [{"27"}, {"4", "27"}, {"4"}]),
        ("csv", ["007", "7", "NA"], [{"007"}, {"7"}, {"NA"}]),
        ("jsonl", [["a, b"], ["c d"], ["c"]], [{"a, b"}, {"c d"}, {"c"}]),
        ("jsonl", [[0], [0, 1], [2], []], [{"0"}, {"0", "1"}, {"2"}, set()]),
        ("jsonl", [[3, 3], [0, 0, 1], [2]], [{"3"}, {"0", "1"}, {"2"}]),
        ("jsonl", [[0, 1], [1, 0]], [{"1"}, {"0"}]),
    ],
)
def test_labels_are_split_only_at_the_separator_of_their_column(tmp_path, suffix, cells, expected):
    assert parse_label_sets(write_table(tmp_path / f"t.{suffix}", cells)) == expected


@pytest.mark.parametrize(
    "cells",
    [
        ["['a']", "['a' ... 'z']"],
        ["['a']", "['a', 'b'"],
        ["['a']", "['a''b']"],
        ["['a']", "[['a', 'b']]"],
        ["['a']", "['a', nan]"],
        ["['a']", '{"a": 1, "b": 0}'],
        ["['a']", "[" * 100_000],
        ["[]", "", "['a']"],
        ["a", "nan", "a,b"],
        ["a", "a/b", "b"],
        ["a", "b#c", "d#e"],
        ["['a']", "None"],
        ["[0, 1, 0]", "[1, 0]", "[1, 1, 0]"],
        ["[0, 1, 0]", "[1, 0, 2]", "[1, 1, 0]"],
        ["[0, 1, 0]", "", "[1, 1, 0]"],
        ["[1, 2]", "[0.25, 0.75]"],
    ],
    ids=lambda cells: cells[1][:20],
)
def test_ambiguous_cell_is_rejected_with_its_line(tmp_path, cells):
    with pytest.raises(InputError, match="line 3"):
        parse_label_sets(write_table(tmp_path / "t.csv", cells))


@settings(derandomize=True, max_examples=60)
@given(st.lists(st.text("ab' \",;|#[]()\\é\n", min_size=1, max_size=5), max_size=30))
def test_every_repr_of_a_list_gives_its_elements(labels):
    array = np.array(labels, str)
    for text in (json.dumps(labels), str(labels), str(tuple(labels)), str(array), str(list(array))):
        assert parse_list(text) == labels


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.sets(st.text("01xy ,|#[-", min_size=1, max_size=3), max_size=3), min_size=1, max_size=4))
def test_label_sets_round_trip_through_csv(tmp_path_factory, label_sets):
    label_sets = [*label_sets, {"0"}, set()]
    texts = [f"text {index}" for index in range(len(label_sets))]
    try:
        task, source = parse_text_data(Multilabel, (texts, list(map(sorted, label_sets))))
    except InputError as error:
        assert "placeholder" in str(error)
        return
    path = tmp_path_factory.mktemp("splits") / "splits.csv"
    write_csv(
        path,
        ["text", *source.columns],
        [(example.read_content(), *example.raw_target) for example in source.examples],
    )
    assert parse_label_sets(path) == parse_label_sets(path, outputs=task.outputs) == label_sets


def test_a_text_gets_the_labels_of_all_its_rows(tmp_path):
    path = write_table(tmp_path / "t.csv", ["a", "b", "b", "a", "a"], ["p", "q", "p", "r", "r"])
    assert parse_label_sets(path) == [{"a", "b"}, {"b"}, {"a"}, {"a"}]


def test_labels_of_a_text_do_not_cross_splits(tmp_path):
    path = tmp_path / "t.csv"
    path.write_text("text,label,split\np,a,train\np,b,test\nq,b,train\n")
    assert parse_label_sets(path) == [{"a"}, {"b"}, {"b"}]


@pytest.mark.parametrize("cells", [["27", "4,27", "4", "1,3,25"], ["27", "4,27", "4"], ["2", "4,27", "3,15"]])
def test_label_ids_are_not_decimal_numbers(tmp_path, cells):
    path = write_table(tmp_path / "t.csv", cells)
    for target in (("label",), None):
        with pytest.raises(InputError, match="--task multilabel"):
            infer_task_name(path, target)


@pytest.mark.parametrize("cells", [["1", "1,5", "2,5", "5"], ["4,05", "4", "5,4"], ["4,4", "4", "3,4"]])
def test_decimal_commas_are_not_label_ids(tmp_path, cells):
    assert infer_task_name(write_table(tmp_path / "t.csv", cells), target=("label",)) == "regression"


def test_a_typed_number_ignores_the_decimal_mark(tmp_path):
    path = write_table(tmp_path / "t.jsonl", [1.234, "2,5", 3])
    source = open_for_task(Regression(), path, Reading(text_column="text", decimal_mark="comma"), None)
    examples = Regression(("label",)).parse_targets(source).examples
    assert [example.target[0] for example in examples] == [1.234, 2.5, 3]


def test_spellings_of_one_number_are_one_class():
    assert parse_class_labels(["0", "0.0", 1, 1.0, "1.00", "007", "7"]) == [*"00111", "007", "7"]
    assert parse_class_labels(["1.0", "1.1", "1.10"]) == ["1.0", "1.1", "1.10"]


def test_numeric_classes_match_across_splits(tmp_path):
    data = {
        "train": write_table(tmp_path / "a.csv", [0.0, 1.0]),
        "test": write_table(tmp_path / "b.csv", [1]),
    }
    task, source = parse_text_data(Classification, data)
    assert [task.outputs.index(example.label) for example in source.examples] == [0, 1, 1]


def test_numeric_class_takes_the_spelling_of_the_model(tmp_path):
    _, source = parse_text_data(Classification, write_table(tmp_path / "t.csv", [1]), outputs=("0.0", "1.0"))
    assert source.examples[0].label == "1.0"


@pytest.mark.parametrize(
    "cells",
    [
        ["cat", "nan", "dog"],
        ["cat", "<NA>", "dog"],
        ["cat", "-1", "dog"],
        [0, -1, 1, 2],
        [0.0, -1.0, 1.0, 2.0],
        [0, -100, 1],
        [0, -999, 1],
        [0, "NA", 1],
        [0, "?", 1],
        ["cat", "?", "dog"],
    ],
)
def test_a_placeholder_class_is_rejected(tmp_path, cells):
    task, source = parse_text_data(Classification, write_table(tmp_path / "t.csv", cells))
    with pytest.raises(InputError, match=r"line 3.*placeholder"):
        task.check_trainable(source)


@pytest.mark.parametrize(
    "labels", [[-1, 1], [-1, 0, 1], [-2, -1, 0, 1, 2], ["007", "7", "NA"], ["EU", "NA"], ["None", "rust"]]
)
def test_classes_that_resemble_placeholders_are_accepted(tmp_path, labels):
    task, source = parse_text_data(Classification, write_table(tmp_path / "t.csv", labels))
    task.check_trainable(source)
    assert set(task.outputs) == set(map(str, labels))


def test_a_null_label_from_python_is_rejected_with_its_index():
    with pytest.raises(InputError, match="Example 1: q has no label"):
        infer_task_name((list("pqr"), pd.Series([1, None, 0], dtype="Int64")))


def test_a_frame_saved_as_csv_or_parquet_has_the_same_labels(tmp_path):
    frame = pd.DataFrame({"text": list("pqrs"), "label": list(map(sorted, LABEL_SETS))})
    frame.to_parquet(tmp_path / "t.parquet")
    pd.read_parquet(tmp_path / "t.parquet").to_csv(tmp_path / "t.csv")  # its cells are now NumPy arrays
    assert parse_label_sets(tmp_path / "t.parquet") == parse_label_sets(tmp_path / "t.csv") == LABEL_SETS
