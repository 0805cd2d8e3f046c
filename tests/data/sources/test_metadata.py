"""Metadata tables inside an image directory."""

import pytest

from flaxtune.data.settings import CellReading, Reading
from flaxtune.data.sources import open_source
from flaxtune.errors import InputError

CLASS_FILES = ["cat/1.png", "cat/2.png", "dog/3.png", "dog/4.png"]
SHARDED_FILES = ["batch1/1.png", "batch1/2.png", "batch2/3.png"]


@pytest.fixture
def read_directory(write_images):
    """Return a function that writes images and tables, and returns each example's (label, split) by name."""

    def read_directory(images, tables, **settings):
        root = write_images(*images)
        for name, text in tables.items():
            (root / name).parent.mkdir(exist_ok=True)
            (root / name).write_text(text)
        source = open_source(root, Reading(**settings))
        for example in source.examples:
            assert example.read_content() == str(root / example.name)
        return {example.name: (example.label, example.split) for example in source.examples}

    return read_directory


def format_csv(header, *values):
    """Return CSV text with a row for each of CLASS_FILES, followed by its value."""
    return (
        header + "\n" + "".join(f"{name},{value}\n" for name, value in zip(CLASS_FILES, values, strict=True))
    )


@pytest.mark.parametrize("wrapper", ["", "archive/"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("metadata.csv", "file_name,label\n1.png,cat\n2.png,dog\n"),
        (
            "metadata.jsonl",
            '{"file_name": "1.png", "label": "cat"}\n{"label": "dog", "file_name": "2.png"}\n',
        ),
        ("_classes.csv", "filename, cat, dog\n1.png, 1, 0\n2.png, 0, 1\n"),
        ("_annotations.csv", "filename,class,xmin\n1.png,cat,1\n1.png,cat,2\n2.png,dog,3\n"),
    ],
)
def test_each_split_directory_may_have_a_table(read_directory, wrapper, name, text):
    splits = {"train": "train", "valid": "val", "test": "test"}
    images = [f"{wrapper}{split}/{index}.png" for split in splits for index in (1, 2)]
    assert read_directory(images, {f"{wrapper}{split}/{name}": text for split in splits}) == {
        f"{wrapper}{directory}/{index}.png": (label, split)
        for directory, split in splits.items()
        for index, label in ((1, "cat"), (2, "dog"))
    }


@pytest.mark.parametrize("table", ["labels.csv", "survey.csv", "annotations/labels.csv"])
@pytest.mark.parametrize("images", [["1.png", "2.png"], ["images/1.png", "images/2.png"]])
def test_single_table_labels_images_without_class_directories(read_directory, table, images):
    assert read_directory(images, {table: "id,label\n1,cat\n2,dog\n"}) == {
        images[0]: ("cat", None),
        images[1]: ("dog", None),
    }


def test_top_level_table_labels_split_directories(read_directory):
    table = "file_name,label\ntrain/1.png,cat\ntest/1.png,dog\n"
    assert read_directory(["train/1.png", "test/1.png"], {"metadata.csv": table}) == {
        "train/1.png": ("cat", "train"),
        "test/1.png": ("dog", "test"),
    }


def test_competition_layout_skips_unlabeled_test_images(read_directory):
    images = ["train_images/train_images/1.png", "train_images/train_images/2.png", "test_images/1.png"]
    tables = {
        "train.csv": "id,label\n1,cat\n2,dog\n",
        "test.csv": "id\n1\n",
        "sample_submission.csv": "id,label\n1,cat\n",
    }
    assert read_directory(images, tables) == {images[0]: ("cat", "train"), images[1]: ("dog", "train")}


def test_table_labels_test_images_next_to_class_directories(read_directory):
    actual = read_directory(
        ["train/cat/1.png", "train/dog/2.png", "test/3.png"], {"test.csv": "image,label\n3.png,dog\n"}
    )
    assert list(actual.values()) == [("cat", "train"), ("dog", "train"), ("dog", "test")]


def test_shard_directories_are_not_classes(read_directory):
    actual = read_directory(SHARDED_FILES, {"metadata.csv": "image,label\n1.png,cat\n2.png,dog\n3.png,cat\n"})
    assert [actual[name][0] for name in SHARDED_FILES] == ["cat", "dog", "cat"]


def test_shard_directories_require_a_label_column(read_directory):
    with pytest.raises(InputError, match="no column 'label'"):
        read_directory(SHARDED_FILES, {"metadata.csv": "image,dx\n1.png,cat\n2.png,dog\n3.png,cat\n"})


@pytest.mark.parametrize(
    "tables",
    [
        {"metadata.csv": format_csv("file_name,label", "cat", "cat", "dog", "dog")},
        {"metadata.csv": format_csv("file_name,label", "Cat", "Cat", "Dog", "Dog")},
        {"metadata.csv": format_csv("file_name,label", 0, 0, 1, 1)},
        {"metadata.csv": format_csv("file_name,text", *"abcd")},
        {"metadata.csv": format_csv("file_name,dark,blurred", "1,1", "0,0", "0,1", "1,0")},
        {"metadata.csv": "file_name,label\n1.png,cat\n3.png,dog\ndeleted.png,dog\n"},
        {"labels.csv": "id,label\n8,cat\n9,dog\n"},
        {"predictions.csv": format_csv("path,label", "dog", "dog", "dog", "dog")},
    ],
)
def test_class_directories_are_used_unless_a_table_contradicts_them(read_directory, tables):
    assert read_directory(CLASS_FILES, tables) == {name: (name[:3], None) for name in CLASS_FILES}


def test_table_of_predictions_is_not_read_as_labels(read_directory):
    assert read_directory(["cat/1.png"], {"predictions.csv": "path,label\ncat/1.png,dog\n"}) == {
        "cat/1.png": ("cat", None)
    }


def test_table_adds_splits_and_groups_to_class_directories(read_directory, tmp_path):
    actual = read_directory(
        CLASS_FILES, {"metadata.csv": format_csv("file_name,set,group", *["train,p", "test,q"] * 2)}
    )
    assert [split for _, split in actual.values()] == ["train", "test"] * 2
    assert [example.group for example in open_source(tmp_path).examples] == ["p", "q"] * 2


@pytest.mark.parametrize(
    ("label_column", "expected"), [("label", ["Felis", "Felis", "Canis", "Canis"]), ("coat", list("abab"))]
)
def test_renamed_classes_or_an_explicit_label_column_replace_the_directory_names(
    read_directory, label_column, expected
):
    tables = {"metadata.csv": format_csv("file_name,label,coat", "Felis,a", "Felis,b", "Canis,a", "Canis,b")}
    actual = read_directory(CLASS_FILES, tables, label_column=label_column)
    assert [label for label, _ in actual.values()] == expected


def test_two_tables_for_the_same_images_are_merged(read_directory):
    tables = {
        "labels.csv": "image,label\n1.png,cat\n2.png,dog\n",
        "metadata.csv": "image,split\n1.png,train\n2.png,test\n",
    }
    actual = read_directory(["1.png", "2.png"], tables)
    assert actual == {"1.png": ("cat", "train"), "2.png": ("dog", "test")}


def test_two_tables_with_different_target_cells_are_rejected(write_images):
    root = write_images("1.png")
    (root / "labels.csv").write_text("image,label\n1.png,0.5\n")
    (root / "metadata.csv").write_text("image,label\n1.png,1.5\n")
    with pytest.raises(InputError, match=r"'1\.png' different labels"):
        open_source(root, CellReading())


@pytest.mark.parametrize(
    ("images", "tables", "message"),
    [
        (
            CLASS_FILES,
            {"labels.csv": format_csv("image,label", "cat", "dog", "dog", "dog")},
            "'cat/2.png' is in 'cat'",
        ),
        (CLASS_FILES, {"labels.csv": format_csv("image,label", "dog", "dog", "cat", "cat")}, "disagree"),
        (CLASS_FILES, {"labels.csv": format_csv("image,label", "in", "out", "in", "out")}, "disagree"),
        (CLASS_FILES, {"labels.csv": "image,label\nmissing.png,cat\n"}, "lists images that are not in"),
        (CLASS_FILES, {"labels.csv": "image,split\ncat/1.png,test\n"}, "none for 'cat/2.png'"),
        (["1.png"], {"_classes.csv": "filename,cat,dog\n1.png,1,1\n"}, "line 2: several.*--task multilabel"),
        (
            ["1.png"],
            {"labels.csv": "image,label\n1.png,a\n", "metadata.csv": "image,label\n1.png,b\n"},
            "'a' and",
        ),
        (
            ["train/1.png", "test/2.png"],
            {"labels.csv": "image,label,split\ntest/2.png,a,train\n"},
            "named for",
        ),
    ],
)
def test_conflicting_metadata_is_rejected(read_directory, images, tables, message):
    with pytest.raises(InputError, match=message):
        read_directory(images, tables)
