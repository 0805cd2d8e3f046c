"""The command's standard streams, which may be closed, on a full disk, or piped to a process that exited."""

import io
import os
import sys
from typing import Any

from flaxtune.errors import InputError


class _StandardOutput(io.FileIO):
    """A file whose write errors are InputErrors."""

    def write(self, data: Any, /) -> int:
        try:
            return super().write(data)
        except OSError as error:
            raise InputError(f"Cannot write all of the standard output: {error.strerror}.") from None


def configure_standard_streams() -> None:
    """Make standard output UTF-8, and a failure to write it an `InputError`."""
    if sys.stdout is None:
        _redirect_to_null_device(1, os.O_RDONLY)  # so that a write fails, as it does on a closed stream
    if sys.stderr is None:
        _redirect_to_null_device(2, os.O_WRONLY)
        sys.stderr = os.fdopen(2, "w", errors="backslashreplace")
    output = _StandardOutput(1, "w", closefd=False)
    sys.stdout = io.TextIOWrapper(
        io.BufferedWriter(output), encoding="utf-8", errors="backslashreplace", line_buffering=output.isatty()
    )


def _redirect_to_null_device(descriptor: int, mode: int) -> None:
    """Occupy a closed stream's descriptor. The next opened file would otherwise get it, and its output."""
    os.dup2(os.open(os.devnull, mode), descriptor)
