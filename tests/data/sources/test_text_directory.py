"""Directories of labeled texts."""

import pytest

from flaxtune.data.sources import open_source
from flaxtune.errors import InputError
from tests.helpers.sources import TEXT_READING, list_text_rows


def list_sorted_rows(**settings):
    """Return the sorted (text, label, split) of the examples in the working directory."""
    return sorted((text, label, split) for text, label, split, _ in list_text_rows(".", **settings))


def test_acl_imdb_layout_skips_files_that_are_not_examples(write_text_files):
    example_names = [f"{split}/{label}/0_9.txt" for split in ("test", "train") for label in ("neg", "pos")]
    other_names = [
        "README",
        "imdbEr.txt",
        "train/urls_pos.txt",
        "train/labeledBow.feat",
        "train/unsup/0_0.txt",
        "test/urls_neg.txt",
        "train/pos/README.txt",
        "train/pos/.DS_Store",
    ]
    write_text_files({f"aclImdb/{name}": name for name in example_names + other_names})
    assert list_sorted_rows() == [(name, name.split("/")[1], name.split("/")[0]) for name in example_names]
    assert "unsup/0_0.txt" in open_source(".", TEXT_READING).notes[0]


def test_encoding_setting_applies_to_class_directories(write_text_files):
    write_text_files({"sport/1.txt": "fée", "train/1.TXT": "b", "travel/old/1.txt": "c"}, "latin-1")
    expected = [("b", "train", None), ("c", "travel", None), ("fée", "sport", None)]
    assert list_sorted_rows(encoding="latin-1") == expected
    with pytest.raises(InputError, match=r"sport/1\.txt.*reading\.encoding"):
        list_sorted_rows()


@pytest.mark.parametrize(
    "name_template",
    ["{}.tsv", "{}.txt", "SST-2/{}.tsv", "atis_{}.csv", "{}/data.csv", "data/{}-00000-of-00001.csv"],
)
@pytest.mark.parametrize("test_table", ["id\ttext\n1\tc", "text\tlabel\nc\t", "text\tlabel\nc\t-1"])
def test_split_tables_are_read_without_an_unlabeled_test_split(write_text_files, name_template, test_table):
    tables = {"train": "text\tlabel\na\t0", "dev": "text\tlabel\nb\t1", "test": test_table}
    write_text_files({name_template.format(split): table for split, table in tables.items()})
    write_text_files({"sample_submission.csv": "id,label\n1,0", "README.txt": "About"})
    assert list_sorted_rows() == [("a", "0", "train"), ("b", "1", "val")]


def test_two_tables_for_one_split_are_rejected(write_text_files):
    write_text_files(dict.fromkeys(["train.csv", "dev_matched.csv", "dev_mismatched.csv"], "text,label\na,0"))
    with pytest.raises(InputError, match="could be the val split"):
        list_sorted_rows()


def test_directory_without_texts_is_rejected(write_text_files):
    write_text_files({"notes.md": "About"})
    with pytest.raises(InputError, match="no labeled texts"):
        list_sorted_rows()


def test_single_table_of_any_name_is_read(write_text_files):
    write_text_files({"notes.md": "About", "reviews.csv": "text,label\na,0"})
    assert list_sorted_rows() == [("a", "0", None)]
