"""Custom modules, losses, metrics, optimizers, tasks and input kinds."""

import dataclasses
import functools
import typing

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import flaxtune as ft
from flaxtune.builder.arguments import PythonObjects
from flaxtune.config.schema import Config
from tests.helpers.toy_runs import (
    StagedToyModel,
    assert_close,
    load_last_weights,
    to_leaf_bytes,
    train_toy_model,
)

VOCABULARY_SIZE = 7
SEQUENCE_LENGTH = 6


class Embedding(nnx.Module):
    def __init__(self, rngs):
        self.table = nnx.Embed(VOCABULARY_SIZE, 16, rngs=rngs)

    def __call__(self, text):
        return {"hidden": self.table(text["tokens"]), "mask": text["mask"]}


class HiddenLayer(nnx.Module):
    def __init__(self, rngs):
        self.linear = nnx.Linear(16, 16, rngs=rngs)

    def __call__(self, state):
        return nnx.tanh(self.linear(state["hidden"])) * state["mask"][..., None]


class LanguageModel(nnx.Module):
    stages = ("embed", "hidden", "head")

    def __init__(self):
        rngs = nnx.Rngs(0)
        self.embed = Embedding(rngs)
        self.hidden = HiddenLayer(rngs)
        self.head = nnx.Linear(16, VOCABULARY_SIZE, rngs=rngs)

    def __call__(self, text):
        return self.head(self.hidden(self.embed(text)))


def make_sequences(count, seed=0):
    """Return inputs and targets in which each token's target is the next ID in the vocabulary."""
    rng = np.random.default_rng(seed)
    tokens = rng.integers(VOCABULARY_SIZE, size=(count, SEQUENCE_LENGTH))
    mask = np.arange(SEQUENCE_LENGTH) < rng.integers(3, 7, (count, 1))
    return {"tokens": tokens, "mask": mask}, {"next": (tokens + 1) % VOCABULARY_SIZE, "mask": mask}


def compute_next_token_loss(logits, targets):
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, targets["next"])
    return losses.mean(where=targets["mask"])


def compute_token_error_rate(logits, targets):
    return (logits.argmax(-1) != targets["next"]).mean(where=targets["mask"])


CUSTOM_CODE = {
    "loss": compute_next_token_loss,
    "metrics": [ft.Metric("errors", compute_token_error_rate, lower_is_better=True)],
}
SEQUENCES = {"train": make_sequences(90), "val": make_sequences(20, 1), "test": make_sequences(30, 2)}


@pytest.fixture(scope="module")
def language_run(tmp_path_factory):
    schedule = [{"rates": {"hidden": 0.03, "head": 0.03}, "epochs": 6}]
    settings = {"schedule": schedule, "select": "errors", "quiet": True}
    return ft.fine_tune(SEQUENCES, LanguageModel(), tmp_path_factory.mktemp("run"), **settings, **CUSTOM_CODE)


@pytest.mark.slow
def test_a_language_model_learns_while_its_embedding_stays_frozen(language_run):
    assert language_run.summary["test"]["errors"] == 0 < language_run.history[0]["val_errors"]
    assert to_leaf_bytes(nnx.state(language_run.model.embed)) == to_leaf_bytes(
        nnx.state(LanguageModel().embed)
    )


@pytest.mark.slow
def test_a_custom_loss_is_averaged_over_examples_in_training_and_after_loading(language_run):
    inputs, targets = SEQUENCES["test"]
    logits = language_run.model(inputs)
    losses = [
        compute_next_token_loss(logits[index], {key: values[index] for key, values in targets.items()})
        for index in range(30)
    ]
    assert language_run.summary["test"]["loss"] == pytest.approx(np.mean(losses), rel=1e-4)
    loaded = ft.load(language_run.folder, LanguageModel(), **CUSTOM_CODE)
    assert_close(loaded.outputs(inputs), np.asarray(logits))
    assert loaded.evaluate(SEQUENCES)["loss"] == pytest.approx(np.mean(losses), rel=1e-4)


@pytest.mark.slow
def test_inputs_of_another_shape_are_rejected(language_run):
    inputs, _ = SEQUENCES["test"]
    with pytest.raises(ft.InputError, match=r"tokens: int32\[3\], but .*int32\[6\] is expected"):
        language_run.outputs({key: values[:, :3] for key, values in inputs.items()})


@pytest.mark.slow
def test_evaluate_requires_the_custom_loss(language_run):
    with pytest.raises(ft.InputError, match="`loss`"):
        ft.load(language_run.folder, LanguageModel()).evaluate(SEQUENCES)


@pytest.mark.slow
def test_compare_accepts_a_custom_module_loss_and_metric(tmp_path):
    schedules = {"head": [{"rates": {"head": 1e-4}, "epochs": 1}], "default": "default"}
    grid = {"schedules": schedules, "seeds": 3, "epochs": 3, "lr": 0.1, "compare.rate_factors": [1]}
    result = ft.compare(make_sequences(80), LanguageModel(), tmp_path, quiet=True, **grid, **CUSTOM_CODE)
    assert "better" in str(result)
    assert all(row["test_errors"] is not None for row in result.rows)


@pytest.mark.slow
def test_an_optax_factory_equals_the_named_optimizer_and_is_part_of_the_run_identity(tmp_path):
    settings = {"schedule": [{"rates": {"middle": 0.01, "head": 0.01}, "epochs": 1}]}
    train_toy_model(tmp_path / "named", optimizer="lion", weight_decay=0, **settings)
    lion = functools.partial(optax.lion, b1=0.7, b2=0.95, weight_decay=0)
    train_toy_model(tmp_path / "custom", optimizer=lion, **settings)
    assert_close(load_last_weights(tmp_path / "named"), load_last_weights(tmp_path / "custom"))
    with pytest.raises(ft.InputError, match="the code of your optimizer"):
        train_toy_model(tmp_path / "custom", optimizer=functools.partial(lion, b1=0.8), **settings)


def test_an_optimizer_instance_is_rejected(tmp_path):
    with pytest.raises(ft.InputError, match=r"not optax\.adam\(1e-3\)"):
        train_toy_model(tmp_path, optimizer=optax.adam(1e-3))


def make_spectrograms():
    labels = np.arange(90) % 3
    spectrograms = np.random.default_rng(0).normal(0, 1, (90, 6, 8))
    spectrograms[np.arange(90), labels] -= 4
    return spectrograms, labels


@pytest.mark.slow
def test_arrays_reach_a_module_without_preprocessing(tmp_path):
    spectrograms, labels = make_spectrograms()
    run = ft.fine_tune((spectrograms, labels), StagedToyModel(), tmp_path, epochs=1, quiet=True)
    assert run.summary["test"]["accuracy"] > 0.8
    assert run.history[0]["solved"]
    expected = list(map(str, run.model(spectrograms).argmax(1)))
    assert [row.label for row in run.predict(spectrograms)] == expected


def test_a_training_array_with_nan_is_rejected_by_index(tmp_path):
    spectrograms, labels = make_spectrograms()
    spectrograms[7, 0, 0] = np.nan
    with pytest.raises(ft.InputError, match=r"7: .*NaN"):
        ft.fine_tune((spectrograms, labels), StagedToyModel(), tmp_path, quiet=True)


@dataclasses.dataclass(frozen=True)
class LetterCounts(ft.Inputs):
    """A word, encoded as the count of each letter."""

    name = "letters"

    def decode(self, word):
        return np.bincount([ord(letter) - ord("a") for letter in word], minlength=48).astype(np.float32)


@dataclasses.dataclass(frozen=True)
class PoissonRegression(ft.Task):
    name = "poisson"
    outputs: tuple[str, ...] = ("count",)

    def losses(self, outputs, targets):
        return jnp.exp(outputs[:, 0]) - targets * outputs[:, 0]

    def activation(self, calibrated):
        return jnp.exp(calibrated)


@pytest.mark.slow
def test_a_custom_task_and_input_kind_train_and_are_required_for_loading(tmp_path):
    rng = np.random.default_rng(0)
    words = ["".join(rng.choice(list("abcdefgh"), 12)) for _ in range(200)]
    counts = [word.count("a") for word in words]
    code = {"task": PoissonRegression(), "inputs": LetterCounts()}
    schedule = {"preset": "full", "solve": True, "lr": 0.03, "epochs": 8}
    run = ft.fine_tune((words, counts), StagedToyModel(1), tmp_path, schedule=schedule, quiet=True, **code)
    assert run.summary["task"] == "poisson"
    assert run.history[0]["solved"]
    outputs = ft.load(tmp_path, StagedToyModel(1), **code).outputs(words)
    assert np.corrcoef(outputs[:, 0], counts)[0, 1] > 0.8
    with pytest.raises(ft.InputError, match=r"has the task 'poisson'.*task=\.\.\."):
        ft.load(tmp_path, StagedToyModel(1)).outputs(np.zeros((1, 48)))


def test_every_setting_is_a_typed_keyword():
    object_names = {field.name for field in dataclasses.fields(PythonObjects)}
    expected = {*Config.model_fields, *object_names} - {"data", "model", "out"}
    assert set(typing.get_type_hints(ft.Settings)) == expected


def test_an_array_gives_the_same_batches_as_its_list_of_rows():
    inputs = ft.Inputs(form="float32[2]")
    rows = np.arange(10.0).reshape(5, 2)
    batch_pairs = zip(inputs.iterate_batches(rows, 2), inputs.iterate_batches(list(rows), 2), strict=True)
    for (names, batch), (expected_names, expected_batch) in batch_pairs:
        assert names == expected_names
        np.testing.assert_array_equal(batch, expected_batch, strict=True)


def test_a_prediction_array_with_nan_is_rejected_by_index():
    rows = np.arange(10.0).reshape(5, 2)
    rows[3, 1] = np.nan
    with pytest.raises(ft.InputError, match=r"1 example cannot be read:\s+3: .*NaN"):
        list(ft.Inputs(form="float32[2]").iterate_batches(rows, 2))
