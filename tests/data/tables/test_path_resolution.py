"""Resolving the paths in a table to files."""

import os

import pytest

from flaxtune.data.sources import open_source
from flaxtune.data.splitting.split import write_splits
from flaxtune.errors import InputError


@pytest.fixture
def resolve_files(write_images):
    """Return a function that writes images and table.csv, and returns the file of each example."""

    def resolve_files(files, text):
        root = write_images(*files)
        (root / "table.csv").write_text(text, "utf-8")
        examples = open_source(root / "table.csv").examples
        return [os.path.relpath(example.read_content(), root) for example in examples]

    return resolve_files


@pytest.mark.parametrize(
    ("file_template", "path_template"),
    [
        ("a{}.png", "a{}"),
        ("train/a{}.JPG", "a{}"),
        ("train/train/1.2.{}.png", "1.2.{}"),
        ("im/a{}.PNG", "im/A{}.png"),
        ("cafe\u0301/pre\u0301{}.png", "caf\u00e9/pr\u00e9{}.png"),
        ("im/pr\u00e9{}.png", "pre\u0301{}"),
        ("upload/1/ab-{}.png", "/data/upload/1/ab-{}.png"),
        ("media/upload/1/ab-{}.png", "http://localhost:8080/data/upload/1/ab-{}.png"),
        ("images/a b{}.png", "/data/upload/1/8f3a9c01-a%20b{}.png"),
        ("my photos/\u00e9{}.png", "/data/local-files/?d=my%20photos/%C3%A9{}.png"),
        ("im/{}.png", "/data/local-files/?d=home%2Fann%2Fim%2F{}.png"),
        ("im/{}.png", "C:\\Users\\ann\\im\\{}.png"),
        ("a b{}.png", "a%20b{}.png"),
        ("a%20b{}.png", "a%20b{}.png"),
    ],
)
def test_path_resolves_to_its_file(resolve_files, file_template, path_template):
    files = [file_template.format(index) for index in range(3)]
    text = "image,label\n" + "".join(f"{path_template.format(index)},x\n" for index in range(3))
    assert resolve_files(files, text) == files


def test_non_ascii_name_is_matched_although_the_sample_needs_no_matching(resolve_files):
    files = [f"{index}.png" for index in range(300)]
    text = "image,label\n" + "".join(f"{name},x\n" for name in [files[0], "\u00e9.png", *files[1:]])
    assert resolve_files([*files, "e\u0301.png"], text) == [files[0], "e\u0301.png", *files[1:]]


def test_base_names_resolve_to_the_directory_of_their_class_and_split(resolve_files):
    files = ["train/cat/1.png", "train/dog/1.png", "test/cat/1.png"]
    assert resolve_files(files, "id,label,set\n1,cat,train\n1,dog,train\n1,cat,test\n") == files


def test_splits_are_inferred_from_paths(resolve_files, tmp_path):
    resolve_files(["train/1.png", "test/1.png"], "image,label\ntrain/1.png,a\ntest/1.png,b\n")
    assert [example.split for example in open_source(tmp_path / "table.csv").examples] == ["train", "test"]


def test_directory_named_for_the_label_is_not_a_split(resolve_files, tmp_path):
    resolve_files(["train/1.png", "test/1.png"], "image,label\ntrain/1.png,train\ntest/1.png,test\n")
    assert [example.split for example in open_source(tmp_path / "table.csv").examples] == [None, None]


def test_repeated_file_is_one_example(resolve_files):
    text = "filename,class,xmin\na.png,x,1\nb.png,y,1\n./a.png,x,2\na,x,3\n"
    assert resolve_files(["a.png", "b.png"], text) == ["a.png", "b.png"]


@pytest.mark.parametrize(
    ("files", "text", "message"),
    [
        (["a.png", "a.jpg"], "id,label\na,x\n", "could be any of 'a.jpg', 'a.png'"),
        (["images/a.jpg", "masks/a.png"], "id,label\na,x\n", "several, such as"),
        (["1.png"], "image,label\n/old/a/1.png,x\n/old/b/1.png,x\n", "both resolve to"),
        (["a.png"], "image,label\na.png,x\nb.png,x\na.png,y\n", "lines 2, 4: 'a.png'.*labels, 'x', 'y'"),
        (["a.png"], "image,label,split\na.png,x,train\na.png,x,test\n", "lines 2, 3.*different splits"),
        (["a.png"], "image,label\n" + "a" * 5000 + ",x\n", "too long for a path"),
    ],
)
def test_ambiguous_or_invalid_path_is_rejected(resolve_files, files, text, message):
    with pytest.raises(InputError, match=message):
        resolve_files(files, text)


def test_splits_csv_may_have_duplicate_and_conflicting_rows(resolve_files):
    rows = ["a.png,x,train,,1", "a.png,x,train,,1", "a.png,y,test,conflict,1"]
    assert resolve_files(["a.png"], "image,label,split,left_out,content\n" + "\n".join(rows)) == ["a.png"] * 2


def test_any_class_or_file_name_round_trips_through_splits_csv(write_images, load_dataset, tmp_path):
    classes = ["cat", "cat ", "esc\x1b[31m", "two\nlines", "tab\t", "back\\slash", os.fsdecode(b"caf\xe9")]
    root = tmp_path / os.fsdecode(b"d\xe9")
    for class_index, label in enumerate(classes):
        (root / label).mkdir(parents=True)
        for index in range(3):
            name = f"{class_index}_{index}.png"
            (write_images(name) / name).rename(root / label / f"{label}{index}.png")
    original = load_dataset(root)
    write_splits(original, tmp_path / "splits.csv")
    reloaded = load_dataset(tmp_path / "splits.csv")
    assert reloaded.classes == tuple(sorted(classes))
    assert reloaded.names == original.names
    assert reloaded.fingerprint == original.fingerprint


def test_dict_of_directories_round_trips_through_splits_csv(write_images, load_dataset, tmp_path):
    root = write_images(*(f"d/{split}/{label}/1.png" for split in ("train", "val") for label in "ab")) / "d"
    original = load_dataset({"train": root / "train", "val": root / "val"})
    write_splits(original, tmp_path / "splits.csv")
    assert load_dataset(tmp_path / "splits.csv").fingerprint == original.fingerprint
