"""A schedule expanded into tables, which `flaxtune.plan` prints and the trainer follows."""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from flaxtune.config.schema import TrainingSettings
from flaxtune.core.multi_group import OptimizerFactory
from flaxtune.core.schedule import Phase, Schedule
from flaxtune.errors import InputError
from flaxtune.execution.staged_model import StagedModel
from flaxtune.tasks.metrics.metric import Metric
from flaxtune.training.modes import count_frozen_stages

_DepthAndView = tuple[int, int | None]


class CachePlan(NamedTuple):
    """How one pass over a split uses the feature cache. A depth is a number of leading stages.

    Attributes:
        view: the augmented view, or None for unaugmented examples.
        cached_depth: the depth whose output an earlier pass has stored, or 0.
        depths_to_store: the depths whose output a later pass will read.
    """

    view: int | None
    cached_depth: int
    depths_to_store: frozenset[int]


@dataclasses.dataclass(frozen=True, eq=False)
class PhasePlan:
    """A phase for a given model and dataset. A pass is the part of an epoch that lies in the phase.

    Attributes:
        index: the position among the run's phases.
        groups: the trainable groups, in depth order.
        frozen_depth: the number of leading stages that are a fixed function of the input.
        learning_rates: [steps, groups].
        batch_ranges: the batch indices of each pass. A phase that fits a head has one empty range.
        completes_epochs: for each pass, false if the next pass continues its epoch.
        resets_optimizer: discard the optimizer state of the previous phase.
        train_cache_plans: one for each pass, like `val_cache_plans`.
    """

    index: int
    phase: Phase
    groups: tuple[str, ...]
    frozen_depth: int
    learning_rates: np.ndarray
    batch_ranges: tuple[range, ...]
    completes_epochs: tuple[bool, ...]
    resets_optimizer: bool = False
    train_cache_plans: tuple[CachePlan, ...] = ()
    val_cache_plans: tuple[CachePlan, ...] = ()

    @property
    def pass_count(self) -> int:
        """The number of passes, unless the phase stops early."""
        return len(self.batch_ranges)

    @property
    def step_count(self) -> int:
        """The number of gradient steps, unless the phase stops early."""
        return len(self.learning_rates)

    @property
    def fits_head(self) -> bool:
        """Whether the phase fits a linear or kernel head instead of taking gradient steps."""
        return self.phase.solve

    @property
    def fits_kernel_head(self) -> bool:
        """Whether the phase fits a kernel head."""
        return self.phase.wide

    @property
    def is_conditional(self) -> bool:
        """Whether the phase runs only if it is expected to lower the validation error."""
        return self.phase.if_it_pays


@dataclasses.dataclass(frozen=True, eq=False)
class TrainingPlan:
    """How a run trains.

    Attributes:
        phases: the expanded phases of `schedule`, and those that extend the run.
        selection_metric: chooses the best checkpoint.
        optimizer_factory: the user's function from a learning rate to an optimizer, if any.
        has_adapters: whether the run adds LoRA adapters to the model.
    """

    settings: TrainingSettings
    schedule: Schedule
    phases: tuple[PhasePlan, ...]
    selection_metric: Metric
    optimizer_factory: OptimizerFactory | None = None
    has_adapters: bool = False


def limit_batch_size(train_count: int, settings: TrainingSettings) -> int:
    """Return the batch size, limited to `train_count` rounded up to a multiple of the microbatch count."""
    return min(settings.batch_size, settings.accumulate * math.ceil(train_count / settings.accumulate))


def plan_phases(
    schedule: Schedule,
    model: StagedModel,
    settings: TrainingSettings,
    steps_per_epoch: int,
    view_count: int | None,
) -> tuple[PhasePlan, ...]:
    """Return a plan for each phase that fits a head or has a step, and for each of `settings.more_epochs`."""
    schedules_and_indices = [
        (schedule, index)
        for index, phase in enumerate(schedule.phases)
        if phase.solve or phase.length(steps_per_epoch)
    ]
    schedules_and_indices += [(_create_extension(schedule, epochs), 0) for epochs in settings.more_epochs]
    first_batches = [
        source.phases[index].get_first_batch_index(steps_per_epoch) for source, index in schedules_and_indices
    ]
    first_batches.append(0)
    plans = []
    for plan_index, (source, phase_index) in enumerate(schedules_and_indices):
        phase = source.phases[phase_index]
        groups = tuple(group for group in model.groups if group in phase.rates)
        if phase.solve:
            frozen_depth = len(model.stages) - 1
        else:
            frozen_depth = count_frozen_stages(model, groups, settings.batch_norm)
        learning_rates = _tabulate_learning_rates(source, phase_index, groups, steps_per_epoch)
        batch_ranges = _split_by_epoch(first_batches[plan_index], len(learning_rates), steps_per_epoch)
        completes_last_epoch = not phase.solve and not first_batches[plan_index + 1]
        plans.append(
            PhasePlan(
                plan_index,
                phase,
                groups,
                frozen_depth,
                learning_rates,
                batch_ranges,
                completes_epochs=(True,) * (len(batch_ranges) - 1) + (completes_last_epoch,),
                resets_optimizer=source is not schedule,
            )
        )
    return assign_cache_plans(plans, view_count, settings.cache, {})


def assign_cache_plans(
    plans: Sequence[PhasePlan], view_count: int | None, use_cache: bool, actual_pass_counts: Mapping[int, int]
) -> tuple[PhasePlan, ...]:
    """Return `plans` with a training and a validation cache plan for each pass.

    Args:
        plans: all phases of the run.
        view_count: the number of augmented views to cycle through, or None for a new view in each epoch.
        use_cache: if false, no pass stores or reads any features.
        actual_pass_counts: phase index -> pass count, for the finished phases, which may have stopped early.
    """
    pass_counts = [actual_pass_counts.get(plan.index, plan.pass_count) for plan in plans]
    passes: list[_DepthAndView] = []
    first_epoch = 0
    for plan, pass_count in zip(plans, pass_counts, strict=True):
        depth = plan.frozen_depth if use_cache else 0
        for epoch in range(first_epoch, first_epoch + pass_count):
            passes.append((depth, epoch % view_count if view_count else epoch))
        first_epoch += sum(plan.completes_epochs[:pass_count])
    train_cache_plans = iter(_plan_cache_use(passes))
    val_cache_plans = iter(_plan_cache_use([(depth, None) for depth, _ in passes]))
    return tuple(
        dataclasses.replace(
            plan,
            train_cache_plans=tuple(itertools.islice(train_cache_plans, pass_count)),
            val_cache_plans=tuple(itertools.islice(val_cache_plans, pass_count)),
        )
        for plan, pass_count in zip(plans, pass_counts, strict=True)
    )


def _plan_cache_use(passes: Sequence[_DepthAndView]) -> list[CachePlan]:
    """Return a cache plan for the frozen depth and the view of each pass.

    A stored output stays valid for as long as the stages before it stay frozen.

    >>> plans = _plan_cache_use([(5, 0), (3, 0), (3, 1), (3, 0), (4, 0)])
    >>> [(plan.cached_depth, sorted(plan.depths_to_store)) for plan in plans]
    [(0, [3]), (3, [3]), (0, []), (3, []), (3, [])]
    """

    def drop_invalid(entries: set[_DepthAndView], frozen_depth: int) -> set[_DepthAndView]:
        return {(depth, view) for depth, view in entries if depth <= frozen_depth}

    def get_depths(entries: set[_DepthAndView], pass_view: int | None) -> frozenset[int]:
        return frozenset(depth for depth, view in entries if view == pass_view and depth)

    depths_to_store = []
    needed_later: set[_DepthAndView] = set()
    for frozen_depth, view in reversed(passes):
        needed_later = drop_invalid(needed_later, frozen_depth)
        depths_to_store.append(get_depths(needed_later, view))
        needed_later.add((frozen_depth, view))
    cache_plans = []
    stored: set[_DepthAndView] = set()
    for (frozen_depth, view), depths in zip(passes, reversed(depths_to_store), strict=True):
        stored = drop_invalid(stored, frozen_depth)
        cache_plans.append(CachePlan(view, max(get_depths(stored, view), default=0), depths))
        stored |= {(depth, view) for depth in depths}
    return cache_plans


def _split_by_epoch(first_batch: int, step_count: int, steps_per_epoch: int) -> tuple[range, ...]:
    """Return the batch indices that `step_count` consecutive steps read in each epoch.

    >>> _split_by_epoch(3, 7, steps_per_epoch=4)
    (range(3, 4), range(0, 4), range(0, 2))
    """
    end = first_batch + step_count
    bounds = [first_batch, *range(steps_per_epoch, end, steps_per_epoch), end]
    return tuple(
        range(start % steps_per_epoch, start % steps_per_epoch + stop - start)
        for start, stop in itertools.pairwise(bounds)
    )


def _create_extension(schedule: Schedule, epochs: int) -> Schedule:
    """Return a schedule that repeats the last phase for `epochs`, with its own warmup and decay."""
    last_phase = schedule.phases[-1]
    if last_phase.solve:
        raise InputError(
            "This schedule ends by fitting the head, so it has no learning rates for more epochs."
        )
    return Schedule([dataclasses.replace(last_phase, epochs=epochs, steps=None)], schedule.curve)


def _tabulate_learning_rates(
    schedule: Schedule, phase_index: int, groups: Sequence[str], steps_per_epoch: int
) -> np.ndarray:
    """Return the learning rates of a phase, as [steps, groups]."""
    steps = np.arange(schedule.phases[phase_index].length(steps_per_epoch))
    if not len(steps):
        return np.zeros((0, len(groups)), np.float32)
    group_schedules = schedule.rate_schedules(phase_index, steps_per_epoch)

    def compute_row(step: jax.Array) -> jax.Array:
        return jnp.array([group_schedules[group](step) for group in groups], jnp.float32)

    return np.asarray(jax.jit(jax.vmap(compute_row))(steps))
