"""Writing and reading a dict of NumPy arrays with Orbax."""

import contextlib
import glob
import logging
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

_OCDBT_MANIFEST = "manifest.ocdbt"


def write_arrays(directory: Path, arrays: dict[str, np.ndarray]) -> None:
    """Write one Orbax checkpoint, and raise `ValueError` if it could not be restored.

    Orbax finds the per-process databases to merge by an unescaped glob of `directory`, so a path with glob
    characters is written in a temporary directory and then moved.
    """
    with _disable_orbax_logging():
        if glob.escape(str(directory)) == str(directory):
            _create_checkpointer().save(directory, arrays, force=True)
        else:
            with tempfile.TemporaryDirectory() as temporary_directory:
                staging_path = Path(temporary_directory, directory.name)
                _create_checkpointer().save(staging_path, arrays)
                shutil.rmtree(directory, ignore_errors=True)
                shutil.copytree(staging_path, directory)
    if not (directory / _OCDBT_MANIFEST).is_file():
        raise ValueError(f"Orbax wrote no {_OCDBT_MANIFEST} in {directory.name}")


def read_arrays(directory: Path) -> dict[str, np.ndarray]:
    """Return the arrays of the Orbax checkpoint in `directory`, or an empty dict if that does not exist."""
    if not directory.is_dir():
        return {}
    with _disable_orbax_logging():
        databases = list(directory.glob("ocdbt.process_*"))
        if databases and not (directory / _OCDBT_MANIFEST).is_file():
            return _read_unmerged_database(databases[0])
        return _create_checkpointer().restore(directory)


def _read_unmerged_database(database: Path) -> dict[str, np.ndarray]:
    """Read a checkpoint that format 3 wrote under a path with glob characters, without modifying it.

    One process wrote it, so its per-process `database` is complete and only lacks the tree's metadata.
    """
    with tempfile.TemporaryDirectory() as temporary_directory:
        merged_path = Path(temporary_directory)
        for file in filter(Path.is_file, database.parent.iterdir()):
            shutil.copy(file, merged_path)
        shutil.copytree(database, merged_path, dirs_exist_ok=True)
        return _create_checkpointer().restore(merged_path)


def _create_checkpointer() -> Any:
    """Return a checkpointer without cross-host barriers: the main host writes, and any host may read."""
    import orbax.checkpoint as ocp

    single_process = ocp.options.MultiprocessingOptions(
        primary_host=jax.process_index(), active_processes={jax.process_index()}
    )
    # The save is synchronous, so the arrays cannot change during it.
    array_handler = ocp.type_handlers.NumpyHandler(deepcopy_host_arrays=False)
    registry = ocp.type_handlers.create_type_handler_registry((np.ndarray, array_handler))
    handler = ocp.PyTreeCheckpointHandler(
        use_compression=False, type_handler_registry=registry, multiprocessing_options=single_process
    )
    return ocp.Checkpointer(handler, multiprocessing_options=single_process)


@contextlib.contextmanager
def _disable_orbax_logging() -> Iterator[None]:
    """Disable the loggers to which Orbax reports every failed array before it raises.

    Writes that Orbax abandons can still report after this context exits. Hiding those takes a process-wide
    hook, which only the command installs (`process.silence_abandoned_orbax_writes`).
    """
    loggers = [logging.getLogger(name) for name in ("absl", "asyncio", "concurrent.futures")]
    previous_states = [logger.disabled for logger in loggers]
    for logger in loggers:
        logger.disabled = True
    try:
        yield
    finally:
        for logger, was_disabled in zip(loggers, previous_states, strict=True):
            logger.disabled = was_disabled
