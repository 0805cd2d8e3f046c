"""Summary statistics of a comparison: each schedule's mean, and its paired difference from the baseline.

A row is one run of the grid. It has `data`, `fold`, `schedule`, `seed` and `status`; and once it is finished
`lr`, each metric as `val_NAME` and possibly `test_NAME`, and the `COST_COLUMNS`.
"""

import dataclasses
import math
import statistics
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from scipy.special import stdtrit

from flaxtune.report import formats
from flaxtune.tasks.metrics.metric import Metric

Row = Mapping[str, Any]
ReplicateKey = tuple[int, int | None]  # a seed and a fold

COST_COLUMNS = ("seconds", "flops", "peak_memory", "trainable_parameters")
SPLIT_NAMES = {"val": "validation", "test": "test"}
MIN_RUNS_FOR_INTERVAL = 3  # the t interval of two values is 13 times as wide as their difference


class MeanEstimate(NamedTuple):
    """The mean of `run_count` values.

    Attributes:
        margin: half the width of the 95% t interval, or None if there are too few values.
        low: the interval's lower end, clipped to the metric's range; without an interval, the minimum.
        high: likewise, the upper end or the maximum.
    """

    mean: float
    margin: float | None
    run_count: int
    low: float
    high: float

    @property
    def is_clipped(self) -> bool:
        """Whether the t interval exceeds the metric's range."""
        return self.margin is not None and (self.low, self.high) != (
            self.mean - self.margin,
            self.mean + self.margin,
        )


@dataclasses.dataclass(frozen=True)
class ScheduleSummary:
    """The results of one schedule on one data set.

    Attributes:
        split: "test", or "val" if the data has no test scores.
        difference: from the first schedule, over the seeds and folds that both have finished.
        status_counts: how many runs are done, failed, pending, or unscored (the metric is undefined).
        costs: the mean of each of the `COST_COLUMNS`.
    """

    data: str
    schedule: str
    split: str
    score: MeanEstimate | None
    difference: MeanEstimate | None
    verdict: str
    status_counts: Mapping[str, int]
    learning_rates: tuple[float, ...]
    costs: Mapping[str, float | None]


def summarize_schedules(rows: Sequence[Row], metric: Metric) -> list[ScheduleSummary]:
    """Return a summary for each data set and schedule, in the order of their first rows."""
    summaries = []
    for data_rows in group_rows(rows, "data").values():
        split = "test" if _get_finished_values(data_rows, f"test_{metric.name}") else "val"
        row_groups = list(group_rows(data_rows, "schedule").values())
        summaries += [_summarize_schedule(group, row_groups[0], split, metric) for group in row_groups]
    return summaries


def build_summary_table(rows: Sequence[Row], metric: Metric) -> tuple[list[str], list[list[str]]]:
    """Return the summaries as a header and rows of text. Data and split get columns only if they vary."""
    summaries = summarize_schedules(rows, metric)
    has_several_data_sets = len({summary.data for summary in summaries}) > 1
    split_names = {SPLIT_NAMES[summary.split] for summary in summaries if summary.score}
    score_heading = f"{min(split_names)} {metric}" if len(split_names) == 1 else str(metric)
    table_rows = [
        {
            **({"data": summary.data} if has_several_data_sets else {}),
            "schedule": summary.schedule,
            **({"split": SPLIT_NAMES[summary.split]} if len(split_names) > 1 else {}),
            score_heading: _format_estimate(summary.score, metric),
            "difference": _format_estimate(summary.difference, metric, "+"),
            "verdict": summary.verdict,
            "runs": ", ".join(f"{count} {status}" for status, count in sorted(summary.status_counts.items())),
            "lr": ", ".join(map(formats.format_learning_rate, summary.learning_rates)) or formats.MISSING,
            "time": formats.format_duration(summary.costs["seconds"]),
            "FLOPs": formats.format_quantity(summary.costs["flops"]),
            "memory": formats.format_quantity(summary.costs["peak_memory"], "B"),
            "trainable": formats.format_quantity(summary.costs["trainable_parameters"]),
        }
        for summary in summaries
    ]
    return list(table_rows[0]) if table_rows else [], [list(row.values()) for row in table_rows]


def list_summary_notes(rows: Sequence[Row], metric: Metric) -> list[str]:
    """Return the sentences that explain the summary table and its limits."""
    summaries = [summary for summary in summarize_schedules(rows, metric) if summary.score]
    has_folds = any(row["fold"] is not None for row in rows)
    replicates = "seeds and folds" if has_folds else "seeds"
    estimates = [
        estimate for summary in summaries for estimate in (summary.score, summary.difference) if estimate
    ]
    has_intervals = any(estimate.margin is not None for estimate in estimates)
    run_counts = {estimate.run_count for estimate in estimates}
    notes = [
        f"Differences are from the first schedule, on the same {replicates}; "
        "one whose interval includes 0 is within noise.",
        f"The variation over {replicates} does not cover the sampling of the test examples.",
    ]
    if has_intervals:
        notes.append(f"Each ± is a 95% t interval over {replicates}.")
    if any(estimate.is_clipped for estimate in estimates):
        notes.append('An interval that would exceed the possible range is clipped, and reads "A to B".')
    if has_intervals and has_folds:
        notes.append("Folds share training data, so their intervals are somewhat too narrow.")
    if 1 in run_counts:
        notes.append("One run gives no interval.")
    if 2 in run_counts:
        notes.append("Two runs give no useful interval, so both values are shown.")
    if run_counts & {1, 2}:
        notes.append("Use three seeds or more to tell a difference from noise.")
    edge_entries = dict.fromkeys(
        f"{row['schedule']} on {row['data']}" for row in rows if row.get("rate_at_an_edge")
    )
    if edge_entries:
        notes.append(
            f"The learning rate search ended at the edge of its range for {', '.join(edge_entries)}, so a "
            "better one may lie beyond. Raise compare.further_rates to extend it."
        )
    if any(summary.split == "val" for summary in summaries):
        notes.append(
            "Validation scores also chose the learning rates and checkpoints, so they are optimistic."
        )
    return notes


def group_rows(rows: Iterable[Row], key: str) -> dict[str, list[Row]]:
    """Return the rows for each value of the column `key`, in the order of first appearance."""
    groups: dict[str, list[Row]] = {}
    for row in rows:
        groups.setdefault(row[key], []).append(row)
    return groups


def _summarize_schedule(
    rows: Sequence[Row], baseline_rows: Sequence[Row], split: str, metric: Metric
) -> ScheduleSummary:
    is_baseline = rows is baseline_rows
    scores = _get_finished_values(rows, f"{split}_{metric.name}")
    baseline_scores = {} if is_baseline else _get_finished_values(baseline_rows, f"{split}_{metric.name}")
    differences = [score - baseline_scores[key] for key, score in scores.items() if key in baseline_scores]
    lower_limit, upper_limit = metric.limits
    difference = _estimate_mean(differences, lower_limit - upper_limit, upper_limit - lower_limit)
    verdict = "baseline" if is_baseline else _get_verdict(difference, metric)
    cost_values = {name: _get_finished_values(rows, name).values() for name in COST_COLUMNS}
    return ScheduleSummary(
        data=rows[0]["data"],
        schedule=rows[0]["schedule"],
        split=split,
        score=_estimate_mean(scores.values(), lower_limit, upper_limit),
        difference=difference,
        verdict=verdict if scores else "no result",
        status_counts=Counter(
            "unscored" if row["status"] == "done" and _get_replicate_key(row) not in scores else row["status"]
            for row in rows
        ),
        learning_rates=tuple(sorted(set(_get_finished_values(rows, "lr").values()))),
        costs={name: statistics.fmean(values) if values else None for name, values in cost_values.items()},
    )


def _get_replicate_key(row: Row) -> ReplicateKey:
    return row["seed"], row["fold"]


def _get_finished_values(rows: Iterable[Row], column: str) -> dict[ReplicateKey, float]:
    """Return the defined values of `column` in the finished rows."""
    finished_rows = (row for row in rows if row["status"] == "done")
    return {_get_replicate_key(row): row[column] for row in finished_rows if row.get(column) is not None}


def _estimate_mean(numbers: Iterable[float], lower_limit: float, upper_limit: float) -> MeanEstimate | None:
    values = [float(number) for number in numbers]
    if not values:
        return None
    mean = statistics.fmean(values)
    count = len(values)
    if count < MIN_RUNS_FOR_INTERVAL:
        return MeanEstimate(mean, None, count, min(values), max(values))
    margin = float(stdtrit(count - 1, 0.975)) * statistics.stdev(values) / math.sqrt(count)
    return MeanEstimate(mean, margin, count, max(mean - margin, lower_limit), min(mean + margin, upper_limit))


def _get_verdict(difference: MeanEstimate | None, metric: Metric) -> str:
    if difference is None:
        return "nothing to pair with"
    if difference.margin is None:
        return "one run: cannot tell" if difference.run_count == 1 else "two runs: cannot tell"
    if abs(difference.mean) <= difference.margin:
        return "within noise"
    return "better" if (difference.mean > 0) != metric.lower_is_better else "worse"


def _format_estimate(estimate: MeanEstimate | None, metric: Metric, sign: str = "") -> str:
    if estimate is None:
        return formats.MISSING
    mean, low, high = (
        metric.format_value(value, sign, digits=2) for value in (estimate.mean, estimate.low, estimate.high)
    )
    if estimate.run_count == 1:
        return mean
    if estimate.margin is None:
        return f"{mean} ({low} and {high})"
    if estimate.is_clipped:
        return f"{mean} ({low} to {high})"
    return f"{mean} ± {metric.format_value(estimate.margin, digits=2)}"
