"""Detection of split columns by their names and values."""

import pytest

from flaxtune.errors import InputError

WITH_TEST_ROW = ["train", "train", "train", "test"]
WITH_VAL_ROW = ["train", "train", "train", "val"]
NO_SPLITS = [None] * 4
AMBIGUOUS_COLUMNS = [
    ("set", ["train", "train", "holdout"], "line 4: the split is 'holdout'"),
    ("purpose", ["train", "train", "holdout"], "line 4: the split is 'holdout'"),
    ("subset", ["train", "", "test"], "line 3: the split is ''"),
    ("Usage", ["Training", "PublicTest", "PrivateTest"], "'PublicTest'"),
    ("partition", [0, 1, 2], "the split is '0'"),
    ("set,usage", ["train,test", "test,train"], "'set', 'usage' specify different splits"),
    ("is_valid", [1, 1, 0], "true in 2 of 3 rows"),
    ("is_valid", [1, 0, "", 0], "line 4: 'is_valid' is ''"),
    ("is_valid,is_test", ["1,1", "0,0", "0,0"], "line 2: more than one"),
    ("is_train,is_test", ["1,0", "0,1", "0,0"], "line 4: none of"),
]


@pytest.fixture
def read_labeled_examples(read_examples):
    """Return `read_examples`, with a constant label column before the given columns."""

    def read_labeled_examples(header, rows, **settings):
        return read_examples(f"label,{header}", [f"a,{row}" for row in rows], **settings)

    return read_labeled_examples


@pytest.mark.parametrize(
    ("header", "rows", "expected"),
    [
        *(
            (name, WITH_TEST_ROW, WITH_TEST_ROW)
            for name in ("set", "Subset", "partition", "data set", "purpose", "group")
        ),
        ("Usage", ["Training", "Training", "Training", "Validation"], WITH_VAL_ROW),
        ("split", ["train_set", "train_set", "train_set", "test_set"], WITH_TEST_ROW),
        ("is_valid", ["False", "False", "False", "True"], WITH_VAL_ROW),
        ("is_val", ["", "", "", "x"], WITH_VAL_ROW),
        ("isTest", ["no", "no", "no", "yes"], WITH_TEST_ROW),
        ("is_train", [1, 1, 1, 0], WITH_TEST_ROW),
        ("is_training_image", [1, 1, 1, 0], WITH_TEST_ROW),
        ("is_valid,is_test", ["0,0", "0,0", "1,0", "0,1"], ["train", "train", "val", "test"]),
        ("train,test", ["1,0", "1,0", "1,0", "0,1"], WITH_TEST_ROW),
        ("set,is_test", ["train,0", "train,0", "train,0", "test,1"], WITH_TEST_ROW),
        ("split,set", ["train,test", "train,test", "train,test", "test,train"], WITH_TEST_ROW),
        ("vehicle", ["train", "bus", "train", "car"], NO_SPLITS),
        ("status", ["valid", "invalid", "valid", "valid"], NO_SPLITS),
        ("is_valid", [1, 1, 1, 1], NO_SPLITS),
        ("val", [1, 0, 2.5, 7], NO_SPLITS),
        ("set", "ABAB", NO_SPLITS),
        ("fold", [0, 1, 2, 3], NO_SPLITS),
    ],
)
def test_split_columns_are_detected(read_labeled_examples, header, rows, expected):
    examples = read_labeled_examples(header, rows)
    assert [example.split for example in examples] == expected
    assert {example.group for example in examples} == {None}


@pytest.mark.parametrize(("header", "rows", "message"), AMBIGUOUS_COLUMNS)
def test_ambiguous_split_column_is_rejected(read_labeled_examples, header, rows, message):
    with pytest.raises(InputError, match=message):
        read_labeled_examples(header, rows)


@pytest.mark.parametrize(("header", "rows"), [(header, rows) for header, rows, _ in AMBIGUOUS_COLUMNS])
def test_null_split_column_disables_detection(read_labeled_examples, header, rows):
    assert {example.split for example in read_labeled_examples(header, rows, split_column=None)} == {None}


def test_explicit_split_column_may_be_boolean(read_labeled_examples):
    examples = read_labeled_examples("is_valid", [1, 1, 0], split_column="is_valid")
    assert [example.split for example in examples] == ["val", "val", "train"]
