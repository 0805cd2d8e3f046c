from collections import Counter

import numpy as np
import pytest

import flaxtune as ft
from flaxtune.data.parts import KINDS, draw_part
from flaxtune.data.sources import open_source


def test_default_dataset_has_50_distinct_classes_with_equal_splits():
    source = open_source("parts")
    assert "synthetic" in source.description
    assert Counter(name.split("-")[0] for name in source.classes) == {"screw": 24, "bolt": 18, "washer": 8}
    counts = Counter((example.label, example.split) for example in source.examples)
    assert {(split, count) for (_, split), count in counts.items()} == {
        ("train", 28),
        ("val", 6),
        ("test", 6),
    }
    assert len(set(KINDS.values())) == 50


def test_image_depends_on_the_seed_but_not_on_the_dataset_size():
    image = open_source("parts:3").examples[1].read_content()
    np.testing.assert_array_equal(open_source("parts:9").examples[1].read_content(), image)
    assert (open_source("parts:3:1").examples[1].read_content() != image).mean() > 0.9


def test_smallest_dataset_loads_without_notes(load_dataset):
    dataset = load_dataset("parts:3")
    assert [len(indices) for indices in dataset.splits.values()] == [50, 50, 50]
    assert dataset.notes == []


def test_every_class_renders_a_visible_part_without_floating_point_errors():
    for kind in KINDS:
        with np.errstate(all="raise"):
            image = draw_part(kind, 0)
        assert (image.shape, image.dtype) == ((128, 128, 3), np.uint8)
        center_contrast = image[32:96, 32:96].std(axis=(0, 1)).max()
        corner_contrast = image[:6, :6].std(axis=(0, 1)).max()
        assert center_contrast > 2 * corner_contrast


def test_the_name_parts_is_rejected_as_ambiguous_beside_a_directory_with_that_name(tmp_path, monkeypatch):
    (tmp_path / "parts").mkdir()
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ft.InputError, match=r"Pass './parts' for your data, or 'parts:\d+'"):
        ft.load_data("parts", 32)
