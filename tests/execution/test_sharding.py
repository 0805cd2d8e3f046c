"""Sharded weights and optimizer state."""

import re

import jax
import numpy as np
import pytest

import flaxtune as ft
from flaxtune.execution.devices import ShardingPolicy
from flaxtune.execution.stage_runner import StageRunner
from flaxtune.training.train_step import TrainStep
from tests.helpers.tiny_models import write_tiny_vit
from tests.helpers.toy_runs import (
    PHASES,
    StagedToyModel,
    assert_close,
    load_last_weights,
    make_toy_data,
    train_toy_model,
)

SETTINGS = {"schedule": PHASES[1:], "weight_average": 0.5, "l2_sp": 0.1}


def get_shard_fraction(array):
    return array.addressable_shards[0].data.size / array.size


def interrupt_after_third_epoch(record):
    if record["epoch"] == 3:
        raise KeyboardInterrupt


@pytest.fixture(scope="module")
def replicated_weights(tmp_path_factory):
    return load_last_weights(train_toy_model(tmp_path_factory.mktemp("replicated"), **SETTINGS).folder)


@pytest.mark.slow
def test_a_sharded_run_resumes_with_replicated_weights(tmp_path, monkeypatch, replicated_weights):
    shard_fractions = set()
    take_step = TrainStep.__call__

    def record_shard_fractions(self, state, *args):
        leaves = jax.tree.leaves((state.weights, state.optimizer))
        shard_fractions.update(get_shard_fraction(leaf) for leaf in leaves if leaf.ndim == 2)
        return take_step(self, state, *args)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(TrainStep, "__call__", record_shard_fractions)
        train_toy_model(tmp_path, shard_weights=True, on_epoch=interrupt_after_third_epoch, **SETTINGS)
    assert shard_fractions == {1 / jax.device_count()}
    train_toy_model(tmp_path, **SETTINGS)
    assert_close(load_last_weights(tmp_path), replicated_weights, 1e-3)


@pytest.mark.slow
def test_a_replicated_run_resumes_with_sharded_weights(tmp_path, replicated_weights):
    with pytest.raises(KeyboardInterrupt):
        train_toy_model(tmp_path, on_epoch=interrupt_after_third_epoch, **SETTINGS)
    train_toy_model(tmp_path, shard_weights=True, **SETTINGS)
    assert_close(load_last_weights(tmp_path), replicated_weights, 1e-3)


@pytest.mark.slow
def test_a_sharded_step_exchanges_no_activations(simulated_gpu, trace_step, photos, tmp_path):
    step = trace_step(photos, write_tiny_vit(tmp_path, width=64), batch_size=28, shard_weights=True)
    exchanged_shapes = re.findall(r"= (.*) all-(?:gather|to-all|reduce)\(", step.compile().as_text())
    batch_axis_pattern = r"\[(\d+,)*(7|28),"  # the size of the batch, or of one device's shard
    assert exchanged_shapes
    assert not re.search(batch_axis_pattern, " ".join(exchanged_shapes))


def test_a_depthwise_kernel_is_replicated():
    kernels = [np.ones((7, 7, 1, 64)), np.ones((3, 3, 8, 64))]
    depthwise_sharding, dense_sharding = ShardingPolicy(is_sharded=True).get_shardings(kernels)
    assert depthwise_sharding.is_fully_replicated
    assert dense_sharding.shard_shape((3, 3, 8, 64)) == (3, 3, 8, 64 // jax.device_count())


@pytest.mark.slow
def test_a_sharded_run_predicts_with_sharded_weights(tmp_path, monkeypatch):
    shard_fractions = []
    run_model = StageRunner.run_model

    def record_shard_fraction(self, state, batch):
        shard_fractions.append(get_shard_fraction(state.weights.params["middle"]["linear"]["kernel"]))
        return run_model(self, state, batch)

    images, _ = make_toy_data()["test"]
    run = train_toy_model(tmp_path, schedule=PHASES[1:2], shard_weights=True)
    monkeypatch.setattr(StageRunner, "run_model", record_shard_fraction)
    expected = jax.nn.softmax(run.calibration.apply(run.model(images / 255)))
    assert_close(ft.load(tmp_path, StagedToyModel()).probabilities(images), expected)
    assert shard_fractions == [1 / jax.device_count()]
