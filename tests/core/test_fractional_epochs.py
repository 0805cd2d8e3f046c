"""Presets with `epochs=1`, whose phases split the steps of that epoch."""

import itertools

import jax
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import flaxtune as ft

PRESETS = [ft.presets.gradual_unfreeze, ft.presets.lp_ft, ft.presets.freeze_out]


@pytest.mark.parametrize("preset", PRESETS)
@given(st.integers(2, 30), st.integers(1, 8), st.integers(2, 100_000))
def test_phase_lengths_sum_to_the_requested_step_count(preset, group_count, epochs, steps_per_epoch):
    schedule = preset([f"g{index}" for index in range(group_count)], epochs=epochs)
    lengths = [phase.length(steps_per_epoch) for phase in schedule.phases]
    assert sum(lengths) == epochs * steps_per_epoch
    assert min(lengths) >= 0 and lengths[0] and lengths[-1]
    assert {len(schedule.phases[0].rates), len(schedule.phases[-1].rates)} == {1, group_count}
    assert schedule.starts(steps_per_epoch) == tuple(itertools.accumulate(lengths[:-1], initial=0))
    if preset is not ft.presets.lp_ft and epochs == 1:
        assert len(lengths) == min(group_count, 4)
        assert np.abs(np.array(lengths) - steps_per_epoch / len(lengths)).max() <= 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("preset", "expected_counts"),
    [
        (ft.presets.gradual_unfreeze, [1, 1, 2, 2, 3, 3, 4, 4]),
        (ft.presets.lp_ft, [1, 1, 4, 4, 4, 4, 4, 4]),
        (ft.presets.freeze_out, [4, 4, 3, 3, 2, 2, 1, 1]),
        (ft.presets.gradual_unfreeze, [1, 4]),
        (ft.presets.freeze_out, [4, 1]),
    ],
)
def test_scheduled_freezes_within_one_epoch(preset, expected_counts):
    params = dict.fromkeys("abcd", 1.0)
    tx = ft.scheduled(
        optax.sgd, ft.by_depth(list(params)), preset(list(params), epochs=1), len(expected_counts)
    )
    state = tx.init(params)
    update = jax.jit(tx.update)
    for count in expected_counts:
        updates, state = update(params, state, params)
        assert [name for name, value in updates.items() if value] == list(params)[-count:]


def test_phase_and_schedule_return_the_same_learning_rate_schedules():
    schedule = ft.presets.gradual_unfreeze(["a", "b", "c"], epochs=1)
    for index, phase in enumerate(schedule.phases):
        steps = np.arange(phase.length(11))
        np.testing.assert_array_equal(
            phase.rate_schedules(11)["c"](steps), schedule.rate_schedules(index, 11)["c"](steps)
        )
