"""Prepared TFDS datasets."""

import json
import shutil
import sys

import pytest

from flaxtune.data.settings import Reading
from flaxtune.data.sources import open_source
from flaxtune.errors import InputError
from tests.helpers.tfds_data import CLASS_NAMES, IMAGES, write_tfds_dataset


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    """A TFDS data directory with two versions of "flowers". The older has only a train split."""
    root = tmp_path_factory.mktemp("tfds")
    pairs = [(index, index % 2) for index in range(30)]
    write_tfds_dataset(root / "flowers/1.9.0", train=pairs)
    write_tfds_dataset(root / "flowers/1.10.0", train=pairs[:20], validation=pairs[20:26], test=pairs[26:])
    return root


@pytest.fixture(autouse=True)
def set_data_directory(data_directory, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(data_directory))


def list_split_sizes(dataset):
    return [len(indices) for indices in dataset.splits.values()]


def test_name_selects_the_latest_version_with_its_splits_and_class_names(load_dataset):
    dataset = load_dataset("tfds:flowers")
    assert dataset.classes == CLASS_NAMES
    assert list_split_sizes(dataset) == [20, 6, 4]


def test_images_stay_paired_with_their_labels(load_dataset):
    dataset = load_dataset("tfds:flowers")
    pairs = zip(dataset.images(range(30)), dataset.labels, strict=True)
    actual = {image.tobytes(): label for image, label in pairs}
    assert actual == {image.tobytes(): index % 2 for index, image in enumerate(IMAGES)}


def test_single_split_is_divided_into_train_val_and_test(load_dataset):
    assert all(list_split_sizes(load_dataset("tfds:flowers:1.9.0")))


def test_name_and_directory_select_the_same_dataset(load_dataset, data_directory):
    dataset_from_directory = load_dataset(f"tfds:{data_directory}/flowers/1.9.0")
    assert load_dataset("tfds:flowers:1.9.0").fingerprint == dataset_from_directory.fingerprint


@pytest.mark.parametrize(
    ("settings", "expected_sizes"),
    [
        ({"tfds_train": "train[:75%]", "tfds_val": "train[75%:]"}, [15, 5, 4]),
        ({"tfds_val": "test"}, [20, 4, 0]),
    ],
)
def test_settings_select_splits_and_slices(load_dataset, settings, expected_sizes):
    assert list_split_sizes(load_dataset("tfds:flowers", Reading(**settings))) == expected_sizes


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tfds_val": "train[75%:]"}, "Set tfds_train"),
        ({"tfds_train": "trian"}, r"'trian'.*splits are"),
        ({"label_column": "kind"}, "Set image_column"),
    ],
)
def test_invalid_setting_is_rejected(settings, message):
    with pytest.raises(InputError, match=message):
        open_source("tfds:flowers", Reading(**settings))


def test_unlabeled_test_split_is_skipped(tmp_path):
    source = open_source(write_tfds_dataset(tmp_path / "1.0.0", train=[(0, 0), (1, 1)], test=[(2, -1)]))
    assert len(source.examples) == 2
    assert "has no labels" in source.notes[0]


def test_error_for_an_unprepared_dataset_gives_the_build_command():
    with pytest.raises(InputError, match="tfds build beans --file_format=array_record"):
        open_source("tfds:beans")


def test_error_for_the_tfrecord_format_gives_the_build_command(data_directory, tmp_path):
    info_file = shutil.copytree(data_directory / "flowers/1.9.0", tmp_path / "1.9.0") / "dataset_info.json"
    info_file.write_text(json.dumps(json.loads(info_file.read_text()) | {"fileFormat": "tfrecord"}))
    with pytest.raises(InputError, match=r"(?s)TFRecord.*tfds build flowers --file_format=array_record"):
        open_source(f"tfds:{info_file.parent}")


def test_error_for_a_missing_dependency_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow_datasets", None)
    with pytest.raises(InputError, match=r"pip install '\.\[tfds\]'"):
        open_source("tfds:flowers")
