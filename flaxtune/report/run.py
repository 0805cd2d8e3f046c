"""The HTML report of one run."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from flaxtune.report.confidence import plot_coverage, plot_reliability
from flaxtune.report.confusion import find_confused_pairs, plot_confusion_matrix
from flaxtune.report.findings import detect_overfitting, list_findings
from flaxtune.report.groups import plot_groups
from flaxtune.report.headline import get_headline_metrics
from flaxtune.report.images import encode_thumbnail
from flaxtune.report.pages import save_page, save_plots
from flaxtune.tasks.base import Task
from flaxtune.tasks.metrics.metric import find_metric
from flaxtune.tasks.sections import ConfidencePlots, ConfusionMatrix, Gallery, ReportSection, ScatterPlot

ExampleLoader = Callable[[int], tuple[str, np.ndarray | None]]


def write_run_report(
    directory: str | Path,
    summary: Mapping[str, Any],
    history: Sequence[Mapping[str, Any]],
    task: Task,
    sections: Sequence[ReportSection],
    load_example: ExampleLoader,
) -> Path:
    """Write report.html and plots/*.svg, and return the path of report.html.

    Args:
        directory: the run directory.
        summary: the content of summary.json.
        history: the epoch records of metrics.jsonl.
        task: the run's task.
        sections: the task's sections about the test split, or the validation split if there is none.
        load_example: returns the name and the image, if any, of the example at an index of that split.
    """
    directory = Path(directory)
    splits = {"validation": summary["val"]}
    if summary.get("test"):
        splits["test"] = summary["test"]
    headlines = get_headline_metrics(summary, "test" if "test" in splits else "val", task)
    primary_metric = headlines[0].metric
    plots = {"groups": plot_groups(summary["groups"], history)}
    if len(history) > 1:
        # matplotlib is imported only where needed: it would add a tenth to a run without gradient steps.
        from flaxtune.report.plots import plot_curves

        curve_metrics = dict.fromkeys([find_metric("loss", task.metrics), primary_metric])
        plots["curves"] = plot_curves(history, summary["selected"], list(curve_metrics))
    for section in sections:
        plots |= _plot_section(section)
    return save_page(
        directory,
        "run.html",
        summary=summary,
        splits=splits,
        split=list(splits)[-1],
        headlines=headlines,
        metrics=[
            metric for metric in task.metrics if metric.name != "top5_accuracy" or len(task.outputs) > 5
        ],
        selection_metric=find_metric(summary["selected"]["metric"], task.metrics),
        warnings=[*list_findings(summary, primary_metric), *detect_overfitting(history)],
        has_relative_learning_rates=any(record["relative"] for record in history),
        plots=save_plots(directory, plots),
        sections=[
            (type(section).__name__, section, _list_entries(section, load_example)) for section in sections
        ],
    )


def _plot_section(section: ReportSection) -> dict[str, str]:
    """Return the SVG plots of `section`, by name."""
    if isinstance(section, ConfusionMatrix):
        return {"confusion": plot_confusion_matrix(*section)}
    if isinstance(section, ConfidencePlots):
        return {"coverage": plot_coverage(*section), "reliability": plot_reliability(*section)}
    if isinstance(section, ScatterPlot):
        from flaxtune.report.plots import plot_scatter

        return {"scatter": plot_scatter(*section)}
    return {}


def _list_entries(section: ReportSection, load_example: ExampleLoader) -> list[Any]:
    """Return what the template lists under `section`: a gallery's examples, or the most confused pairs."""
    if isinstance(section, ConfusionMatrix):
        return find_confused_pairs(section.matrix)
    entries = []
    if isinstance(section, Gallery):
        for index, caption in section.captions.items():
            name, image = load_example(index)
            entries.append((name, None if image is None else encode_thumbnail(image), *caption))
    return entries
