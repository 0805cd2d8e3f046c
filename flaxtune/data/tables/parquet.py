"""Parquet files, read one column at a time."""

import tempfile
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from flaxtune.data.tables.class_labels import get_class_names, read_arrow_features
from flaxtune.data.tables.columns import Column, ColumnTable
from flaxtune.data.tables.frames import convert_arrow_array, is_scalar_arrow_type
from flaxtune.errors import InputError
from flaxtune.system.atomic_files import get_cache_directory
from flaxtune.system.extras import require_extra

_BUFFER_SIZE = 1 << 20  # bytes
_IMAGE_BATCH_SIZE = 16


def read_parquet(file: Path) -> ColumnTable:
    """Return the columns of `file`. Only the schema is read eagerly."""
    with _open_parquet(file) as parquet_file:
        schema = parquet_file.schema_arrow
        row_count = parquet_file.metadata.num_rows
    features = read_arrow_features(schema.metadata, str(file))
    columns = []
    for field in schema:
        is_scalar = is_scalar_arrow_type(field.type)
        get_value = None if is_scalar else _SpilledColumn(file, field.name).get_value
        class_names = get_class_names(features.get(field.name))
        columns.append(Column(partial(_read_column, file, field.name), is_scalar, get_value, class_names))
    return ColumnTable(schema.names, columns, range(1, row_count + 1))


@contextmanager
def _open_parquet(file: Path) -> Iterator[Any]:
    pyarrow = require_extra("pyarrow", "parquet", f"Reading {file}")
    parquet = require_extra("pyarrow.parquet", "parquet", f"Reading {file}")
    try:
        with parquet.ParquetFile(file, buffer_size=_BUFFER_SIZE, pre_buffer=False) as parquet_file:
            yield parquet_file
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"Cannot read {file} as Parquet: {error}") from None


def _read_column(file: Path, name: str, step: int) -> list[Any]:
    with _open_parquet(file) as parquet_file:
        return convert_arrow_array(parquet_file.read(columns=[name]).column(name)[::step])


class _SpilledColumn:
    """Provides random access to a column of large values, such as images.

    A Parquet row group can only be read sequentially, and may span the whole file. The first access
    therefore streams the column into a temporary Arrow file that has one record batch for each row.
    """

    def __init__(self, file: Path, column_name: str) -> None:
        self._file = file
        self._column_name = column_name
        self._lock = threading.Lock()  # images are decoded in several threads
        self._reader: Any = None

    def get_value(self, row: int) -> Any:
        """Return the value at index `row`."""
        with self._lock:
            if self._reader is None:
                self._reader = self._spill_to_disk()
            return convert_arrow_array(self._reader.get_batch(row).column(self._column_name))[0]

    def _spill_to_disk(self) -> Any:
        """Write the temporary Arrow file, and return a reader for it."""
        import pyarrow.ipc

        directory = get_cache_directory()
        directory.mkdir(parents=True, exist_ok=True)
        stream = tempfile.TemporaryFile(dir=directory)  # noqa: SIM115
        weakref.finalize(self, stream.close)
        with _open_parquet(self._file) as parquet_file:
            schema = pyarrow.schema([parquet_file.schema_arrow.field(self._column_name)])
            with pyarrow.ipc.new_file(stream, schema) as writer:
                for batch in parquet_file.iter_batches(_IMAGE_BATCH_SIZE, columns=[self._column_name]):
                    for row in range(batch.num_rows):
                        writer.write_batch(batch.select([self._column_name]).slice(row, 1))
        return pyarrow.ipc.open_file(stream)
