"""The texts that `predict` reads from files, directories and command-line arguments."""

import pytest

from flaxtune.data.sources.prediction_texts import iterate_named_texts, parse_argument
from flaxtune.errors import InputError


@pytest.fixture(autouse=True)
def input_files(write_text_files):
    write_text_files(
        {
            "inbox/a.txt": "one\ntwo",
            "inbox/b.txt": "three\n",
            "tables/table.csv": "text\nfour",
            "other/queries.json": "[]",
        }
    )


def test_directory_yields_the_path_and_content_of_each_text_file():
    expected = [("inbox/a.txt", "one\ntwo"), ("inbox/b.txt", "three\n")]
    assert list(iterate_named_texts("inbox", "text")) == expected


def test_arguments_may_mix_files_directories_and_literal_texts():
    long_text = "five " * 2000
    arguments = list(map(parse_argument, ["inbox/b.txt", "tables", long_text]))
    expected = [("inbox/b.txt", "three\n"), (None, "four"), (None, long_text)]
    assert list(iterate_named_texts(arguments, "text")) == expected


@pytest.mark.parametrize(
    ("path", "message"),
    [("other/queries.json", "neither a table"), ("other", "no .txt files"), ("inbox/a.txt", "in its header")],
)
def test_unsupported_path_is_rejected_instead_of_being_read_as_text(path, message):
    with pytest.raises(InputError, match=message):
        list(iterate_named_texts(path, "text"))
