"""Phases and schedules: hashable data that says which groups train, at which learning rates, for how long."""

import bisect
import copy
import dataclasses
import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import optax

from flaxtune.core.checks import check_count, check_number
from flaxtune.core.curves import Curve
from flaxtune.core.rates import CurveSchedule, CurveSpan, LearningRate, LearningRates
from flaxtune.errors import InputError

_ROUNDING_TOLERANCE = 1e-6  # absorbs the rounding error in a sum of fractional epochs
_ERROR_WORDS = frozenset({"loss", "error", "errors", "mae", "mse", "rmse", "nll", "perplexity"})
_NEGATION_WORDS = frozenset({"neg", "negative"})


def is_error_metric_name(name: str) -> bool:
    """Return whether `name` denotes a loss or an error, for which lower is better.

    >>> [is_error_metric_name(name) for name in ("val_loss", "RMSE", "accuracy", "neg_mean_squared_error")]
    [True, True, False, False]
    """
    words = set(re.findall(r"[a-z]+", name.lower()))
    return bool(words & _ERROR_WORDS) and not words & _NEGATION_WORDS


@dataclasses.dataclass(frozen=True)
class Plateau:
    """Early stopping for a phase, when `metric` has not improved by over `min_delta` for `patience` epochs.

    `fine_tune` knows the direction of each metric. In a custom loop, `reached` infers it from the name:
    lower is better if a word of `metric` is loss, error, errors, mae, mse, rmse, nll or perplexity, and none
    is neg or negative. Otherwise higher is better.

    >>> Plateau(patience=2).reached([1.0, 0.5, 0.6]), Plateau(patience=2).reached([1.0, 0.5, 0.6, 0.5])
    (False, True)
    """

    metric: str = "loss"
    patience: int = 2
    min_delta: float = 0.0

    def __post_init__(self) -> None:
        check_count("patience", self.patience)
        check_number("min_delta", self.min_delta)

    def reached(self, history: Sequence[float], *, lower_is_better: bool | None = None) -> bool:
        """Return whether to stop the phase.

        Args:
            history: the value of the metric after each epoch of the phase. NaN is never an improvement.
            lower_is_better: the direction of the metric. By default, it is inferred from the name.
        """
        if lower_is_better is None:
            lower_is_better = is_error_metric_name(self.metric)
        sign = -1 if lower_is_better else 1
        best_score = -math.inf
        epochs_without_improvement = 0
        for value in history:
            score = sign * value
            if score > best_score + self.min_delta:
                best_score = score
                epochs_without_improvement = 0
            else:
                epochs_without_improvement += 1
        return epochs_without_improvement >= self.patience


@dataclasses.dataclass(frozen=True)
class Phase:
    """A period of training with a fixed set of trainable groups. A group that is not in `rates` is frozen.

    Attributes:
        rates: a dict from each trainable group to its learning rate: a number, or an Optax schedule of the
            step within this phase.
        epochs: the length in epochs, or with `until` the maximum length. If the phase ends within an epoch,
            the next phase continues that epoch.
        steps: the length in steps, as an alternative to `epochs`.
        curve: a function from the phase's progress, in [0, 1], to a multiplier of the learning rates.
        until: an early stopping criterion for this phase.
        relative: whether each tensor's learning rate is multiplied by its scale (its root mean square).
        solve: whether `fine_tune` fits the head directly, by L-BFGS or in closed form, and takes no gradient
            steps, as in `Phase({"head": 0}, solve=True)`.
        wide: whether the fitted head is a kernel ridge head on the pooled features of every stage.
        if_it_pays: whether this phase is conditional. `fine_tune` ends the run before it, unless the kernel
            ridge head indicates that the phase will lower the validation error.

    >>> Phase({"head": 1e-3}, epochs=5)
    Phase({'head': 0.001}, epochs=5)
    """

    rates: Mapping[str, LearningRate]
    epochs: float | None = None
    steps: int | None = None
    curve: Curve | None = None
    until: Plateau | None = None
    relative: bool = False
    solve: bool = False
    wide: bool = False
    if_it_pays: bool = False
    _start_epoch = 0.0  # not a field: `Schedule` sets it, so that fractional lengths sum to whole epochs

    def __post_init__(self) -> None:
        object.__setattr__(self, "rates", LearningRates(self.rates))
        if not self.rates:
            raise InputError("A phase must train at least one group. Set rates, like {'head': 1e-3}.")
        length_fields = [name for name in ("epochs", "steps") if getattr(self, name) is not None]
        if self.solve and (length_fields or self.curve or self.until):
            raise InputError("A phase with solve=True cannot set epochs, steps, curve or until.")
        if self.wide and not self.solve:
            raise InputError("wide=True requires solve=True: a kernel ridge head is fitted in closed form.")
        if not self.solve and len(length_fields) != 1:
            raise InputError("A phase needs either epochs or steps, and not both.")
        if self.steps is not None:
            object.__setattr__(self, "steps", check_count("steps", self.steps))
        if self.epochs is not None:
            epochs = check_number("epochs", self.epochs, positive=True)
            object.__setattr__(self, "epochs", int(epochs) if epochs.is_integer() else epochs)
        if not isinstance(self.until, Plateau | None):
            raise InputError(f"until must be a Plateau(...), not {self.until!r}.")
        _check_curve(self.curve)

    def __repr__(self) -> str:
        non_default_arguments = [
            f"{field.name}={getattr(self, field.name)!r}"
            for field in dataclasses.fields(self)[1:]
            if getattr(self, field.name) != field.default
        ]
        return f"Phase({self.rates!r}, {', '.join(non_default_arguments)})"

    def length(self, steps_per_epoch: int | None = None) -> int:
        """Return the number of steps. It is the maximum if `until` is set, and 0 if `solve` is."""
        if self.epochs is None:
            return self.steps or 0
        steps_per_epoch = check_count("steps_per_epoch", steps_per_epoch)
        end_step = _count_steps(self._start_epoch + self.epochs, steps_per_epoch)
        return end_step - _count_steps(self._start_epoch, steps_per_epoch)

    def get_first_batch_index(self, steps_per_epoch: int) -> int:
        """Return the index, within an epoch, of the batch with which this phase starts."""
        return _count_steps(self._start_epoch, steps_per_epoch) % steps_per_epoch

    def rate_schedules(self, steps_per_epoch: int | None = None) -> dict[str, optax.Schedule]:
        """Return each group's Optax schedule of the step within this phase, with `curve` applied."""
        step_count = max(self.length(steps_per_epoch), 1)
        span = CurveSpan(step_count, step_count, self.curve, None)
        return {group: CurveSchedule(learning_rate, span, 0) for group, learning_rate in self.rates.items()}


@dataclasses.dataclass(frozen=True)
class Schedule:
    """A sequence of phases.

    Attributes:
        phases: the phases, in order.
        curve: a function from the progress of the entire run, in [0, 1], to a multiplier of the learning
            rates. It applies in addition to each phase's curve.

    >>> schedule = Schedule([Phase({"head": 1e-3}, epochs=5), Phase({"head": 1e-4, "body": 1e-5}, epochs=10)])
    >>> schedule.phase_at(499, steps_per_epoch=100), schedule.phase_at(500, steps_per_epoch=100)
    (0, 1)
    >>> schedule.starts(steps_per_epoch=100), schedule.length(steps_per_epoch=100)
    ((0, 500), 1500)
    """

    phases: Sequence[Phase]
    curve: Curve | None = None

    def __post_init__(self) -> None:
        phases = (self.phases,) if isinstance(self.phases, Phase) else tuple(self.phases)
        if not phases or not all(isinstance(phase, Phase) for phase in phases):
            raise InputError(f"phases must be a list of one or more Phase(...), not {self.phases!r}.")
        conditional_index = next((index for index, phase in enumerate(phases) if phase.if_it_pays), None)
        if conditional_index is not None and (
            conditional_index == 0 or not phases[conditional_index - 1].wide
        ):
            raise InputError(
                "The first phase with if_it_pays must follow one that fits a kernel ridge head (wide=True)."
            )
        object.__setattr__(self, "phases", tuple(_assign_start_epochs(phases)))
        _check_curve(self.curve)

    @property
    def groups(self) -> tuple[str, ...]:
        """The groups that are trainable in any phase."""
        return tuple(dict.fromkeys(group for phase in self.phases for group in phase.rates))

    def length(self, steps_per_epoch: int | None = None) -> int:
        """Return the total number of steps, assuming that no phase stops early."""
        return sum(phase.length(steps_per_epoch) for phase in self.phases)

    def starts(self, steps_per_epoch: int | None = None) -> tuple[int, ...]:
        """Return the first step of each phase, assuming that no phase stops early."""
        lengths = (phase.length(steps_per_epoch) for phase in self.phases[:-1])
        return tuple(itertools.accumulate(lengths, initial=0))

    def phase_at(self, step: int, steps_per_epoch: int | None = None) -> int:
        """Return the index of the phase that contains the zero-based `step`, or the last one past the end."""
        start_steps = self.starts(steps_per_epoch)
        return bisect.bisect_right(start_steps, check_count("step", int(step), minimum=0)) - 1

    def rate_schedules(self, index: int, steps_per_epoch: int | None = None) -> dict[str, optax.Schedule]:
        """Return each group's Optax schedule of the step within phase `index`.

        Both the phase's curve and the schedule's are applied. Past the end of the phase, the learning rates
        stay at those of its last step.
        """
        span = self.course(index, steps_per_epoch)
        start_step = self.starts(steps_per_epoch)[index]
        return {
            group: CurveSchedule(learning_rate, span, start_step)
            for group, learning_rate in self.phases[index].rates.items()
        }

    def course(self, index: int, steps_per_epoch: int | None = None) -> CurveSpan:
        """Return a function that applies the curves of phase `index` and of the schedule to a learning rate.

        Its arguments are the learning rate, the step within the phase, and the phase's first step in the run.
        """
        phase = self.phases[index]
        phase_step_count = max(phase.length(steps_per_epoch), 1)
        run_step_count = max(self.length(steps_per_epoch), 1)
        return CurveSpan(phase_step_count, run_step_count, phase.curve, self.curve)


def _assign_start_epochs(phases: Sequence[Phase]) -> Iterator[Phase]:
    """Yield copies of `phases` with `_start_epoch` set. A phase without `epochs` starts a new epoch."""
    start_epoch = 0.0
    for phase in map(copy.copy, phases):
        object.__setattr__(phase, "_start_epoch", start_epoch if phase.epochs else 0.0)
        start_epoch = start_epoch + phase.epochs if phase.epochs else 0.0
        yield phase


def _count_steps(epochs: float, steps_per_epoch: int) -> int:
    """Convert `epochs` to steps, rounding down.

    A positive length is at least 1 step, so that a run of two steps includes its first and its last phase.
    """
    return max(1, math.floor(epochs * steps_per_epoch + _ROUNDING_TOLERANCE)) if epochs else 0


def _check_curve(curve: Any) -> None:
    if curve is not None and (isinstance(curve, type) or not callable(curve)):
        raise InputError(
            f"curve must be a function of the progress in [0, 1], like curves.WarmupCosine(), not {curve!r}."
        )
