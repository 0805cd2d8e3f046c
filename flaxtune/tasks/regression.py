"""Regression with one or more targets. A target is NaN if the data has no column for it."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from flaxtune.data.example import Source, format_names
from flaxtune.data.tables.number_parsing import parse_number_column
from flaxtune.errors import InputError
from flaxtune.tasks.base import Task, attach_targets
from flaxtune.tasks.calibration import Calibration
from flaxtune.tasks.metrics.intervals import compute_intervals, divide_or_nan, finite_or_none, mean_of_finite
from flaxtune.tasks.metrics.metric import LOSS, Metric
from flaxtune.tasks.outliers import CERTAIN, SUSPECTED, OutlierCriterion, find_outliers
from flaxtune.tasks.reporter import Column, TaskReporter
from flaxtune.tasks.sections import Gallery, ReportSection, ScatterPlot, Table, find_largest_errors

R2 = Metric("r2", title="R squared", limits=(-math.inf, 1.0))
MAE = dataclasses.replace(LOSS, name="mae", title="mean absolute error")
RMSE = dataclasses.replace(LOSS, name="rmse", title="root mean squared error")
MAX_STRATUM_COUNT = 5
MIN_STRATUM_SIZE = 20
MAX_LISTED_ROWS = 10


@dataclasses.dataclass(frozen=True)
class Regression(Task):
    """Predicts numbers with a squared-error loss.

    The model's outputs are standardized. Predictions and metrics, except the loss, are in the targets' units.

    Attributes:
        means: the mean of each target in the training split.
        scales: its standard deviation.
        lower_limits: the value to which each target is clipped from below for training. None means no limit,
            and an empty tuple means none for any target.
        upper_limits: likewise, from above.
    """

    name = "regression"
    penalty_scale = 4.0

    means: tuple[float, ...] = ()
    scales: tuple[float, ...] = ()
    lower_limits: tuple[float | None, ...] = ()
    upper_limits: tuple[float | None, ...] = ()

    def get_output_names(self, source: Source) -> tuple[str, ...]:
        """Return the target columns. Those of an unnamed array are "value", or their indices if several."""
        target_count = len(source.columns) or np.size(source.examples[0].raw_target)
        default_names = tuple(map(str, range(target_count))) if target_count > 1 else ("value",)
        return source.columns or source.array_columns or self.outputs or default_names

    def parse_targets(self, source: Source) -> Source:
        """Return `source` with float64 targets, stratified by the quantiles of the first target."""
        names = self.get_output_names(source)
        values = _parse_values(source, names)
        if unknown_names := [name for name in names if name not in self.outputs]:
            raise InputError(
                f"The model has no target {format_names(unknown_names)}. It has {format_names(self.outputs)}."
            )
        unique_rows = _find_unique_rows(source, values)
        examples = [source.examples[row] for row in unique_rows]
        values = values[unique_rows]
        targets = np.full((len(examples), len(self.outputs)), np.nan)
        targets[:, [self.outputs.index(name) for name in names]] = values
        if source.columns or source.array_columns:
            # splits.csv gets the parsed numbers, so that it does not depend on the table's decimal mark.
            examples = [
                example._replace(raw_target=tuple(row))
                for example, row in zip(examples, values.tolist(), strict=True)
            ]
            source = dataclasses.replace(source, columns=source.columns or source.array_columns)
        target_texts = ["|".join(map(repr, row)) for row in values.tolist()]
        source = attach_targets(source, examples, targets, target_texts, _assign_strata(values[:, 0]))
        notes = [f"{message} Check it." for message in self._describe_outliers(source, SUSPECTED)]
        return dataclasses.replace(source, notes=(*source.notes, *notes))

    def check_trainable(self, source: Source) -> None:
        """Raise for extreme outliers, unless `reading.allow_outliers` is set."""
        if not source.allow_outliers and (messages := self._describe_outliers(source, CERTAIN)):
            advice = "Correct or remove each. If they are real, add --set reading.allow_outliers=true"
            raise InputError("\n".join([*messages, advice]))

    def _describe_outliers(self, source: Source, criterion: OutlierCriterion) -> list[str]:
        """Return a sentence for each target that has outliers, with their locations."""
        messages = []
        targets = np.stack([example.target for example in source.examples])
        for name, column in zip(self.outputs, targets.T, strict=True):
            rows = find_outliers(column, criterion).tolist()
            if not rows:
                continue
            inliers = np.delete(column, rows)
            entries = [
                f"{source.locations[row]}: {name!r} is {column[row]:g}" for row in rows[:MAX_LISTED_ROWS]
            ]
            if len(rows) > MAX_LISTED_ROWS:
                entries.append(f"and {len(rows) - MAX_LISTED_ROWS} more")
            messages.append(
                f"{'; '.join(entries)}, far from the other values ({inliers.min():g} to {inliers.max():g})."
            )
        return messages

    def fit_to_targets(self, targets: np.ndarray, parent_task: Self | None) -> Self:
        """Fit the clipping limits and the standardization.

        A target of the parent run keeps its mean and scale, because the parent's head was trained with them.
        """
        lower_limits, upper_limits = zip(*map(_find_clipping_limits, targets.T), strict=True)
        task = dataclasses.replace(self, lower_limits=lower_limits, upper_limits=upper_limits)
        return task._fit_standardization(task._clip_targets(targets), parent_task)

    def _clip_targets(self, targets: np.ndarray) -> np.ndarray:
        if not self.lower_limits:
            return targets
        lower = [-math.inf if limit is None else limit for limit in self.lower_limits]
        upper = [math.inf if limit is None else limit for limit in self.upper_limits]
        return np.asarray(np.clip(targets, lower, upper))

    def _fit_standardization(self, targets: np.ndarray, parent_task: Self | None) -> Self:
        moments: dict[str, tuple[float, float]] = {}
        if parent_task:
            parent_moments = zip(parent_task.means, parent_task.scales, strict=True)
            moments = dict(zip(parent_task.outputs, parent_moments, strict=True))
        for name, column in zip(self.outputs, targets.T, strict=True):
            if name in moments:
                continue
            if not np.ptp(column) > 0:
                raise InputError(
                    f"{name!r} is {column[0]:g} in every training example, so there is nothing to learn."
                )
            moments[name] = (float(column.mean()), float(column.std()))
        means, scales = zip(*(moments[name] for name in self.outputs), strict=True)
        return dataclasses.replace(self, means=means, scales=scales)

    def get_training_targets(self, targets: np.ndarray) -> np.ndarray:
        """Return the standardized targets, or the original ones for a custom loss."""
        return targets.astype(np.float32) if self.loss else self.encode_targets(targets)

    def losses(self, outputs: Array, targets: Array) -> Array:
        """Return half of each example's squared error, summed over the targets that it has."""
        return jnp.sum(jnp.square(outputs - jnp.nan_to_num(targets)) / 2, axis=1, where=~jnp.isnan(targets))

    def denormalize_outputs(self, outputs: Array) -> Array:
        """Return `outputs` in the targets' units."""
        return outputs * np.array(self.scales, np.float32) + np.array(self.means, np.float32)

    def encode_targets(self, targets: np.ndarray) -> np.ndarray:
        """Clip and standardize in float64, which keeps the small differences between large values."""
        return ((self._clip_targets(targets) - self.means) / self.scales).astype(np.float32)

    @property
    def metrics(self) -> tuple[Metric, ...]:
        """The regression metrics and the custom metrics."""
        return LOSS, R2, MAE, RMSE, *self.own_metrics

    def scores(self, outputs: np.ndarray, targets: np.ndarray) -> dict[str, float | None]:
        """Return the regression metrics, averaged over the targets."""
        predictions = self.default_calibration.apply(outputs)
        if not np.isfinite(predictions).all():
            return dict.fromkeys(("loss", "r2", "mae", "rmse"))
        loss = mean_of_finite(np.square((predictions - targets) / self.scales) / 2)
        return {"loss": loss, **_compute_mean_scores(predictions, targets, np.ones(len(predictions)))}

    def get_selection_metric(self, source: Source, adds_outputs: bool) -> str:
        """Return the name of R squared."""
        return R2.name

    @property
    def default_calibration(self) -> Calibration:
        """The inverse of the standardization."""
        return Calibration(self.scales, self.means)

    def compute_split_summary(
        self, outputs: np.ndarray, targets: np.ndarray, calibration: Calibration
    ) -> dict[str, Any]:
        """Return the metrics, with per-target metrics, confidence intervals and the mean baseline."""
        predictions = calibration.apply(outputs)
        unit_weights = np.ones(len(outputs))
        target_scores = _compute_target_scores(predictions, targets, unit_weights)
        return {
            **self.scores(outputs, targets),
            "per_target": {
                name: {key: finite_or_none(values[index]) for key, values in target_scores.items()}
                for index, name in enumerate(self.outputs)
            },
            "interval": compute_intervals(
                lambda weights: _compute_mean_scores(predictions, targets, weights),
                predictions.shape,
                self.metrics,
            ),
            "baseline": _compute_mean_scores(np.array(self.means), targets, unit_weights),
        }

    def sections(
        self, split_summary: dict[str, Any], predictions: np.ndarray, targets: np.ndarray
    ) -> list[ReportSection]:
        """Return a table of per-target metrics, the scatter plots and the largest errors."""
        metrics = (R2, MAE, RMSE)
        rows = [
            [name, *(metric.format_value(scores[metric.name]) for metric in metrics)]
            for name, scores in split_summary["per_target"].items()
        ]
        errors = np.nan_to_num(np.abs(predictions - targets) / self.scales)
        captions = {}
        for row in find_largest_errors(errors.max(1)):
            column = errors[row].argmax()
            captions[row] = (
                f"{self.outputs[column]} {targets[row, column]:g}",
                f"predicted {predictions[row, column]:.4g}",
            )
        return [
            Table("Per-target metrics, in the targets' units", ["target", *map(str, metrics)], rows),
            ScatterPlot(self.outputs, targets, predictions),
            Gallery("Largest errors", "Measured in standard deviations of each target.", captions),
        ]

    @property
    def reporter(self) -> "RegressionReporter":
        """The formatter that shows targets and predictions in the targets' units."""
        return RegressionReporter(self)


class RegressionReporter(TaskReporter):
    """Presents targets and predictions in the targets' units."""

    baseline_name = "mean baseline"

    task: Regression

    def get_headline_metric_names(
        self, selection_metric: str, split_summary: dict[str, Any]
    ) -> Sequence[str]:
        """Return R squared and the two mean errors."""
        return [R2.name, MAE.name, RMSE.name]

    def tabulate_targets(self, targets_by_split: dict[str, np.ndarray]) -> list[list[str]]:
        """Return the mean and the standard deviation of each target in each split."""

        def format_moments(column: np.ndarray) -> str:
            return f"{column.mean():.4g} ± {column.std():.2g}" if np.isfinite(column).any() else "-"

        rows = [
            [name, *(format_moments(targets[:, index]) for targets in targets_by_split.values())]
            for index, name in enumerate(self.task.outputs)
        ]
        return [["mean ± std", *targets_by_split], *rows]

    def get_prediction_columns(
        self, predictions: np.ndarray, targets: np.ndarray, calibration: Calibration
    ) -> list[Column]:
        """Return the true and the predicted value of each target."""
        columns: list[Column] = []
        for name, actual, predicted in zip(self.task.outputs, targets.T, predictions.T, strict=True):
            columns.append((name, list(map(finite_or_none, actual))))
            columns.append((f"predicted_{name}", predicted.tolist()))
        return columns

    def compute_errors(
        self, predictions: np.ndarray, targets: np.ndarray, calibration: Calibration
    ) -> np.ndarray:
        """Return each example's mean absolute error, in standard deviations."""
        return np.nanmean(np.abs(predictions - targets) / self.task.scales, axis=1)

    def format_targets(self, encoded_targets: np.ndarray) -> list[str]:
        """Return each row of standardized values in the targets' units."""
        return super().format_targets(self.task.default_calibration.apply(encoded_targets))


def _parse_values(source: Source, names: Sequence[str]) -> np.ndarray:
    """Return the finite targets of `source`, of shape (examples, len(names))."""
    rows = [example.raw_target for example in source.examples]
    locations = source.locations
    if rows[0] is None:  # class directories, whose names are the values
        rows = [(example.label,) for example in source.examples]
    if source.columns or (isinstance(rows[0], tuple) and all(isinstance(cell, str) for cell in rows[0])):
        columns = [
            parse_number_column(name, cells, locations, source.decimal_mark, source.is_semicolon_delimited)
            for name, cells in zip(names, zip(*rows, strict=True), strict=True)
        ]
        return np.array(columns).T
    values = np.full((len(rows), len(names)), np.nan)
    for index, array in enumerate(map(np.asarray, rows)):
        if array.size == len(names) and array.dtype.kind in "biuf":
            values[index] = array.ravel()
    is_finite = np.isfinite(values).all(1)
    if not is_finite.all():
        invalid_index = is_finite.argmin()
        raise InputError(
            f"{locations[invalid_index]} has {rows[invalid_index]!r:.80}, but needs a finite number for "
            f"each of {format_names(names)}."
        )
    return values


def _find_unique_rows(source: Source, values: np.ndarray) -> list[int]:
    """Return the first row of each example. Raise if a repeated row has another split or target."""
    first_rows: dict[str, int] = {}
    for row, example in enumerate(source.examples):
        first_row = first_rows.setdefault(example.name, row)
        if first_row == row:
            continue
        first_example = source.examples[first_row]
        if first_example.split != example.split or (values[first_row] != values[row]).any():
            raise InputError(
                f"{example.location}: {example.name!r} has a different split or target in "
                f"{first_example.location}."
            )
    return list(first_rows.values())


def _find_clipping_limits(column: np.ndarray) -> tuple[float | None, float | None]:
    """Return the range of the inliers, on each side that has outliers, which would dominate the loss."""
    inliers = np.delete(column, find_outliers(column, SUSPECTED))
    if not np.ptp(inliers) > 0:
        return None, None
    return (
        float(inliers.min()) if column.min() < inliers.min() else None,
        float(inliers.max()) if column.max() > inliers.max() else None,
    )


def _assign_strata(values: np.ndarray) -> list[str]:
    """Return the name of each value's quantile bin."""
    stratum_count = int(np.clip(len(values) // MIN_STRATUM_SIZE, 1, MAX_STRATUM_COUNT))
    edges = np.quantile(values, np.arange(1, stratum_count) / stratum_count)
    return [f"range {index}" for index in edges.searchsorted(values).tolist()]


def _compute_target_scores(
    predictions: np.ndarray, targets: np.ndarray, weights: np.ndarray
) -> dict[str, np.ndarray]:
    """Return each metric's value for each target, given a weight for each example."""
    normalized_weights = weights / weights.sum()
    errors = predictions - targets
    mean_squared_error = normalized_weights @ np.square(errors)
    offsets = targets - targets[weights.argmax()]  # so that equal targets have a variance of exactly 0
    variance = normalized_weights @ np.square(offsets - normalized_weights @ offsets)
    return {
        "r2": 1 - divide_or_nan(mean_squared_error, variance),
        "mae": normalized_weights @ np.abs(errors),
        "rmse": np.sqrt(mean_squared_error),
    }


def _compute_mean_scores(
    predictions: np.ndarray, targets: np.ndarray, weights: np.ndarray
) -> dict[str, float | None]:
    """Return each metric's mean over the targets for which it is defined."""
    target_scores = _compute_target_scores(predictions, targets, weights)
    return {name: mean_of_finite(values) for name, values in target_scores.items()}
