"""The training loop: phases, their epochs, and a checkpoint after each epoch."""

import collections
import contextlib
import dataclasses
import math
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from flaxtune.execution import devices
from flaxtune.execution.stage_runner import StageRunner
from flaxtune.execution.staged_model import ModelState
from flaxtune.heads.kernel_search import KernelSearchResult
from flaxtune.process import release_free_memory
from flaxtune.storage.checkpoints import Checkpoints
from flaxtune.storage.progress import EpochRecord, EpochTotals, TrainingProgress, format_checkpoint_name
from flaxtune.system.concurrency import prefetch, run_in_background
from flaxtune.system.console import Console
from flaxtune.tasks.metrics.metric import find_metric
from flaxtune.training.batching import iterate_training_batches
from flaxtune.training.cost import Cost, estimate_call_cost, estimate_stage_cost
from flaxtune.training.data import TrainingData
from flaxtune.training.evaluation import SplitOutputs, compute_scores, compute_split_outputs, fit_calibration
from flaxtune.training.feature_cache import FeatureCache
from flaxtune.training.head_fitting import fit_head
from flaxtune.training.kernel_fitting import fit_kernel_head
from flaxtune.training.messages import format_epoch_line, format_phase_table
from flaxtune.training.phase_policy import Decision, has_time_for_epoch, should_fine_tune, should_refit_head
from flaxtune.training.plan import CachePlan, PhasePlan, TrainingPlan, assign_cache_plans
from flaxtune.training.state import TrainState
from flaxtune.training.stopping import catch_stop_signals, check_loss
from flaxtune.training.train_step import StepTotals, TrainStep

MAX_PENDING_STEPS = 2  # steps that are dispatched asynchronously before the host reads a loss
SYNC_INTERVAL_STEPS = 10  # steps between the collective calls in which hosts agree to save or stop


class TrainingResult(NamedTuple):
    """The end of training.

    Attributes:
        model_state: the model in the last checkpoint, which need not be the best one.
        val_outputs: that model's outputs on the validation split, unless an earlier process computed them.
        end_time: the value of `time.perf_counter()` up to which `progress.seconds` counts.
    """

    model_state: ModelState
    progress: TrainingProgress
    val_outputs: SplitOutputs | None
    end_time: float


class _PendingStep(NamedTuple):
    """A dispatched step whose totals the host has not read yet."""

    totals: jax.Array
    example_count: int
    step: int
    learning_rates: np.ndarray


@dataclasses.dataclass(eq=False)
class Trainer:
    """Trains from `state`, which it updates, to the end of `plan`.

    Attributes:
        on_epoch: called with the history after each epoch's checkpoint is saved.
        on_step: called with a record of each step.
        start_time: the value of `time.perf_counter()` from which this process's time counts.
        use_estimated_time: count the estimated duration of the work instead of the wall-clock time.
    """

    data: TrainingData
    runner: StageRunner
    plan: TrainingPlan
    state: TrainState
    checkpoints: Checkpoints
    console: Console
    on_epoch: Callable[[list[EpochRecord]], None]
    on_step: Callable[[EpochRecord], object] | None
    start_time: float
    use_estimated_time: bool = False

    def __post_init__(self) -> None:
        self._settings = self.plan.settings
        self._progress = self.state.progress
        self._step: TrainStep | None = None  # of the current phase, if that takes gradient steps
        self._val_outputs: SplitOutputs | None = None
        self._last_cost_time = self.start_time
        self._last_save_time = time.monotonic()
        self._stop_requested = threading.Event()

    def run(self) -> TrainingResult:
        """Run the remaining phases. After SIGINT or SIGTERM, save and raise `KeyboardInterrupt`."""
        with catch_stop_signals() as self._stop_requested:
            while not self._is_finished:
                self._run_phase(self._plan_current_phase())
        model_state = ModelState(self.state.weights, self.state.kernel_head)
        return TrainingResult(model_state, self._progress, self._val_outputs, self._last_cost_time)

    @property
    def _is_finished(self) -> bool:
        return self._progress.phase == len(self.plan.phases)

    def _plan_current_phase(self) -> PhasePlan:
        """Return the current phase, with cache plans that allow for earlier phases that stopped early."""
        progress = self._progress
        pass_counts = {index: len(progress.get_phase_records(index)) for index in range(progress.phase)}
        phases = assign_cache_plans(
            self.plan.phases, self.runner.inputs.views, self._settings.cache, pass_counts
        )
        return phases[progress.phase]

    def _run_phase(self, phase: PhasePlan) -> None:
        state = self.state
        progress = self._progress
        self.console.print_message(format_phase_table(self.runner.model, phase))
        features = FeatureCache(self.data, self.runner, self._settings, state.weights, phase.frozen_depth)
        self._step = None
        state.kernel_head = None
        if self.data.warm_start and not progress.history:
            self._evaluate_starting_model(phase, features)
        if phase.fits_head:
            with run_in_background(lambda: self._compile_next_step(phase)):
                self._fit_head(phase, features)
            return
        self.console.show_progress("compiling")
        self._step = TrainStep(self.data, self.runner, self.plan, phase.index)
        self._step.compile()
        if progress.optimizer_phase != phase.index:
            self._step.init_state(state)
            progress.optimizer_phase = phase.index
        release_free_memory()
        while progress.phase == phase.index:
            self._run_epoch(phase, features, self._step)

    def _compile_next_step(self, phase: PhasePlan) -> None:
        next_phase = self._get_next_phase(phase)
        if next_phase is None or next_phase.fits_head:
            return
        may_be_skipped = phase.fits_kernel_head and next_phase.is_conditional
        if not may_be_skipped:
            TrainStep(self.data, self.runner, self.plan, next_phase.index).compile()

    def _get_next_phase(self, phase: PhasePlan) -> PhasePlan | None:
        next_index = phase.index + 1
        return self.plan.phases[next_index] if next_index < len(self.plan.phases) else None

    def _evaluate_starting_model(self, phase: PhasePlan, features: FeatureCache) -> None:
        """Make the starting model a candidate for the best, so that a warm start never ends below it."""
        depths_to_store = frozenset({phase.frozen_depth} if self._settings.cache else ())
        record = {"epoch": 0, "phase": None, "step": 0, "solved": False} | self._name_train_metrics(
            None, None
        )
        self._validate_and_record(
            features, CachePlan(None, 0, depths_to_store), record, {}, is_relative=False
        )
        self._save_checkpoint()
        self.on_epoch(self._progress.history)

    def _fit_head(self, phase: PhasePlan, features: FeatureCache) -> None:
        state = self.state
        progress = self._progress

        def show_progress(label: str, done_count: int, total_count: int) -> None:
            self.console.show_progress(label, done_count, total_count)
            if self._stop_requested.is_set() and jax.process_count() == 1:  # all earlier phases are saved
                self._stop_training()

        search = None
        if phase.fits_kernel_head:
            state.kernel_head, search, progress.totals, cost = fit_kernel_head(
                self.data, self.runner, phase, features, state.weights, show_progress
            )
        else:
            state.weights, progress.totals, cost = fit_head(
                self.data, self.runner, self.plan, phase, features, state.weights, show_progress
            )
        self._discard_optimizer_state()
        self._add_cost(cost)
        memory_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves((state.weights, state.kernel_head)))
        self._end_epoch(phase, features, dict.fromkeys(phase.groups, 0.0), memory_bytes, search)

    def _run_epoch(self, phase: PhasePlan, features: FeatureCache, step: TrainStep) -> None:
        """Run the rest of the current pass, which is an epoch or the part of one that lies in `phase`."""
        state = self.state
        progress = self._progress
        pass_index = len(progress.get_phase_records(phase.index))
        batch_range = phase.batch_ranges[pass_index]
        cache_plan = phase.train_cache_plans[pass_index]
        first_step = progress.phase_step - progress.epoch_step
        learning_rates = phase.learning_rates[first_step : first_step + len(batch_range)]
        # Gathering sharded weights is a collective call, which the prefetching thread must not make.
        weights = (
            self.runner.sharding_policy.put_local(state.weights) if phase.frozen_depth else state.weights
        )
        batches = iterate_training_batches(
            self.data,
            self.runner,
            features,
            weights,
            progress.epoch,
            batch_range[progress.epoch_step :],
            cache_plan,
        )
        del weights  # a gathered copy is freed when `batches` ends
        if not step.largest_function.is_lightweight:
            batches = prefetch(batches, depth=1)
        pending_steps: collections.deque[_PendingStep] = collections.deque()

        def wait_for_steps(max_pending: int) -> None:
            while len(pending_steps) > max_pending:
                self._record_step(phase, pending_steps.popleft())

        with contextlib.closing(batches):
            for batch, example_count, length in batches:
                step_rates = learning_rates[progress.epoch_step]
                totals = step(state, step_rates, progress.step, batch, length)
                progress.step += 1
                progress.phase_step += 1
                progress.epoch_step += 1
                pending_steps.append(_PendingStep(totals, example_count, progress.step, step_rates))
                wait_for_steps(MAX_PENDING_STEPS if step.largest_function.can_dispatch_async else 0)
                self.console.show_progress(
                    f"epoch {progress.epoch + 1}", progress.epoch_step, len(batch_range)
                )
                if progress.epoch_step < len(batch_range):
                    should_stop, should_save = self._poll_stop_and_save()
                    if should_stop or should_save:
                        wait_for_steps(0)
                        self._save_checkpoint()
                    if should_stop:
                        self._stop_training()
        wait_for_steps(0)
        self._add_cost(self._estimate_pass_cost(phase, step, pass_index))
        peak_rates = {
            group: float(f"{peak_rate:.6g}")
            for group, peak_rate in zip(phase.groups, learning_rates.max(0), strict=True)
        }
        self._end_epoch(phase, features, peak_rates, step.largest_function.memory_bytes)

    def _poll_stop_and_save(self) -> tuple[bool, bool]:
        """Return whether any host was asked to stop, and whether a periodic checkpoint is due on any host."""
        if jax.process_count() > 1 and self._progress.step % SYNC_INTERVAL_STEPS:
            return False, False
        is_save_due = time.monotonic() - self._last_save_time >= 60 * self._settings.save_minutes
        should_stop, should_save = devices.is_set_on_any_host([self._stop_requested.is_set(), is_save_due])
        return should_stop, should_save

    def _record_step(self, phase: PhasePlan, pending: _PendingStep) -> None:
        """Wait for a step, check its loss, and add it to the epoch's totals."""
        progress = self._progress
        totals = StepTotals.from_array(pending.totals)
        learning_rates = dict(zip(phase.groups, pending.learning_rates.tolist(), strict=True))
        loss = totals.get_mean_loss(pending.example_count)
        if progress.first_loss is None and totals.loss_weight != 0:
            progress.first_loss = abs(loss)
        check_loss(
            loss, max(progress.first_loss or 0, self.data.task.baseline_loss), pending.step, learning_rates
        )
        if self.on_step:
            self.on_step(
                {"step": pending.step, "epoch": progress.epoch + 1, "loss": loss, "rates": learning_rates}
            )
        progress.totals = EpochTotals(
            progress.totals.loss_sum + totals.loss_sum,
            progress.totals.correct_count + totals.correct_count,
            progress.totals.example_count + pending.example_count,
        )
        if totals.loss_weight is not None:
            progress.loss_weight = (progress.loss_weight or 0) + totals.loss_weight

    def _estimate_pass_cost(self, phase: PhasePlan, step: TrainStep, pass_index: int) -> Cost:
        data = self.data
        progress = self._progress
        indices = data.get_indices("train")[: progress.totals.example_count]
        cached_depth = phase.train_cache_plans[pass_index].cached_depth
        frozen_cost = estimate_stage_cost(
            self.runner, data.lengths[indices], cached_depth, phase.frozen_depth
        )
        batch_lengths = data.host_sharding.get_epoch_batches(progress.epoch).lengths[
            phase.batch_ranges[pass_index]
        ]
        return sum(
            (estimate_call_cost(step.get_function(length), 1) for length in batch_lengths.tolist()),
            frozen_cost,
        )

    def _end_epoch(
        self,
        phase: PhasePlan,
        features: FeatureCache,
        peak_rates: dict[str, float],
        memory_bytes: int,
        search: KernelSearchResult | None = None,
    ) -> None:
        """Validate, decide whether the phase and the run continue, and save a checkpoint."""
        progress = self._progress
        pass_index = len(progress.get_phase_records(phase.index))
        loss_sum, correct_count, example_count = progress.totals
        mean_loss = StepTotals(loss_sum, correct_count, progress.loss_weight).get_mean_loss(example_count)
        record: EpochRecord = {
            "epoch": progress.epoch if phase.fits_head else progress.epoch + 1,
            "phase": phase.index,
            "step": progress.step,
            "solved": phase.fits_head,
            **self._name_train_metrics(mean_loss, correct_count / example_count),
        }
        if search:
            record["wide"] = search.to_dict()
        progress.epoch += phase.completes_epochs[pass_index]
        progress.epoch_step = 0
        progress.totals = EpochTotals()
        progress.loss_weight = None
        progress.peak_memory = max(progress.peak_memory, memory_bytes)
        cache_plan = phase.val_cache_plans[pass_index]
        self._validate_and_record(features, cache_plan, record, peak_rates, is_relative=phase.phase.relative)

        ends_phase = progress.phase_step == phase.step_count or self._has_reached_plateau(phase)
        if timeout_decision := self._check_time_budget(phase, ends_phase):
            self._end_phase(timeout_decision)
        elif ends_phase:
            self._end_phase(self._decide_next_phase(phase, search))
        if self._is_finished:
            self._discard_optimizer_state()
        self._save_checkpoint()
        self.on_epoch(progress.history)
        if devices.is_set_on_any_host(self._stop_requested.is_set()):
            self._stop_training()

    def _name_train_metrics(self, loss: float | None, running_value: float | None) -> EpochRecord:
        name = self.data.task.running_metric
        return {"train_loss": loss} | ({f"train_{name}": running_value} if name else {})

    def _validate_and_record(
        self,
        features: FeatureCache,
        cache_plan: CachePlan,
        record: EpochRecord,
        learning_rates: dict[str, float],
        *,
        is_relative: bool,
    ) -> None:
        """Evaluate the model, append `record` with the validation metrics to the history, and print it."""
        data = self.data
        runner = self.runner
        self._val_outputs = compute_split_outputs(
            data,
            runner,
            features,
            self._get_evaluation_state(),
            "val",
            batch_size=self._settings.batch_size,
            depths_to_store=cache_plan.depths_to_store,
            show_progress=self.console.show_progress,
        )
        scores = compute_scores(data.task, self._val_outputs, data.get_targets("val"))
        check_loss(scores["loss"], math.inf, record["step"], learning_rates)
        val_lengths = data.lengths[data.get_indices("val")]
        self._add_cost(estimate_stage_cost(runner, val_lengths, cache_plan.cached_depth, runner.stage_count))
        applied_rates = (
            self._step.get_applied_rates(self.state, learning_rates) if self._step else learning_rates
        )
        record = {
            **record,
            **{f"val_{name}": value for name, value in scores.items()},
            "calibration": fit_calibration(data, self._settings, self._val_outputs).to_dict(),
            "rates": learning_rates,
            "relative": is_relative,
            "applied_rates": applied_rates,
            "seconds": round(self._progress.seconds, 3),
        }
        self._progress.history.append(record)
        self.console.print_message(format_epoch_line(data.task, self.plan, record))

    def _has_reached_plateau(self, phase: PhasePlan) -> bool:
        plateau = phase.phase.until
        if plateau is None:
            return False
        metric = find_metric(plateau.metric, self.data.task.metrics)
        records = self._progress.get_phase_records(phase.index)
        signed_scores = [metric.merit(record[f"val_{metric.name}"]) for record in records]
        return plateau.reached(signed_scores, lower_is_better=False)

    def _check_time_budget(self, phase: PhasePlan, ends_phase: bool) -> Decision | None:
        """Return a decision to stop if another epoch would exceed `minutes` on any host."""
        minutes = self._settings.minutes
        ends_run = ends_phase and self._get_next_phase(phase) is None
        if minutes is None or phase.fits_head or ends_run:
            return None
        decision = has_time_for_epoch(self._progress.history, minutes)
        return decision if devices.is_set_on_any_host(not decision.should_continue) else None

    def _decide_next_phase(self, phase: PhasePlan, search: KernelSearchResult | None) -> Decision | None:
        """Return whether the next phase runs, if it is a conditional one."""
        next_phase = self._get_next_phase(phase)
        if next_phase is None or not next_phase.is_conditional:
            return None
        if next_phase.fits_kernel_head:
            return should_refit_head(self._progress.history, self.plan.selection_metric)
        return should_fine_tune(search) if search else None

    def _end_phase(self, decision: Decision | None) -> None:
        progress = self._progress
        progress.phase += 1
        progress.phase_step = 0
        self.state.weights = self._get_evaluation_state().weights
        self.state.average = None
        if decision:
            self.console.print_message(decision.reason)
            progress.history[-1]["decision"] = decision.reason
            if devices.is_set_on_any_host(not decision.should_continue):
                progress.phase = len(self.plan.phases)

    def _get_evaluation_state(self) -> ModelState:
        weights = self._step.get_evaluation_weights(self.state) if self._step else self.state.weights
        return ModelState(weights, self.state.kernel_head)

    def _discard_optimizer_state(self) -> None:
        self.state.optimizer = None
        self._progress.optimizer_phase = None

    def _add_cost(self, cost: Cost) -> None:
        now = time.perf_counter()
        self._progress.flops += cost.flops
        self._progress.seconds += cost.seconds if self.use_estimated_time else now - self._last_cost_time
        self._last_cost_time = now

    def _save_checkpoint(self) -> None:
        """Save the state, and delete every other checkpoint except the best and the previous one."""
        state = self.state
        progress = self._progress
        self._add_cost(Cost())
        earlier_names = self.checkpoints.list_names()
        weights, kernel_head = self._get_evaluation_state()
        parts = {"model": weights, "optimizer": state.optimizer, "wide": kernel_head}
        if self._step and state.average is not None:
            parts["average"] = (state.average, self._step.select_trainable(state.weights.params))
        self.checkpoints.save(progress, parts)
        names_to_keep = [progress.checkpoint_name]
        if not self._is_finished:  # a fallback, in case the new checkpoint becomes corrupt
            names_to_keep += earlier_names[-1:]
        candidate_names = [*earlier_names, progress.checkpoint_name]
        if self.data.warm_start and self.data.warm_start.has_new_outputs:
            # The starting model never predicts the new outputs, however well it scores on the others.
            candidate_names = [name for name in candidate_names if name != format_checkpoint_name(1)]
        if best := progress.find_best_checkpoint(self.plan.selection_metric, candidate_names):
            best_name, _ = best
            names_to_keep.append(best_name)
        self.checkpoints.delete_all_except(names_to_keep)
        self._last_save_time = time.monotonic()

    def _stop_training(self) -> None:
        self.console.print_message(
            f"Stopped and saved at step {self._progress.step}. Repeat the command to resume."
        )
        if jax.process_count() > 1:  # the hosts exit together, or the slower ones abort when the first exits
            jax.distributed.shutdown()
        raise KeyboardInterrupt
