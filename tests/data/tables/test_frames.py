"""In-memory tables give the same examples as the equivalent file."""

import datasets
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from flaxtune.data.batch_ops import index_by_example
from flaxtune.data.settings import CellReading
from flaxtune.data.sources import open_source
from flaxtune.data.sources.prediction_inputs import iterate_images
from flaxtune.data.sources.prediction_texts import iterate_named_texts
from flaxtune.errors import InputError
from tests.helpers.sources import TEXT_READING, encode_png, list_image_rows, list_text_rows

COLUMNS = {
    "text": ["one", "two", "three", "four"],
    "label": [1, 0, 0, 7],
    "group": ["a", None, "a", "b"],
    "is_valid": [False, True, False, False],
}
EXPECTED_ROWS = [
    ("one", "1", "train", "a"),
    ("two", "0", "val", None),
    ("three", "0", "train", "a"),
    ("four", "7", "train", "b"),
]
FRAME_FACTORIES = {
    "dict": dict,
    "dict of arrays": lambda columns: {
        name: pd.Series(values).to_numpy() for name, values in columns.items()
    },
    "dict of series": lambda columns: dict(rotate_index(pd.DataFrame(columns)).items()),
    "pandas": lambda columns: rotate_index(pd.DataFrame(columns)),
    "pandas nullable": lambda columns: pd.DataFrame(columns).convert_dtypes(),
    "pandas arrow": lambda columns: pa.table(columns).to_pandas(types_mapper=pd.ArrowDtype),
    "pandas object": lambda columns: pd.DataFrame(columns, dtype=object),
    "pandas named index": lambda columns: pd.DataFrame(columns).set_index(next(iter(columns))),
    "polars": pl.DataFrame,
    "polars lazy": pl.LazyFrame,
    "arrow": pa.table,
    "arrow batch": pa.record_batch,
    "dataset": datasets.Dataset.from_dict,
}
parametrize_frames = pytest.mark.parametrize("make_frame", FRAME_FACTORIES.values(), ids=FRAME_FACTORIES)


def rotate_index(frame):
    """Return `frame` with index labels that differ from the row positions."""
    return frame.set_axis(np.roll(np.arange(len(frame)), 1))


def list_labels(data):
    return [label for _, label, *_ in list_text_rows(data)]


def test_csv_file_gives_the_expected_rows(tmp_path):
    pd.DataFrame(COLUMNS).to_csv(tmp_path / "table.csv", index=False)
    assert list_text_rows(tmp_path / "table.csv") == EXPECTED_ROWS


@parametrize_frames
def test_frame_gives_the_same_rows_as_the_csv_file(make_frame):
    assert list_text_rows(make_frame(COLUMNS)) == EXPECTED_ROWS


@parametrize_frames
def test_prediction_reads_the_text_column(make_frame):
    assert [text for _, text in iterate_named_texts(make_frame(COLUMNS), "text")] == COLUMNS["text"]


@parametrize_frames
def test_paths_are_relative_to_the_working_directory(make_frame, write_images, monkeypatch):
    monkeypatch.chdir(write_images("a.png", "b.png"))
    frame = make_frame({"filename": ["b.png", "a.png"], "class": ["dog", "cat"]})
    assert list_image_rows(frame) == [("b.png", "dog", None), ("a.png", "cat", None)]
    assert list(iterate_images(frame, None)) == ["b.png", "a.png"]


@parametrize_frames
def test_target_cells_keep_their_types(make_frame):
    targets = {"topics": [["x"], []], "score": [0.5, None], "flag": [True, None], "count": [3, 4]}
    reading = CellReading(text_column="text", target_columns=tuple(targets))
    source = open_source(make_frame({"text": ["a", "b"]} | targets), reading)
    actual = [example.raw_target for example in source.examples]
    # repr distinguishes 3 from 3.0, and True from 1.
    assert repr(actual) == repr([(["x"], 0.5, True, 3), ([], None, None, 4)])


@parametrize_frames
def test_missing_label_is_rejected_with_its_line_number(make_frame):
    with pytest.raises(InputError, match="line 2: 'label' is empty"):
        open_source(make_frame({"text": ["a", "b"], "label": [1, None]}), TEXT_READING)


@parametrize_frames
def test_empty_row_is_skipped(make_frame):
    assert list_text_rows(make_frame({"text": [None, "b"], "label": [None, 1]})) == [("b", "1", None, None)]


@parametrize_frames
def test_embedded_images_are_fetched_by_position(make_frame):
    images = [encode_png(pixel_value) for pixel_value in (10, 20, 30)]
    labels = ["a", "b", "a"]
    frame = make_frame({"label": labels, "image": [{"bytes": image, "path": "x"} for image in images]})
    examples = open_source(frame).examples
    assert [example.read_content() for example in examples] == images
    assert [example.label for example in examples] == labels
    assert list(iterate_images(frame, None)) == images


@pytest.mark.parametrize("make_frame", [dict, pd.DataFrame])
@pytest.mark.parametrize("make_image", [np.asarray, Image.fromarray])
def test_image_column_may_hold_arrays_or_pillow_images(make_frame, make_image):
    images = [make_image(np.full((4, 4, 3), pixel_value, np.uint8)) for pixel_value in (10, 20)]
    source = open_source(make_frame({"image": images, "label": ["a", "b"]}))
    assert [np.asarray(example.read_content()).mean() for example in source.examples] == [10, 20]


@pytest.mark.parametrize(
    "frame",
    [
        pd.DataFrame(COLUMNS).astype("category"),
        pl.DataFrame(COLUMNS).cast({"text": pl.Categorical, "group": pl.Categorical}),
        pa.table({name: pa.array(values).dictionary_encode() for name, values in COLUMNS.items()}),
    ],
    ids=["pandas", "polars", "arrow"],
)
def test_categorical_columns_give_their_values(frame):
    assert list_text_rows(frame) == EXPECTED_ROWS


@pytest.mark.parametrize(
    "make_series",
    [
        lambda values: pd.Series(values, index=[2, 0, 1]),
        lambda values: pd.Series(values, index=[7, 7, 9], dtype="category"),
        lambda values: pd.Series(values).convert_dtypes(),
        pl.Series,
        pa.array,
        lambda values: pa.chunked_array([values]),
        lambda values: datasets.Dataset.from_dict({"x": values})["x"],
    ],
)
def test_pair_of_series_is_matched_by_position(make_series):
    texts = make_series(["a", "b", "c"])
    labels = make_series([5, 6, 7])
    expected = [("a", "5", None, None), ("b", "6", None, None), ("c", "7", None, None)]
    assert list_text_rows((texts, labels)) == expected
    assert list_text_rows((index_by_example(texts), index_by_example(labels))) == expected
    assert [text for _, text in iterate_named_texts(texts, "text")] == ["a", "b", "c"]


def test_dict_of_columns_may_have_a_column_named_train():
    assert list_labels({"text": ["a", "b"], "train": [1, 0], "bus": [0, 1]}) == ["train", "bus"]


def test_dict_of_frames_is_a_dict_of_splits():
    splits = {"train": {"text": ["a"], "label": ["x"]}, "dev": pd.DataFrame({"text": ["b"], "label": ["y"]})}
    assert list_text_rows(splits) == [("a", "x", "train", None), ("b", "y", "val", None)]


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        ({"text": ["a", "b"], "label": [1]}, "different lengths"),
        (pd.DataFrame([["a", 1, 2]], columns=["text", "label", "label"]), "several columns named 'label'"),
        (pd.DataFrame({"text": [], "label": []}), "no rows"),
    ],
)
def test_malformed_frame_is_rejected(frame, message):
    with pytest.raises(InputError, match=message):
        open_source(frame, TEXT_READING)


def test_prediction_rejects_a_frame_without_the_text_column():
    with pytest.raises(InputError, match="no column 'text'"):
        list(iterate_named_texts(pd.DataFrame([["a", 1]]), "text"))


def test_unused_columns_are_not_converted(tmp_path):
    invalid_times = pa.array([2**62] * 2, pa.timestamp("s"))  # past the year 9999
    nested_column = pa.StructArray.from_arrays([invalid_times], ["time"])
    table = pa.table({"text": ["a", "b"], "x": [1, 0], "y": [0, 1], "nested": nested_column})
    with pytest.raises(OverflowError):
        table.to_pylist()
    file = tmp_path / "table.parquet"
    pq.write_table(table.set_column(3, "nested", [invalid_times.view(pa.timestamp("ms"))]), file)
    assert list_labels(table) == ["x", "y"]
    assert list_labels(file) == ["x", "y"]


@settings(max_examples=15, derandomize=True, deadline=None)
@given(
    st.one_of(
        st.lists(st.none() | cell_strategy, min_size=1, max_size=4)
        for cell_strategy in (
            st.booleans(),
            st.integers(-(2**40), 2**40),
            st.floats(allow_nan=False),
            st.text("ab,[", min_size=1),
            st.lists(st.integers(0, 3), max_size=3),
        )
    )
)
def test_every_library_gives_the_same_cells(cells):
    columns = {"text": [f"t{index}" for index in range(len(cells))], "label": cells}
    for make_frame in (dict, pd.DataFrame, pl.DataFrame, pa.table):
        examples = open_source(make_frame(columns), CellReading(text_column="text")).examples
        assert [example.raw_target[0] for example in examples] == cells
