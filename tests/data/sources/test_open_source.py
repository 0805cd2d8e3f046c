"""What `open_source` does for every kind of data: validation, groups and label normalization."""

import subprocess
import sys

import numpy as np
import pytest

from flaxtune.data.settings import Reading
from flaxtune.data.sources import open_source
from flaxtune.errors import InputError

IMAGES = np.random.default_rng(0).integers(0, 256, (36, 8, 8, 3), np.uint8)
LABELS = np.arange(36) % 12


def list_imported_modules(code):
    """Return the modules that are loaded after `code` runs in a new interpreter."""
    script = f"{code}; import sys; print(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", script], text=True).split())


def test_composed_and_decomposed_unicode_labels_are_one_class(write_images):
    source = open_source(write_images("train/caf\u00e9/1.png", "val/cafe\u0301/2.png"))
    assert {example.label for example in source.examples} == {"caf\u00e9"}


def test_error_for_a_missing_path_suggests_similar_names(pets_directory):
    with pytest.raises(InputError, match=r"does not exist.*'pets'"):
        open_source(pets_directory.with_name("pest"))


def test_group_pattern_extracts_groups_from_file_names(write_images):
    source = open_source(write_images("a/slide1_0.png", "b/slide2_0.png"), Reading(group_pattern=r"^(\w+)_"))
    assert [example.group for example in source.examples] == ["slide1", "slide2"]


def test_group_pattern_must_match_every_name(write_images):
    with pytest.raises(InputError, match="slide2_0"):
        open_source(write_images("a/slide1_0.png", "b/slide2_0.png"), Reading(group_pattern="slide1"))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ((IMAGES, LABELS[:5]), "36 images and 5 labels"),
        ((IMAGES, np.eye(12)[LABELS]), "one-hot"),
        ([{"img": 0, "label": 0}], "image_column"),
        ({"holdout": (IMAGES, LABELS)}, "holdout"),
        (iter(IMAGES), "__getitem__"),
        ([], "no examples"),
        ("parts:1", "parts:N"),
    ],
)
def test_invalid_data_is_rejected(load_dataset, data, message):
    with pytest.raises(InputError, match=message):
        load_dataset(data)


@pytest.mark.parametrize(
    ("data_kind", "settings"),
    [
        ("directory", {"tfds_train": "train"}),
        ("directory", {"image_root": "."}),
        ("directory", {"split_column": "set"}),
        ("directory", {"group_column": "patient"}),
        ("table", {"tfds_test": "test"}),
        ("arrays", {"image_root": "."}),
        ("records", {"group_column": "patient"}),
        ("dict", {"tfds_val": "test"}),
        ("parts", {"split_column": None}),
    ],
)
def test_unused_setting_is_rejected(pets_directory, data_kind, settings):
    table = pets_directory.parent / "table.csv"
    table.write_text("image,label\npets/cat/0.png,cat\n")
    data_by_kind = {
        "directory": pets_directory,
        "table": table,
        "arrays": (IMAGES, LABELS),
        "records": [{"image": image, "label": 0} for image in IMAGES],
        "dict": {"train": pets_directory},
        "parts": "parts:3",
    }
    with pytest.raises(InputError, match=f"reading.{next(iter(settings))} is .* does not apply"):
        open_source(data_by_kind[data_kind], Reading(**settings))


def test_column_names_are_accepted_for_a_directory(pets_directory):
    assert open_source(pets_directory, Reading(image_column="Scan", label_column="Kind")).classes == (
        "cat",
        "dog",
    )


def test_setting_that_applies_to_only_one_split_is_accepted(pets_directory):
    table = pets_directory.parent / "table.csv"
    table.write_text("image,label\n0.png,cat\n")
    source = open_source(
        {"train": pets_directory, "val": table}, Reading(image_root=str(pets_directory / "cat"))
    )
    assert source.examples[-1].read_content() == str(pets_directory / "cat/0.png")


def test_importing_the_settings_does_not_import_pillow():
    assert "PIL" not in list_imported_modules("import flaxtune.data.settings")


def test_importing_the_data_package_does_not_import_large_dependencies():
    modules = list_imported_modules(
        "import flaxtune.data.dataset, flaxtune.data.sources, flaxtune.data.parts"
    )
    assert not {"jax", "pillow_heif", "sklearn", "scipy", "pyarrow", "python_calamine"} & modules
    assert not {"tensorflow_datasets", "array_record", "etils"} & modules


def test_opening_arrays_does_not_import_a_data_frame_library():
    modules = list_imported_modules(
        "from flaxtune.data.sources import open_source; open_source(([b''], [1]))"
    )
    assert not {"narwhals", "pandas", "polars", "pyarrow", "datasets"} & modules
