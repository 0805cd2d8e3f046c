import pytest

from flaxtune.data.settings import Reading
from flaxtune.data.sources import open_source


@pytest.fixture
def read_examples(write_images):
    """Return a function that writes and reads a CSV file with an image column before `header`."""

    def read_examples(header, rows, **settings):
        file = write_images("0.png") / "table.csv"
        lines = [f"image,{header}\n", *(f"{index}.png,{row}\n" for index, row in enumerate(rows))]
        file.write_text("".join(lines), "utf-8")
        return open_source(file, Reading(**settings)).examples

    return read_examples
