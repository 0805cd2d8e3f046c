"""Hugging Face `ClassLabel` features: integer IDs that index class names. A negative ID means unlabeled."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from flaxtune.data.tables.cells import Cell
from flaxtune.errors import InputError


def get_class_names(feature: Any) -> tuple[str, ...]:
    """Return the names of a serialized `ClassLabel`, or of a list of them. Other features have none."""
    if isinstance(feature, list) and len(feature) == 1:
        return get_class_names(feature[0])
    if not isinstance(feature, Mapping):
        return ()
    if feature.get("_type") == "ClassLabel":
        return tuple(map(str, feature.get("names") or ()))
    return get_class_names(feature.get("feature"))


def read_arrow_features(metadata: Mapping[bytes, bytes] | None, description: str) -> dict[str, Any]:
    """Return each column's serialized feature, from the `metadata` of an Arrow schema.

    `description` names the table in error messages.
    """
    try:
        dataset_metadata = json.loads((metadata or {}).get(b"huggingface", "{}"))
        return dict(dataset_metadata.get("info", {}).get("features") or {})
    except (ValueError, AttributeError, TypeError) as error:
        raise InputError(
            f"{description} has invalid 'huggingface' metadata ({error}). Save it again."
        ) from None


def decode_class_ids(cell: Cell, class_names: Sequence[str]) -> Cell:
    """Replace each class ID in `cell` by its name. Raises IndexError for an ID that is out of range.

    >>> [decode_class_ids(cell, ["cat", "dog"]) for cell in (1, -1, [0, 1], [-1], [])]
    ['dog', None, ['cat', 'dog'], None, []]
    """
    if isinstance(cell, list):
        names = [name for item in cell if (name := decode_class_ids(item, class_names)) is not None]
        return names if names or not cell else None
    if isinstance(cell, int | float) and float(cell).is_integer():
        return class_names[int(cell)] if cell >= 0 else None
    return cell
