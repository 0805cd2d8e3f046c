"""Resolving a model name to a local directory or a Hugging Face Hub repository, and reading its files."""

import contextlib
import dataclasses
import functools
import json
import re
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors

from flaxtune.errors import InputError

CONFIG_FILE = "config.json"
PREPROCESSOR_FILE = "preprocessor_config.json"
WEIGHTS_FILE = "model.safetensors"

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_MODEL_NAME_HINT = "A model is a directory, or a hub name such as timm/resnet18.tv_in1k."


class MissingFileError(InputError):
    """The hub responded that the model has no such file."""


def find_local_directory(name: str | Path) -> Path | None:
    """Return `name` as a path if it is a directory, or None if it is a hub name.

    Raise `InputError` for anything else, so that a mistyped path is never sent to the hub.
    """
    path = Path(name).expanduser()
    if name and path.is_dir():
        return path
    if path.is_file():
        raise InputError(
            f"The model {name} is a file. Pass the directory that contains {CONFIG_FILE} and {WEIGHTS_FILE}."
        )
    if isinstance(name, Path) or not _HUB_NAME.fullmatch(name):
        raise InputError(f"There is no model directory {str(name)!r}. {_MODEL_NAME_HINT}")
    if path.parent.is_dir() and not find_cached_directory(name, CONFIG_FILE):
        raise InputError(
            f"There is no model directory {name!r} in {path.parent.resolve()}. "
            f"If it is a hub name, use a working directory that has no subdirectory named {path.parent}."
        )
    return None


def find_cached_directory(name: str, file_name: str) -> Path | None:
    """Return the directory in the hub cache that contains `file_name` of the model `name`, or None."""
    try:
        cache_entry = huggingface_hub.try_to_load_from_cache(name, file_name)
    except errors.HFValidationError:
        return None
    return Path(cache_entry).parent if isinstance(cache_entry, str) else None


def download_file(name: str, file_name: str, revision: str | None = None) -> Path:
    """Download `file_name` of the model `name` into the hub cache, and return the file's directory."""
    error_class = InputError
    try:
        return Path(huggingface_hub.hf_hub_download(name, file_name, revision=revision)).parent
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        cause = (
            f"There is no directory {name!r}, and the hub has no such model that you can access. "
            f"{_MODEL_NAME_HINT}"
        )
    except errors.RemoteEntryNotFoundError:
        error_class = MissingFileError
        cause = f"The hub model {name} has no {file_name}."
        if file_name.endswith(".safetensors"):
            cause += " Weights are read only from safetensors files."
    except Exception as error:  # the errors of the HTTP and Xet clients have no other common base class
        detail = str(error.__cause__ or error).strip().partition("\n")[0] or type(error).__name__
        cause = (
            f"There is no directory {name!r}, and the download of {file_name} from the hub failed "
            f"({detail}). Check the name and the connection, and try again."
        )
    raise error_class(
        f"{cause}\nTo work without the hub, put the model's {WEIGHTS_FILE} and all its JSON files, with "
        "their subdirectories, in a local directory, and pass that directory as the model."
    )


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """One revision of a hub model.

    Attributes:
        name: the hub name.
        directory: the revision's directory in the hub cache, which may still lack files.
    """

    name: str
    directory: Path

    @property
    def revision(self) -> str:
        """The commit hash, which is the name of `directory`."""
        return self.directory.name

    def download_file(self, file_name: str) -> None:
        """Download `file_name` unless it is cached."""
        if not (self.directory / file_name).is_file():
            download_file(self.name, file_name, revision=self.revision)

    def download_optional_file(self, file_name: str) -> bool:
        """Download `file_name` if the model has it, and return whether it does.

        A file counts as absent only if a hub response, new or cached, reports it missing. Any other download
        failure raises `InputError`.
        """
        cache_entry = huggingface_hub.try_to_load_from_cache(self.name, file_name, revision=self.revision)
        if cache_entry is not None:
            return isinstance(cache_entry, str)
        if self._file_listing is not None and file_name not in self._file_listing:
            return False
        try:
            self.download_file(file_name)
        except MissingFileError:
            return False
        return True

    @functools.cached_property
    def _file_listing(self) -> set[str] | None:
        """The paths of the model's files, or None if the listing is neither cached nor available."""
        with contextlib.suppress(errors.CachedRepoTreeNotFoundError):
            return self._read_cached_listing()
        with contextlib.suppress(Exception):  # the request for the file itself then reports the cause
            # This caches the listing. It returns normally even if the request for the listing fails.
            huggingface_hub.snapshot_download(self.name, revision=self.revision, allow_patterns=[CONFIG_FILE])
            return self._read_cached_listing()
        return None

    def _read_cached_listing(self) -> set[str]:
        return {
            entry.path for entry in huggingface_hub.get_cached_repo_tree(self.name, revision=self.revision)
        }


def read_optional_json(path: Path) -> Any:
    """Return the content of the JSON file `path`, or an empty dict if it does not exist."""
    return read_json(path) if path.is_file() else {}


def read_json(path: Path) -> Any:
    """Return the content of a model's JSON file. Raise `InputError` if it is unreadable or invalid."""
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(
            f"Cannot read {path}: {error.strerror}. A model directory contains {CONFIG_FILE} and "
            f"{WEIGHTS_FILE}, and also {PREPROCESSOR_FILE} if transformers saved it."
        ) from None
    except ValueError as error:
        raise InputError(
            f"{path.resolve()} is not valid JSON ({error}). Delete it, and download or save it again."
        ) from None
