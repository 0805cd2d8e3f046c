"""Validation of the number of distinct class labels."""

import pytest

from flaxtune.data.example import Example, Source
from flaxtune.data.labels import check_trainable
from flaxtune.errors import InputError


def make_source(labels):
    return Source("the data", [Example(str(index), str(label), str) for index, label in enumerate(labels)])


def format_label_set(bit_mask):
    return "|".join(label for bit, label in enumerate("abcdefg") if bit_mask >> bit & 1)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([index * 1.37 for index in range(200)], "regression targets"),
        (range(1000, 1200), "regression targets"),
        ([index / 10 for index in [*range(100), *range(50), *range(50)]], "regression targets"),
        (list(map(format_label_set, range(1, 99))), "delimited lists of labels"),
        ([f"photo{index}" for index in range(50)], "nearly all unique"),
    ],
)
def test_mostly_unique_labels_are_rejected(labels, message):
    with pytest.raises(InputError, match=message):
        check_trainable(make_source(labels))


@pytest.mark.parametrize(
    ("labels", "class_count"),
    [
        (list(range(1000)) * 2, 1000),
        ([f"{index}.5" for index in range(100)] * 3, 100),
        ([f"whale{index}" for index in range(300) for _ in range(1 + 4 * (index % 2))], 300),
        ("abcdef", 6),
    ],
)
def test_many_classes_and_tiny_datasets_are_accepted(labels, class_count):
    source = make_source(labels)
    check_trainable(source)
    assert len(source.classes) == class_count
