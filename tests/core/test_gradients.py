"""`value_and_grad`, which differentiates only the trainable groups."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import flaxtune as ft

LABELS = ft.by_depth(["*"])
RNG = np.random.default_rng(0)
PARAMS = list(RNG.normal(size=(6, 32, 32)).astype(np.float32) / 6)
INPUTS = RNG.normal(size=(64, 32)).astype(np.float32)


def compute_loss(params, x, *, scale=1.0):
    for kernel in params:
        x = jnp.tanh(x @ kernel)
    return scale * jnp.mean(x**2), {"outputs": x}


def measure_step_costs(frozen_count):
    """Return a step's FLOPs, temporary bytes and state size, with the first `frozen_count` layers frozen."""
    learning_rates = {str(index): 1e-3 for index in range(frozen_count, len(PARAMS))}
    tx = ft.optimizer(optax.adamw, LABELS, learning_rates)
    grad_fn = ft.value_and_grad(compute_loss, LABELS, learning_rates, has_aux=True)

    def train_step(params, state, x):
        updates, state = tx.update(grad_fn(params, x)[1], state, params)
        return optax.apply_updates(params, updates), state

    state = jax.eval_shape(tx.init, PARAMS)
    compiled = jax.jit(train_step, donate_argnums=(0, 1)).lower(PARAMS, state, INPUTS).compile()
    state_size = sum(leaf.size for leaf in jax.tree.leaves(state))
    temporary_bytes = compiled.memory_analysis().temp_size_in_bytes
    return np.array([compiled.cost_analysis()["flops"], temporary_bytes, state_size])


def test_trainable_gradients_match_jax_and_frozen_gradients_are_zero():
    reference_grad_fn = jax.value_and_grad(compute_loss, has_aux=True)
    expected_value, expected_grads = jax.jit(reference_grad_fn)(PARAMS, INPUTS, scale=3.0)
    grad_fn = ft.value_and_grad(compute_loss, LABELS, {"1": 0.0, "4": 0.1}, has_aux=True)
    value, grads = jax.jit(grad_fn)(PARAMS, INPUTS, scale=3.0)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), value, expected_value)
    for index, grad in enumerate(grads):
        np.testing.assert_allclose(grad, expected_grads[index] * (index in (1, 4)), atol=1e-7)


def test_frozen_leaf_may_be_an_integer():
    grad_fn = ft.value_and_grad(lambda params: params["w"][params["index"]], LABELS, {"w": 0.1})
    _, grads = grad_fn({"w": jnp.ones(2), "index": jnp.array(1)})
    np.testing.assert_array_equal(grads["w"], [0, 1])


def test_unknown_group_is_rejected():
    with pytest.raises(ft.InputError, match="no group '6'"):
        ft.value_and_grad(compute_loss, LABELS, {"6": 0.1})(PARAMS, INPUTS)


def test_freezing_reduces_flops_temporary_memory_and_state_size():
    for previous_costs, costs in itertools.pairwise(map(measure_step_costs, (0, 3, 5))):
        assert (costs < 0.85 * previous_costs).all()
