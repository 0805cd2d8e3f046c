"""Frozen statistics stay fixed, whatever a module does with its mode flag."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import flaxtune as ft
from flaxtune.execution.staged_model import StagedModel, split_module
from flaxtune.training.frozen_stats import restore_frozen_stats
from flaxtune.training.modes import create_training_module
from tests.helpers.toy_runs import record_step_weights, to_leaf_bytes

INPUTS = np.random.default_rng(0).normal(3, size=(24, 4)).astype(np.float32)


class LinenClassifier(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(use_running_average=not train, name="first")(x)
        x = nn.BatchNorm(name="second")(x, not train)
        return nn.Dense(3, name="head")(x)


class BridgedModel(nnx.Module):
    def __init__(self):
        self.net = nnx.bridge.ToNNX(LinenClassifier(), rngs=nnx.Rngs(0)).lazy_init(INPUTS, train=False)
        self.deterministic = False

    def __call__(self, x):
        return self.net(x, train=not self.deterministic, mutable=["batch_stats"])


class FlaggedModel(nnx.Module):
    def __init__(self, always_train=False):
        self.first = nnx.BatchNorm(4, rngs=nnx.Rngs(0))
        self.second = nnx.BatchNorm(4, rngs=nnx.Rngs(0))
        self.head = nnx.Linear(4, 3, rngs=nnx.Rngs(0))
        self.deterministic = False
        self.always_train = always_train

    def __call__(self, x):
        flag = self.deterministic and not self.always_train
        return self.head(self.second(self.first(x, use_running_average=flag), flag))


class Counter(nnx.Module):
    def __init__(self):
        self.scale = nnx.Param(jnp.ones(4))
        self.count = nnx.Variable(jnp.zeros(()))

    def __call__(self, x):
        self.count[...] += 1
        return x * self.scale


def run_training_pass(model, labels, groups, batch_norm="auto"):
    """Return the outputs and the statistics after one forward pass in training mode."""
    staged_model = StagedModel(model, labels, sample_inputs=INPUTS)
    module = create_training_module(staged_model, groups, batch_norm)
    module = nnx.merge(*jax.tree.map(jnp.asarray, nnx.split(module)))
    outputs = module(INPUTS)
    new_stats = split_module(module)[1].stats
    return outputs, restore_frozen_stats(
        staged_model, groups, batch_norm, staged_model.initial_weights.stats, new_stats
    )


@pytest.mark.parametrize(("make_model", "prefix"), [(BridgedModel, "net/"), (FlaggedModel, "")])
@pytest.mark.parametrize("batch_norm", ["auto", "fixed", "adapt"])
def test_only_trainable_layers_use_and_update_batch_statistics(make_model, prefix, batch_norm):
    model = make_model()
    labels = ft.infer_labels(model, INPUTS)
    outputs, stats = run_training_pass(model, labels, [f"{prefix}second", f"{prefix}head"], batch_norm)
    stats = stats["net"] if prefix else stats
    assert stats["first"]["mean"].any() == (batch_norm == "adapt")
    assert stats["second"]["mean"].any() == (batch_norm != "fixed")
    features = INPUTS if batch_norm == "fixed" else (INPUTS - INPUTS.mean(0)) / INPUTS.std(0)
    params = nnx.state(model.net if prefix else model, nnx.Param)
    np.testing.assert_allclose(outputs, features @ params["head"]["kernel"][...], atol=1e-3)


def test_a_layer_that_ignores_evaluation_mode_computes_the_same_in_both_modes():
    model = FlaggedModel(always_train=True)
    outputs, stats = run_training_pass(model, ft.infer_labels(model, INPUTS), ["head"])
    assert to_leaf_bytes(stats) == to_leaf_bytes(split_module(model)[1].stats)
    np.testing.assert_allclose(outputs, model(INPUTS), atol=1e-5)


def test_custom_variables_follow_the_group_of_their_layer():
    model = nnx.Sequential(Counter(), Counter())
    _, stats = run_training_pass(model, ft.by_depth(["layers/*"]), ["layers/1"])
    assert jax.tree.leaves(stats) == [0, 1]


def test_fixed_puts_a_custom_norm_in_evaluation_mode():
    class Center(nnx.Module):
        def __init__(self):
            self.mean = nnx.BatchStat(jnp.ones(4))
            self.deterministic = False

        def __call__(self, x):
            return x - (self.mean[...] if self.deterministic else x.mean(0))

    model = nnx.Sequential(Center(), Counter())
    outputs, stats = run_training_pass(model, ft.by_depth(["layers/*"]), ["layers/1"], "fixed")
    np.testing.assert_array_equal(outputs, INPUTS - 1)
    assert stats["layers"][1]["count"] == 1


def test_the_frozen_slices_of_a_stacked_variable_stay_fixed():
    class ScannedModel(nnx.Module):
        def __init__(self):
            self.blocks = nnx.vmap(lambda _: Counter())(jnp.arange(3))

        def __call__(self, x):
            return nnx.scan(lambda x, block: block(x), out_axes=nnx.Carry)(x, self.blocks)

    _, stats = run_training_pass(ScannedModel(), ft.by_depth([ft.stacked("blocks")]), ["blocks/2"])
    np.testing.assert_array_equal(stats["blocks"]["count"], [0, 0, 1])


@pytest.mark.slow
@pytest.mark.parametrize("make_model", [BridgedModel, lambda: FlaggedModel(always_train=True)])
def test_a_linear_probe_leaves_the_statistics_bit_identical(tmp_path, make_model):
    data = INPUTS, np.arange(24) % 3
    settings = {"schedule": "linear_probe", "epochs": 1, "accumulate": 2, "optimizer": optax.sgd}
    with record_step_weights() as weights:
        ft.fine_tune(data, make_model(), tmp_path, quiet=True, **settings)
    initial = split_module(make_model())[1]
    assert to_leaf_bytes(weights[-1].stats) == to_leaf_bytes(initial.stats)
    assert to_leaf_bytes(weights[-1].params) != to_leaf_bytes(initial.params)
