"""`lr_find`: a learning rate range test for one phase, with a plot."""

import contextlib
import dataclasses
from pathlib import Path
from typing import Any, Unpack

from flaxtune.builder.arguments import Location, Model, Settings, parse_arguments
from flaxtune.builder.build import build_run
from flaxtune.errors import InputError
from flaxtune.execution.process_cache import ProcessCache
from flaxtune.storage.output_directories import get_output_directory
from flaxtune.system.console import Console
from flaxtune.training.lr_finder import run_range_test, suggest_learning_rate


@dataclasses.dataclass(frozen=True)
class RangeTestResult:
    """The result of `lr_find`. Each learning rate is that of the group with the highest one.

    Attributes:
        phase: the index of the tested phase.
        relative: whether the learning rates are relative to each tensor's scale.
        current: the phase's peak learning rate, before any `rate_factor`.
        rates: the learning rate of each step.
        losses: the smoothed loss after each step.
        suggested: the suggested peak learning rate, or None if the loss diverged at once.
        plot: the SVG file of the loss against the learning rate.
    """

    phase: int
    relative: bool
    current: float
    rates: list[float]
    losses: list[float]
    suggested: float | None
    plot: Path

    def __str__(self) -> str:
        suggestion = "no learning rate"
        if self.suggested:
            suggestion = f"a peak learning rate of {self.suggested:g}{' (relative)' if self.relative else ''}"
            if self.current:
                suggestion += f", which --set rate_factor={self.suggested / self.current:.2g} gives"
        return f"Suggested for phase {self.phase}: {suggestion}\nPlot: {self.plot}"


def lr_find(
    data: Any = None,
    model: Model | None = None,
    out: Location | None = None,
    *,
    config: Location | None = None,
    phase: int | None = None,
    quiet: bool = False,
    **settings: Unpack[Settings],
) -> RangeTestResult:
    """Run a learning rate range test on a phase, by default the last. The arguments are those of `fine_tune`.

    The test starts from the pretrained weights, with the head fitted if an earlier phase fits it. The
    plot is written beside the run directory, so that it does not affect a later run.

    Args:
        phase: the index of the phase, as `plan` shows it.

    Returns:
        The tested learning `rates`, their `losses`, the `suggested` one or None, and the path of the `plot`.

    >>> import flaxtune as ft
    >>> result = ft.lr_find("parts:7", image_size=32, schedule="linear_probe", quiet=True)
    >>> result.rates[0] < result.rates[-1], result.plot.suffix
    (True, '.svg')
    """
    from flaxtune.report.plots import plot_range_test

    request = parse_arguments(config, settings, data=data, model=model, out=out)
    with contextlib.closing(Console(quiet)) as console:
        built = build_run(request, ProcessCache(request.config.budget), console)
        phases = built.plan.phases
        valid_indices = [phase_plan.index for phase_plan in phases if not phase_plan.fits_head]
        index = max(valid_indices, default=0) if phase is None else phase
        if index not in valid_indices:
            raise InputError(
                f"Phase {index!r} takes no gradient steps. Those that do: {valid_indices or 'none'}."
            )
        learning_rates, losses = run_range_test(
            built.data, built.runner, built.plan, index, console.show_progress
        )
    suggested = suggest_learning_rate(learning_rates, losses)
    plot_file = Path(f"{get_output_directory(request.config)}-lr-find.svg")
    plot_file.parent.mkdir(parents=True, exist_ok=True)
    plot_range_test(plot_file, learning_rates, losses, suggested)
    phase_plan = phases[index]
    current = float(phase_plan.learning_rates.max()) / request.config.rate_factor
    return RangeTestResult(
        index, phase_plan.phase.relative, current, learning_rates, losses, suggested, plot_file
    )
