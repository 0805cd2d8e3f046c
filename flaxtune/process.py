"""Process-wide settings and hooks of the `flaxtune` command. Importing the library changes none of them."""

import atexit
import ctypes
import gc
import logging
import os
import platform
import re
import sys
import traceback
from collections.abc import Callable
from pathlib import Path

from flaxtune.system.compilation_cache import enable_compilation_cache

# XLA allocates new buffers at each call. Small ones are reused from one heap, and large ones get huge pages.
MALLOC = ":".join(
    f"glibc.malloc.{setting}"
    for setting in ("hugetlb=1", "arena_max=1", "mmap_threshold=33000000", "trim_threshold=100000000")
)
_HAS_GLIBC = platform.libc_ver()[0] == "glibc"


def configure_process() -> None:
    """Set the allocator, thread and cache options that the user's environment leaves unset.

    Call this first: it may replace the process, since glibc reads its options only at start-up.
    """
    if _HAS_GLIBC and "GLIBC_TUNABLES" not in os.environ:
        arguments = [sys.executable, *sys.orig_argv[1:]]
        os.execve(sys.executable, arguments, os.environ | {"GLIBC_TUNABLES": MALLOC})
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # its idle threads spin on the cores that XLA needs
    gc.set_threshold(100_000)  # imports and tracing allocate many objects, and leave little garbage
    enable_compilation_cache()
    silence_abandoned_orbax_writes()


def silence_abandoned_orbax_writes() -> None:
    """Hide the tracebacks that follow a failed checkpoint write, which already has its own error message.

    Orbax closes its event loop at the first failed array and abandons the other writes. Nothing can wait
    for those, so the filters stay installed until the process exits.
    """
    previous_hook = sys.unraisablehook

    def report_unraisable(arguments: "sys.UnraisableHookArgs") -> None:
        if str(arguments.exc_value) != "Event loop is closed":
            previous_hook(arguments)

    def is_unrelated_to_orbax(record: logging.LogRecord) -> bool:
        return not re.search("orbax|tensorstore", f"{record.getMessage()} {record.exc_info}")

    sys.unraisablehook = report_unraisable
    logging.getLogger("asyncio").addFilter(is_unrelated_to_orbax)


def select_shard_gpu(shard: str, device_directory: Path = Path("/dev")) -> None:
    """Assign this machine's GPUs to the shards of a comparison, round-robin. Call it before importing JAX."""
    gpu_count = len(list(device_directory.glob("nvidia[0-9]*")))
    shard_number = shard.partition("/")[0]
    if gpu_count and shard_number.isdecimal():
        os.environ.setdefault("CUDA_VISIBLE_DEVICES", str((int(shard_number) - 1) % gpu_count))
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # there may be more shards than GPUs


def release_free_memory() -> None:
    """Return freed heap memory to the system: compilation leaves fragments that large arrays cannot reuse."""
    if _HAS_GLIBC:
        ctypes.CDLL(None).malloc_trim(0)


def run_and_exit(command: Callable[[], int]) -> None:
    """Run `command`, and exit with its status without flushing any stream.

    This skips the destruction of JAX's objects, which takes most of a second.
    """
    atexit.register(os._exit, 0)  # the first handler to be registered is the last to run
    exit_status = 1
    try:
        exit_status = command()
    except BaseException:
        traceback.print_exc()
    if exit_status:  # after a failure, JAX's exit handler would deadlock with the other hosts
        os._exit(exit_status)
