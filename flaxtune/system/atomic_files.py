"""Atomic file writes, and the local paths that flaxtune writes to."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from flaxtune.errors import InputError

_URL = re.compile(r"[a-z][a-z0-9+.-]+:/", re.IGNORECASE)  # one slash, since Path collapses the second


@contextlib.contextmanager
def atomic_write(file: Path) -> Iterator[Path]:
    """Yield a temporary path, which replaces `file` if the block ends without an error."""
    temporary_path = file.with_name(f".{file.name}.{os.getpid()}.part")
    try:
        yield temporary_path
        temporary_path.replace(file)
    except OSError as error:
        if error.errno and error.filename in (None, str(temporary_path)):  # a failed write names no file
            error.filename = str(file)
        raise
    finally:
        with contextlib.suppress(OSError):
            temporary_path.unlink()


def list_temporary_files(file: Path) -> list[Path]:
    """Return the temporary files that killed processes left while writing `file`."""
    return list(file.parent.glob(f".{file.name}.*.part"))


def write_text_atomically(file: Path, text: str) -> None:
    """Write `text` as UTF-8, so that no reader ever sees a partial file."""
    with atomic_write(file) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", errors="backslashreplace")


def parse_local_path(path: str | os.PathLike[str]) -> Path:
    """Return `path` with `~` expanded. A URL is rejected, since Path would read it as a relative path."""
    if _URL.match(os.fspath(path)):
        raise InputError(
            f"{os.fspath(path)} is a URL, and flaxtune reads and writes local paths only. "
            "Use a local directory or a mounted bucket, and copy the files separately."
        )
    return Path(path).expanduser()


def get_cache_directory() -> Path:
    """Return flaxtune's directory under XDG_CACHE_HOME, or else under ~/.cache."""
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "flaxtune")
