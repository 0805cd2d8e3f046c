"""The learning rate range test: raise a phase's learning rates at each step, and record the loss."""

import dataclasses
import itertools
import math
from collections.abc import Iterator

import numpy as np

from flaxtune.execution import devices
from flaxtune.execution.stage_runner import StageRunner
from flaxtune.storage.progress import TrainingProgress
from flaxtune.system.concurrency import run_in_background
from flaxtune.training.batching import ProgressCallback, SizedBatch, iterate_training_batches
from flaxtune.training.data import TrainingData
from flaxtune.training.feature_cache import FeatureCache
from flaxtune.training.head_fitting import fit_head
from flaxtune.training.plan import CachePlan, TrainingPlan
from flaxtune.training.state import TrainState
from flaxtune.training.train_step import StepTotals, TrainStep

STEP_COUNT = 100
IGNORED_STEP_COUNT = 10  # the smoothed loss of the first steps is too noisy
ABSOLUTE_RATE_RANGE = (1e-6, 1.0)
RELATIVE_RATE_RANGE = (3e-5, 30.0)
LOSS_SMOOTHING = 0.9  # the decay of the exponential moving average
# Multiples of the lowest loss.
MAX_STABLE_LOSS_RATIO = 1.25
DIVERGENCE_LOSS_RATIO = 4.0


def run_range_test(
    data: TrainingData,
    runner: StageRunner,
    plan: TrainingPlan,
    phase_index: int,
    show_progress: ProgressCallback,
) -> tuple[list[float], list[float]]:
    """Return the highest group's learning rate and the smoothed loss at each step, until the loss diverges.

    The test starts from a copy of the initial weights, whose head is fitted if an earlier phase fits it.
    """
    phase = plan.phases[phase_index]
    step = TrainStep(data, runner, plan, phase_index)
    view_count = runner.inputs.views
    batch_range = range(data.host_sharding.steps_per_epoch)
    weights = runner.sharding_policy.put_global(runner.model.initial_weights)
    repeats_examples = plan.settings.cache and view_count and len(batch_range) < STEP_COUNT
    depths_to_store = frozenset({phase.frozen_depth} - {0} if repeats_examples else ())

    head_phases = [
        earlier for earlier in plan.phases[:phase_index] if earlier.fits_head and not earlier.fits_kernel_head
    ]
    if head_phases:
        head_phase = dataclasses.replace(
            head_phases[0], train_cache_plans=(CachePlan(0, 0, depths_to_store),)
        )
        with run_in_background(step.compile):
            features = FeatureCache(data, runner, plan.settings, weights, head_phase.frozen_depth)
            weights = fit_head(data, runner, plan, head_phase, features, weights, show_progress).weights

    features = FeatureCache(data, runner, plan.settings, weights, phase.frozen_depth)
    peak_rates = phase.learning_rates.max(0)
    group_ratios = peak_rates / peak_rates.max() if peak_rates.any() else np.ones_like(peak_rates)
    state = TrainState(weights, None, TrainingProgress())
    step.init_state(state)
    # The step donates the buffers of `state`, so the frozen stages read a copy.
    frozen_weights = runner.sharding_policy.put_local(devices.copy_to_host(weights))

    def iterate_batches() -> Iterator[SizedBatch]:
        for epoch in itertools.count():
            cache_plan = CachePlan(epoch % view_count if view_count else epoch, 0, depths_to_store)
            yield from iterate_training_batches(
                data, runner, features, frozen_weights, epoch, batch_range, cache_plan
            )

    rate_range = RELATIVE_RATE_RANGE if phase.phase.relative else ABSOLUTE_RATE_RANGE
    learning_rates = np.geomspace(*rate_range, STEP_COUNT).tolist()
    losses: list[float] = []
    smoothed_loss_sum = 0.0
    smoothed_count = 0.0
    for learning_rate, (batch, example_count, length) in zip(learning_rates, iterate_batches(), strict=False):
        totals = StepTotals.from_array(step(state, learning_rate * group_ratios, len(losses), batch, length))
        smoothed_loss_sum = (
            LOSS_SMOOTHING * smoothed_loss_sum + totals.get_mean_loss(example_count) * example_count
        )
        smoothed_count = LOSS_SMOOTHING * smoothed_count + example_count
        if not math.isfinite(smoothed_loss_sum):
            break
        losses.append(smoothed_loss_sum / smoothed_count)
        show_progress("range test", len(losses), STEP_COUNT)
        if losses[-1] > DIVERGENCE_LOSS_RATIO * min(losses[IGNORED_STEP_COUNT:], default=math.inf):
            break
    return learning_rates[: len(losses)], losses


def suggest_learning_rate(learning_rates: list[float], losses: list[float]) -> float | None:
    """Return a fifth of the highest learning rate whose loss is near the minimum, if there is one.

    >>> suggest_learning_rate([0.001] * 10 + [0.01, 0.1, 1.0], [2.0] * 10 + [1.0, 1.1, 3.0])
    0.02
    """
    learning_rates = learning_rates[IGNORED_STEP_COUNT:]
    losses = losses[IGNORED_STEP_COUNT:]
    stable_rates = [
        learning_rate
        for learning_rate, loss in zip(learning_rates, losses, strict=True)
        if loss <= MAX_STABLE_LOSS_RATIO * min(losses)
    ]
    return float(f"{stable_rates[-1] / 5:.2g}") if stable_rates else None
