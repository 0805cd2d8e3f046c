"""Losses over a whole batch, and losses averaged per token, against reference Optax and NumPy."""

import contextlib
import subprocess
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import flaxtune as ft
from flaxtune.tasks.losses import PerBatch, WeightedMean, apply_in_batches
from flaxtune.training.train_step import TrainStep
from tests.helpers.toy_runs import (
    ROOT,
    assert_close,
    drop_timings,
    get_subprocess_environment,
    load_last_weights,
    to_leaf_bytes,
    train_toy_model,
)

BATCH_SIZE = 8
LEARNING_RATE = 0.1


class Encoder(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.body = nnx.Linear(6, 8, rngs=rngs)
        self.head = nnx.Linear(8, 4, rngs=rngs)

    def __call__(self, inputs):
        return self.head(nnx.tanh(self.body(inputs)))


def make_split(count, seed):
    rng = np.random.default_rng(seed)
    inputs = rng.normal(size=(count, 6)).astype(np.float32)
    return inputs, {"values": inputs[:, :4], "mask": np.arange(4) < rng.integers(5, size=(count, 1))}


def make_data(train_count=21):
    return {"train": make_split(train_count, 0), "val": make_split(7, 1), "test": make_split(19, 2)}


def compute_info_nce(outputs, targets):
    logits = outputs @ targets["values"].T
    return optax.softmax_cross_entropy_with_integer_labels(logits, jnp.arange(len(logits))).mean()


def compute_token_loss(outputs, targets):
    return WeightedMean((outputs - targets["values"]) ** 2, targets["mask"])


def compute_masked_mean(outputs, targets):
    return ((outputs - targets["values"]) ** 2).mean(where=targets["mask"])


def train_encoder(output_directory, loss, train_count=21, **settings):
    schedule = [{"rates": {"body": LEARNING_RATE, "head": LEARNING_RATE}, "epochs": 2}]
    defaults = {"batch_size": BATCH_SIZE, "schedule": schedule, "optimizer": optax.sgd, "clip_norm": None}
    return ft.fine_tune(
        make_data(train_count), Encoder(), output_directory, loss=loss, quiet=True, **defaults | settings
    )


@contextlib.contextmanager
def record_batches():
    """Yield a list that receives the inputs and targets of each step, without the padding."""
    take_step = TrainStep.__call__
    batches = []

    def record_step(self, state, learning_rates, step_index, batch, length):
        is_real = np.asarray(batch.weights) > 0
        batches.append(jax.tree.map(lambda leaf: np.asarray(leaf)[is_real], (batch.inputs, batch.targets)))
        return take_step(self, state, learning_rates, step_index, batch, length)

    with mock.patch.object(TrainStep, "__call__", record_step):
        yield batches


def train_reference(loss, batches):
    """Return the parameters after SGD on `batches`, and the loss and targets of each step."""
    assert [len(inputs) for inputs, _ in batches] == [8, 8, 5] * 2
    graphdef, params = nnx.split(Encoder())
    compute_gradients = jax.jit(
        jax.value_and_grad(lambda params, x, y: loss(nnx.merge(graphdef, params)(x), y))
    )
    steps = []
    for inputs, targets in batches:
        value, gradients = compute_gradients(params, inputs, targets)
        params = optax.tree.add_scale(params, -LEARNING_RATE, gradients)
        steps.append((float(value), targets))
    return params, steps


@pytest.fixture(scope="module")
def recorded_run(tmp_path_factory):
    with record_batches() as batches:
        return train_encoder(tmp_path_factory.mktemp("run"), PerBatch(compute_info_nce)), batches


@pytest.fixture(scope="module")
def info_nce_run(recorded_run):
    return recorded_run[0]


@pytest.mark.slow
def test_padding_is_not_used_as_negatives(recorded_run):
    info_nce_run, batches = recorded_run
    expected_params, steps = train_reference(compute_info_nce, batches)
    assert_close(load_last_weights(info_nce_run.folder, Encoder()).params, expected_params, 1e-5)
    expected_loss = np.average([value for value, _ in steps[:3]], weights=[8, 8, 5])
    assert info_nce_run.history[0]["train_loss"] == pytest.approx(expected_loss, rel=1e-5)


@pytest.mark.slow
def test_validation_metrics_use_whole_batches(info_nce_run):
    inputs, targets = make_data()["val"]
    expected_loss = float(compute_info_nce(info_nce_run.outputs(inputs), targets))
    assert info_nce_run.summary["val"]["loss"] == pytest.approx(expected_loss, rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("count", "expected_sizes"), [(1, [1]), (16, [8] * 16), (17, [8] * 8 + [9] * 9)])
def test_evaluation_batches_have_no_padding_and_no_single_example(count, expected_sizes):
    rows = np.arange(count, dtype=np.float32)
    sizes = apply_in_batches(lambda outputs, _: len(outputs), rows, rows, BATCH_SIZE)
    assert sorted(sizes.values.tolist()) == expected_sizes
    means = apply_in_batches(lambda outputs, _: outputs, rows, rows, BATCH_SIZE)
    assert np.average(means.values, weights=means.weights) == pytest.approx(rows.mean())


@pytest.mark.slow
def test_a_last_batch_of_one_example_is_skipped(tmp_path):
    run = train_encoder(
        tmp_path, PerBatch(lambda outputs, _: (outputs.var(0, ddof=1) - 1) ** 2), train_count=9
    )
    assert 0 < run.history[1]["train_loss"] < run.history[0]["train_loss"]


@pytest.mark.slow
def test_resume_is_exact(info_nce_run, tmp_path):
    def interrupt_run(step):
        if step["step"] == 5:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train_encoder(tmp_path, PerBatch(compute_info_nce), on_step=interrupt_run, save_minutes=1e-9)
    resumed = train_encoder(tmp_path, PerBatch(compute_info_nce))
    assert drop_timings(resumed.history) == drop_timings(info_nce_run.history)
    assert to_leaf_bytes(load_last_weights(tmp_path, Encoder())) == to_leaf_bytes(
        load_last_weights(info_nce_run.folder, Encoder())
    )


@pytest.mark.slow
def test_negatives_span_all_devices(info_nce_run, tmp_path):
    script = f"from {__name__} import *; train_encoder({str(tmp_path)!r}, PerBatch(compute_info_nce))"
    subprocess.run(
        [sys.executable, "-c", script], env=get_subprocess_environment(devices=3), cwd=ROOT, check=True
    )
    assert_close(
        load_last_weights(tmp_path, Encoder()), load_last_weights(info_nce_run.folder, Encoder()), 1e-5
    )
    assert_close(ft.load(tmp_path).summary["test"]["loss"], info_nce_run.summary["test"]["loss"], 1e-5)


def test_accumulation_is_rejected(tmp_path):
    with pytest.raises(ft.InputError, match="Set accumulate=1"):
        train_encoder(tmp_path, PerBatch(compute_info_nce), accumulate=2)


@pytest.mark.slow
def test_the_per_example_form_is_rejected(info_nce_run, tmp_path):
    with pytest.raises(ft.InputError, match="PerBatch"):
        train_encoder(tmp_path, compute_info_nce)
    with pytest.raises(ft.InputError, match="PerBatch"):
        ft.load(info_nce_run.folder, Encoder(), loss=compute_info_nce).evaluate(make_data()["test"])


@pytest.mark.slow
def test_evaluate_uses_whole_batches(info_nce_run):
    inputs, targets = make_data()["test"]
    metrics = {"whole_split": PerBatch(compute_info_nce, eval_batch_size=100)}
    run = ft.load(info_nce_run.folder, Encoder(), loss=PerBatch(compute_info_nce), metrics=metrics)
    scores = run.evaluate((inputs, targets))
    assert scores["loss"] == pytest.approx(run.summary["test"]["loss"], rel=1e-5)
    assert scores["whole_split"] == pytest.approx(
        float(compute_info_nce(run.outputs(inputs), targets)), rel=1e-5
    )


@pytest.mark.slow
def test_a_head_is_fitted_with_a_batch_loss_as_with_its_per_example_form(tmp_path):
    loss = optax.softmax_cross_entropy_with_integer_labels
    schedule = [{"rates": {"head": 0}, "solve": True}]
    train_toy_model(tmp_path / "batch", loss=PerBatch(loss), schedule=schedule)
    train_toy_model(tmp_path / "example", loss=loss, schedule=schedule)
    assert_close(load_last_weights(tmp_path / "batch"), load_last_weights(tmp_path / "example"), 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_token_loss_is_the_mean_over_tokens(tmp_path, accumulate):
    with record_batches() as batches:
        run = train_encoder(
            tmp_path, compute_token_loss, accumulate=accumulate, metrics={"error": compute_token_loss}
        )
    expected_params, steps = train_reference(compute_masked_mean, batches)
    assert_close(load_last_weights(tmp_path, Encoder()).params, expected_params, 1e-5)
    token_counts = [targets["mask"].sum() for _, targets in steps[:3]]
    expected_loss = np.average([value for value, _ in steps[:3]], weights=token_counts)
    assert run.history[0]["train_loss"] == pytest.approx(expected_loss, rel=1e-5)
    inputs, targets = make_data()["test"]
    expected_score = pytest.approx(float(compute_masked_mean(run.outputs(inputs), targets)), rel=1e-5)
    assert run.summary["test"]["loss"] == run.summary["test"]["error"] == expected_score
    assert run.evaluate((inputs, targets))["loss"] == expected_score
