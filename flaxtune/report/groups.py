"""A heat map of each parameter group's learning rate by epoch, beside its relative weight change."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from flaxtune.report import formats
from flaxtune.report.pages import render_template

LEGEND_LEVELS = 4


class HeatMapCell(NamedTuple):
    """The text and the color of one group in one epoch, or of a legend entry."""

    text: str
    fill: str
    is_dark: bool = False


_FROZEN_CELL = HeatMapCell("frozen", "#eceff2")
_HEAD_FIT_CELL = HeatMapCell("head fit", "#f6d9a8")


def plot_groups(groups: Sequence[Mapping[str, Any]], history: Sequence[Mapping[str, Any]]) -> str:
    """Return an SVG chart with a row for each of a summary's `groups` and a column for each epoch record."""
    learning_rates = [lr for record in history for lr in record["rates"].values() if lr]
    min_lr = min(learning_rates, default=1.0)
    max_lr = max(learning_rates, default=1.0)
    legend = [_FROZEN_CELL]
    if learning_rates:
        levels = (min_lr * (max_lr / min_lr) ** (step / (LEGEND_LEVELS - 1)) for step in range(LEGEND_LEVELS))
        legend += [_color_learning_rate(level, min_lr, max_lr) for level in dict.fromkeys(levels)]
    names = [group["name"] for group in groups]
    return render_template(
        "groups.svg",
        groups=groups,
        history=history,
        cells=[[_create_cell(name, record, min_lr, max_lr) for record in history] for name in names],
        legend=legend,
        max_change=max((group["moved"] or 0 for group in groups), default=0) or 1,
        left=round(13 * max(map(formats.estimate_text_width, ["epoch", *names]))) + 16,
    )


def _create_cell(group: str, record: Mapping[str, Any], min_lr: float, max_lr: float) -> HeatMapCell:
    if group not in record["rates"]:
        return _FROZEN_CELL
    if record["solved"]:
        return _HEAD_FIT_CELL
    cell = _color_learning_rate(record["rates"][group], min_lr, max_lr)
    return cell._replace(text=f"{cell.text}*") if record["relative"] else cell


def _color_learning_rate(learning_rate: float, min_lr: float, max_lr: float) -> HeatMapCell:
    """Return a cell from light to dark blue, on a logarithmic scale from `min_lr` to `max_lr`."""
    if learning_rate < min_lr:
        darkness = 0.0
    elif max_lr > min_lr:
        darkness = math.log(learning_rate / min_lr) / math.log(max_lr / min_lr)
    else:
        darkness = 1.0
    fill = f"hsl(212, 68%, {86 - 52 * darkness:.0f}%)"
    return HeatMapCell(formats.format_learning_rate(learning_rate), fill, is_dark=darkness > 0.6)
