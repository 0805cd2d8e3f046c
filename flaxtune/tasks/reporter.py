"""Formatting a task's targets and predictions for predictions.csv, the console, `plan` and `audit`.

`flaxtune.plan` previews a run without training, and `flaxtune.audit` ranks suspected label errors.
"""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from flaxtune.core.paths import PyTree
from flaxtune.data.batch_ops import count_rows
from flaxtune.tasks.calibration import Calibration

if TYPE_CHECKING:
    from flaxtune.tasks.base import Task

MAX_HEADLINE_METRICS = 3  # the metrics in the final summary and at the top of the report

Column = tuple[str, Any]  # a header, and a value for each example


@dataclasses.dataclass(frozen=True)
class TaskReporter:
    """Formats and compares targets and predictions. The base class treats each output as a number.

    Attributes:
        task: the task that owns this reporter.
        baseline_name: the display name of the trivial predictor, such as the majority class, that the
            model's metrics are compared with.
    """

    baseline_name: ClassVar[str] = "baseline"

    task: "Task"

    def get_headline_metric_names(
        self, selection_metric: str, split_summary: dict[str, Any]
    ) -> Sequence[str]:
        """Return the names of the metrics for the final summary and the top of the report, primary first."""
        names = dict.fromkeys([selection_metric, *(metric.name for metric in self.task.metrics)])
        return list(names)[:MAX_HEADLINE_METRICS]

    def tabulate_targets(self, targets_by_split: dict[str, PyTree]) -> list[list[str]]:
        """Return the rows, header first, of the table that describes each split's targets in `plan`."""
        counts = [str(count_rows(targets)) for targets in targets_by_split.values()]
        return [["", *targets_by_split], ["examples", *counts]]

    def get_prediction_columns(
        self, predictions: np.ndarray, targets: PyTree, calibration: Calibration
    ) -> list[Column]:
        """Return the task's columns of predictions.csv."""
        return list(zip(self.task.outputs, predictions.T.tolist(), strict=True))

    def compute_errors(
        self, predictions: np.ndarray, targets: PyTree, calibration: Calibration
    ) -> np.ndarray:
        """Return each example's error, which is 0 for a correct prediction. Two runs are compared by it."""
        return np.nan_to_num(np.abs(predictions - self.task.encode_targets(targets))).sum(1)

    def score_label_errors(self, predictions: np.ndarray, encoded_targets: np.ndarray) -> np.ndarray:
        """Return a score for each example that increases with the likelihood that its target is wrong.

        Both arrays are in the encoding of `Task.encode_targets`, with shape (examples, outputs).
        """
        return np.abs(predictions - encoded_targets).max(1)

    def format_targets(self, encoded_targets: np.ndarray) -> list[str]:
        """Decode each row of `encoded_targets` to the nearest valid target, and return it as text."""
        return ["|".join(f"{value:.4g}" for value in row) for row in encoded_targets]
