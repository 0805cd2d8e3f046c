"""The common representation of every data source: a list of labeled examples that are not yet decoded."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from flaxtune.errors import InputError

SPLITS = ("train", "val", "test")
_SPLIT_ALIASES = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validation", "dev"),
    "test": ("test", "testing"),
}


class Example(NamedTuple):
    """A labeled example whose content is read on demand.

    Attributes:
        name: the identifier in messages and output files, such as a relative path or a row index.
        label: the class name. A task without classes sets it to a text that distinguishes the targets.
        read_content: returns the raw content: a path, a file's bytes, an array, a Pillow image or a text.
        split: the split that the source defines, if any.
        group: the name of a set of examples that must share a split, if any.
        raw_target: the label as passed from Python, or the cells of a table's target columns.
        location: the table and the line of those cells, for messages.
        target: the parsed target. Only a task without classes sets it.
        stratum: the stratum for stratified splitting. Only a task without classes sets it.
    """

    name: str
    label: str
    read_content: Callable[[], Any]
    split: str | None = None
    group: str | None = None
    raw_target: Any = None
    location: str = ""
    target: Any = None
    stratum: str | None = None


@dataclass(frozen=True)
class Source:
    """The examples of a directory, a table or in-memory data, with metadata on how they were read.

    Attributes:
        description: the name of the source in messages.
        examples: the examples, in the source's order.
        root: the directory to which example names are relative, if the examples are files.
        notes: warnings for the user.
        class_order: the order of the classes, if the source defines one.
        settings: the names of the `Reading` fields that apply to this type of source.
        columns: the names of a table's target columns.
        array_columns: the user's names for the columns of an array of targets.
        is_semicolon_delimited: whether the table's delimiter is a semicolon.
        decimal_mark: the value of `Reading.decimal_mark`.
        model_classes: the classes of the model, if they differ from `classes`, even only in order.
        text_column: the name of the text column, if the examples are texts.
        allow_outliers: the value of `Reading.allow_outliers`.
    """

    description: str
    examples: list[Example]
    root: Path | None = None
    notes: tuple[str, ...] = ()
    class_order: tuple[str, ...] = ()
    applicable_settings: frozenset[str] = frozenset()
    columns: tuple[str, ...] = ()
    array_columns: tuple[str, ...] = ()
    is_semicolon_delimited: bool = False
    decimal_mark: str | None = None
    model_classes: tuple[str, ...] = ()
    text_column: str | None = None
    allow_outliers: bool = False

    @cached_property
    def locations(self) -> list[str]:
        """The source location of each example's label, for messages."""
        return [example.location or f"Example {example.name}" for example in self.examples]

    @cached_property
    def classes(self) -> tuple[str, ...]:
        """The labels of the training data, in the order of the model's outputs."""
        labels = {
            example.label
            for example in self.examples
            if example.split in (None, "train") and example.stratum is None
        }
        if self.class_order:
            return tuple(label for label in dict.fromkeys(self.class_order) if label in labels)
        return sort_class_names(labels)


def sort_class_names(names: Collection[str]) -> tuple[str, ...]:
    """Sort `names` numerically if all of them are integers, and otherwise lexicographically."""
    is_numeric = all(name.isdecimal() for name in names)
    return tuple(sorted(sorted(names), key=int) if is_numeric else sorted(names))


def parse_split_name(name: str) -> str | None:
    """Return the split that a directory name, a cell or a key denotes, or None if it denotes none."""
    normalized_name = name.strip().lower()
    return next((split for split, aliases in _SPLIT_ALIASES.items() if normalized_name in aliases), None)


def require_split(name: str, location: str) -> str:
    """Return the split that `name` denotes, or raise an InputError that starts with `location`."""
    if split := parse_split_name(name):
        return split
    raise InputError(f"{location}: the split is {name!r}; it must be train, val or test.")


def format_names(names: Iterable[str], max_count: int = 10) -> str:
    """Return the first `max_count` of `names`, quoted for a message, and the count of the rest.

    >>> format_names("abcd", 2)
    "'a', 'b' and 2 more"
    """
    names = list(names)
    suffix = f" and {len(names) - max_count} more" if names[max_count:] else ""
    return ", ".join(map(repr, names[:max_count])) + suffix
