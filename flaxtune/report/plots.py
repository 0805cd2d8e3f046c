"""Plots with numeric axes, drawn by matplotlib without pyplot.

Margins are fixed and text is not converted to paths, since text layout is most of matplotlib's time.
"""

import contextlib
import io
import itertools
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullLocator

from flaxtune.report import formats
from flaxtune.system.atomic_files import atomic_write
from flaxtune.tasks.metrics.metric import Metric

History = Sequence[Mapping[str, Any]]

MAX_SCATTER_PANELS = 4
MAX_SCATTER_POINTS = 1000
MAX_EPOCH_MARKERS = 40
BLUE = "#1c62b3"
ORANGE = "#d9730d"
GRAY = "#8a939c"
BLACK = "#1d242b"
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "flaxtune",
    "text.parse_math": False,
    "text.usetex": False,
    "text.color": BLACK,
    "font.family": "sans-serif",
    "font.sans-serif": ["DejaVu Sans"],
    "font.size": 9,
    "axes.edgecolor": GRAY,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.axisbelow": True,
    "axes.titley": 1.0,
    "grid.color": "#e6e9ec",
    "legend.frameon": False,
    "lines.markersize": 4,
}


@contextlib.contextmanager
def apply_style() -> Iterator[None]:
    """Apply the report's matplotlib style inside a `with` block or a decorated function."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The viewer's own fonts draw the text.
        yield


def create_panels(count: int, right: float = 0.99, width: float = 11.5) -> tuple[Figure, list[Axes]]:
    """Return a figure `width` inches wide, and a row of `count` axes that ends at its fraction `right`."""
    figure = Figure((width, 3.3))
    stride = right / count
    gutter = 0.85 / width
    panels = [
        figure.add_axes((index * stride + gutter, 0.15, stride - gutter, 0.76)) for index in range(count)
    ]
    return figure, panels


def label_metric(axes: Axes, metric: Metric, prefix: str = "") -> None:
    """Label the y axis with `metric`, and clip it to the metric's limits. Call this after plotting."""
    lower_limit, upper_limit = metric.limits
    bottom, top = axes.get_ylim()
    axes.set_ylim(max(bottom, lower_limit), min(top, upper_limit))
    for line in axes.lines:
        line.set_clip_on(False)  # or a marker at 100% would be cut in half
    axes.set_ylabel(prefix + formats.shorten_name(str(metric), 40))
    axes.yaxis.set_major_locator(MaxNLocator(7, steps=[1, 2, 5, 10]))
    if metric.percent:
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{round(100 * value, 4):g}%"))


def label_epochs(axes: Axes) -> None:
    """Label the x axis with integer epochs."""
    axes.set_xlabel("epochs")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))


def get_history_column(history: History, key: str) -> np.ndarray:
    """Return the value of `key` in each epoch record. A missing value is NaN, which a plot skips."""
    return np.array([record.get(key) for record in history], float)


def to_svg(figure: Figure) -> str:
    """Return `figure` as SVG, without metadata, so that the result is reproducible."""
    buffer = io.StringIO()
    figure.savefig(buffer, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    return buffer.getvalue()


@apply_style()
def plot_curves(history: History, selected: Mapping[str, Any], metrics: Sequence[Metric]) -> str:
    """Return an SVG plot of each metric by epoch, with the phase boundaries and the selected checkpoint."""
    figure, panels = create_panels(len(metrics))
    epochs = get_history_column(history, "epoch")
    selected_records = [
        record for record in history if all(record[key] == selected[key] for key in ("epoch", "phase"))
    ]
    phase_ends = [
        record["epoch"]
        for record, next_record in itertools.pairwise(history)
        if record["phase"] != next_record["phase"]
    ]
    marker = "o" if len(history) <= MAX_EPOCH_MARKERS else ""
    for axes, metric in zip(panels, metrics, strict=True):
        val_key = f"val_{metric.name}"
        axes.plot(
            epochs,
            get_history_column(history, f"train_{metric.name}"),
            color=ORANGE,
            marker=marker,
            label="training",
        )
        axes.plot(epochs, get_history_column(history, val_key), color=BLUE, marker=marker, label="validation")
        axes.plot(
            get_history_column(selected_records, "epoch"),
            get_history_column(selected_records, val_key),
            "o",
            ms=10,
            mfc="none",
            mec=BLACK,
            label="selected",
        )
        if phase_ends:
            transform = axes.get_xaxis_transform()
            axes.vlines(
                phase_ends, 0, 1, GRAY, "dashed", label="new phase", transform=transform, linewidth=0.9
            )
        label_metric(axes, metric)
        label_epochs(axes)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="upper center", ncols=4, borderaxespad=0)
    return to_svg(figure)


@apply_style()
def plot_scatter(names: Sequence[str], targets: np.ndarray, predictions: np.ndarray) -> str:
    """Return an SVG plot of predictions against targets, for the first outputs that the data has."""
    columns = np.flatnonzero(np.isfinite(targets).all(0))[:MAX_SCATTER_PANELS]
    figure, panels = create_panels(len(columns), width=min(11.5, 4.2 * len(columns)))
    stride = 1 + len(targets) // MAX_SCATTER_POINTS
    for axes, index in zip(panels, columns.tolist(), strict=True):
        target_range = (targets[:, index].min(), targets[:, index].max())
        axes.plot(target_range, target_range, color=GRAY, linewidth=0.9)
        axes.plot(
            targets[::stride, index], predictions[::stride, index], "o", color=BLUE, alpha=0.4, mec="none"
        )
        axes.set(title=formats.shorten_name(names[index]), xlabel="true", ylabel="predicted")
    return to_svg(figure)


@apply_style()
def plot_range_test(
    file: str | Path, learning_rates: Sequence[float], losses: Sequence[float], suggested: float | None
) -> None:
    """Save the plot of a learning rate range test, in the image format that the suffix of `file` names."""
    figure, (axes,) = create_panels(1, right=0.97, width=7)
    values = np.array(losses, float)
    axes.plot(learning_rates, values, color=BLUE)
    axes.set(xscale="log", xlabel="learning rate", ylabel="loss")
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: formats.format_learning_rate(value)))
    axes.xaxis.set_minor_locator(NullLocator())
    finite_losses = values[np.isfinite(values)]
    if len(finite_losses) and finite_losses.max() > 2 * finite_losses[0] > 0:
        axes.set_ylim(0, 2 * finite_losses[0])  # a diverging loss would flatten the rest of the curve
    if suggested is not None:
        axes.axvline(suggested, color=ORANGE, linestyle="dashed")
        axes.set_title(f"suggested learning rate: {formats.format_learning_rate(suggested)}", color=ORANGE)
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(Path(file)) as temporary_path:
        figure.savefig(temporary_path, format=Path(file).suffix[1:], dpi=150)
