"""`plan`: what a run would do, and what that would cost."""

import contextlib
from collections.abc import Sequence
from typing import Any, Unpack

import numpy as np

from flaxtune.builder.arguments import Location, Model, Settings, parse_arguments
from flaxtune.builder.build import BuiltRun, build_run
from flaxtune.builder.time_budget import choose_time_budget_settings, format_choice
from flaxtune.core.describe import describe
from flaxtune.core.schedule import Schedule
from flaxtune.execution.device_cache import count_bytes
from flaxtune.execution.process_cache import ProcessCache
from flaxtune.report.formats import format_duration, format_quantity
from flaxtune.system.console import Console
from flaxtune.system.text_table import format_table
from flaxtune.training.cost import (
    count_forward_operations,
    count_step_operations,
    estimate_run_cost,
    estimate_step_memory,
    measure_throughput,
)
from flaxtune.training.messages import format_data_summary, list_resolution_warnings
from flaxtune.training.plan import PhasePlan


def plan(
    data: Any = None,
    model: Model | None = None,
    out: Location | None = None,
    *,
    config: Location | None = None,
    quiet: bool = False,
    **settings: Unpack[Settings],
) -> str:
    """Describe what a run would do, without training. The arguments are those of `fine_tune`.

    Returns:
        Text that gives the targets by split, the groups and costs by phase, and the expected time.

    >>> import flaxtune as ft
    >>> "Expected time" in ft.plan("parts:7", image_size=32, quiet=True)
    True
    """
    request = parse_arguments(config, settings, data=data, model=model, out=out)
    with contextlib.closing(Console(quiet)) as console:
        cache = ProcessCache(request.config.budget)
        time_budget_settings = choose_time_budget_settings(request, cache, Console(quiet=True)).settings
        built = build_run(request.with_overrides(time_budget_settings), cache, console, compile_ahead=False)
    dataset = built.data.dataset
    task = built.data.task
    staged_model = built.runner.model
    phases = built.plan.phases
    targets_by_split = {split: built.data.get_targets(split) for split in dataset.splits}
    schedule = Schedule([phase.phase for phase in phases])
    warnings = dict.fromkeys(
        line for phase in phases for line in list_resolution_warnings(staged_model, phase)
    )
    return "\n\n".join(
        [
            format_data_summary(built.data, built.runner),
            format_table(task.reporter.tabulate_targets(targets_by_split)),
            *dataset.notes,
            describe(staged_model.initial_weights.params, staged_model.labels, schedule),
            _format_cost_table(built),
            _format_expected_time(built, time_budget_settings),
            *warnings,
        ]
    )


def _format_cost_table(built: BuiltRun) -> str:
    header = ["phase", "steps", "FLOPs per step", "step memory", "frozen stages", "frozen FLOPs", "cache"]
    table = format_table([header, *(_format_cost_row(built, phase) for phase in built.plan.phases)])
    return (
        f"{table}\nThe FLOPs and memory of a step are estimates.\n"
        "The frozen FLOPs are for one example, and the cache size is for one view of the training split."
    )


def _format_cost_row(built: BuiltRun, phase: PhasePlan) -> list[str]:
    data = built.data
    runner = built.runner
    step_cells = ["-", "-"]
    if not phase.fits_head:
        step_flops = count_step_operations(data, runner, phase).flops
        step_bytes = estimate_step_memory(data, runner, phase, built.config.accumulate)
        step_cells = [format_quantity(step_flops), format_quantity(step_bytes, "B")]
    frozen_cells = ["-", "-"]
    if depth := phase.frozen_depth:
        lengths = data.lengths[data.get_indices("train")]
        flops_per_example = count_forward_operations(runner, lengths, 0, depth).flops / len(lengths)
        cache_bytes = count_bytes(
            [runner.get_stage(depth, length).output_spec for length in lengths.tolist()]
        )
        frozen_cells = [format_quantity(flops_per_example), format_quantity(cache_bytes, "B")]
    return [str(phase.index), str(phase.step_count), *step_cells, str(depth), *frozen_cells]


def _format_expected_time(built: BuiltRun, time_budget_settings: dict[str, Any]) -> str:
    throughput = measure_throughput(np.dtype(built.runner.dtype))

    def format_estimate(phases: Sequence[PhasePlan]) -> str:
        return format_duration(
            throughput.estimate_seconds(estimate_run_cost(built.data, built.runner, phases))
        )

    all_phases = built.plan.phases
    required_phases = [phase for phase in all_phases if not phase.is_conditional]
    duration = format_estimate(all_phases)
    if len(required_phases) < len(all_phases):
        duration = (
            f"{format_estimate(required_phases)} if fine-tuning is skipped, and otherwise up to {duration}"
        )
    lines = [format_choice(built.config.minutes, time_budget_settings)] if built.config.minutes else []
    return "\n".join(
        [*lines, f"Expected time on this machine, excluding reading the data: about {duration}."]
    )
