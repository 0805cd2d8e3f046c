"""BatchNorm statistics in frozen and trainable groups."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import flaxtune as ft

INPUTS = np.random.default_rng(0).normal(3, 2, size=(16, 2)).astype(np.float32)
LABELS = ft.by_depth(["layers/*"])


class CustomBatchNorm(nnx.BatchNorm):
    pass


class LinenModel(nn.Module):
    @nn.compact
    def __call__(self, x, trainable_groups):
        for name in ("body", "head"):
            x = nn.BatchNorm(use_running_average=name not in trainable_groups, name=name)(x)
        return x


def make_model(**batch_norm_options):
    rngs = nnx.Rngs(0)
    stages = [
        nnx.Sequential(nnx.LayerNorm(2, rngs=rngs), CustomBatchNorm(2, rngs=rngs, **batch_norm_options))
        for _ in range(2)
    ]
    return nnx.Sequential(*stages)


def get_batch_norms(model):
    return [stage.layers[1] for stage in model.layers]


def test_only_trainable_stages_use_and_update_batch_statistics_in_each_phase():
    model = make_model()
    batch_norms = get_batch_norms(model)
    for frozen_index, trainable_index in [(0, 1), (1, 0), (0, 1)]:
        model.eval()
        eval_outputs = model.layers[frozen_index](INPUTS)
        previous_means = [np.array(layer.mean[...]) for layer in batch_norms]
        model.train()
        ft.freeze_stats(model, LABELS, {f"layers/{trainable_index}": 0.0})
        model(INPUTS)
        np.testing.assert_array_equal(model.layers[frozen_index](INPUTS), eval_outputs)
        np.testing.assert_array_equal(batch_norms[frozen_index].mean[...], previous_means[frozen_index])
        assert (batch_norms[trainable_index].mean[...] != previous_means[trainable_index]).all()


def test_mode_depends_on_the_layer_parameters_and_not_on_sibling_layers():
    model = make_model()
    labels = ft.by_path({"trainable": ["layers/0/layers/0", "layers/1/layers/1/bias"]}, default="frozen")
    ft.freeze_stats(model, labels, ["trainable"])
    assert [layer.use_running_average for layer in get_batch_norms(model)] == [True, False]


def test_layer_without_parameters_inherits_the_mode_of_the_enclosing_module():
    model = make_model(use_scale=False, use_bias=False)
    ft.freeze_stats(model, LABELS, {"layers/1": 1e-3})
    assert [layer.use_running_average for layer in get_batch_norms(model)] == [True, False]


def test_unknown_group_is_rejected():
    with pytest.raises(ft.InputError, match="no group 'head'"):
        ft.freeze_stats(make_model(), LABELS, {"head": 1e-3})


def test_linen_module_is_rejected():
    with pytest.raises(ft.InputError, match="In Linen"):
        ft.freeze_stats(nn.Dense(2), LABELS, {})


def test_linen_batch_stats_change_only_in_trainable_groups():
    labels = ft.by_depth(["body", "head"])
    learning_rates = {"head": 0.1}
    variables = LinenModel().init(jax.random.key(0), INPUTS, ())

    def compute_loss(params):
        outputs, batch_stats = LinenModel().apply(
            variables | {"params": params}, INPUTS, learning_rates, mutable="batch_stats"
        )
        return jnp.mean((outputs - 1) ** 2), batch_stats

    grad_fn = ft.value_and_grad(compute_loss, labels, learning_rates, has_aux=True)
    (_, batch_stats), grads = jax.jit(grad_fn)(variables["params"])
    tx = ft.optimizer(optax.sgd, labels, learning_rates)
    updates, _ = tx.update(grads, tx.init(grads))
    new_variables = batch_stats | {"params": optax.apply_updates(variables["params"], updates)}
    for collection in ("params", "batch_stats"):
        is_unchanged = jax.tree.map(np.array_equal, variables[collection], new_variables[collection])
        assert set(is_unchanged["body"].values()) == {True}
        assert set(is_unchanged["head"].values()) == {False}
