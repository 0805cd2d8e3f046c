"""In-memory data: an (inputs, labels) pair, or any object with `__len__` and `__getitem__`."""

import threading
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from flaxtune.data.example import Example, Source
from flaxtune.data.settings import Reading
from flaxtune.data.tables.class_labels import decode_class_ids
from flaxtune.data.tables.columns import convert_to_cell
from flaxtune.data.tables.frames import index_by_position
from flaxtune.errors import InputError


def open_arrays(inputs: Any, labels: Any) -> Source:
    """Return the examples of two sequences of equal length.

    Args:
        inputs: an array, or a sequence of arrays, pytrees, Pillow images, paths or texts.
        labels: the target of each input. The IDs in a Hugging Face ClassLabel column become class names.
    """
    feature = getattr(labels, "features", None)  # set on a column such as dataset["label"]
    class_names = _get_feature_names(feature)
    if element_names := _get_feature_names(getattr(feature, "feature", None)):  # a list of ClassLabel
        labels = [decode_class_ids(convert_to_cell(class_ids), element_names) for class_ids in labels]
    inputs = index_by_position(inputs)
    labels = index_by_position(labels)
    if len(inputs) != len(labels):
        raise InputError(
            f"There are {len(inputs)} images and {len(labels)} labels. Provide one label for each image."
        )
    examples = []
    for index, label in enumerate(labels):
        if not _is_placeholder(label, class_names):
            class_name = _format_label(label, index, class_names)
            examples.append(
                Example(str(index), class_name, partial(inputs.__getitem__, index), raw_target=label)
            )
    notes = _describe_unlabeled_examples(len(labels) - len(examples))
    return Source(f"an array of {len(inputs)} examples", examples, notes=notes, class_order=class_names)


def open_indexed(data: Any, reading: Reading, class_names: Sequence[str] = ()) -> Source:
    """Return the examples of a map-style dataset.

    Args:
        data: an object with `__len__` and `__getitem__`, whose items are (input, label) pairs or mappings.
        reading: names the keys of a mapping.
        class_names: the names that integer labels index, if there are any.
    """
    lock = threading.Lock()  # inputs are fetched from several threads, and `data` may not be thread-safe

    def read_item(index: int) -> tuple[Any, Any, Any]:
        """Return (input, label, group)."""
        with lock:
            item = data[index]
        if isinstance(item, Mapping) and reading.image_column in item and reading.label_column in item:
            return item[reading.image_column], item[reading.label_column], item.get(reading.group_column)
        if isinstance(item, tuple | list) and len(item) == 2:
            return item[0], item[1], None
        actual = f"has the keys {list(item)}" if isinstance(item, Mapping) else f"is a {type(item).__name__}"
        raise InputError(
            f"Item {index} of the data {actual}. Each must be (image, label), or a dict with "
            f"{reading.image_column!r} and {reading.label_column!r} (see image_column and label_column)."
        )

    def fetch_input(index: int) -> Any:
        return read_item(index)[0]

    examples = []
    for index in range(len(data)):
        _, label, group = read_item(index)
        if _is_placeholder(label, class_names):
            continue
        if group is not None:
            group = _format_label(group, index) or str(group)
        class_name = _format_label(label, index, class_names)
        examples.append(
            Example(str(index), class_name, partial(fetch_input, index), group=group, raw_target=label)
        )
    description = f"a {type(data).__name__} of {len(examples)} examples"
    has_groups = any(example.group is not None for example in examples)
    settings = frozenset({"group_column"} if has_groups or reading.group_column is None else ())
    notes = _describe_unlabeled_examples(len(data) - len(examples))
    return Source(
        description, examples, notes=notes, class_order=tuple(class_names), applicable_settings=settings
    )


def get_indexed_class_names(data: Any, label_column: str) -> tuple[str, ...]:
    """Return the names that a dataset's integer labels index: `data.classes`, or those of its ClassLabel."""
    features = getattr(data, "features", None)
    feature = features.get(label_column) if isinstance(features, Mapping) else None
    return tuple(map(str, getattr(data, "classes", _get_feature_names(feature))))


def _get_feature_names(feature: Any) -> tuple[str, ...]:
    """Return the names of a ClassLabel. Other features have none."""
    return tuple(map(str, getattr(feature, "names", ())))


def _is_placeholder(label: Any, class_names: Sequence[str]) -> bool:
    """Return whether `label` is None or the number -1, in a dataset whose labels index `class_names`."""
    if not class_names:
        return False
    return label is None or (not isinstance(label, str) and _format_label(label, 0) == "-1")


def _describe_unlabeled_examples(count: int) -> tuple[str, ...]:
    return (f"{count} examples have no label, and are not used.",) if count else ()


def _format_label(label: Any, example_index: int, class_names: Sequence[str] = ()) -> str:
    """Return `label` as a class name, or "" if it is neither a single string nor a single integer."""
    element_count = len(label) if isinstance(label, (list, tuple, set)) else getattr(label, "size", 1)
    if (isinstance(element_count, int) and element_count != 1) or isinstance(label, Mapping):
        return ""
    array = np.asarray(label)
    value = array.item() if array.size == 1 else None
    if isinstance(value, float):
        value = int(value) if value.is_integer() else None
    if value is None or isinstance(value, Mapping | set):
        return ""
    if class_names and isinstance(value, int):
        if not 0 <= value < len(class_names):
            raise InputError(
                f"Example {example_index} has the label {value}, but there are {len(class_names)} classes."
            )
        return class_names[value]
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)
