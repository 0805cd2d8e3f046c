"""The primary metrics of a run, formatted for its final summary and the top of its report."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from flaxtune.tasks.base import Task
from flaxtune.tasks.metrics.metric import Metric, find_metric


class HeadlineMetric(NamedTuple):
    """A metric with its formatted value."""

    metric: Metric
    value: str
    annotation: str  # the confidence interval and the baseline

    @property
    def title(self) -> str:
        """The display name of the metric."""
        return str(self.metric)


def get_headline_metrics(summary: Mapping[str, Any], split: str, task: Task) -> list[HeadlineMetric]:
    """Return the headline metrics of `split`, primary first. Every split has the same ones."""
    scores = summary[split]
    reporter = task.reporter
    names = reporter.get_headline_metric_names(
        summary["selected"]["metric"], summary.get("test") or summary["val"]
    )
    headlines = []
    for name in names:
        metric = find_metric(name, task.metrics)
        annotation = "no confidence interval"
        if name in scores["interval"]:
            low, high = map(metric.format_value, scores["interval"][name])
            annotation = f"95% CI {low} to {high}"
        if name in scores.get("baseline", {}):
            annotation += f"; {reporter.baseline_name} {metric.format_value(scores['baseline'][name])}"
        headlines.append(HeadlineMetric(metric, metric.format_value(scores[name]), annotation))
    return headlines
