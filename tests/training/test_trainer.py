"""The training loop: its results, its records, and when it stops."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import flaxtune as ft
from flaxtune.data.batch_order import get_epoch_order
from flaxtune.execution.staged_model import split_module
from tests.helpers.toy_runs import (
    StagedToyModel,
    assert_close,
    load_last_weights,
    make_toy_data,
    to_leaf_bytes,
    train_toy_model,
)

ONE_EPOCH_PHASE = {"rates": {"middle": 0.01, "head": 0.01}, "epochs": 1}


@pytest.mark.slow
def test_training_equals_a_reference_optax_loop(tmp_path, build_toy_run):
    phases = [{"rates": {"head": 0.02}, "epochs": 1}, {"rates": {"head": 0.01, "middle": 0.003}, "epochs": 2}]
    settings = {"schedule": phases, "augment": {"flip": False}, "clip_norm": 0.5, "weight_decay": 0.1}
    run = train_toy_model(tmp_path, class_weights={"0": 3.0}, **settings)

    dataset = build_toy_run().data.dataset
    train_indices = dataset.splits["train"]
    class_weights = np.array([3.0, 1, 1])
    class_weights /= class_weights[dataset.labels[train_indices]].mean()

    @nnx.jit
    @nnx.value_and_grad
    def compute_loss_and_grads(model, images, labels, weights):
        targets = 0.9 * jax.nn.one_hot(labels, 3) + 0.1 / 3
        return -jnp.sum(weights[:, None] * targets * jax.nn.log_softmax(model(images))) / 8

    def get_decay_mask(params):
        return jax.tree.map(lambda leaf: leaf.ndim > 1, params)

    model = StagedToyModel()
    optimizer_states = {}
    expected_losses = []
    for epoch, learning_rates in enumerate([phases[0]["rates"], phases[1]["rates"], phases[1]["rates"]]):
        model.eval()
        if "middle" in learning_rates:
            model.middle.train()
        order = train_indices[get_epoch_order(43, 8, 0, epoch)].ravel()
        loss_sum = 0
        for start in range(0, 48, 8):
            indices = order[start : start + 8]
            mask = np.arange(start, start + 8) < 43
            images = dataset.get_batch(indices) / np.float32(255)
            labels = dataset.labels[indices]
            loss, grads = compute_loss_and_grads(model, images, labels, class_weights[labels] * mask)
            loss_sum += 8 * loss
            grads, _ = optax.clip_by_global_norm(0.5).update(
                {name: grads[name] for name in learning_rates}, None
            )
            for name, learning_rate in learning_rates.items():
                params = nnx.state(getattr(model, name), nnx.Param)
                optimizer = optax.adamw(learning_rate, 0.7, 0.95, weight_decay=0.1, mask=get_decay_mask)
                state = optimizer_states.get(name) or optimizer.init(params)
                updates, optimizer_states[name] = optimizer.update(grads[name], state, params)
                nnx.update(getattr(model, name), optax.apply_updates(params, updates))
        expected_losses.append(loss_sum / 43)
    assert_close(load_last_weights(tmp_path), split_module(model)[1])
    assert_close([record["train_loss"] for record in run.history], expected_losses)


@pytest.mark.slow
def test_every_example_counts_once_in_the_epoch_metrics(tmp_path):
    schedule = [{"rates": {"head": 0}, "epochs": 1}]
    run = train_toy_model(tmp_path, schedule=schedule, label_smoothing=0, augment={"flip": False})
    (record,) = run.history
    model = StagedToyModel()
    model.eval()
    for split in ("train", "val"):
        images, labels = make_toy_data()[split]
        logits = model(images / 255)
        expected_loss = optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()
        assert record[f"{split}_loss"] == pytest.approx(float(expected_loss), rel=1e-5)
        assert record[f"{split}_accuracy"] == pytest.approx(float(np.mean(logits.argmax(1) == labels)))


@pytest.mark.slow
@pytest.mark.parametrize("metric", ["macro_f1", "loss"])
def test_a_plateau_ends_a_phase(tmp_path, metric):
    constant_phase = {"rates": {"head": 0}, "epochs": 9, "until": {"metric": metric, "patience": 2}}
    run = train_toy_model(tmp_path, schedule=[constant_phase, ONE_EPOCH_PHASE])
    assert [record["phase"] for record in run.history] == [0, 0, 0, 1]


def test_a_decreasing_loss_is_no_plateau(tmp_path):
    phase = {"rates": {"head": 0.01}, "epochs": 3, "until": {"metric": "loss", "patience": 1}}
    assert len(train_toy_model(tmp_path, schedule=[phase]).history) == 3


@pytest.mark.slow
@pytest.mark.parametrize("learning_rate", [1e5, 1e38])
def test_divergence_stops_the_run_and_keeps_the_last_checkpoint(tmp_path, learning_rate):
    with pytest.raises(ft.InputError, match=r"diverged at step \d+: .* head 1e\+"):
        train_toy_model(tmp_path, schedule=[ONE_EPOCH_PHASE, {"rates": {"head": learning_rate}, "epochs": 1}])
    last_weights = load_last_weights(tmp_path)
    assert all(np.abs(leaf).max() < 10 for leaf in jax.tree.leaves(last_weights))
    _, loaded_weights, _ = split_module(ft.load(tmp_path, StagedToyModel()).model)
    assert to_leaf_bytes(loaded_weights) == to_leaf_bytes(last_weights)


def test_updates_below_float32_resolution_give_a_warning(tmp_path, capsys):
    phases = [{"rates": {"first": 1e-10, "middle": 1e-5, "head": 1e-3}, "epochs": 1}]
    train_toy_model(tmp_path, schedule=phases, quiet=False)
    assert "Updates in first are below" in capsys.readouterr().err
    assert "Updates in first are below" in train_toy_model(tmp_path, schedule=phases, run=ft.plan)
