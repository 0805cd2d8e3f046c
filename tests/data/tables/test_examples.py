"""Reading a CSV file of image paths and labels."""

import pytest

from flaxtune.data.sources import open_source
from flaxtune.errors import InputError
from tests.helpers.sources import list_image_rows

VALID_CSV = "image,label,split\nim/a.png,007,train\nim/b.png,7,train\nim/c.png,NA,val\n"


@pytest.fixture
def read_csv(write_images):
    """Return a function that writes labels.csv next to im/a.png, and returns its rows."""

    def read_csv(content, **settings):
        file = write_images("im/a.png") / "labels.csv"
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
        return list_image_rows(file, **settings)

    return read_csv


@pytest.mark.parametrize(
    "content",
    [
        VALID_CSV,
        "\ufeff" + VALID_CSV.replace("\n", "\r\n"),
        VALID_CSV.replace("\n", "\r"),
        "sep=;\n" + VALID_CSV.replace(",", ";"),
        VALID_CSV.replace(",", "\t"),
        VALID_CSV.replace(",", " , "),
        VALID_CSV.replace("/", "\\"),
        VALID_CSV.replace("im/", "./im/"),
        VALID_CSV.replace("image,label,split", " Image ,LABEL,Split "),
        VALID_CSV.replace("train", "Train").replace("val\n", "Validation\n"),
        "Survey, spring; draft\n,,\n" + VALID_CSV.replace("\n", "\n,,\n\n"),
        VALID_CSV.replace("im/c", "image,label,split\nim/c"),
        VALID_CSV.replace("\n", ",,\n"),
        VALID_CSV.replace("image,label", "File Name,Class").replace("im/c", "File Name,Class,split\nim/c"),
    ],
)
def test_csv_dialects_give_the_same_examples(read_csv, content):
    expected = [("im/a.png", "007", "train"), ("im/b.png", "7", "train"), ("im/c.png", "NA", "val")]
    assert read_csv(content) == expected


def test_custom_column_names_and_absolute_paths_are_accepted(read_csv, tmp_path):
    content = f"File Name,kind\n{tmp_path}/im/a.png,x\n"
    assert read_csv(content, image_column="file name", label_column="kind") == [("im/a.png", "x", None)]


def test_paths_are_relative_to_image_root(read_csv, tmp_path):
    assert read_csv("image,label\na.png,x\n", image_root=str(tmp_path / "im")) == [("a.png", "x", None)]


def test_image_root_is_inferred_from_the_only_matching_subdirectory(read_csv, tmp_path):
    assert read_csv("image,label\na.png,x\n") == [("a.png", "x", None)]
    assert open_source(tmp_path / "labels.csv").examples[0].read_content() == str(tmp_path / "im/a.png")


def test_image_root_is_not_inferred_if_two_subdirectories_match(read_csv, write_images):
    write_images("other/a.png")
    with pytest.raises(InputError, match="image_root"):
        read_csv("image,label\na.png,x\n")


def test_image_root_is_not_inferred_for_images_in_different_subdirectories(read_csv, write_images):
    write_images("dogs/b.png")
    with pytest.raises(InputError, match=r"several, such as .*dogs and .*im,"):
        read_csv("image,label\na.png,x\nb.png,y\n")


def test_explicit_image_root_is_not_overridden(read_csv, tmp_path):
    with pytest.raises(InputError, match="None of the images"):
        read_csv("image,label\na.png,x\n", image_root=str(tmp_path))


@pytest.mark.parametrize(
    ("content", "settings", "message"),
    [
        (VALID_CSV.replace("label", "lable"), {}, "no column 'label'.*'lable'"),
        (VALID_CSV, {"group_column": "patient"}, "no column 'patient'"),
        (VALID_CSV.replace("split", "Label"), {}, "more than one column"),
        (VALID_CSV.replace(",7,", ",,"), {}, "line 3: 'label' is empty"),
        (VALID_CSV.replace(",val", ","), {}, "line 4: the split is ''"),
        (VALID_CSV.replace("NA", "red, ripe"), {}, "line 4: more cells"),
        (VALID_CSV.replace("007", '"007'), {}, "quote"),
        (VALID_CSV.replace("007", "00\x007"), {}, "line 2.*control character"),
        (VALID_CSV.replace("im/", "other/"), {}, "--set reading.image_root"),
        (
            "file,path,Kind\nim/a.png,b,x\n",
            {},
            "'Kind'.*reading.image_column=NAME --set reading.label_column",
        ),
        (VALID_CSV.replace(",7,", ",,").replace("NA", ""), {}, "lines 3, 4: 'label' is empty"),
        (VALID_CSV.encode("utf-16"), {}, "CSV UTF-8"),
        ("image,label\n", {}, "no rows"),
        ("", {}, "is empty"),
    ],
)
def test_invalid_table_is_rejected(read_csv, content, settings, message):
    with pytest.raises(InputError, match=message):
        read_csv(content, **settings)
