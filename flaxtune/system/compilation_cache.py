"""The command's persistent compilation cache, which JAX fills and bounds."""

import contextlib
import os
import zlib
from pathlib import Path

from flaxtune.system import cpu
from flaxtune.system.atomic_files import get_cache_directory

MAX_CACHE_BYTES = 2**30


def enable_compilation_cache() -> None:
    """Enable the cache before JAX is imported. A cache directory that the user has set is left as it is."""
    if "JAX_COMPILATION_CACHE_DIR" in os.environ:
        return
    with contextlib.suppress(OSError):  # an unwritable cache costs only time
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(_create_cache_directory())
        os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(MAX_CACHE_BYTES))
        os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.05")


def _create_cache_directory() -> Path:
    """JAX keys each entry by its code, options and versions. This adds the CPU type, for shared homes."""
    directory = get_cache_directory() / f"programs-{zlib.crc32(cpu.get_cpu_features().encode()):08x}"
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    return directory
