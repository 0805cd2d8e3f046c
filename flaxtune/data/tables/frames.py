"""In-memory tables: data frames, Arrow tables, Hugging Face datasets and dicts of columns."""

import os
import sys
from collections.abc import Mapping, Sequence, Sized
from functools import cache
from typing import Any

import numpy as np

from flaxtune.data.example import format_names, parse_split_name
from flaxtune.data.tables.class_labels import get_class_names, read_arrow_features
from flaxtune.data.tables.columns import Column, ColumnTable, make_column, unwrap_image
from flaxtune.errors import InputError


def is_frame(data: Any) -> bool:
    """Return whether `data` is an in-memory table."""
    if isinstance(data, Mapping):
        return _is_dict_of_columns(data)
    if _is_hugging_face_dataset(data):
        return data.format["type"] != "custom"  # a custom transform is applied only by indexing
    if not hasattr(type(data), "columns"):  # avoids importing narwhals for other types
        return False
    import narwhals as nw

    return _is_record_batch(data) or nw.dependencies.is_into_dataframe(data) or _is_lazy_frame(data)


def describe_frame(data: Any) -> str:
    """Return the name by which messages refer to an in-memory table."""
    return "the dict of columns" if isinstance(data, Mapping) else f"the {type(data).__name__}"


def read_frame(data: Any) -> ColumnTable:
    """Return the columns of a table for which `is_frame` holds. Rows are indexed by position."""
    if isinstance(data, Mapping):
        return _read_dict(data)
    if _is_hugging_face_dataset(data):
        features = data.features.to_dict()
        columns = [_make_dataset_column(data, name, features[name]) for name in data.column_names]
        return ColumnTable(data.column_names, columns, range(1, len(data) + 1))
    frame = _wrap_frame(data)
    metadata = data.schema.metadata if frame.implementation.is_pyarrow() else None
    features = read_arrow_features(metadata, describe_frame(data))
    columns = [
        _make_series_column(series)._replace(class_names=get_class_names(features.get(series.name)))
        for series in frame.iter_columns()
    ]
    return ColumnTable(list(map(str, frame.columns)), columns, range(1, len(frame) + 1))


def index_by_position(values: Any) -> Any:
    """Convert a Series or an Arrow array to an array or a list, as `series[i]` may look up an index label."""
    if not hasattr(values, "to_numpy"):
        return values
    import narwhals as nw

    if hasattr(values, "to_pylist") and not hasattr(values, "columns"):
        return list(map(unwrap_image, values.to_pylist()))
    series = nw.from_native(values, series_only=True, pass_through=True)
    if not isinstance(series, nw.Series):
        return np.asarray(values)
    if series.dtype.is_numeric() and not series.null_count() and not series.dtype.is_decimal():
        return series.to_numpy()
    return list(map(unwrap_image, _convert_series(series)))


def convert_arrow_array(array: Any) -> list[Any]:
    """Return the values of an Arrow array. Temporal values become text, as datetime lacks nanoseconds."""
    import pyarrow

    if pyarrow.types.is_temporal(array.type):
        array = array.cast(pyarrow.string())
    return array.to_pylist()


def is_scalar_arrow_type(arrow_type: Any) -> bool:
    """Return whether an Arrow type holds strings, numbers or booleans."""
    from pyarrow import types

    if types.is_dictionary(arrow_type):
        return is_scalar_arrow_type(arrow_type.value_type)
    string_predicates = (types.is_string, types.is_large_string, types.is_string_view)
    other_predicates = (types.is_null, types.is_boolean, types.is_integer, types.is_floating)
    return any(predicate(arrow_type) for predicate in (*string_predicates, *other_predicates))


def _is_hugging_face_dataset(data: Any) -> bool:
    module = sys.modules.get("datasets")  # already imported if `data` is a Dataset
    return isinstance(data, getattr(module, "Dataset", ()))


def _is_record_batch(data: Any) -> bool:
    return isinstance(data, getattr(sys.modules.get("pyarrow"), "RecordBatch", ()))


def _is_lazy_frame(data: Any) -> bool:
    return isinstance(data, getattr(sys.modules.get("polars"), "LazyFrame", ()))


def _is_dict_of_columns(data: Mapping[Any, Any]) -> bool:
    """Return whether `data` maps column names to values, as opposed to split names to data sources.

    A key such as `train` is a column if its values are scalars.
    """
    for key, values in data.items():
        is_source = isinstance(values, str | bytes | os.PathLike | Mapping) or is_frame(values)
        if is_source or not isinstance(values, Sized):
            return False
        if parse_split_name(str(key)) and not _starts_with_scalar(values):
            return False
    return bool(data)


def _starts_with_scalar(values: Any) -> bool:
    return len(values) > 0 and np.isscalar(next(iter(values)))


def _read_dict(data: Mapping[Any, Any]) -> ColumnTable:
    lengths = {str(name): len(values) for name, values in data.items()}
    if len(set(lengths.values())) > 1:
        raise InputError(
            f"The columns of the dict have different lengths: {lengths}. Provide one value per row."
        )
    columns = [make_column(index_by_position(values)) for values in data.values()]
    return ColumnTable(list(lengths), columns, range(1, max(lengths.values()) + 1))


def _wrap_frame(data: Any) -> Any:
    """Return `data` as an eager narwhals DataFrame."""
    import narwhals as nw

    if _is_record_batch(data):
        data = sys.modules["pyarrow"].table(data)
    elif _is_lazy_frame(data):
        data = data.collect()
    elif nw.dependencies.is_pandas_like_dataframe(data):
        # A named index becomes a column, as it would if the frame were saved to a file.
        levels = [name for name in data.index.names if name is not None and name not in data.columns]
        data = data.reset_index(levels) if levels else data
    try:
        return nw.from_native(data, eager_only=True)
    except nw.exceptions.DuplicateError:
        names = list(map(str, getattr(data, "column_names", data.columns)))
        duplicates = dict.fromkeys(name for name in names if names.count(name) > 1)
        raise InputError(
            f"{describe_frame(data)} has several columns named {format_names(duplicates)}. Keep one."
        ) from None


def _make_series_column(series: Any) -> Column:
    import narwhals as nw

    def read_values(step: int) -> list[Any]:
        return _convert_series(series.gather_every(step))

    def get_value(row: int) -> Any:
        return _convert_series(series[row : row + 1])[0]

    dtype = series.dtype
    if dtype in (nw.Object, nw.Unknown):
        is_scalar = make_column(series.drop_nulls().head(1).to_list()).is_scalar
    else:
        is_scalar = not (dtype.is_nested() or dtype.is_temporal() or dtype == nw.Binary)
    return Column(read_values, is_scalar, None if is_scalar else get_value)


def _convert_series(series: Any) -> list[Any]:
    if series.implementation.is_pyarrow():
        return convert_arrow_array(series.to_native())
    values = series.to_list()
    if not series.null_count():
        return values
    return [
        None if is_null else value for value, is_null in zip(values, series.is_null().to_list(), strict=True)
    ]


def _make_dataset_column(dataset: Any, name: str, feature: Any) -> Column:
    """Return a dataset's column. The Arrow format leaves images encoded, so they decode as files do."""

    @cache
    def select_column() -> Any:
        return dataset.with_format("arrow", columns=[name]).select_columns([name])

    def read_rows(rows: slice | Sequence[int]) -> list[Any]:
        return convert_arrow_array(select_column()[rows].column(name))

    def read_values(step: int) -> list[Any]:
        return read_rows(slice(0, None, step)) if len(dataset) else []

    def get_value(row: int) -> Any:
        return read_rows(slice(row, row + 1))[0]

    is_scalar = is_scalar_arrow_type(dataset.data.schema.field(name).type)
    return Column(read_values, is_scalar, None if is_scalar else get_value, get_class_names(feature))
