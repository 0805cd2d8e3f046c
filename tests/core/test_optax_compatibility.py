"""Optax optimizers whose state contains the learning rate, or more than moments."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import flaxtune as ft

PARAMS = {"blocks": jnp.array([[1.0, 2.0], [3.0, 4.0]]), "head": jnp.array([5.0, 6.0])}
UNIT_GRADS = jax.tree.map(jnp.ones_like, PARAMS)
LABELS = ft.by_depth([ft.stacked("blocks"), "head"])


def make_learning_rates(learning_rate):
    return {"blocks/1": learning_rate, "head": learning_rate}


PHASES = [
    ft.Phase(make_learning_rates(lambda step: 1.0 + step), steps=2),
    ft.Phase(make_learning_rates(0.25), steps=2),
]


def create_sgd(step_size, multiplier=1.0):
    return optax.scale(-step_size * multiplier)


def create_injected_sgd(learning_rate):
    """Return SGD that injects twice the learning rate under a non-standard name."""
    return optax.inject_hyperparams(create_sgd)(step_size=2 * learning_rate)


def record_step_sizes(tx, state, step_count):
    update = jax.jit(tx.update)
    step_sizes = []
    for _ in range(step_count):
        updates, state = update(UNIT_GRADS, state, PARAMS)
        assert updates["blocks"][1, 0] == updates["head"][0]
        step_sizes.append(-float(updates["head"][0]))
    return step_sizes, state


def set_hyperparams(state, **values):
    def replace_leaf(path, leaf):
        name = getattr(path[-1], "key", None)
        return jnp.full_like(leaf, values[name]) if name in values else leaf

    return jax.tree.map_with_path(replace_leaf, state)


@pytest.mark.slow
def test_scheduled_updates_a_learning_rate_injected_under_any_name():
    tx = ft.scheduled(create_injected_sgd, LABELS, ft.Schedule(PHASES))
    assert record_step_sizes(tx, tx.init(PARAMS), 4)[0] == [2, 4, 0.5, 0.5]


@pytest.mark.slow
def test_rebuilt_optimizer_updates_a_learning_rate_injected_under_any_name():
    state = None
    step_sizes = []
    for phase in PHASES:
        tx = ft.optimizer(create_injected_sgd, LABELS, phase.rates)
        phase_step_sizes, state = record_step_sizes(tx, ft.carry_state(state, tx.init(PARAMS)), 2)
        step_sizes += phase_step_sizes
    assert step_sizes == [2, 4, 0.5, 0.5]
    tx = ft.optimizer(create_injected_sgd, LABELS, make_learning_rates(3.0))
    assert record_step_sizes(tx, state, 1)[0] == [6]


def test_overridden_hyperparams_persist_until_the_scheduled_learning_rate_changes():
    phases = [ft.Phase(make_learning_rates(0.1), steps=2), ft.Phase(make_learning_rates(0.25), steps=1)]
    tx = ft.scheduled(create_injected_sgd, LABELS, ft.Schedule(phases))
    state = set_hyperparams(tx.init(PARAMS), step_size=7, multiplier=3)
    assert record_step_sizes(tx, state, 3)[0] == [21, 21, 1.5]


def test_overridden_hyperparams_persist_under_a_constant_learning_rate():
    tx = ft.optimizer(create_injected_sgd, LABELS, make_learning_rates(0.1))
    assert record_step_sizes(tx, set_hyperparams(tx.init(PARAMS), step_size=7), 3)[0] == [7, 7, 7]


@pytest.mark.slow
def test_schedule_free_eval_params_matches_optax_for_each_group():
    def compute_eval_params(tx, eval_params_fn):
        params = PARAMS
        state = tx.init(params)
        update = jax.jit(tx.update)
        for _ in range(3):
            updates, state = update(params, state, params)
            params = optax.apply_updates(params, updates)
        return eval_params_fn(state, params)

    factory = optax.contrib.schedule_free_sgd
    expected = compute_eval_params(factory(0.1), optax.contrib.schedule_free_eval_params)
    learning_rates = make_learning_rates(0.1)
    schedule = ft.Schedule([ft.Phase(learning_rates, steps=5), ft.Phase({"blocks/0": 0.1}, steps=1)])
    for tx in (ft.optimizer(factory, LABELS, learning_rates), ft.scheduled(factory, LABELS, schedule)):
        actual = compute_eval_params(tx, ft.schedule_free_eval_params)
        np.testing.assert_allclose(actual["head"], expected["head"], rtol=1e-6)
        np.testing.assert_allclose(actual["blocks"][1], expected["blocks"][1], rtol=1e-6)
        np.testing.assert_array_equal(actual["blocks"][0], PARAMS["blocks"][0])


def test_optax_schedule_free_eval_params_raises_an_error_that_names_the_replacement():
    tx = ft.scheduled(optax.contrib.schedule_free_sgd, LABELS, ft.Schedule(PHASES))
    with pytest.raises(ft.InputError, match=r"Use flaxtune\.schedule_free_eval_params"):
        optax.contrib.schedule_free_eval_params(tx.init(PARAMS), PARAMS)


def test_schedule_free_eval_params_rejects_other_optimizers():
    state = ft.optimizer(optax.sgd, LABELS, make_learning_rates(0.1)).init(PARAMS)
    with pytest.raises(ft.InputError, match="No group"):
        ft.schedule_free_eval_params(state, PARAMS)


@pytest.mark.parametrize(
    ("factory", "message"),
    [
        (optax.lbfgs, "linesearch=None"),
        (lambda lr: optax.chain(optax.sgd(lr), optax.scale_by_backtracking_linesearch(3)), "line search"),
        (lambda lr: optax.lookahead(optax.sgd(lr), 2, 0.5), "outer transformation"),
        (optax.contrib.sophia, "sophia"),
        (lambda lr: optax.contrib.dpsgd(lr, 1.0, 1.0, key=0), "dpsgd"),
    ],
)
def test_optimizers_that_need_all_parameters_are_rejected(factory, message):
    with pytest.raises(ft.InputError, match=message):
        jax.eval_shape(ft.optimizer(factory, LABELS, {"head": 0.1}).init, PARAMS)


@pytest.mark.slow
def test_lbfgs_without_a_line_search_matches_optax():
    tx = ft.optimizer(functools.partial(optax.lbfgs, linesearch=None), LABELS, {"head": 0.1})
    reference_tx = optax.lbfgs(0.1, linesearch=None)
    head = PARAMS["head"]
    actual = jax.jit(lambda: tx.update(PARAMS, tx.init(PARAMS), PARAMS)[0]["head"])()
    expected = jax.jit(lambda: reference_tx.update(head, reference_tx.init(head), head)[0])()
    np.testing.assert_allclose(actual, expected)


@pytest.mark.slow
def test_lookahead_works_as_the_outer_transformation():
    tx = optax.lookahead(ft.optimizer(optax.sgd, LABELS, make_learning_rates(0.5)), 2, 0.5)
    params = optax.LookaheadParams.init_synced(PARAMS)
    updates, _ = tx.update(UNIT_GRADS, tx.init(params), params)
    assert updates.fast["blocks"][:, 0].tolist() == [0, -0.5]


@pytest.mark.slow
def test_differentially_private_aggregation_works_before_the_optimizer():
    aggregation = optax.contrib.differentially_private_aggregate(100.0, 0.0, key=0)
    tx = optax.chain(aggregation, ft.optimizer(optax.sgd, LABELS, make_learning_rates(0.5)))
    per_example_grads = jax.tree.map(lambda leaf: jnp.stack([leaf, 3 * leaf]), UNIT_GRADS)
    updates, _ = jax.jit(tx.update)(per_example_grads, tx.init(PARAMS), PARAMS)
    assert updates["blocks"][:, 0].tolist() == [0, -1]
