"""Each entry point gives the same result for an in-memory table as for that table on disk."""

import datasets
import numpy as np
import pandas as pd
import polars as pl
import pytest

import flaxtune as ft
from tests.helpers.tiny_models import WORDS, write_tiny_bert

pytestmark = pytest.mark.slow

SETTINGS = {"schedule": "quick", "quiet": True}


def test_frames_datasets_and_parquet_files_of_images_equal_a_csv_file(photos, small_resnet, tmp_path):
    files = sorted(file for file in photos.rglob("*") if file.is_file())
    frame = pd.DataFrame({"image": list(map(str, files)), "label": [file.parent.name for file in files]})
    frame["split"] = [file.parent.parent.name for file in files]
    frame = frame.sample(frac=1, random_state=0)
    frame.to_csv(table := tmp_path / "labels.csv", index=False)
    embedded = datasets.Dataset.from_pandas(frame).cast_column("image", datasets.Image())
    embedded.class_encode_column("label").to_parquet(parquet := tmp_path / "embedded.parquet")
    sources = [frame, embedded, parquet]
    assert {ft.load_data(data, 16).fingerprint for data in sources} == {ft.load_data(table, 16).fingerprint}

    run = ft.fine_tune(frame, small_resnet, tmp_path / "run", **SETTINGS)
    expected = run.probabilities(list(frame["image"]))
    for data in (*sources, table, frame["image"]):
        np.testing.assert_array_equal(run.probabilities(data), expected)
    assert [row.path for row in run.predict(frame)] == list(frame["image"])
    assert run.evaluate(embedded)["accuracy"] == run.evaluate(table)["accuracy"]


def test_a_dataset_dict_of_texts_trains_and_predicts(tmp_path):
    rng = np.random.default_rng(0)
    labels = [WORDS[index % 3] for index in range(90)]
    texts = [" ".join([label] * 3 + [*rng.choice(WORDS[3:], 4)]) for label in labels]
    data = datasets.Dataset.from_dict({"text": texts, "label": labels}).class_encode_column("label")
    splits = datasets.DatasetDict(train=data.select(range(60)), test=data.select(range(60, 90)))
    run = ft.fine_tune(splits, write_tiny_bert(tmp_path / "bert"), tmp_path / "run", **SETTINGS)
    assert run.classes == tuple(sorted(WORDS[:3]))
    columns = {"id": list(range(90)), "text": texts}
    for table in (columns, pl.DataFrame(columns), splits):
        assert [row.path for row in run.predict(table)] == texts
    with pytest.raises(ft.InputError, match="neither a table"):
        run.predict(__file__)
