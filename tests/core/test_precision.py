"""Trainable half-precision leaves, and frozen integer and fp8 leaves."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import flaxtune as ft

LABELS = ft.by_depth(["body", "head"])
INITIAL_WEIGHTS = np.random.default_rng(0).normal(size=(2, 64)).astype(jnp.bfloat16).astype(np.float32)
GRADS = np.random.default_rng(1).normal(1, size=(200, 2, 64)).astype(jnp.bfloat16).astype(np.float32)
UNTRAINABLE_DTYPES = [jnp.int8, jnp.int4, jnp.float8_e4m3fn]


def train_weights(tx, dtype, pass_params=True):
    def train_step(carry, grad):
        params, state = carry
        updates, state = tx.update({"w": grad}, state, params if pass_params else None)
        return (optax.apply_updates(params, updates), state), None

    params = {"w": jnp.asarray(INITIAL_WEIGHTS, dtype)}
    (params, _), _ = jax.lax.scan(train_step, (params, tx.init(params)), GRADS.astype(dtype))
    return params["w"]


def make_quantized_params(dtype):
    return {"body": jnp.array([1, 3], dtype), "head": jnp.ones(2)}


def compute_loss(params):
    return params["body"].astype(jnp.float32) @ params["head"]


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "pattern"), [(jnp.bfloat16, ft.stacked("w")), (jnp.float16, "w")])
@pytest.mark.parametrize("pass_params", [True, False])
def test_small_updates_accumulate_as_in_float32(dtype, pattern, pass_params):
    labels = ft.by_depth([pattern])
    learning_rates = dict.fromkeys(labels.groups({"w": INITIAL_WEIGHTS}), 1e-4)
    expected = train_weights(optax.adam(1e-4), jnp.float32)
    actual = train_weights(ft.optimizer(optax.adam, labels, learning_rates), dtype, pass_params)
    assert actual.dtype == dtype
    assert np.abs(expected - INITIAL_WEIGHTS).min() > 0.01
    np.testing.assert_allclose(actual.astype(np.float32), expected, rtol=jnp.finfo(dtype).eps / 2, atol=1e-5)


def test_freezing_a_group_leaves_it_bitwise_unchanged():
    labels = ft.by_depth([ft.stacked("w")])

    def train_phases(*phases):
        return np.asarray(train_weights(ft.scheduled(optax.adam, labels, ft.Schedule(phases)), jnp.bfloat16))

    first_phase = ft.Phase({"w/0": 1e-4}, steps=100)
    frozen_result = train_phases(first_phase, ft.Phase({"w/1": 1e-4}, steps=1))
    zero_learning_rate_result = train_phases(first_phase, ft.Phase({"w/0": 0.0, "w/1": 1e-4}, steps=1))
    assert frozen_result.tobytes() == zero_learning_rate_result.tobytes()
    assert (frozen_result != INITIAL_WEIGHTS).mean(axis=1).min() > 0.5


def test_only_trainable_half_precision_leaves_have_master_weights():
    half_leaf = jnp.ones(100, jnp.bfloat16)
    params = {"body": half_leaf, "head": {"half": half_leaf, "full": jnp.ones(100)}}
    state = ft.optimizer(optax.adam, LABELS, {"head": 0.1}).init(params)
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(state) if leaf.size == 100) == 100 * (12 + 8)


def test_externally_modified_weights_override_the_master_weights():
    params = {"body": 0.0, "head": jnp.ones(2, jnp.bfloat16)}
    tx = ft.optimizer(optax.sgd, LABELS, {"head": 1.0})
    updates, _ = tx.update(params, tx.init(params), params | {"head": jnp.full(2, 8, jnp.bfloat16)})
    assert updates["head"].tolist() == [-1, -1]


def test_carry_state_preserves_master_weights_between_nnx_optimizers():
    model = nnx.Dict(body=nnx.Param(jnp.ones(1)), head=nnx.Param(jnp.ones(1, jnp.bfloat16)))
    state = None
    for _ in range(4):
        optimizer = nnx.Optimizer(model, ft.optimizer(optax.sgd, LABELS, {"head": 2**-10}), wrt=nnx.Param)
        optimizer.opt_state = ft.carry_state(state, optimizer.opt_state)
        optimizer.update(model, jax.tree.map(jnp.ones_like, nnx.state(model)))
        state = optimizer.opt_state
    assert model.head[0] == 1 - 2**-8


def test_apply_if_finite_works_in_bfloat16():
    params = {"body": jnp.ones(2, jnp.bfloat16), "head": jnp.ones(2, jnp.bfloat16)}
    schedule = ft.Schedule([ft.Phase({"body": 0.5, "head": 0.5}, steps=2)])
    tx = ft.scheduled(lambda lr: optax.apply_if_finite(optax.sgd(lr), 3), LABELS, schedule)
    updates, _ = jax.jit(tx.update)(params | {"body": params["body"] * jnp.nan}, tx.init(params), params)
    assert updates["body"].tolist() == [0, 0]
    assert updates["head"].tolist() == [-0.5, -0.5]


def test_state_without_master_weights_is_rejected():
    params = {"body": jnp.ones(2), "head": jnp.ones(2)}
    half_params = optax.tree.cast(params, jnp.bfloat16)
    tx = ft.optimizer(optax.sgd, LABELS, {"head": 0.1})
    with pytest.raises(ft.InputError, match="Reinitialize"):
        tx.update(half_params, tx.init(params), half_params)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", UNTRAINABLE_DTYPES)
def test_frozen_integer_and_fp8_leaves_are_unchanged(dtype):
    schedule = ft.Schedule([ft.Phase({"head": 0.0}, steps=1), ft.Phase({"head": 0.5}, steps=1)])
    phase_tx = ft.optimizer(optax.sgd, LABELS, {"head": 0.5})
    scheduled_tx = ft.scheduled(optax.sgd, LABELS, schedule)
    head_grad_fn = ft.value_and_grad(compute_loss, LABELS, ["head"])
    full_grad_fn = jax.value_and_grad(compute_loss, allow_int=True)
    cases = [(phase_tx, head_grad_fn, 1), (phase_tx, full_grad_fn, 1), (scheduled_tx, full_grad_fn, 2)]
    for tx, grad_fn, step_count in cases:

        @jax.jit
        def train_step(params, state, tx=tx, grad_fn=grad_fn):
            updates, state = tx.update(grad_fn(params)[1], state, params)
            return optax.apply_updates(params, updates), state

        params = make_quantized_params(dtype)
        state = tx.init(params)
        for _ in range(step_count):
            params, state = train_step(params, state)
        assert params["body"].dtype == dtype
        assert params["body"].tolist() == [1, 3]
        assert params["head"].tolist() == [0.5, -0.5]


@pytest.mark.parametrize("dtype", UNTRAINABLE_DTYPES)
def test_trainable_integer_and_fp8_leaves_are_rejected(dtype):
    params = make_quantized_params(dtype)
    with pytest.raises(ft.InputError, match=r"'body' has dtype \w+, which cannot be trained"):
        ft.optimizer(optax.sgd, LABELS, {"body": 0.5}).init(params)
    with pytest.raises(ft.InputError, match="cannot be trained"):
        ft.value_and_grad(compute_loss, LABELS, ["body"])(params)
