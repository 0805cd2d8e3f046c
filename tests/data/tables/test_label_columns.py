"""Class labels in one column of names, or in one-hot columns."""

import pytest

from flaxtune.errors import InputError


@pytest.mark.parametrize(
    ("header", "rows", "expected"),
    [
        (" Bus, car, width", [" 1, 0, 640", " 0, 1, 480"], [("Bus", None), ("car", None)]),
        ("bus,train", ["1.0,0.0", "0.0,1.0"], [("bus", None), ("train", None)]),
        ("bus,car,is_test", ["1,0,0", "0,1,1"], [("bus", "train"), ("car", "test")]),
    ],
)
def test_one_hot_columns_are_decoded(read_examples, header, rows, expected):
    assert [(example.label, example.split) for example in read_examples(header, rows)] == expected


@pytest.mark.parametrize(
    ("header", "rows", "message"),
    [
        ("rust,miner", ["1,0", "1,1"], "line 3: several label columns are 1.*--task multilabel"),
        ("rust,miner", ["1,0", "0,0"], "line 3: none of 'rust', 'miner'"),
        ("rust,miner", ["1,0", "0,1", "#N/A,0"], "line 4: 'rust' is '#N/A'"),
        ("choice", ["a", '"{""choices"": [""a"", ""b""]}"'], "line 3.*--task multilabel"),
    ],
)
def test_row_without_exactly_one_class_is_rejected(read_examples, header, rows, message):
    with pytest.raises(InputError, match=message):
        read_examples(header, rows)


def test_non_breaking_space_does_not_create_a_second_class(read_examples):
    examples = read_examples("label", ["red bolt", "red\xa0bolt"])
    assert [example.label for example in examples] == ["red bolt"] * 2
