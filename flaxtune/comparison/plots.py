"""The plots that compare schedules on one data set."""

import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, MaxNLocator

from flaxtune.comparison.statistics import SPLIT_NAMES, MeanEstimate, ScheduleSummary
from flaxtune.report import formats, plots
from flaxtune.tasks.metrics.metric import Metric

LineStyle = Mapping[str, Any]  # keyword arguments of `Axes.plot`
LineStyles = Mapping[str, LineStyle]

NAIVE_SCHEDULE = "full"
_COLORS = (plots.BLUE, plots.ORANGE, "#2a9670", "#c62817", "#8659b5", "#2aa9c9", "#d565a8", "#8c6d31")
_COST_TITLES = {"seconds": "seconds", "flops": "FLOPs", "peak_memory": "peak memory of a step (bytes)"}
_create_panels = partial(plots.create_panels, right=0.81)  # leaves space for the legend


def assign_line_styles(schedules: Iterable[str]) -> LineStyles:
    """Return a color and a marker for each schedule. Naive fine-tuning is always black and dashed."""
    colors = itertools.cycle(_COLORS)
    markers = itertools.cycle("o^DvP")
    return {
        name: {"color": plots.BLACK, "marker": "s", "linestyle": "dashed"}
        if name == NAIVE_SCHEDULE
        else {"color": next(colors), "marker": next(markers)}
        for name in schedules
    }


@plots.apply_style()
def plot_progress(
    histories: Mapping[str, Sequence[plots.History]], styles: LineStyles, metric: Metric
) -> str:
    """Return an SVG of each schedule's validation score by epoch and by time: its runs and their mean."""
    figure, panels = _create_panels(2)
    for axes, x_key in zip(panels, ["epoch", "seconds"], strict=True):
        keys = (x_key, f"val_{metric.name}")
        for name, runs in histories.items():
            curves = [np.stack([plots.get_history_column(run, key) for key in keys]) for run in runs]
            for curve in curves:
                axes.plot(*curve, color=styles[name]["color"], alpha=0.25, linewidth=0.7)
            common_length = min(map(len, runs))
            mean_curve = np.mean([curve[:, :common_length] for curve in curves], 0)
            axes.plot(*mean_curve, **styles[name], markevery=1 + common_length // 20, zorder=3)
        plots.label_metric(axes, metric, "validation ")
    plots.label_epochs(panels[0])
    panels[1].set(xlabel="seconds", xlim=(0, None))
    return _render_with_legend(figure, histories, styles)


@plots.apply_style()
def plot_costs(summaries: Sequence[ScheduleSummary], styles: LineStyles, metric: Metric) -> str:
    """Return an SVG of each schedule's mean score and its interval against time, FLOPs and memory."""
    figure, panels = _create_panels(len(_COST_TITLES))
    for axes, (cost_name, title) in zip(panels, _COST_TITLES.items(), strict=True):
        for summary in summaries:
            if summary.score and (cost := summary.costs[cost_name]) is not None:
                _draw_score(axes, cost, summary.score, styles[summary.schedule])
        max_cost = max(summary.costs[cost_name] or 0 for summary in summaries)
        axes.set(xlabel=title, xlim=(0, 1.08 * (max_cost or 1)))
        axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 3, 5, 10]))
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: formats.format_quantity(value)))
        plots.label_metric(axes, metric, SPLIT_NAMES[summaries[0].split] + " ")
    return _render_with_legend(figure, [summary.schedule for summary in summaries], styles)


def _draw_score(axes: Axes, cost: float, score: MeanEstimate, style: LineStyle) -> None:
    """Draw the mean with its confidence interval, or with the two values that are too few for one."""
    axes.plot(cost, score.mean, **style, markersize=6)
    range_style: LineStyle = (
        {"linestyle": "none", "marker": "."} if score.margin is None else {"linewidth": 0.9}
    )
    axes.plot([cost, cost], [score.low, score.high], color=style["color"], **range_style)


def _render_with_legend(figure: Figure, schedules: Collection[str], styles: LineStyles) -> str:
    lines = [Line2D([], [], **styles[name]) for name in schedules]
    names = [
        f"{name} (naive)" if name == NAIVE_SCHEDULE else formats.shorten_name(name, 23) for name in schedules
    ]
    figure.legend(lines, names, loc="upper left", bbox_to_anchor=(0.815, 0.95))
    return plots.to_svg(figure)
