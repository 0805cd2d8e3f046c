"""Hugging Face `ClassLabel` features in datasets, Arrow tables and Parquet files."""

import datasets
import pyarrow.parquet
import pytest

from flaxtune.data.settings import CellReading
from flaxtune.data.sources import open_source
from flaxtune.data.sources.prediction_texts import iterate_named_texts
from flaxtune.errors import InputError
from tests.helpers.sources import TEXT_READING, encode_png, list_text_rows


def make_dataset(class_ids, class_names=("late", "early")):
    features = {"text": datasets.Value("string"), "label": datasets.ClassLabel(names=class_names)}
    columns = {"text": [f"t{index}" for index in range(len(class_ids))], "label": class_ids}
    return datasets.Dataset.from_dict(columns, datasets.Features(features))


@pytest.fixture
def dataset_dict():
    """Splits whose class orders differ, and two splits that have only placeholder labels."""
    return datasets.DatasetDict(
        {
            "train": make_dataset([0, 1]),
            "validation": make_dataset([0], ["early", "late"]),
            "test": make_dataset([-1, -1]),
            "unsupervised": make_dataset([-1]),
        }
    )


@pytest.mark.parametrize("data_kind", ["dataset", "shuffled", "transformed", "arrow", "parquet", "pair"])
def test_class_ids_become_names_and_placeholder_rows_are_dropped(data_kind, tmp_path):
    dataset = make_dataset([1, -1, 0, None])
    file = tmp_path / "table.parquet"
    dataset.to_parquet(file)
    data_by_kind = {
        "dataset": dataset.with_format("numpy"),
        "shuffled": dataset.shuffle(seed=0),
        "transformed": dataset.with_transform(lambda batch: batch),
        "arrow": pyarrow.parquet.read_table(file),
        "parquet": file,
        "pair": (dataset["text"], dataset["label"]),
    }
    source = open_source(data_by_kind[data_kind], TEXT_READING)
    actual = sorted((example.read_content(), example.label) for example in source.examples)
    assert actual == [("t0", "early"), ("t2", "late")]
    assert source.classes == ("late", "early")
    assert "have no label" in source.notes[0]


def test_prediction_keeps_placeholder_rows():
    assert len(list(iterate_named_texts(make_dataset([1, -1, 0, None]), "text"))) == 4


def test_splits_are_matched_by_class_name(dataset_dict):
    actual = [(label, split) for _, label, split, _ in list_text_rows(dataset_dict)]
    assert actual == [("late", "train"), ("early", "train"), ("early", "val")]


def test_unlabeled_splits_are_skipped_with_a_note(dataset_dict):
    expected = tuple(f"{key!r} has no labels, and is not used." for key in ("test", "unsupervised"))
    assert open_source(dataset_dict, TEXT_READING).notes == expected


def test_prediction_keeps_unlabeled_splits(dataset_dict):
    assert len(list(iterate_named_texts(dataset_dict, "text"))) == 6


def test_dataset_with_only_placeholders_is_rejected():
    with pytest.raises(InputError, match="has no labels"):
        open_source(make_dataset([-1, -1]), TEXT_READING)


def test_minus_one_is_a_class_in_a_column_without_class_names():
    splits = {"train": {"text": ["a", "b"], "label": [-1, 1]}, "test": {"text": ["c"], "label": [-1]}}
    assert [label for _, label, *_ in list_text_rows(splits)] == ["-1", "1", "-1"]


def test_list_of_class_ids_becomes_a_list_of_names():
    features = {
        "text": datasets.Value("string"),
        "labels": datasets.List(datasets.ClassLabel(names=["x", "y"])),
    }
    columns = {"text": ["a", "b"], "labels": [[0, 1], []]}
    dataset = datasets.Dataset.from_dict(columns, datasets.Features(features))
    table_examples = open_source(dataset, CellReading(text_column="text")).examples
    assert [example.raw_target for example in table_examples] == [(["x", "y"],), ([],)]
    pair_examples = open_source((dataset["text"], dataset["labels"]), TEXT_READING).examples
    assert [example.raw_target for example in pair_examples] == [["x", "y"], []]


def test_directory_of_parquet_shards_provides_images_splits_and_class_order(tmp_path):
    features = datasets.Features({"image": datasets.Image(), "label": datasets.ClassLabel(names=["b", "a"])})
    shard_names = ["train-00000-of-00002", "train-00001-of-00002", "test-00000-of-00001"]
    images = [encode_png(pixel_value) for pixel_value in range(60)]
    for index, name in enumerate(shard_names):
        columns = {"image": [{"bytes": image} for image in images[20 * index :][:20]], "label": [0, 1] * 10}
        datasets.Dataset.from_dict(columns, features).to_parquet(tmp_path / "hub/data" / f"{name}.parquet")
    source = open_source(tmp_path / "hub")
    # Fetching in reverse order tests random access.
    assert [example.read_content() for example in reversed(source.examples)] == images[::-1]
    assert [example.split for example in source.examples] == ["train"] * 40 + ["test"] * 20
    assert source.classes == ("b", "a")
