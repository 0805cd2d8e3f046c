"""Run directories that a released version wrote must open, predict and resume as they did in that version.

make_stored_runs.py wrote the fixtures: format3/ with flaxtune 0.4.5, and format4/ with 0.5.0. If a test here
fails, fix the code, and never regenerate the fixtures. The tests use only the public API, on a copy.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import flaxtune as ft
from tests.helpers.toy_runs import read_file_contents
from tests.storage.recording import (
    ABSTAIN_ACCURACY,
    get_history,
    get_inputs,
    get_predictions,
    get_result,
)

pytestmark = pytest.mark.slow

STORAGE_DIRECTORY = Path(__file__).parent
# Both are relative and absolute tolerances. Training accumulates the rounding differences between CPUs.
PREDICTION_TOLERANCE = 1e-4
TRAINING_TOLERANCE = 1e-3
EXPECTED = {
    file.parent.relative_to(STORAGE_DIRECTORY).as_posix(): json.loads(file.read_bytes())
    for file in sorted(STORAGE_DIRECTORY.glob("format*/*/expected.json"))
}


def parametrize_runs(key, excluded_name=None):
    """Parametrize the `expected` fixture with each stored run whose expected.json has `key`."""
    names = [name for name, expected in EXPECTED.items() if key in expected]
    names = [name for name in names if Path(name).name != excluded_name]
    assert names, f"No expected.json has the key {key!r}"
    return pytest.mark.parametrize("expected", names, indirect=True)


@pytest.fixture
def expected(request, tmp_path, monkeypatch):
    """Copy a stored run and its inputs to the working directory, and return its expected.json."""
    source = STORAGE_DIRECTORY / request.param
    values = EXPECTED[request.param]
    model_directory = Path(values["arguments"]["model"]).parent.name
    for name in {"data", model_directory, source.name}:
        shutil.copytree(source.parent / name, tmp_path / name)
    for archive in source.glob("*.tar.xz"):
        shutil.unpack_archive(archive, tmp_path / source.name)
    monkeypatch.chdir(tmp_path)
    return values | {"run_directory": Path(source.name, "run")}


def assert_matches(actual, expected, tolerance, path="value"):
    """Compare JSON values recursively. `actual` may have additional keys, which a later version may add."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            if key == "interval" and tolerance:  # recomputed, by methods that have changed since 0.4.5
                continue
            assert key in actual, f"{path} has no key {key!r}"
            assert_matches(actual[key], value, tolerance, f"{path}.{key}")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), f"{path} has length {len(actual)}, expected {len(expected)}"
        for index, value in enumerate(expected):
            assert_matches(actual[index], value, tolerance, f"{path}[{index}]")
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, rel=tolerance, abs=tolerance), path
    else:
        assert actual == expected, path


def fail_on_training(record):
    pytest.fail(f"A finished run trained again: {record}")


@parametrize_runs("evaluation")
def test_a_finished_run_opens_predicts_and_evaluates(expected):
    directory = expected["run_directory"]
    files_before = read_file_contents(directory)
    shutil.rmtree(expected["arguments"]["model"])  # a run directory is self-contained
    run = ft.load(directory)
    assert_matches(run.summary, json.loads(files_before[directory / "summary.json"]), 0)
    assert "<iframe" in run._repr_html_()  # the report, as a notebook displays it
    assert_matches(get_result(run, expected["inputs_file"]), expected["result"], PREDICTION_TOLERANCE)
    scores = {key: value for key, value in expected["evaluation"].items() if key != "notes"}
    assert_matches(run.evaluate(expected["arguments"]["data"]), scores, PREDICTION_TOLERANCE)
    if "abstaining" in expected:
        rows = run.predict(get_inputs(expected["inputs_file"]), abstain=ABSTAIN_ACCURACY)
        assert_matches(rows, expected["abstaining"], PREDICTION_TOLERANCE)
    assert read_file_contents(directory) == files_before


# The starting weights of vit_lora are computed, and their digest in run.json differs between CPUs.
@parametrize_runs("evaluation", excluded_name="vit_lora")
def test_repeating_the_call_of_a_finished_run_trains_and_writes_nothing(expected):
    directory = expected["run_directory"]
    files_before = read_file_contents(directory)
    ft.fine_tune(**expected["arguments"], out=directory, on_epoch=fail_on_training, quiet=True)
    assert read_file_contents(directory) == files_before


@pytest.mark.parametrize("expected", ["format3/bert_normalized", "format3/vit_lora"], indirect=True)
def test_a_finished_run_exports(expected):
    run = ft.load(expected["run_directory"])
    export_format = run.export("export")
    config = json.loads(Path("export/config.json").read_bytes())
    assert config["label_names"] == expected["result"]["predictions"]["classes"]
    model, card = ft.load_pretrained("export")
    model.eval()
    rng = np.random.default_rng(0)
    if export_format == "timm":
        batch = rng.standard_normal((2, *card.size, 3), np.float32)
        np.testing.assert_allclose(model(batch), run.model(batch), atol=PREDICTION_TOLERANCE)
    else:  # load_pretrained discards the head of a text model
        assert card.max_tokens == expected["arguments"]["max_tokens"]


@parametrize_runs("stopped")
def test_a_stopped_run_predicts_and_resumes_to_the_uninterrupted_result(expected):
    stopped = ft.load(expected["run_directory"])
    inputs_file = expected["inputs_file"]
    actual = {"history": get_history(stopped), "predictions": get_predictions(stopped, inputs_file)}
    assert_matches(actual, expected["stopped"], PREDICTION_TOLERANCE)
    steps = []
    run = ft.fine_tune(**expected["arguments"], out=stopped.folder, on_step=steps.append, quiet=True)
    # The loss of each step depends on the batch order, the augmentation and the dropout mask.
    assert_matches(steps, expected["remaining_steps"], TRAINING_TOLERANCE)
    assert_matches(get_result(run, inputs_file), expected["result"], TRAINING_TOLERANCE)


@parametrize_runs("extended")
def test_a_finished_run_is_extended_by_an_epoch(expected):
    records = []
    arguments = expected["extended"]["arguments"]
    run = ft.fine_tune(**arguments, out=expected["run_directory"], on_epoch=records.append, quiet=True)
    assert [record["epoch"] for record in records] == [arguments["epochs"]]
    result = get_result(run, expected["inputs_file"])
    assert_matches(result, expected["extended"]["result"], TRAINING_TOLERANCE)


@parametrize_runs("warm_start")
def test_a_warm_start_from_a_stored_run_adds_a_class(expected):
    files_before = read_file_contents(expected["run_directory"])
    run = ft.fine_tune(**expected["warm_start"]["arguments"], out="new_run", quiet=True)
    assert set(run.classes) > set(expected["result"]["predictions"]["classes"])
    result = get_result(run, expected["inputs_file"])
    # A new run may train differently from 0.4.5, but it must start from the same model and splits.
    expected_start = expected["warm_start"]["result"]["history"][0]
    assert_matches(result["history"][0], expected_start, TRAINING_TOLERANCE)
    assert read_file_contents(expected["run_directory"]) == files_before


@parametrize_runs("rows")
def test_a_comparison_reopens_without_training(expected):
    directory = expected["run_directory"]
    comparison = ft.compare(**expected["arguments"], out=directory, on_epoch=fail_on_training, quiet=True)
    assert_matches(comparison.rows, expected["rows"], 0)
    for run_directory, result in expected["runs"].items():
        actual = get_result(ft.load(run_directory), expected["inputs_file"])
        assert_matches(actual, result, PREDICTION_TOLERANCE, run_directory)
