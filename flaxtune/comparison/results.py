"""The results of a comparison, collected from its run directories."""

import dataclasses
import textwrap
from collections.abc import Sequence
from pathlib import Path

from flaxtune.comparison.grid import GridEntry
from flaxtune.comparison.report import write_comparison_report
from flaxtune.comparison.search import read_run_result, read_search_state
from flaxtune.comparison.statistics import (
    COST_COLUMNS,
    Row,
    build_summary_table,
    group_rows,
    list_summary_notes,
)
from flaxtune.data.tables.reader import write_csv
from flaxtune.report.notebook import render_iframe
from flaxtune.storage.output_directories import lock_directory
from flaxtune.storage.run_directory import RunDirectory
from flaxtune.storage.schema import REPORT_FILE
from flaxtune.system.atomic_files import atomic_write
from flaxtune.system.escaping import escape_control_characters
from flaxtune.system.text_table import format_table
from flaxtune.tasks.metrics.metric import Metric


@dataclasses.dataclass(frozen=True)
class Comparison:
    """The result of `compare`. It prints as a table of means and paired differences.

    Attributes:
        folder: the directory with results.csv, report.html and the runs.
        rows: the rows of results.csv, one for each schedule and seed.
        metric: the metric by which the schedules are compared.
    """

    folder: Path
    rows: list[Row]
    metric: Metric

    @property
    def failed(self) -> bool:
        """Whether any run failed."""
        return any(row["status"] == "failed" for row in self.rows)

    def _repr_html_(self) -> str | None:
        return render_iframe(self.folder / REPORT_FILE)

    def __str__(self) -> str:
        header, table_rows = build_summary_table(self.rows, self.metric)
        notes = list_summary_notes(self.rows, self.metric)
        for data, rows in group_rows(self.rows, "data").items():
            step_counts = {row["steps"] for row in rows if row["status"] == "done"}
            if len(step_counts) > 1:
                name = escape_control_characters(data)
                notes.append(f"On {name} the runs took from {min(step_counts)} to {max(step_counts)} steps.")
        lines = [format_table([header, *table_rows]), "", textwrap.fill(" ".join(notes), 80)]
        return "\n".join([*lines, f"Report: {self.folder / REPORT_FILE}"])


def collect_results(
    output_directory: Path, entries: Sequence[GridEntry], metrics: Sequence[Metric], primary_metric: Metric
) -> Comparison:
    """Write results.csv, search.csv and the report from the runs so far, compared by `primary_metric`."""
    score_columns = [f"{split}_{metric.name}" for split in ("val", "test") for metric in metrics]
    columns = ["data", "fold", "schedule", "seed", "lr", "status", *score_columns, *COST_COLUMNS]
    columns += ["steps", "run", "error"]

    def read_row(entry: GridEntry, candidate: float | None, seed: int) -> Row:
        result = (
            {"status": "pending"}
            if candidate is None
            else read_run_result(output_directory, entry, candidate, seed)
        )
        values = {**result, "data": entry.data, "fold": entry.fold, "schedule": entry.schedule, "seed": seed}
        return {column: values.get(column) for column in columns}

    result_rows: list[Row] = []
    search_rows: list[Row] = []
    with lock_directory(output_directory, wait=True):  # several shards may end together
        for entry in entries:
            search = read_search_state(output_directory, entry, metrics)
            for seed in entry.seeds:
                result_rows.append(
                    {**read_row(entry, search.best, seed), "rate_at_an_edge": search.is_at_edge}
                )
            search_rows += [read_row(entry, candidate, entry.seeds[0]) for candidate in search.candidates]
        _write_rows(output_directory / "results.csv", result_rows)
        _write_rows(output_directory / "search.csv", search_rows)
        histories = {
            row["run"]: RunDirectory(output_directory / row["run"]).read_history()
            for row in result_rows
            if row["status"] == "done"
        }
        write_comparison_report(output_directory, result_rows, histories, primary_metric)
    return Comparison(output_directory, result_rows, primary_metric)


def _write_rows(file: Path, rows: Sequence[Row]) -> None:
    with atomic_write(file) as temporary_path:
        write_csv(temporary_path, list(rows[0]), (row.values() for row in rows))
