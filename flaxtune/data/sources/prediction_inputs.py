"""Extracting the images from the argument of `predict`."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from flaxtune.data.example import format_names, parse_split_name
from flaxtune.data.settings import CellReading
from flaxtune.data.sources.directory import find_images
from flaxtune.data.tables.columns import unwrap_image
from flaxtune.data.tables.examples import open_image_table
from flaxtune.data.tables.formats import TABLE_SUFFIXES
from flaxtune.data.tables.frames import index_by_position, is_frame
from flaxtune.data.tables.reader import MissingColumnError
from flaxtune.errors import InputError


def iterate_images(data: Any, is_grayscale: bool | None, column: str = "image") -> Iterable[Any]:
    """Return the images in `data`, undecoded, with each directory or table expanded to its images.

    Args:
        data: one image, a batch or an iterable of images, a directory, a table, or a dict of splits.
        is_grayscale: whether the model was trained on grayscale images, or None if that is unknown. It
            determines whether a 3-D array is one channels-first image or a batch.
        column: the image column of a table. If it is absent, `image` and its synonyms are tried.
    """
    if is_frame(data):
        return _iterate_table_images(data, column)
    if isinstance(data, Mapping):
        splits = [
            iterate_images(split_data, is_grayscale, column) for split_data in list_split_data(data, column)
        ]
        return chain.from_iterable(splits)
    data = index_by_position(data)
    if hasattr(data, "shape") and len(data.shape) > 1:
        array = np.asarray(data)
        return [array] if _is_single_image(array.shape, is_grayscale) else array
    if isinstance(data, str | bytes | os.PathLike) or not isinstance(data, Iterable):
        data = [data]
    if isinstance(data, list | tuple) and all(isinstance(item, str | os.PathLike) for item in data):
        return find_images(data, partial(_read_table_images, column=column))
    return (select_input(item, column) for item in data)


def list_split_data(data: Mapping[Any, Any], column: str) -> list[Any]:
    """Return the values of a dict of splits. A dict that is one record gives one split, with its input."""
    if column in data:
        return [[data[column]]]
    if not all(parse_split_name(str(key)) or is_frame(value) for key, value in data.items()):
        raise InputError(
            f"The dict has the keys {format_names(map(str, data))}. Put the inputs under the key {column!r}."
        )
    return list(data.values())


def select_input(item: Any, column: str) -> Any:
    """Return the input of a record, such as a row of a streamed dataset, and any other item unchanged."""
    return unwrap_image(item.get(column, item) if isinstance(item, Mapping) else item)


def _read_table_images(path: str, column: str) -> Iterable[Any]:
    """Return the images that `path` lists if it is a table, and otherwise an empty list."""
    if not path.lower().endswith(TABLE_SUFFIXES) or os.path.isdir(path):
        return []
    return _iterate_table_images(Path(path), column)


def _iterate_table_images(table: Any, column: str) -> Iterator[Any]:
    """Open `table` eagerly, and fetch its images lazily."""
    reading = CellReading(split_column=None, group_column=None, target_columns=())
    try:
        source = open_image_table(table, replace(reading, image_column=column))
    except MissingColumnError:
        source = open_image_table(table, reading)
    if isinstance(table, Path) or source.root is None:
        return (example.read_content() for example in source.examples)
    paths = (os.path.normpath(example.read_content()) for example in source.examples)
    return (os.path.abspath(path) if path.startswith("..") else path for path in paths)


def _is_single_image(shape: tuple[int, ...], is_grayscale: bool | None) -> bool:
    """Return whether an array of `shape` is one image, as opposed to a batch."""
    if len(shape) != 3:
        return len(shape) == 2
    if shape[2] in (1, 3, 4):
        return True
    if shape[0] not in (3, 4) or is_grayscale:
        return False
    if shape[0] == 3:
        return True
    raise InputError(
        f"An array of shape {shape} may be one image with its channels first, or 4 grayscale images. "
        "Pass [array] for one image, or list(array) for several."
    )
