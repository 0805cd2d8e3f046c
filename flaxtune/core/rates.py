"""Per-group learning rates: validation, evaluation at a step, and layer-wise learning rate decay."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from flaxtune.core.checks import check_number
from flaxtune.core.curves import Curve
from flaxtune.core.depth import DepthLevels, GroupNames
from flaxtune.errors import InputError

LearningRate = float | Callable[[Any], Any]


@jax.tree_util.register_static
class LearningRates(Mapping[str, LearningRate]):
    """A validated, immutable, hashable mapping from groups to numbers or Optax schedules.

    As an argument of a jitted function it is static.

    >>> LearningRates({"head": 1e-3})
    {'head': 0.001}
    """

    def __init__(self, rates: Mapping[str, LearningRate]) -> None:
        if not isinstance(rates, Mapping):
            raise InputError(
                f"rates must be a dict from groups to learning rates, like {{'head': 1e-3}}, not {rates!r}."
            )
        self._values = {group: _check_learning_rate(group, value) for group, value in rates.items()}

    def __getitem__(self, group: str) -> LearningRate:
        return self._values[group]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __hash__(self) -> int:
        return hash(frozenset(self._values.items()))

    def __repr__(self) -> str:
        return repr(self._values)


def evaluate_learning_rate(learning_rate: LearningRate, step: Any) -> Any:
    """Return the value of a number or an Optax schedule at `step`.

    >>> evaluate_learning_rate(0.5, 3), evaluate_learning_rate(lambda step: 1 / step, 4)
    (0.5, 0.25)
    """
    return learning_rate(step) if callable(learning_rate) else learning_rate


@dataclasses.dataclass(frozen=True)
class CurveSpan:
    """The curves that scale a phase's learning rates, and the number of steps that each one spans."""

    phase_step_count: int
    run_step_count: int
    phase_curve: Curve | None
    run_curve: Curve | None

    def __call__(self, learning_rate: Any, step: Any, start_step: Any) -> Any:
        """Return `learning_rate` times both curves, at `step` of a phase that starts at `start_step`."""
        if not (callable(learning_rate) or self.phase_curve or self.run_curve):
            return learning_rate
        step = jnp.minimum(step, self.phase_step_count - 1)
        value = evaluate_learning_rate(learning_rate, step)
        if self.phase_curve:
            value = value * self.phase_curve(step / self.phase_step_count)
        if self.run_curve:
            value = value * self.run_curve((start_step + step) / self.run_step_count)
        return value


@dataclasses.dataclass(frozen=True, eq=False)
class CurveSchedule:
    """An Optax schedule of the step within a phase: one group's learning rate, scaled by the curves."""

    base_learning_rate: LearningRate
    span: CurveSpan
    start_step: int

    def __call__(self, step: Any) -> Any:
        return self.span(self.base_learning_rate, step, self.start_step)


def evaluate_learning_rates(learning_rates: Sequence[LearningRate], step: Any) -> jax.Array:
    """Return the values of `learning_rates` at `step` as a vector. Curves that all share are traced once.

    >>> evaluate_learning_rates([0.5, lambda step: 1 / step], 4).tolist()
    [0.5, 0.25]
    """
    schedules = [
        value
        for value in learning_rates
        if isinstance(value, CurveSchedule) and not callable(value.base_learning_rate)
    ]
    distinct_spans = {(id(schedule.span), schedule.start_step) for schedule in schedules}
    if len(schedules) == len(learning_rates) and len(distinct_spans) == 1:
        base_learning_rates = jnp.array([schedule.base_learning_rate for schedule in schedules], float)
        return schedules[0].span(base_learning_rates, step, schedules[0].start_step)
    return jnp.array([evaluate_learning_rate(value, step) for value in learning_rates], float)


def discriminative_rates(
    groups: Sequence[str], lr: float, decay: float = 0.75, head: GroupNames | None = None
) -> dict[str, float]:
    """Return learning rates with layer-wise learning rate decay, also called discriminative learning rates.

    Args:
        groups: the groups from the input to the head, as `Labels.groups` returns them.
        lr: the learning rate of the head.
        decay: the ratio of each group's learning rate to that of the next group toward the head.
        head: the group or groups that form the head. Defaults to the last group.

    Returns:
        A dict from each group to its learning rate.

    >>> discriminative_rates(["stem", "body", "head"], lr=1.0, decay=0.5)
    {'stem': 0.25, 'body': 0.5, 'head': 1.0}
    """
    depth = DepthLevels.from_groups(groups, head)
    return depth.compute_learning_rates(check_number("lr", lr), check_number("decay", decay))


def _check_learning_rate(group: str, learning_rate: Any) -> Any:
    # A tracer, as in a learning rate sweep under vmap, has no concrete value to check.
    if callable(learning_rate) or isinstance(learning_rate, jax.core.Tracer):
        return learning_rate
    return check_number(f"The learning rate of {group!r}", learning_rate)
