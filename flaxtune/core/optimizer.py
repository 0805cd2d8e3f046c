"""Optimizers with per-group learning rates: `optimizer` for one phase, and `scheduled` for a schedule.

A label function maps each parameter to the name of its group. A `Schedule` is a sequence of phases, each of
which sets the trainable groups and their learning rates for a number of steps or epochs.
"""

from collections.abc import Mapping
from typing import Any

import optax

from flaxtune.core.group_transform import GroupStepConfig, OptimizerFactory
from flaxtune.core.labels import LabelFn
from flaxtune.core.multi_group import GroupConfigFn, create_multi_group_transform
from flaxtune.core.rates import LearningRate, LearningRates, evaluate_learning_rate, evaluate_learning_rates
from flaxtune.core.schedule import Schedule
from flaxtune.core.schedule_tables import build_config_lookup
from flaxtune.errors import InputError


def optimizer(
    factory: OptimizerFactory,
    labels: LabelFn,
    rates: Mapping[str, LearningRate],
    clip_norm: float | None = None,
    relative: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Return an optimizer with a learning rate for each group. Other groups are frozen and have no state.

    Args:
        factory: a function from a learning rate to a `GradientTransformation`, such as `optax.adamw`.
        labels: a label function.
        rates: a dict from each trainable group to its learning rate: a number or an Optax schedule.
        clip_norm: clips the global norm of the trainable gradients to this value. None disables clipping.
        relative: whether to multiply each tensor's update by that tensor's scale, which is its root mean
            square at `init`, and at least 0.01.

    Returns:
        An Optax gradient transformation.

    >>> import jax, flaxtune as ft
    >>> params = {"body": 1.0, "head": 1.0}
    >>> tx = optimizer(optax.sgd, ft.by_depth(["body", "head"]), {"head": 0.25})
    >>> updates, state = tx.update({"body": 2.0, "head": 2.0}, tx.init(params), params)
    >>> jax.tree.map(float, updates)
    {'body': 0.0, 'head': -0.5}
    """
    learning_rates = LearningRates(rates)

    def make_config_fn(step: Any) -> GroupConfigFn:
        def get_config(groups: str | tuple[str, ...]) -> GroupStepConfig:
            if isinstance(groups, str):
                learning_rate = evaluate_learning_rate(learning_rates[groups], step)
            else:
                learning_rate = evaluate_learning_rates([learning_rates[group] for group in groups], step)
            return GroupStepConfig(learning_rate, is_relative=bool(relative))

        return get_config

    return create_multi_group_transform(factory, labels, learning_rates, make_config_fn, clip_norm)


def scheduled(
    factory: OptimizerFactory,
    labels: LabelFn,
    schedule: Schedule,
    steps_per_epoch: int | None = None,
    clip_norm: float | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Return a single optimizer that runs all phases of `schedule`, with a fixed state structure.

    Its updates equal those of one `optimizer` per phase connected by `carry_state`, but it allocates state
    from the start for every group that is trainable in any phase. Each call of `update` is one step.

    Args:
        factory: a function from a learning rate to a `GradientTransformation`, such as `optax.adamw`.
        labels: a label function.
        schedule: the phases. None of them may set `solve` or `until`, which require data.
        steps_per_epoch: required if any phase's length is in epochs.
        clip_norm: clips the global norm of the trainable gradients to this value. None disables clipping.

    Returns:
        An Optax gradient transformation.

    >>> import jax, flaxtune as ft
    >>> schedule = ft.Schedule([ft.Phase({"head": 0.5}, steps=1), ft.Phase({"body": 0.25}, steps=1)])
    >>> tx = scheduled(optax.sgd, ft.by_depth(["body", "head"]), schedule)
    >>> grads = {"body": 1.0, "head": 1.0}
    >>> state = tx.init(grads)
    >>> for _ in range(2):
    ...     updates, state = tx.update(grads, state)
    ...     print(jax.tree.map(float, updates))
    {'body': 0.0, 'head': -0.5}
    {'body': -0.25, 'head': 0.0}
    """
    _check_data_independent(schedule)
    trainable_groups = dict.fromkeys(schedule.groups)
    make_config_fn = build_config_lookup(schedule, steps_per_epoch)
    return create_multi_group_transform(factory, labels, trainable_groups, make_config_fn, clip_norm)


def _check_data_independent(schedule: Schedule) -> None:
    if not isinstance(schedule, Schedule):
        raise InputError(f"schedule must be a Schedule([Phase(...), ...]), not {schedule!r}.")
    for index, phase in enumerate(schedule.phases):
        if phase.solve:
            raise InputError(
                f"Phase {index} fits the head (solve=True), but `scheduled` has no access to training data. "
                "Pass solve=False to the preset, replace `solve` with `epochs`, or use flaxtune.fine_tune."
            )
        if phase.until:
            raise InputError(
                f"Phase {index} ends on a plateau, but `scheduled` has no access to metrics. "
                "Remove `until`, use flaxtune.fine_tune, or loop over the phases with flaxtune.optimizer."
            )
