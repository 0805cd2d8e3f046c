"""A run's checkpoints. Orbax stores the arrays; a manifest, written last, has the progress and checksums.

A directory without a manifest was never completed, or is being deleted, and is not a checkpoint.
The weights that no phase trains are written once, in the directory `frozen`, which has its own manifest.
Files that a user keeps among the checkpoints are never listed, changed or deleted.

A kernel head is a kernel ridge regression model that replaces the linear head.
"""

import contextlib
import json
import os
import re
import shutil
import zlib
from collections.abc import Collection
from pathlib import Path
from typing import Any

import jax

from flaxtune.core.paths import PyTree
from flaxtune.errors import InputError
from flaxtune.execution.devices import gather_to_host, is_main_host, is_set_on_any_host
from flaxtune.heads.kernel_ridge import KernelHead
from flaxtune.storage.arrays import parse_kernel_head, serialize_kernel_head
from flaxtune.storage.orbax_io import read_arrays, write_arrays
from flaxtune.storage.progress import TrainingProgress
from flaxtune.storage.schema import parse_fields, serialize_value
from flaxtune.system.atomic_files import list_temporary_files, write_text_atomically

MANIFEST_FILE = "seal.json"
FROZEN_DIRECTORY = "frozen"
_KERNEL_HEAD_PART = "wide"
_CHECKPOINT_NAME_PATTERN = re.compile(r"[0-9]{5}-[0-9]{7}")
_PART_NAME_PATTERN = re.compile(r"(model|optimizer|average|wide)(\.orbax-checkpoint-tmp.*)?")


class CorruptCheckpointError(InputError):
    """A checkpoint's files do not match its manifest."""


class Checkpoints:
    """The checkpoints in one directory.

    Args:
        directory: the run's `checkpoints` directory, which need not exist yet.
        frozen: for writing, the weights that no phase trains: a tree like the model's, with None elsewhere.
    """

    def __init__(self, directory: Path, frozen: PyTree = None) -> None:
        self.directory = directory.resolve()
        self._frozen_weights = _flatten_by_path(frozen)
        self._is_frozen_verified = False

    def list_names(self) -> list[str]:
        """Return the names of the checkpoints that have a manifest, oldest first."""
        return [path.name for path in self._list_managed_directories() if (path / MANIFEST_FILE).is_file()]

    def save(self, progress: TrainingProgress, parts: dict[str, PyTree]) -> None:
        """Write a checkpoint. All hosts must call this.

        Args:
            progress: the training progress, which also names the checkpoint.
            parts: the trees "model", "optimizer", "average" and "wide" (the kernel head). None is skipped.
        """
        path = self.directory / progress.checkpoint_name
        if os.path.lexists(path) and not _is_managed_directory(path):
            raise InputError(
                f"Cannot write the checkpoint {path}: something that training did not write has that name. "
                "Rename it, then repeat the command."
            )
        self._write_frozen_weights()
        arrays = {part: _flatten_by_path(tree) for part, tree in parts.items()}
        if parts.get(_KERNEL_HEAD_PART) is not None:
            arrays[_KERNEL_HEAD_PART] = serialize_kernel_head(parts[_KERNEL_HEAD_PART])
        arrays["model"] = {
            key: leaf for key, leaf in arrays["model"].items() if key not in self._frozen_weights
        }
        metadata = {"position": serialize_value(progress), "frozen": bool(self._frozen_weights)}
        _write_checkpoint(path, arrays, metadata)

    def read_progress(self, name: str) -> TrainingProgress:
        """Verify every checksum of the checkpoint `name`, and return its progress."""
        paths = [self.directory / name]
        if self._uses_frozen_weights(name) and not self._is_frozen_verified:
            paths.append(self.directory / FROZEN_DIRECTORY)
        for path in paths:
            if not _matches_manifest(path):
                raise CorruptCheckpointError(
                    f"The checkpoint {path} is corrupt: a file is missing, truncated or modified."
                )
        return _parse_progress(_read_manifest(self.directory / name) or {})

    def has_kernel_head(self, name: str) -> bool:
        """Return whether the checkpoint `name` has a kernel head."""
        return (self.directory / name / _KERNEL_HEAD_PART).is_dir()

    def read_kernel_head(self, name: str) -> KernelHead | None:
        """Return the kernel head of the checkpoint `name`, if it has one."""
        arrays = read_arrays(self.directory / name / _KERNEL_HEAD_PART)
        return parse_kernel_head(arrays) if arrays else None

    def restore(self, name: str, part: str, template: PyTree) -> PyTree:
        """Return `part` as NumPy arrays, which must have the paths, shapes and dtypes of `template`."""
        expected = _flatten_by_path(template)
        stored = read_arrays(self.directory / name / part) if expected else {}
        if part == "model" and self._uses_frozen_weights(name):
            stored |= read_arrays(self.directory / FROZEN_DIRECTORY / part)
        for key in sorted(expected.keys() | stored.keys()):
            stored_spec = _format_array_spec(stored.get(key))
            expected_spec = _format_array_spec(expected.get(key))
            if stored_spec != expected_spec:
                raise InputError(
                    f"{self.directory / name} does not match the model: {key} is {stored_spec}, "
                    f"expected {expected_spec}."
                )
        return jax.tree.unflatten(jax.tree.structure(template), [stored[key] for key in expected])

    def recover_progress(self) -> tuple[TrainingProgress | None, list[str]]:
        """Return the newest valid progress, and a message for each corrupt checkpoint, which is deleted."""
        if is_set_on_any_host(any(map(self._uses_frozen_weights, self.list_names()))):
            self._write_frozen_weights()
        progress_by_name = {}
        error_messages = []
        for name in self.list_names():
            try:
                progress_by_name[name] = self.read_progress(name)
            except CorruptCheckpointError as error:
                error_messages.append(str(error))
        self.delete_all_except(progress_by_name)
        newest_progress = progress_by_name[max(progress_by_name)] if progress_by_name else None
        return newest_progress, error_messages

    def delete_all_except(self, names: Collection[str]) -> None:
        """Delete every checkpoint, complete or not, that is not in `names`. All hosts must call this."""
        _synchronize_hosts()
        if is_main_host():
            for path in self._list_managed_directories():
                if path.name not in names:
                    _delete_checkpoint(path)
        _synchronize_hosts()

    def _list_managed_directories(self) -> list[Path]:
        return sorted(filter(_is_managed_directory, self.directory.glob("*")))

    def _write_frozen_weights(self) -> None:
        """Write the frozen weights unless a valid copy exists. The starting model can always replace them."""
        if self._frozen_weights and not self._is_frozen_verified:
            path = self.directory / FROZEN_DIRECTORY
            if is_set_on_any_host(not _matches_manifest(path)):
                _write_checkpoint(path, {"model": self._frozen_weights}, {})
            _synchronize_hosts()
            self._is_frozen_verified = True

    def _uses_frozen_weights(self, name: str) -> bool:
        return bool((_read_manifest(self.directory / name) or {}).get("frozen"))


def _synchronize_hosts() -> None:
    """Wait for all hosts, by a collective whose result is unused."""
    is_set_on_any_host(False)


def _flatten_by_path(tree: PyTree) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}


def _format_array_spec(array: Any) -> str:
    return "absent" if array is None else f"{array.dtype}{list(array.shape)}"


def _write_checkpoint(directory: Path, parts: dict[str, dict[str, Any]], metadata: dict[str, Any]) -> None:
    """Write the arrays of each part and then the manifest. A failed write is deleted."""
    parts = gather_to_host(parts)
    if not is_main_host():
        return
    try:
        for part, arrays in parts.items():
            if arrays:
                write_arrays(directory / part, arrays)
        _write_manifest(directory, metadata | {"files": _compute_checksums(directory)})
    except (OSError, ValueError) as error:
        with contextlib.suppress(OSError):
            _delete_checkpoint(directory)
        raise InputError(
            f"Cannot write the checkpoint {directory}: {_describe_write_error(error)}. Earlier checkpoints "
            "are intact. Free disk space or repair the directory, then repeat the command."
        ) from None


def _describe_write_error(error: Exception) -> str:
    # TensorStore raises ValueError, with the errno in its message.
    if errno_match := re.search(r"os_error_code='(\d+)'", str(error)):
        return os.strerror(int(errno_match[1]))
    return getattr(error, "strerror", None) or str(error)[:300]


def _delete_checkpoint(directory: Path) -> None:
    """Delete the manifest first, then the parts. The directory stays if a user has put a file in it."""
    for file in [directory / MANIFEST_FILE, *list_temporary_files(directory / MANIFEST_FILE)]:
        file.unlink(missing_ok=True)
    for part_directory in _list_part_directories(directory):
        shutil.rmtree(part_directory)
    if not any(directory.iterdir()):
        directory.rmdir()


def _is_managed_directory(path: Path) -> bool:
    """Return whether training created `path`. A renamed copy does not count, even with a well-formed name."""
    if not _CHECKPOINT_NAME_PATTERN.fullmatch(path.name) or path.is_symlink() or not path.is_dir():
        return False
    manifest = _read_manifest(path)
    return manifest is None or _parse_progress(manifest).checkpoint_name == path.name


def _list_part_directories(directory: Path) -> list[Path]:
    """Return the subdirectories that Orbax has written or begun to write."""
    return [
        path
        for path in directory.glob("*/")
        if _PART_NAME_PATTERN.fullmatch(path.name) and not path.is_symlink()
    ]


def _write_manifest(directory: Path, manifest: dict[str, Any]) -> None:
    checksum = zlib.crc32(json.dumps(manifest).encode())
    write_text_atomically(directory / MANIFEST_FILE, json.dumps({"crc32": checksum, "content": manifest}))


def _read_manifest(directory: Path) -> dict[str, Any] | None:
    """Return the manifest's content, or None if it is missing or corrupt."""
    try:
        stored = json.loads((directory / MANIFEST_FILE).read_bytes())
        is_intact = stored["crc32"] == zlib.crc32(json.dumps(stored["content"]).encode())
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return None
    return stored["content"] if is_intact else None


def _parse_progress(manifest: dict[str, Any]) -> TrainingProgress:
    return TrainingProgress(**parse_fields(TrainingProgress, manifest["position"]))


def _matches_manifest(directory: Path) -> bool:
    """Return whether `directory` has a manifest, and every file that it lists has the listed checksum."""
    manifest = _read_manifest(directory)
    return manifest is not None and all(
        (directory / name).is_file() and _compute_crc32(directory / name) == checksum
        for name, checksum in manifest["files"].items()
    )


def _compute_checksums(directory: Path) -> dict[str, int]:
    files = (file for part in _list_part_directories(directory) for file in part.rglob("*") if file.is_file())
    return {file.relative_to(directory).as_posix(): _compute_crc32(file) for file in files}


def _compute_crc32(file: Path) -> int:
    checksum = 0
    with file.open("rb") as stream:
        while block := stream.read(2**20):
            checksum = zlib.crc32(block, checksum)
    return checksum
