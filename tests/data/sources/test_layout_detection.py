"""Detection of split, class and wrapper directories."""

import pytest

from flaxtune.data.sources import open_source
from flaxtune.errors import InputError
from tests.helpers.sources import list_image_rows


def list_class_files(*parents, classes=("bolt", "nut")):
    """Return the path of one image for each class, in each of the `parents` directories."""
    return [f"{parent}/{label}/1.png" for parent in parents for label in classes]


def read_layout(root):
    """Return the (label, split) of each example, by name."""
    return {name: (label, split) for name, label, split in list_image_rows(root)}


@pytest.mark.parametrize("wrapper", ["", "archive/", "archive/parts v2/"])
@pytest.mark.parametrize("unlabeled_files", [[], ["seg_pred/seg_pred/1.png"], ["single_prediction/1.png"]])
@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("train", "test"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("training_set", "test_set"),
        ("training_set/training_set", "test_set/test_set"),
        ("Train Data", "Test Data"),
        ("train_images", "test"),
        ("TrainSet", "testset"),
        ("train2017", "test2017"),
        ("train/images", "test/images"),
        ("Parts-Training", "Parts-Testing"),
    ],
)
def test_common_split_directory_names_are_detected(write_images, wrapper, unlabeled_files, train, test):
    root = write_images(
        *list_class_files(wrapper + train, wrapper + test), *(wrapper + name for name in unlabeled_files)
    )
    assert read_layout(root) == {
        f"{wrapper}{directory}/{label}/1.png": (label, split)
        for directory, split in ((train, "train"), (test, "test"))
        for label in ("bolt", "nut")
    }


@pytest.mark.parametrize(
    ("train", "unlabeled"),
    [
        ("train", "test"),
        ("train", "test1/test1"),
        ("train", "test/unknown"),
        ("train", "unlabeled"),
        ("train_images", "test_images"),
        ("seg_train/seg_train", "seg_pred/seg_pred"),
        ("asl_train/asl_train", "asl_test/asl_test"),
    ],
)
def test_unlabeled_directory_is_skipped_with_a_note(write_images, train, unlabeled):
    source = open_source(write_images(*list_class_files(train), f"{unlabeled}/7.png"))
    assert [(example.label, example.split) for example in source.examples] == [
        ("bolt", "train"),
        ("nut", "train"),
    ]
    assert f"{unlabeled}/7.png" in source.notes[0]


def test_wrapper_directories_are_skipped(write_images):
    root = write_images(*list_class_files("archive/photos"), "cover.png", "__MACOSX/archive/x.png")
    assert read_layout(root) == {f"archive/photos/{label}/1.png": (label, None) for label in ("bolt", "nut")}


def test_repeated_directory_name_is_a_wrapper_and_not_a_split(write_images):
    source = open_source({"val": write_images(*list_class_files("test_set/test_set")) / "test_set"})
    assert [(example.label, example.split) for example in source.examples] == [
        ("bolt", "val"),
        ("nut", "val"),
    ]


def test_single_class_is_not_a_wrapper(write_images):
    assert read_layout(write_images("dog/2020/1.png")) == {"dog/2020/1.png": ("dog", None)}


CLASSES_WITH_SPLIT_KEYWORDS = [
    ("train", "test_tube"),
    ("bullet_train", "test_tube"),
    ("bullet_train", "freight_train"),
    ("bus", "test", "train"),
    ("invalid", "valid"),
    ("doll", "train_set"),
    ("bus", "train"),
]


@pytest.mark.parametrize("classes", CLASSES_WITH_SPLIT_KEYWORDS)
def test_top_level_class_names_may_contain_split_keywords(write_images, classes):
    root = write_images(*list_class_files("flat", classes=classes)) / "flat"
    assert open_source(root).classes == tuple(sorted(classes))


@pytest.mark.parametrize("classes", CLASSES_WITH_SPLIT_KEYWORDS)
def test_class_names_inside_splits_may_contain_split_keywords(write_images, classes):
    root = write_images(*list_class_files("nested/train", "nested/test", classes=classes)) / "nested"
    expected = {f"{split}/{label}/1.png": (label, split) for split in ("train", "test") for label in classes}
    assert read_layout(root) == expected


def test_split_names_are_case_insensitive(write_images):
    root = write_images("Train/a/1.png", "Train/b/2.png", "Validation/a/3.png", "TEST/b/4.png")
    assert [split for _, _, split in list_image_rows(root)] == ["test", "train", "train", "val"]


def test_class_directories_may_have_subdirectories(write_images):
    root = write_images(*list_class_files("bullet_train", "test_tube", "car", classes=("day", "night")))
    assert open_source(root).classes == ("bullet_train", "car", "test_tube")


def test_only_class_of_a_split_is_not_a_wrapper(write_images):
    root = write_images(*list_class_files("train"), *list_class_files("val/nut", classes=("day", "night")))
    assert read_layout(root)["val/nut/day/1.png"] == ("nut", "val")


def test_split_directories_may_be_inside_class_directories(write_images):
    root = write_images(*list_class_files("bolt", "nut", classes=("train", "test")))
    assert read_layout(root) == {
        f"{label}/{split}/1.png": (label, split) for split in ("train", "test") for label in ("bolt", "nut")
    }


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (list_class_files("my_train", "final_test"), "could be splits or classes"),
        ([*list_class_files("my_train"), "test/1.png"], "could be splits or classes"),
        (list_class_files("training_set", "other"), "'training_set' looks like a split, but 'other'"),
        (list_class_files("train_1", "train_2", "test"), "each of 'train_1', 'train_2'"),
        (["bolt/1.png", "nut/1.png", "test_images/1.png"], "its siblings are class directories"),
        (["seg_train/1.png", "seg_test/1.png"], "no class directories"),
        (["train/cat.1.png", "test/1.png"], "no class directories"),
        (["bus/1.png", "train/2.png", "train/steam/3.png"], "looks like a split"),
        (["train_nuts/1.png", "test_nuts/1.png", "train_bolts/1.png", "test_bolts/1.png"], "could be the"),
        (
            list_class_files("small/train", "small/test", "large/train", "large/test"),
            "large has splits and classes",
        ),
    ],
)
def test_ambiguous_layout_is_rejected(write_images, names, message):
    with pytest.raises(InputError, match=message):
        open_source(write_images(*names))
