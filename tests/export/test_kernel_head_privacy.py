"""An exported kernel head contains no training example's features."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import flaxtune as ft
from tests.helpers.text_data import make_sentences
from tests.helpers.tiny_models import write_tiny_bert
from tests.helpers.toy_runs import STORED_RUNS_DIRECTORY, assert_close

pytestmark = pytest.mark.slow


def assert_export_excludes(points, export_directory):
    """Assert that no row or column of the graph's matrices is nearly parallel to one of the unit `points`."""
    tensors = map(numpy_helper.to_array, onnx.load(export_directory / "model.onnx").graph.initializer)
    matrices = [matrix for tensor in tensors if tensor.ndim == 2 for matrix in (tensor, tensor.T)]
    stored_vectors = np.concatenate([matrix for matrix in matrices if matrix.shape[1] == points.shape[1]])
    cosines = points @ stored_vectors.T / (np.linalg.norm(stored_vectors, axis=1) + 1e-9)
    assert np.abs(cosines).max() < 0.95


def test_export_contains_no_training_example(tmp_path):
    texts, labels = make_sentences(100)
    model = write_tiny_bert(tmp_path / "model")
    run = ft.fine_tune((texts, labels), model, tmp_path / "project [2027]", schedule="quick", quiet=True)
    run.export(tmp_path / "export", "onnx")
    _, output = next(run._trained_model.iterate_outputs(texts))
    points = run.model.wide.normalizer.normalize(np.concatenate(output.pooled_features, axis=1))
    assert_export_excludes(points, tmp_path / "export")


@pytest.mark.parametrize("name", ["text_wide", "image_wide"])
def test_landmark_head_of_format_3_is_converted_only_for_the_export(name, tmp_path, monkeypatch):
    for directory_name in ("data", name):
        shutil.copytree(STORED_RUNS_DIRECTORY / "format3" / directory_name, tmp_path / directory_name)
    monkeypatch.chdir(tmp_path)
    recording = json.loads(Path(name, "expected.json").read_bytes())
    inputs = json.loads(Path(recording["inputs_file"]).read_bytes())
    run = ft.load(Path(name, "run"))

    run.export(tmp_path / "export", "onnx")

    assert_export_excludes(run.model.wide.landmarks, tmp_path / "export")
    assert_close(run.outputs(inputs), np.array(recording["result"]["predictions"]["outputs"]))
    converted_model = run._trained_model.convert_head()
    _, output = next(converted_model.iterate_outputs(inputs))
    actual = converted_model.compute_predictions(output.values)
    expected = run.probabilities(inputs)
    is_confident = expected.max(1) > 0.6  # the conversion may flip a near tie
    assert is_confident.mean() > 0.5
    assert (actual.argmax(1) == expected.argmax(1))[is_confident].all()
