"""The HTML report of a comparison."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from flaxtune.comparison.plots import LineStyles, assign_line_styles, plot_costs, plot_progress
from flaxtune.comparison.statistics import (
    Row,
    build_summary_table,
    group_rows,
    list_summary_notes,
    summarize_schedules,
)
from flaxtune.report.pages import save_page, save_plots
from flaxtune.report.plots import History
from flaxtune.tasks.metrics.metric import Metric


def write_comparison_report(
    output_directory: str | Path, rows: Sequence[Row], histories: Mapping[str, History], metric: Metric
) -> Path:
    """Write plots/N-*.svg for the Nth data set, and report.html, whose path is returned.

    Args:
        output_directory: the comparison's directory.
        rows: those of results.csv.
        histories: the lines of each finished run's metrics.jsonl, by its row's `run`.
        metric: the metric by which the schedules are compared.
    """
    directory = Path(output_directory)
    styles = assign_line_styles(group_rows(rows, "schedule"))
    sections = [
        {
            "data": data,
            "rows": data_rows,
            "table": build_summary_table(data_rows, metric),
            "plots": save_plots(directory, _draw_plots(data_rows, histories, styles, metric), f"{number}-"),
        }
        for number, (data, data_rows) in enumerate(group_rows(rows, "data").items(), 1)
    ]
    notes = list_summary_notes(rows, metric)
    return save_page(directory, "comparison.html", sections=sections, notes=notes, metric=metric)


def _draw_plots(
    rows: Sequence[Row], histories: Mapping[str, History], styles: LineStyles, metric: Metric
) -> dict[str, str]:
    """Return the SVG plots for which one data set's `rows` have results, by name."""
    rows_with_history = [row for row in rows if row["status"] == "done" and histories.get(row["run"])]
    histories_by_schedule = {
        schedule: [histories[row["run"]] for row in schedule_rows]
        for schedule, schedule_rows in group_rows(rows_with_history, "schedule").items()
    }
    summaries = [summary for summary in summarize_schedules(rows, metric) if summary.score]
    plots = {}
    if histories_by_schedule:
        plots["progress"] = plot_progress(histories_by_schedule, styles, metric)
    if summaries:
        plots["cost"] = plot_costs(summaries, styles, metric)
    return plots
