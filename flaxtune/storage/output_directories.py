"""Choosing, checking and locking the directory that a command writes."""

import contextlib
import errno
import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path

import filelock

from flaxtune.config.schema import Config
from flaxtune.errors import InputError
from flaxtune.storage.json_files import read_versioned_json
from flaxtune.storage.schema import LOCK_FILE, RECORD_FILE


class RunLockedError(InputError):
    """Another process holds the directory's lock."""


def get_data_name(data: str) -> str:
    """Return a short name for the `data` setting.

    >>> get_data_name("photos/pets/"), get_data_name("solar/labels.csv"), get_data_name("parts:20")
    ('pets', 'solar', 'parts-20')
    """
    path = Path(os.path.abspath(data))
    return re.sub(r"[^\w.]+", "-", path.parent.name if path.stem == "labels" else path.stem)


def get_output_directory(config: Config, suffix: str = "") -> Path:
    """Return `config.out`, or else `runs/` with the data's name and `suffix`."""
    return Path(config.out or f"runs/{get_data_name(config.data or 'data')}{suffix}").resolve()


def iterate_candidate_directories(config: Config) -> Iterator[Path]:
    """For a run without `out`, yield the existing runs that it may resume, and then unused directories."""
    default = get_output_directory(config)
    name_pattern = re.compile(rf"{re.escape(default.name)}(-\d+)?")
    for directory in sorted(default.parent.glob("*")):
        if name_pattern.fullmatch(directory.name) and (directory / RECORD_FILE).is_file():
            yield directory
    yield from _iterate_unused_directories(config)


@contextlib.contextmanager
def reserve_directory(config: Config, suffix: str) -> Iterator[Path]:
    """Lock and yield an empty directory: `config.out`, or the first unused default name with `suffix`."""
    candidates = [get_output_directory(config)] if config.out else _iterate_unused_directories(config, suffix)
    for directory in candidates:
        with lock_directory(directory, wait=True):
            if config.out:
                check_empty(directory)
            if _is_empty(directory):  # another process may have filled it before the lock was acquired
                yield directory
                return


def check_empty(directory: Path) -> None:
    """Raise if `directory` is a file, or has any entry that is not hidden."""
    if not _is_empty(directory):
        raise InputError(f"{directory} already holds other files. Give --out a new or empty directory.")


def check_resumable(directory: Path, marker_file: str = RECORD_FILE) -> None:
    """Raise unless `directory` is empty, or has a readable `marker_file` from an earlier call."""
    if (directory / marker_file).is_file():
        read_versioned_json(directory / marker_file)
    else:
        check_empty(directory)


@contextlib.contextmanager
def lock_directory(directory: Path, *, wait: bool = False) -> Iterator[None]:
    """Create `directory` and hold its lock, which the operating system releases when the process ends.

    A file system without `flock` gets no lock, since a plain lock file would outlive a killed process.
    """
    with contextlib.ExitStack() as stack:
        try:
            directory.mkdir(parents=True, exist_ok=True)
            timeout = -1 if wait else 0
            stack.enter_context(filelock.FileLock(directory / LOCK_FILE, timeout, fallback_to_soft=False))
        except filelock.Timeout:
            raise RunLockedError(
                f"Another process is training in {directory}. Wait for it, or give another --out."
            ) from None
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise InputError(
                    f"Cannot write to {directory}: {error.strerror}. Give another --out."
                ) from None
        yield


def _iterate_unused_directories(config: Config, suffix: str = "") -> Iterator[Path]:
    suffixes = itertools.chain([suffix], (f"{suffix}-{number}" for number in itertools.count(2)))
    return filter(_is_empty, (get_output_directory(config, ending) for ending in suffixes))


def _is_empty(directory: Path) -> bool:
    return not directory.is_file() and all(entry.name.startswith(".") for entry in directory.glob("*"))
