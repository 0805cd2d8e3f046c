"""Deciding whether a run continues. No decision depends on the test split.

A kernel head is a kernel ridge regression model that replaces the linear head.
"""

from typing import NamedTuple

from flaxtune.heads.kernel_search import KernelSearchResult
from flaxtune.storage.progress import EpochRecord
from flaxtune.tasks.metrics.metric import Metric

MIN_LATE_STAGE_GAIN = 0.04  # the fraction of the kernel head's error that the later stages remove
MIN_RELATIVE_ERROR = 0.05  # the kernel head's MSE, as a fraction of that of predicting the mean


class Decision(NamedTuple):
    """Whether the run continues, and a sentence for the user on why."""

    should_continue: bool
    reason: str


def should_fine_tune(search: KernelSearchResult) -> Decision:
    """Decide whether gradient steps follow a kernel head.

    They tune the later stages, which helps only if the head relies on those stages.
    """
    if search.error < MIN_RELATIVE_ERROR:
        return Decision(
            False,
            f"Skipping fine-tuning: the head's MSE is {search.error:.0%} of the baseline's "
            f"(threshold {MIN_RELATIVE_ERROR:.0%}).",
        )
    gain = max(0.0, search.gain_from_later_stages)
    evidence = f"the later stages reduce the head's MSE by {gain:.0%} (threshold {MIN_LATE_STAGE_GAIN:.0%})"
    if gain < MIN_LATE_STAGE_GAIN:
        return Decision(False, f"Skipping fine-tuning: {evidence}.")
    return Decision(True, f"Fine-tuning: {evidence}.")


def should_refit_head(history: list[EpochRecord], metric: Metric) -> Decision:
    """Decide whether to fit a kernel head to the fine-tuned model.

    That helps if the kernel head scored at least as well before fine-tuning as the linear head does after it.
    """

    def find_best_value(*, of_kernel_head: bool) -> float | None:
        values = [record[f"val_{metric.name}"] for record in history if ("wide" in record) == of_kernel_head]
        return max(values, key=metric.merit, default=None)

    kernel_value = find_best_value(of_kernel_head=True)
    linear_value = find_best_value(of_kernel_head=False)
    evidence = (
        f"validation {metric} is {metric.format_value(linear_value)} after fine-tuning, "
        f"and was {metric.format_value(kernel_value)} before"
    )
    if metric.merit(linear_value) > metric.merit(kernel_value):
        return Decision(False, f"Keeping the linear head: {evidence}.")
    return Decision(True, f"Refitting the kernel head: {evidence}.")


def has_time_for_epoch(history: list[EpochRecord], minutes: float) -> Decision:
    """Decide whether another epoch as long as the last fits in `minutes`, in case of an underestimate."""
    timestamps = [0.0, *(record["seconds"] for record in history)]
    epoch_seconds = timestamps[-1] - timestamps[-2]
    has_time = timestamps[-1] + epoch_seconds <= 60 * minutes
    return Decision(has_time, f"Stopping early: another epoch would not fit in {minutes:g} minutes.")
