"""Opening any supported kind of data as a `Source`, without decoding its inputs."""

import os
import re
import unicodedata
from collections.abc import Mapping
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Any

from flaxtune.data.example import Example, Source, format_names
from flaxtune.data.listing import is_image_file, iterate_files
from flaxtune.data.settings import Reading
from flaxtune.data.sources.directory import open_directory
from flaxtune.data.sources.python import get_indexed_class_names, open_arrays, open_indexed
from flaxtune.data.sources.split_sources import SplitSource, find_split_tables, open_splits
from flaxtune.data.sources.text_directory import open_text_directory
from flaxtune.data.sources.tfds import open_tfds
from flaxtune.data.tables.examples import format_text_name, open_image_table, open_text_table
from flaxtune.data.tables.formats import PARQUET_SUFFIXES, TABLE_SUFFIXES
from flaxtune.data.tables.frames import is_frame
from flaxtune.errors import InputError, format_close_matches

# These `reading` settings are never reported as unused. A run passes its column settings to any data that it
# evaluates, and `group_pattern` applies to the example names of every source.
_ALWAYS_ALLOWED_SETTINGS = {
    "image_column",
    "text_column",
    "label_column",
    "group_pattern",
    "target_columns",
    "allow_outliers",
}
_DECIMAL_MARKS = {"point": ".", "comma": ",", None: None}


def open_source(data: Any, reading: Reading | None = None) -> Source:
    """List the examples in `data`, without decoding them.

    Args:
        data: a directory of class directories, a table on disk or in memory, "tfds:NAME_OR_DIR", "parts"
            (the built-in synthetic data set), an (inputs, labels) pair, an indexable object, or a dict from
            split names to any of those.
        reading: the column names and the other settings for reading `data`.

    Raises:
        InputError: if `data` is invalid, ambiguous or empty, or if `reading` has a setting that does not
            apply to it.
    """
    reading = reading or Reading()
    source = _open_data(data, reading)
    if not source.examples:
        raise InputError(f"There are no examples in {source.description}.")
    _check_unused_settings(source, reading)
    examples = [
        example if example.label.isascii() else example._replace(label=_normalize_unicode(example.label))
        for example in source.examples
    ]
    if reading.group_pattern:
        examples = _assign_groups(examples, reading.group_pattern)
    return replace(
        source,
        examples=examples,
        class_order=tuple(map(_normalize_unicode, source.class_order)),
        decimal_mark=_DECIMAL_MARKS.get(reading.decimal_mark),
        text_column=reading.text_column,
        allow_outliers=reading.allow_outliers,
    )


def _open_data(data: Any, reading: Reading) -> Source:
    """Dispatch on the type of `data`."""
    if isinstance(data, str) and data.partition(":")[0] == "parts":
        from flaxtune.data.parts import open_parts

        return open_parts(data)
    if isinstance(data, str) and data.startswith("tfds:"):
        return open_tfds(data.removeprefix("tfds:"), reading)
    if isinstance(data, str | os.PathLike):
        return _open_path(Path(data).expanduser(), reading)
    if is_frame(data):
        return _open_table(data, reading)
    if isinstance(data, Mapping):
        split_sources = [
            SplitSource(str(key), str(key), partial(_open_data, split_data, reading))
            for key, split_data in data.items()
        ]
        return open_splits(split_sources)
    if isinstance(data, tuple | list) and len(data) == 2 and not isinstance(data[0], tuple | Mapping):
        return _add_text_excerpts(open_arrays(*data), reading)
    if hasattr(data, "__len__") and hasattr(data, "__getitem__"):
        item_reading = replace(reading, image_column=reading.text_column or reading.image_column)
        class_names = get_indexed_class_names(data, reading.label_column)
        return _add_text_excerpts(open_indexed(data, item_reading, class_names), reading)
    raise InputError(
        f"A {type(data).__name__} cannot be read as data. Pass a path, a data frame, (images, labels), "
        "or an object with __len__ and __getitem__."
    )


def _add_text_excerpts(source: Source, reading: Reading) -> Source:
    """Append an excerpt to the name of each text example, as a bare index is uninformative in a report."""
    if not reading.text_column:
        return source
    examples = [
        example._replace(name=format_text_name(example.name, example.read_content()))
        for example in source.examples
    ]
    return replace(source, examples=examples)


def _open_table(data: Any, reading: Reading) -> Source:
    return open_text_table(data, reading) if reading.text_column else open_image_table(data, reading)


def _open_directory(root: Path, reading: Reading) -> Source:
    if reading.text_column:
        return open_text_directory(root, reading)
    if not any(map(is_image_file, iterate_files(str(root)))):  # the images may be embedded in Parquet files
        open_table = partial(open_image_table, reading=reading)
        split_sources, notes = find_split_tables(root, PARQUET_SUFFIXES, open_table)
        if split_sources:
            return open_splits(split_sources, root, notes)
    return open_directory(root, reading)


def _open_path(path: Path, reading: Reading) -> Source:
    if os.path.isdir(path):
        return _open_directory(path, reading)
    if os.path.exists(path):
        if path.suffix.lower() not in TABLE_SUFFIXES:
            raise InputError(
                f"{path} is neither a directory nor a table ({', '.join(TABLE_SUFFIXES)}). "
                "If it is an archive, extract it; if it is a table, save it as 'CSV UTF-8'."
            )
        return _open_table(path, reading)
    siblings = [sibling.name for sibling in path.parent.glob("[!.]*")]
    hint = f" The closest matches there are {format_close_matches(path.name, siblings)}." if siblings else ""
    raise InputError(
        f"The data {str(path)!r} does not exist.{hint} "
        "Pass a directory of class directories, a table, tfds:NAME_OR_DIR or parts (built-in synthetic data)."
    )


def _check_unused_settings(source: Source, reading: Reading) -> None:
    for field in fields(reading):
        value = getattr(reading, field.name)
        if value != field.default and field.name not in _ALWAYS_ALLOWED_SETTINGS | source.applicable_settings:
            raise InputError(
                f"reading.{field.name} is {value!r}, but it does not apply to {source.description}. "
                "Remove it."
            )


def _assign_groups(examples: list[Example], pattern: str) -> list[Example]:
    """Set each example's group to the first capture group of `pattern` in its name, or to the whole match.

    A `pattern` without a slash is searched for in the base name only.
    """
    regex = re.compile(pattern)

    def find_group(name: str) -> str | None:
        match = regex.search(name if "/" in pattern else name.rpartition("/")[2])
        return match[1 if regex.groups else 0] if match else None

    examples = [example._replace(group=find_group(example.name)) for example in examples]
    if unmatched_names := [example.name for example in examples if not example.group]:
        raise InputError(
            f"group_pattern {pattern!r} finds no group in {format_names(unmatched_names)}. "
            "It must match every name."
        )
    return examples


def _normalize_unicode(label: str) -> str:
    """Return `label` in form NFC. macOS stores file names decomposed, whereas typed text is composed."""
    return unicodedata.normalize("NFC", label)
