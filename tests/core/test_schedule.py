"""Phases, schedules, learning rate curves and early stopping."""

import math

import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import flaxtune as ft

HEAD_ONLY = {"head": 1.0}
STEPS = np.arange(101)


def make_schedule():
    fine_tuning_phase = ft.Phase(
        {"b": 1, "a": 0.5}, epochs=2, curve=ft.curves.WarmupCosine(), until=ft.Plateau(), relative=True
    )
    return ft.Schedule([ft.Phase({"head": 0}, solve=True), fine_tuning_phase], ft.curves.SlantedTriangle())


def test_schedules_are_hashable_and_compare_by_value():
    assert len({make_schedule(), make_schedule()}) == 1


def test_repr_of_a_schedule_evaluates_to_an_equal_schedule():
    namespace = {"Schedule": ft.Schedule, "Phase": ft.Phase, "Plateau": ft.Plateau} | vars(ft.curves)
    assert eval(repr(make_schedule()), namespace) == make_schedule()


def test_phase_equality_ignores_the_order_of_groups():
    phases = {ft.Phase({"a": 1, "b": 2}, 1), ft.Phase({"b": 2, "a": 1}, 1), ft.Phase({"a": 1, "b": 3}, 1)}
    assert len(phases) == 2


def test_phase_stores_an_immutable_copy_of_the_learning_rates():
    learning_rates = dict(HEAD_ONLY)
    phase = ft.Phase(learning_rates, epochs=1)
    learning_rates["body"] = 1.0
    assert phase.rates == HEAD_ONLY
    with pytest.raises(TypeError):
        phase.rates["body"] = 1.0


@given(
    st.lists(st.tuples(st.sampled_from(["epochs", "steps"]), st.integers(1, 4)), min_size=1, max_size=5),
    st.integers(1, 5),
)
def test_phase_at_matches_an_enumeration_of_the_steps(lengths, steps_per_epoch):
    training_phases = [ft.Phase(HEAD_ONLY, **{unit: count}) for unit, count in lengths]
    schedule = ft.Schedule([ft.Phase(HEAD_ONLY, solve=True), *training_phases])
    expected = [
        phase_index
        for phase_index, (unit, count) in enumerate(lengths, 1)
        for _ in range(count * steps_per_epoch if unit == "epochs" else count)
    ]
    assert schedule.length(steps_per_epoch) == len(expected)
    actual = [schedule.phase_at(step, steps_per_epoch=steps_per_epoch) for step in range(len(expected) + 2)]
    assert actual == expected + [len(lengths)] * 2


def test_curves_multiply_and_stay_constant_past_the_last_step():
    learning_rates = {"a": 2.0, "b": optax.linear_schedule(0, 8, 8)}
    phase = ft.Phase(learning_rates, epochs=2, curve=lambda progress: 1 - progress)
    schedule = ft.Schedule([ft.Phase(HEAD_ONLY, steps=4), phase], curve=lambda progress: progress)
    clipped_steps = np.array([0, 1, 2, 3, 3, 3])
    phase_multipliers = 1 - clipped_steps / 4
    run_multipliers = (4 + clipped_steps) / 8
    with_phase_curve = phase.rate_schedules(steps_per_epoch=2)["a"]
    with_both_curves = schedule.rate_schedules(1, steps_per_epoch=2)["b"]
    np.testing.assert_allclose([with_phase_curve(step) for step in range(6)], 2 * phase_multipliers)
    expected = clipped_steps * phase_multipliers * run_multipliers
    np.testing.assert_allclose([with_both_curves(step) for step in range(6)], expected)


def test_warmup_cosine_matches_optax():
    expected = optax.warmup_cosine_decay_schedule(0.1, 1, 20, 100, end_value=0.05)(STEPS)
    np.testing.assert_allclose(ft.curves.WarmupCosine(0.2, end=0.05)(STEPS / 100), expected, atol=1e-6)


def test_warmup_linear_is_piecewise_linear():
    expected = np.interp(STEPS, [0, 15, 100], [0.1, 1, 0])
    np.testing.assert_allclose(ft.curves.WarmupLinear()(STEPS / 100), expected, atol=1e-6)


def test_slanted_triangle_matches_the_ulmfit_formula():
    expected = (1 + 31 * np.minimum(STEPS / 10, 1 - (STEPS - 10) / 90)) / 32
    np.testing.assert_allclose(ft.curves.SlantedTriangle()(STEPS / 100), expected, atol=1e-6)


@pytest.mark.parametrize(
    "curve", [ft.curves.WarmupLinear(), ft.curves.WarmupCosine(0), ft.curves.SlantedTriangle()]
)
def test_every_step_of_a_short_phase_has_a_positive_learning_rate(curve):
    for length in (1, 2, 3):
        optax_schedule = ft.Phase(HEAD_ONLY, steps=length, curve=curve).rate_schedules()["head"]
        assert all(0.01 < optax_schedule(step) <= 1 for step in range(length))


@pytest.mark.parametrize(
    ("plateau", "history", "expected"),
    [
        (ft.Plateau(patience=1), [], False),
        (ft.Plateau(patience=2), [3, 4, 2, 4], False),
        (ft.Plateau(patience=2), [3, 5, 4], True),
        (ft.Plateau("accuracy", patience=2), [3, 4, 5], False),
        (ft.Plateau("accuracy", patience=2), [3, 3, 2], True),
        (ft.Plateau(patience=2, min_delta=0.5), [3, 2.9, 2.8], True),
        (ft.Plateau(patience=2, min_delta=0.5), [3, 2.7, 2.4], False),
        (ft.Plateau(patience=2), [3, math.nan, math.nan], True),
        (ft.Plateau(patience=2), [math.nan, 3, 4], False),
    ],
)
def test_plateau_is_reached_after_patience_epochs_without_improvement(plateau, history, expected):
    assert plateau.reached(history) is expected


@pytest.mark.parametrize("metric", ["loss", "val_loss", "mae", "RMSE", "top5_error", "eval/perplexity"])
def test_plateau_minimizes_error_metrics(metric):
    assert not ft.Plateau(metric).reached([3, 2, 1])
    assert ft.Plateau(metric).reached([1, 2, 3])


@pytest.mark.parametrize("metric", ["accuracy", "r2", "neg_log_loss", "glossary_recall"])
def test_plateau_maximizes_other_metrics(metric):
    assert ft.Plateau(metric).reached([3, 2, 1])
    assert not ft.Plateau(metric).reached([1, 2, 3])


def test_lower_is_better_overrides_the_direction_inferred_from_the_name():
    assert not ft.Plateau("brier").reached([3, 2, 1], lower_is_better=True)
    assert not ft.Plateau("loss").reached([1, 2, 3], lower_is_better=False)


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda: ft.Phase(HEAD_ONLY), "either epochs or steps"),
        (lambda: ft.Phase(HEAD_ONLY, epochs=1, steps=1), "either epochs or steps"),
        (lambda: ft.Phase(HEAD_ONLY, epochs=0), "epochs must be a finite number above 0"),
        (lambda: ft.Phase(HEAD_ONLY, steps=1.5), "steps must be an integer"),
        (lambda: ft.Phase(HEAD_ONLY, epochs=1, solve=True), "solve=True cannot set"),
        (lambda: ft.Phase({}, epochs=1), "at least one group"),
        (lambda: ft.Phase(1e-3, epochs=1), "dict from groups"),
        (lambda: ft.Phase({"head": -1}, epochs=1), "learning rate of 'head'"),
        (lambda: ft.Phase({"head": math.nan}, epochs=1), "learning rate of 'head'"),
        (lambda: ft.Phase({"head": "1e-3"}, epochs=1), "learning rate of 'head'"),
        (lambda: ft.Phase(HEAD_ONLY, epochs=1, curve=ft.curves.WarmupCosine), "curve must be a function"),
        (lambda: ft.Phase(HEAD_ONLY, epochs=1, until="loss"), "Plateau"),
        (lambda: ft.Phase(HEAD_ONLY, epochs=1).rate_schedules(), "steps_per_epoch"),
        (lambda: ft.Schedule([]), "one or more"),
        (lambda: ft.Schedule([ft.Phase(HEAD_ONLY, steps=1)]).phase_at(-1), "step must be"),
        (lambda: ft.Plateau(patience=0), "patience"),
        (lambda: ft.curves.WarmupLinear(warmup=100), "below 1"),
        (lambda: ft.discriminative_rates("head", 1e-3), "labels.groups"),
    ],
)
def test_invalid_arguments_are_rejected(invalid_call, message):
    with pytest.raises(ft.InputError, match=message):
        invalid_call()
