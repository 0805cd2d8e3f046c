"""Serializing and writing the files of an export."""

import contextlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save

from flaxtune.errors import InputError
from flaxtune.system.atomic_files import atomic_write, parse_local_path


def check_files_absent(directory: Path, file_names: Iterable[str]) -> None:
    """Raise if `directory` has any of `file_names`, which an export must not overwrite."""
    for name in file_names:
        if (directory / name).exists():
            raise InputError(
                f"{directory} already has {name}. Export to a new directory, or delete the file."
            )


def write_files(directory: str | Path, files: Mapping[str, bytes]) -> None:
    """Write `files`, given by relative path. None is renamed to its final name until all are written."""
    path = parse_local_path(directory)
    try:
        with contextlib.ExitStack() as pending_writes:
            for name, content in files.items():
                (path / name).parent.mkdir(parents=True, exist_ok=True)
                pending_writes.enter_context(atomic_write(path / name)).write_bytes(content)
    except OSError as error:
        raise InputError(
            f"Cannot write the model to {directory}: {error.strerror}. Choose another directory."
        ) from None


def serialize_json(content: Any) -> bytes:
    """Return `content` as an indented JSON file."""
    return (json.dumps(content, indent=2) + "\n").encode()


def serialize_safetensors(tensors: Mapping[str, np.ndarray]) -> bytes:
    """Return `tensors` as a safetensors file with the metadata that PyTorch libraries expect."""
    return save({name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}, {"format": "pt"})
