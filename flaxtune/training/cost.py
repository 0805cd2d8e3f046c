"""Estimating the FLOPs, memory and duration of a run.

The estimates follow from the plan and the traced stages, so what other runs have cached has no effect.

A stage is one of the submodules that a model applies in sequence.
"""

import dataclasses
import functools
import timeit
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from flaxtune.execution.compiled import CompiledFunction
from flaxtune.execution.device_cache import count_bytes
from flaxtune.execution.operation_counts import OperationCounts
from flaxtune.execution.stage_runner import StageRunner
from flaxtune.ops.backend import is_cpu_backend
from flaxtune.ops.matmul import matmul
from flaxtune.training.data import TrainingData
from flaxtune.training.plan import PhasePlan

# A training step, relative to its forward pass.
STEP_FLOPS_FACTOR = 3  # the forward pass, the gradient of the inputs, and the gradient of the weights
STEP_OPERATIONS_FACTOR = 4  # including the optimizer's operations
SAVED_ARRAYS_PER_PRODUCT = 3  # activations that are kept for the backward pass

# Durations on the reference host, where Python sums a million integers in `REFERENCE_LOOP_SECONDS`.
REFERENCE_LOOP_SECONDS = 0.008
STARTUP_SECONDS = 5.0
COMPILE_SECONDS_PER_OPERATION = 1.7e-3
SAVE_SECONDS_PER_PARAMETER = 1.2e-8

# Memory-bound work, in units of the time of one FLOP of a large matrix product.
FLOP_COST = 1.5
OUTPUT_ELEMENT_COST = 200
UPDATE_COST = 600


@dataclasses.dataclass(frozen=True)
class Cost:
    """The cost of work that has run. `seconds` follows from the measured time per call of each function."""

    flops: float = 0.0
    seconds: float = 0.0

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(self.flops + other.flops, self.seconds + other.seconds)


class CostEstimate(NamedTuple):
    """The work of a run in which no phase is skipped or stops early.

    Attributes:
        counts: the operations of all passes and steps.
        parameter_updates: the trainable parameters, summed over all steps.
        saved_parameters: the values that are written, summed over all checkpoints.
    """

    counts: OperationCounts
    parameter_updates: float
    saved_parameters: float


class MachineThroughput(NamedTuple):
    """The measured speed of a machine.

    Attributes:
        seconds_per_flop: in a large matrix product.
        host_slowdown: of one core, which imports, compiles and writes, relative to the reference host.
    """

    seconds_per_flop: float
    host_slowdown: float

    def estimate_seconds(self, estimate: CostEstimate) -> float:
        """Return the time that this machine needs for the work in `estimate`."""
        counts = estimate.counts
        equivalent_flops = (
            FLOP_COST * counts.flops
            + OUTPUT_ELEMENT_COST * counts.output_elements
            + UPDATE_COST * estimate.parameter_updates
        )
        host_seconds = (
            STARTUP_SECONDS
            + COMPILE_SECONDS_PER_OPERATION * counts.operations
            + SAVE_SECONDS_PER_PARAMETER * estimate.saved_parameters
        )
        return self.seconds_per_flop * equivalent_flops + self.host_slowdown * host_seconds


@functools.cache
def measure_throughput(dtype: np.dtype) -> MachineThroughput:
    """Benchmark this machine with activations of `dtype`, in about 0.2 seconds."""
    size = 1024 if is_cpu_backend() else 4096
    inputs = jax.device_put(np.ones((size, size), dtype))
    kernel = jax.device_put(np.ones((size, size), np.float32))
    function = CompiledFunction(matmul, (inputs, kernel))
    for _ in range(8):
        function(inputs, kernel)
    loop_seconds = min(timeit.repeat(lambda: sum(range(10**6)), number=1, repeat=3))
    seconds_per_flop = function.seconds_per_call / function.counts.flops / jax.device_count()
    return MachineThroughput(seconds_per_flop, loop_seconds / REFERENCE_LOOP_SECONDS)


def estimate_call_cost(function: CompiledFunction, call_count: float) -> Cost:
    """Return the cost of `call_count` calls of `function`."""
    return Cost(call_count * function.counts.flops, call_count * function.seconds_per_call)


def estimate_stage_cost(runner: StageRunner, lengths: np.ndarray, cached_depth: int, depth: int) -> Cost:
    """Return the cost of computing the output at `depth`, for examples with these `lengths`.

    The computation starts from the output at `cached_depth`, or from the decoded examples if that is 0.
    """
    calls = _list_stage_calls(runner, lengths, cached_depth, depth)
    return sum((estimate_call_cost(function, call_count) for function, call_count in calls), Cost())


def count_forward_operations(
    runner: StageRunner, lengths: np.ndarray, cached_depth: int, depth: int
) -> OperationCounts:
    """Return the operation counts of the computation that `estimate_stage_cost` describes."""
    calls = _list_stage_calls(runner, lengths, cached_depth, depth)
    return sum((function.counts * call_count for function, call_count in calls), OperationCounts())


def count_step_operations(data: TrainingData, runner: StageRunner, phase: PhasePlan) -> OperationCounts:
    """Estimate the operations of one step of `phase` from the forward pass, without tracing the step."""
    lengths = data.lengths[data.get_indices("train")]
    forward_counts = count_forward_operations(runner, lengths, phase.frozen_depth, runner.stage_count)
    return forward_counts * (STEP_FLOPS_FACTOR * data.host_sharding.batch_size / len(lengths))


def estimate_step_memory(
    data: TrainingData, runner: StageRunner, phase: PhasePlan, microbatch_count: int
) -> float:
    """Estimate the bytes on each device of the weights, the optimizer and the saved activations."""
    model = runner.model
    optimizer_bytes = 3 * 4 * model.count_parameters(phase.groups)  # a gradient and two moments, in float32
    forward_elements = count_step_operations(data, runner, phase).output_elements / STEP_FLOPS_FACTOR
    elements_per_device = forward_elements / microbatch_count / jax.device_count()
    activation_bytes = SAVED_ARRAYS_PER_PRODUCT * elements_per_device * np.dtype(runner.dtype).itemsize
    return count_bytes(model.initial_weights) + optimizer_bytes + activation_bytes


def estimate_run_cost(data: TrainingData, runner: StageRunner, phases: Sequence[PhasePlan]) -> CostEstimate:
    """Estimate the work of `phases` and of the final evaluation, without compiling anything."""

    def count_pass(split: str, cached_depth: int, depth: int) -> OperationCounts:
        return count_forward_operations(runner, data.lengths[data.get_indices(split)], cached_depth, depth)

    model = runner.model
    counts = [count_pass(split, 0, runner.stage_count) for split in ("val", "test")]
    distinct_lengths = np.unique(data.lengths).tolist()
    stage_functions = {stage.function for length in distinct_lengths for stage in runner.list_stages(length)}
    compiled_operations = sum(function.counts.operations for function in stage_functions)
    # A step's counts cover every example length, but it is compiled only for the lengths of the batches.
    compiled_length_fraction = len(np.unique(data.host_sharding.batch_lengths)) / len(distinct_lengths)
    checkpoint_size = model.count_parameters({group for phase in phases for group in phase.groups})
    parameter_updates = 0
    saved_parameters = 0
    for phase in phases:
        counts += [
            count_pass("train", plan.cached_depth, phase.frozen_depth) for plan in phase.train_cache_plans
        ]
        counts += [count_pass("val", plan.cached_depth, runner.stage_count) for plan in phase.val_cache_plans]
        values_per_parameter = 1 if phase.fits_head else 3  # with the optimizer's two moments
        saved_parameters += checkpoint_size * phase.pass_count * values_per_parameter
        if not phase.fits_head:
            step_counts = count_step_operations(data, runner, phase)
            counts.append(step_counts * phase.step_count)
            compiled_operations += round(
                STEP_OPERATIONS_FACTOR * step_counts.operations * compiled_length_fraction
            )
            parameter_updates += model.count_parameters(phase.groups) * phase.step_count
    total = sum(counts, OperationCounts())
    return CostEstimate(
        OperationCounts(total.flops, total.output_elements, compiled_operations),
        parameter_updates,
        saved_parameters,
    )


def _list_stage_calls(
    runner: StageRunner, lengths: np.ndarray, cached_depth: int, depth: int
) -> list[tuple[CompiledFunction, float]]:
    """Return each function that computes the output at `depth`, with its fractional call count."""
    first_depth = cached_depth + 1 if cached_depth else 0
    calls = []
    for length, example_count in zip(*np.unique(lengths, return_counts=True), strict=True):
        stages = runner.list_stages(length)[first_depth : depth + 1]
        calls += [(stage.function, int(example_count) / stage.batch_size) for stage in stages]
    return calls
