"""The transformations that are chained with the optimizer, and whose state persists across phases."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import flaxtune as ft

LABELS = ft.by_depth([ft.stacked("blocks"), "head"])
RNG = np.random.default_rng(0)
PARAMS = {"blocks": RNG.normal(size=(3, 4)).astype(np.float32), "head": RNG.normal(size=4).astype(np.float32)}
# The last block is frozen in the second phase, so its pretrained weights must outlive its optimizer state.
PHASE_LEARNING_RATES = [{"blocks/2": 0.1, "head": 0.1}, {"head": 0.1}, {"blocks/2": 0.1, "head": 0.1}]


def compute_loss(params):
    return jnp.sum(jnp.sin(params["blocks"] * params["head"]))


def train_per_phase(wrap_optimizer, loss_fn=compute_loss):
    """Return the parameters after each step, and the final state."""
    params = PARAMS
    state = None
    trajectory = []
    for learning_rates in PHASE_LEARNING_RATES:
        tx = wrap_optimizer(ft.optimizer(optax.sgd, LABELS, learning_rates))
        state = ft.carry_state(state, tx.init(params))

        @jax.jit
        def train_step(params, state, tx=tx):
            updates, state = tx.update(jax.grad(loss_fn)(params), state, params)
            return optax.apply_updates(params, updates), state

        for _ in range(2):
            params, state = train_step(params, state)
            trajectory.append(params)
    return trajectory, state


def init_l2_sp_chain(groups):
    tx = optax.chain(ft.l2_sp(0.1, LABELS, groups), ft.optimizer(optax.sgd, LABELS, PHASE_LEARNING_RATES[0]))
    return tx.init(PARAMS)


@pytest.fixture(scope="module")
def l2_sp_result():
    return train_per_phase(lambda tx: optax.chain(ft.l2_sp(0.7, LABELS, ["blocks/2"]), tx))


@pytest.fixture(scope="module")
def average_result():
    """The parameters after each step, the averaged parameters, and the state of `weight_average`."""
    average = ft.weight_average(0.8, LABELS, ["blocks/1", "blocks/2", "head"])
    trajectory, state = train_per_phase(lambda tx: optax.chain(tx, average))
    return trajectory, average.read(state, trajectory[-1]), state[1]


def test_l2_sp_matches_an_explicit_penalty_on_the_distance_from_the_pretrained_weights(l2_sp_result):
    def compute_penalized_loss(params):
        return compute_loss(params) + 0.7 / 2 * jnp.sum((params["blocks"] - PARAMS["blocks"]) ** 2)

    actual, _ = l2_sp_result
    expected, _ = train_per_phase(lambda tx: tx, compute_penalized_loss)
    np.testing.assert_allclose(actual[-1]["blocks"], expected[-1]["blocks"], atol=1e-6)
    np.testing.assert_allclose(actual[-1]["head"], expected[-1]["head"], atol=1e-6)


def test_l2_sp_stores_only_the_regularized_groups(l2_sp_result):
    _, state = l2_sp_result
    assert [leaf.shape for leaf in jax.tree.leaves(state[0])] == [(1, 4)]


def test_weight_average_matches_optax_ema(average_result):
    trajectory, actual, _ = average_result
    ema = optax.ema(0.8)
    ema_state = ema.init(PARAMS)
    for params in trajectory:
        expected, ema_state = ema.update(params, ema_state)
    np.testing.assert_allclose(actual["blocks"], expected["blocks"], atol=1e-6)
    np.testing.assert_allclose(actual["head"], expected["head"], atol=1e-6)


def test_weight_average_is_exact_for_frozen_groups(average_result):
    _, averaged_params, _ = average_result
    np.testing.assert_array_equal(averaged_params["blocks"][:2], PARAMS["blocks"][:2])


def test_weight_average_stores_only_the_averaged_groups(average_result):
    _, _, state = average_result
    assert [leaf.shape for leaf in jax.tree.leaves(state)] == [(), (2, 4), (4,)]


def test_chain_works_in_nnx_optimizer_with_type_filters_and_bfloat16():
    model = nnx.Dict(a=nnx.LoRAParam(jnp.ones(1, jnp.bfloat16)), w=nnx.Param(jnp.ones(1, jnp.bfloat16)))
    labels = ft.by_path({"adapters": nnx.LoRAParam}, default="base")
    learning_rates = {"adapters": 0.5}
    average = ft.weight_average(0.5, labels, learning_rates)
    tx = optax.chain(
        ft.l2_sp(1.0, labels, learning_rates), ft.optimizer(optax.sgd, labels, learning_rates), average
    )
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    for _ in range(2):
        optimizer.update(model, jax.tree.map(jnp.ones_like, nnx.state(model)))
    assert model.a[0] == 0.25  # 1 - 0.5 * 1, then 0.5 - 0.5 * (1 - 0.5)
    nnx.update(model, average.read(optimizer.opt_state, nnx.state(model)))
    assert model.a[0] == jnp.bfloat16((0.5 * 0.5 + 0.25) / 1.5)
    assert model.w[0] == 1


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda: ft.l2_sp(-1, LABELS, ["head"]), "strength"),
        (lambda: ft.weight_average(1, LABELS, ["head"]), "decay"),
        (lambda: ft.weight_average(0.9, LABELS, None), "groups must be"),
        (lambda: ft.l2_sp(1, LABELS, ["haed"]).init(PARAMS), "no group 'haed'"),
        (lambda: ft.l2_sp(1, LABELS, ["head"]).update(PARAMS, None), "requires params"),
        (
            lambda: ft.weight_average(0.9, LABELS, ["head"]).read(init_l2_sp_chain(["head"]), PARAMS),
            "must contain exactly one",
        ),
        (
            lambda: ft.carry_state(init_l2_sp_chain(["head"]), init_l2_sp_chain(["head", "blocks/0"])),
            "same groups",
        ),
        (
            lambda: ft.carry_state(init_l2_sp_chain(["blocks/1"]), init_l2_sp_chain(["blocks/0"])),
            "same groups",
        ),
    ],
)
def test_invalid_arguments_are_rejected(invalid_call, message):
    with pytest.raises(ft.InputError, match=message):
        invalid_call()
