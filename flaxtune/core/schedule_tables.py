"""A schedule as lookup tables by phase and group, so that its jaxpr does not grow with the group count."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from flaxtune.core.group_transform import GroupStepConfig, Predicate
from flaxtune.core.multi_group import GroupConfigFn
from flaxtune.core.rates import CurveSpan
from flaxtune.core.schedule import Schedule


class _PhaseBranch(NamedTuple):
    """The step-dependent part of a phase's learning rates. Equal ones share a branch of `jax.lax.switch`."""

    span: CurveSpan
    optax_schedules: dict[int, Callable[[Any], Any]]  # the learning rates that are callable, by group index


def build_config_lookup(schedule: Schedule, steps_per_epoch: int | None) -> Callable[[Any], GroupConfigFn]:
    """Return a function from the step, which may be traced, to that step's `GroupConfigFn`."""
    phases = schedule.phases
    all_groups = schedule.groups
    group_indices = {group: index for index, group in enumerate(all_groups)}
    start_steps = np.array(schedule.starts(steps_per_epoch), np.int32)
    get_learning_rates = _build_learning_rate_lookup(schedule, steps_per_epoch)
    # Both tables have shape (phases, groups).
    trainable_table = np.array([[group in phase.rates for group in all_groups] for phase in phases])
    relative_table = trainable_table & np.array([[phase.relative] for phase in phases], bool)

    @jax.jit
    def look_up_step(step: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Return the phase index of `step`, that of the previous step, and all groups' learning rates."""
        phase_index = jnp.sum(step >= start_steps[1:])
        previous_phase_index = jnp.sum(step > start_steps[1:])
        learning_rates = get_learning_rates(phase_index, step, jnp.asarray(start_steps)[phase_index])
        return phase_index, previous_phase_index, learning_rates

    def make_config_fn(step: Any) -> GroupConfigFn:
        phase_index, previous_phase_index, learning_rates = look_up_step(jnp.asarray(step, jnp.int32))

        def get_config(groups: str | tuple[str, ...]) -> GroupStepConfig:
            columns = (
                group_indices[groups]
                if isinstance(groups, str)
                else np.array([group_indices[group] for group in groups])
            )
            is_relative = relative_table[:, columns]
            is_trainable = trainable_table[:, columns]
            return GroupStepConfig(
                learning_rates[columns],
                is_relative=_look_up_flag(is_relative, phase_index),
                is_trainable=_look_up_flag(is_trainable, phase_index),
                keep_state=(
                    _look_up_flag(is_trainable, phase_index)
                    & _look_up_flag(is_trainable, previous_phase_index)
                ),
                refresh_scales=_is_newly_set(is_relative, previous_phase_index, phase_index),
            )

        return get_config

    return make_config_fn


def _build_learning_rate_lookup(schedule: Schedule, steps_per_epoch: int | None) -> Callable[..., jax.Array]:
    """Return a function from the phase index, the step and the phase's first step to all learning rates."""
    table = [[phase.rates.get(group, 0.0) for group in schedule.groups] for phase in schedule.phases]
    constant_table = [[0.0 if callable(value) else value for value in row] for row in table]
    branches = [
        _PhaseBranch(
            schedule.course(index, steps_per_epoch),
            {group_index: value for group_index, value in enumerate(row) if callable(value)},
        )
        for index, row in enumerate(table)
    ]
    first_equal_indices = [branches.index(branch) for branch in branches]
    distinct_indices, branch_indices = np.unique(first_equal_indices, return_inverse=True)

    def get_learning_rates(phase_index: jax.Array, step: jax.Array, start_step: jax.Array) -> jax.Array:
        branch_fns = [functools.partial(_evaluate_branch, branches[index]) for index in distinct_indices]
        constants = jnp.array(constant_table, float)[phase_index]
        branch_index = jnp.asarray(branch_indices)[phase_index]
        return jax.lax.switch(branch_index, branch_fns, constants, step - start_step, start_step)

    return get_learning_rates


def _evaluate_branch(
    branch: _PhaseBranch, constants: jax.Array, step: jax.Array, start_step: jax.Array
) -> jax.Array:
    """Return all groups' learning rates at `step` of a phase. `constants` has those that are numbers."""

    def get_base_learning_rates(step: jax.Array) -> jax.Array:
        if not branch.optax_schedules:
            return constants
        values = jnp.array([schedule(step) for schedule in branch.optax_schedules.values()], constants.dtype)
        return constants.at[np.array(list(branch.optax_schedules))].set(values)

    return branch.span(get_base_learning_rates, step, start_step).astype(constants.dtype)


def _look_up_flag(table: np.ndarray, phase_index: jax.Array) -> Predicate:
    """Return `table[phase_index]`, or a static Python bool if all entries of `table` are equal."""
    if table.all() or not table.any():
        return bool(table.all())
    return _get_row(table, phase_index)


def _is_newly_set(table: np.ndarray, previous_phase_index: jax.Array, phase_index: jax.Array) -> Predicate:
    """Return where `table` changes from false in the previous step's phase to true in this step's."""
    if (table == table[0]).all():
        return False
    return _get_row(~table, previous_phase_index) & _get_row(table, phase_index)


@jax.jit  # so that it is traced once for all groups
def _get_row(table: jax.Array, phase_index: jax.Array) -> jax.Array:
    return table[phase_index]
