"""Opening a data source as plain tuples that a test can compare."""

import io

from PIL import Image

from flaxtune.data.settings import Reading
from flaxtune.data.sources import open_source

TEXT_READING = Reading(text_column="text")


def list_image_rows(data, **settings):
    """Return the (name, label, split) of each example. `settings` are fields of `Reading`."""
    examples = open_source(data, Reading(**settings)).examples
    return [(example.name, example.label, example.split) for example in examples]


def list_text_rows(data, **settings):
    """Return the (text, label, split, group) of each example. `settings` are fields of `Reading`."""
    examples = open_source(data, Reading(text_column="text", **settings)).examples
    return [(example.read_content(), example.label, example.split, example.group) for example in examples]


def encode_png(pixel_value):
    """Return the bytes of a uniform 4 x 4 grayscale PNG."""
    stream = io.BytesIO()
    Image.new("L", (4, 4), pixel_value).save(stream, "PNG")
    return stream.getvalue()
