"""Objects that a run stores as named arrays.

Exemplars are the head's input features for a few examples of each class, stored for a later run.
"""

import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from flaxtune.errors import InputError
from flaxtune.heads.kernel_ridge import FeatureNormalizer, KernelHead, LandmarkHead, QuadraticHead
from flaxtune.storage import schema
from flaxtune.system.atomic_files import atomic_write
from flaxtune.tasks.exemplars import ReplayExemplars

Arrays = dict[str, np.ndarray]


def serialize_arrays(instance: Any, keys: Mapping[str, str], prefix: str = "") -> Arrays:
    """Return the attributes of `instance` under their stored `keys`."""
    return {prefix + key: getattr(instance, attribute) for key, attribute in keys.items()}


def parse_arrays(arrays: Arrays, keys: Mapping[str, str], prefix: str = "") -> dict[str, Any]:
    """Return the constructor arguments that `serialize_arrays` stored."""
    if missing_keys := [key for key in keys if prefix + key not in arrays]:
        raise InputError(f"The run lacks the stored array {missing_keys[0]!r}. Restore it from a copy.")
    return {attribute: arrays[prefix + key] for key, attribute in keys.items()}


def write_npz(file: Path, arrays: Arrays) -> None:
    """Write `arrays` atomically, without pickles."""
    with atomic_write(file) as temporary_path, temporary_path.open("wb") as stream:
        np.savez(stream, allow_pickle=False, **arrays)


def read_npz(file: Path) -> Arrays:
    """Read all arrays of `file`, and unpickle nothing."""
    try:
        with np.load(file, allow_pickle=False) as arrays:
            return dict(arrays)
    except (zipfile.BadZipFile, ValueError, EOFError) as error:
        raise InputError(f"{file} is corrupt ({error}). Restore it from a copy.") from None


def serialize_kernel_head(head: KernelHead) -> Arrays:
    """Return the arrays of a checkpoint's `wide` part."""
    keys = schema.LANDMARK_HEAD_KEYS if isinstance(head, LandmarkHead) else schema.QUADRATIC_HEAD_KEYS
    normalizer_arrays = serialize_arrays(head.normalizer, schema.NORMALIZER_KEYS, schema.NORMALIZER_PREFIX)
    return normalizer_arrays | serialize_arrays(head, keys)


def parse_kernel_head(arrays: Arrays) -> KernelHead:
    """Return the head in a checkpoint's `wide` part. Format 3 stored landmarks."""
    normalizer = FeatureNormalizer(**parse_arrays(arrays, schema.NORMALIZER_KEYS, schema.NORMALIZER_PREFIX))
    if "landmarks" in arrays:
        return LandmarkHead(normalizer, **parse_arrays(arrays, schema.LANDMARK_HEAD_KEYS))
    return QuadraticHead(normalizer, **parse_arrays(arrays, schema.QUADRATIC_HEAD_KEYS))


def write_exemplars(exemplars: ReplayExemplars, directory: Path) -> None:
    """Store the replay exemplars of the run in `directory`."""
    write_npz(directory / schema.EXEMPLARS_FILE, serialize_arrays(exemplars, schema.EXEMPLAR_KEYS))


def read_exemplars(directory: Path) -> ReplayExemplars | None:
    """Return the replay exemplars of the run in `directory`, if it stored any."""
    if not (directory / schema.EXEMPLARS_FILE).exists():
        return None
    arrays = read_npz(directory / schema.EXEMPLARS_FILE)
    arrays.setdefault("class_counts", np.zeros(len(arrays.get("labels", ())), int))  # since format 4
    exemplars = ReplayExemplars(**parse_arrays(arrays, schema.EXEMPLAR_KEYS))
    return exemplars._replace(backbone_hash=str(exemplars.backbone_hash))
