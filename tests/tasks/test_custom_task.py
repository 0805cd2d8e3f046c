"""A task and an input type that are defined outside the package train, predict and export."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
from flax import nnx
from scipy.special import expit, softmax

import flaxtune as ft
from flaxtune.tasks.calibration import Calibration
from flaxtune.tasks.classification import Classification
from flaxtune.tasks.multilabel import Multilabel
from flaxtune.tasks.registry import TASKS

ALPHABET = "abcdef"
WORDS = ["".join(letters) for letters in np.random.default_rng(0).choice(list(ALPHABET), (100, 12))]
COUNTS = [word.count("a") for word in WORDS]
SCHEDULE = {"preset": "full", "lr": 0.05, "epochs": 20}


@dataclasses.dataclass(frozen=True)
class Letters(ft.Inputs):
    """Encodes a word as the frequency of each letter."""

    name = "letters"

    def decode(self, word):
        return np.array([word.count(letter) / 4 for letter in ALPHABET], np.float32)


@dataclasses.dataclass(frozen=True)
class LogCounting(ft.Task):
    """Poisson regression with only the required hooks, so its predictions are log counts."""

    name = "log_counting"
    outputs: tuple[str, ...] = ("count",)

    def losses(self, outputs, targets):
        return jnp.exp(outputs[:, 0]) - targets * outputs[:, 0]


@dataclasses.dataclass(frozen=True)
class Counting(LogCounting):
    """Poisson regression whose predictions are counts."""

    name = "counting"

    def activation(self, outputs):
        return jnp.exp(outputs)


FEATURES = np.stack([Letters().decode(word) for word in WORDS])


def create_model():
    return nnx.Sequential(nnx.Linear(len(ALPHABET), 1, rngs=nnx.Rngs(0)))


def train_counter(output_directory, examples, **settings):
    data = (examples, COUNTS)
    return ft.fine_tune(data, create_model(), output_directory, schedule=SCHEDULE, quiet=True, **settings)


def predict_values(run, examples):
    return [row.value for row in run.predict(examples)]


def run_onnx_export(run, output_directory):
    """Export `run`, and return the graph's only output column for `FEATURES`."""
    assert run.export(output_directory) == "onnx"
    (input_name,) = json.loads((output_directory / "config.json").read_text())["inputs"]
    session = onnxruntime.InferenceSession(str(output_directory / "model.onnx"))
    (outputs,) = session.run(None, {input_name: FEATURES})
    return outputs[:, 0]


@pytest.fixture(scope="module", params=[LogCounting(), Counting()], ids=["default activation", "exp"])
def task(request):
    return request.param


@pytest.fixture(scope="module")
def run(task, tmp_path_factory):
    """A run of the custom task on the custom inputs, loaded from its directory."""
    directory = tmp_path_factory.mktemp("run")
    train_counter(directory, WORDS, task=task, inputs=Letters())
    return ft.load(directory, create_model(), task=task, inputs=Letters())


@pytest.mark.slow
def test_custom_task_learns(run):
    assert np.corrcoef(predict_values(run, WORDS), COUNTS)[0, 1] > 0.8


@pytest.mark.slow
def test_predict_gives_a_row_for_each_output(run):
    expected = [
        (str(index), "count", value) for index, (value,) in enumerate(run.outputs(WORDS[:3]).tolist())
    ]
    rows = run.predict(WORDS[:3])
    assert rows == expected
    assert rows[0]._fields == LogCounting.prediction_columns == ("path", "target", "value")


@pytest.mark.slow
def test_predict_applies_the_activation_once(run, task):
    log_counts = np.asarray(run.model(FEATURES))[:, 0]
    expected = np.exp(log_counts) if isinstance(task, Counting) else log_counts
    np.testing.assert_allclose(predict_values(run, WORDS), expected, rtol=1e-5, atol=1e-6)


@pytest.mark.slow
def test_onnx_export_matches_predict(run, tmp_path):
    np.testing.assert_allclose(
        run_onnx_export(run, tmp_path), predict_values(run, WORDS), rtol=1e-4, atol=1e-5
    )


@pytest.mark.slow
def test_registered_task_is_selected_by_name_and_loads_without_its_class(tmp_path, monkeypatch):
    monkeypatch.setitem(TASKS, Counting.name, Counting)
    train_counter(tmp_path / "run", FEATURES, task="counting")
    run = ft.load(tmp_path / "run", create_model())
    values = predict_values(run, FEATURES)
    assert run.summary["task"] == "counting"
    assert np.abs(np.subtract(values, COUNTS)).mean() < 0.7
    np.testing.assert_allclose(run_onnx_export(run, tmp_path / "export"), values, rtol=1e-4)


def test_task_without_output_names_has_no_prediction_rows():
    with pytest.raises(ft.InputError, match=r"no rows to predict.*run\.outputs"):
        ft.Task().iterate_prediction_rows("0", np.zeros(2), Calibration(), 1)


@pytest.mark.parametrize(
    ("task_type", "reference"),
    [(Classification, lambda logits: softmax(logits, axis=1)), (Multilabel, expit)],
)
def test_built_in_activation_runs_in_float64_and_under_jit(task_type, reference):
    built_in_task = task_type(tuple("abc"))
    logits = np.array([[0.1, -2.0, 3.0], [200.0, -200.0, 0.0]])
    expected = reference(logits)
    np.testing.assert_allclose(built_in_task.compute_predictions(logits, Calibration()), expected, rtol=1e-12)
    np.testing.assert_allclose(jax.jit(built_in_task.activation)(logits), expected, atol=1e-6)
