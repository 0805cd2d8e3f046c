"""Listing the images in a directory, for training and for prediction."""

import pytest

from flaxtune.data.images.loader import decode_files
from flaxtune.data.settings import Preprocess
from flaxtune.data.sources import open_source
from flaxtune.data.sources.directory import find_images
from flaxtune.errors import InputError
from tests.helpers.sources import list_image_rows


def test_extensions_are_case_insensitive(write_images):
    root = write_images("a/x.JPG", "b/deep/y.Png")
    assert list_image_rows(root) == [("a/x.JPG", "a", None), ("b/deep/y.Png", "b", None)]


def test_hidden_and_system_files_are_ignored_without_a_note(write_images):
    hidden_files = ["a/._x.jpg", ".DS_Store", ".ipynb_checkpoints/x.png", "a/.ipynb_checkpoints/x.png"]
    root = write_images("a/x.jpg", "b/y.png", "a/Thumbs.db", "__MACOSX/a/x.jpg", *hidden_files)
    assert list_image_rows(root) == [("a/x.jpg", "a", None), ("b/y.png", "b", None)]
    assert open_source(root).notes == ()


def test_notes_list_unused_files_and_directories(write_images):
    notes = " ".join(open_source(write_images("a/x.png", "b/y.png", "loose.png", "c/raw.cr2")).notes)
    assert all(name in notes for name in ("'loose.png'", "'c/raw.cr2'", "'c'"))


def test_symbolic_link_cycle_is_not_followed(write_images):
    root = write_images("a/1.png", "b/2.png")
    (root / "a/up").symlink_to(root)
    assert len(open_source(root).examples) == 2


def test_prediction_yields_every_readable_image_before_reporting_corrupt_ones(pets_directory):
    (pets_directory / "cat/corrupt.png").write_bytes(b"")
    batches = decode_files(
        find_images([pets_directory / "dog/3.png", pets_directory / "cat"]), Preprocess(4), 10
    )
    names, images = next(batches)
    assert list(names[:2]) == [str(pets_directory / "dog/3.png"), str(pets_directory / "cat/0.png")]
    assert images.shape == (10, 4, 4, 3)
    assert len(next(batches)[0]) == 3
    with pytest.raises(InputError, match=r"corrupt\.png: it is empty"):
        next(batches)


def test_find_images_rejects_a_missing_path_immediately(tmp_path):
    with pytest.raises(InputError, match="nonexistent"):
        find_images([tmp_path / "nonexistent"])


def test_find_images_reports_empty_directories_after_the_last_image(write_images):
    root = write_images("a/1.png", "b/2.png")
    (root / "empty1").mkdir()
    (root / "empty2").mkdir()
    images = find_images([root / name for name in ("empty1", "a", "empty2", "b")])
    assert [next(images), next(images)] == [str(root / "a/1.png"), str(root / "b/2.png")]
    with pytest.raises(InputError, match=r"empty1, .*empty2 hold no images"):
        next(images)
