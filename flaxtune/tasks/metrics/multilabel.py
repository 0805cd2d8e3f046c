"""Multi-label classification metrics, equal to scikit-learn's.

Logits and targets have shape (examples, labels), and a NaN target is masked. Macro averages cover the labels
that have a positive example.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from flaxtune.tasks.calibration import compute_calibration_error
from flaxtune.tasks.metrics.intervals import (
    compute_intervals,
    compute_margins,
    divide_or_nan,
    finite_or_none,
    mean_of_finite,
)
from flaxtune.tasks.metrics.metric import LOSS, create_fraction_metric

MEAN_AP = create_fraction_metric("mean_average_precision")
METRICS = (
    LOSS,
    MEAN_AP,
    create_fraction_metric("macro_f1", "macro F1"),
    create_fraction_metric("micro_f1", "micro F1"),
)
_PER_LABEL_KEYS = ("precision", "recall", "f1", "average_precision")


def sigmoid(logits: Any) -> Any:
    """Return the sigmoid of a NumPy or JAX array, in that library and dtype, without overflow."""
    xp = logits.__array_namespace__()
    return xp.exp(-xp.logaddexp(0, -logits))


def compute_log_losses(logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return the binary cross-entropy of each entry."""
    return np.logaddexp(0, logits) - logits * targets


def compute_best_f1(logits: np.ndarray, targets: np.ndarray) -> float:
    """Return one label's highest F1 over all thresholds. Both arrays have shape (examples,)."""
    true_positives = targets[np.argsort(-logits)].cumsum()
    support = true_positives[-1]
    predicted_counts = np.arange(1, len(true_positives) + 1)
    return float((2 * true_positives / (support + predicted_counts)).max())


def compute_scores(
    logits: np.ndarray, targets: np.ndarray, thresholds: Sequence[float]
) -> dict[str, float | None]:
    """Return each of `METRICS`, at a probability threshold for each label. All are None after divergence."""
    logits = np.asarray(logits, np.float64)
    if not np.isfinite(logits).all():
        return {metric.name: None for metric in METRICS}
    label_scores = _create_scorer(logits, targets, thresholds)(np.ones(len(logits)))
    return {"loss": mean_of_finite(compute_log_losses(logits, targets)), **_average_labels(label_scores)}


def compute_split_summary(
    logits: np.ndarray, targets: np.ndarray, thresholds: Sequence[float], labels: Sequence[str]
) -> dict[str, Any]:
    """Return `compute_scores`, with per-label metrics, confidence intervals and a baseline."""
    score_labels = _create_scorer(logits, targets, thresholds)
    unit_weights = np.ones(len(logits))
    label_scores = score_labels(unit_weights)
    per_label = {
        label: {
            **{key: finite_or_none(label_scores[key][index]) for key in _PER_LABEL_KEYS},
            "support": int(label_scores["support"][index]),
            "threshold": thresholds[index],
        }
        for index, label in enumerate(labels)
    }
    # The baseline predicts every label for every example.
    baseline_scores = _create_scorer(np.zeros_like(logits), targets, [0.0] * len(labels))(unit_weights)
    return {
        **compute_scores(logits, targets, thresholds),
        "per_tag": per_label,
        "absent_tags": [label for label, values in per_label.items() if not values["support"]],
        "interval": compute_intervals(
            lambda weights: _average_labels(score_labels(weights)),
            logits.shape,
            METRICS,
            compute_margins(targets),
        ),
        "baseline": _average_labels(baseline_scores),
        "calibration_error": _compute_mean_calibration_error(logits, targets),
    }


def _compute_mean_calibration_error(logits: np.ndarray, targets: np.ndarray) -> float | None:
    """Return the mean of the per-label errors. Pooling would let errors of opposite signs cancel."""
    is_known = np.isfinite(logits) & ~np.isnan(targets)
    errors = [
        compute_calibration_error(sigmoid(logits[rows, column]), targets[rows, column])
        for column, rows in enumerate(is_known.T)
        if rows.any()
    ]
    return mean_of_finite(np.array(errors))


def _create_scorer(
    logits: np.ndarray, targets: np.ndarray, thresholds: Sequence[float]
) -> Callable[[np.ndarray], dict[str, np.ndarray]]:
    """Return a function from example weights to per-label metrics and counts. The logits are sorted once."""
    is_positive = targets == 1
    is_known = ~np.isnan(targets)
    is_predicted = (sigmoid(logits) >= np.array(thresholds)) & is_known
    indicators = np.array([is_predicted & is_positive, is_positive, is_predicted], float)

    order = np.argsort(-logits, axis=0)
    sort_keys = np.take_along_axis(-logits, order, 0)
    sorted_is_positive = np.take_along_axis(is_positive, order, 0)
    sorted_is_known = np.take_along_axis(is_known, order, 0)
    # Tied examples cross a threshold together, so each has the precision at the last of them.
    last_tied_ranks = np.stack([column.searchsorted(column, "right") - 1 for column in sort_keys.T], axis=1)
    positive_ranks, positive_labels = sorted_is_positive.nonzero()
    cutoffs = (last_tied_ranks[positive_ranks, positive_labels], positive_labels)

    def score_labels(weights: np.ndarray) -> dict[str, np.ndarray]:
        true_positives, support, predicted = weights @ indicators
        known_weights = weights[order] * sorted_is_known
        positive_weights = known_weights * sorted_is_positive
        precisions = positive_weights.cumsum(0)[cutoffs] / known_weights.cumsum(0)[cutoffs].clip(1)
        weighted_precisions = positive_weights[positive_ranks, positive_labels] * precisions
        precision_sums = np.bincount(positive_labels, weighted_precisions, len(support))
        return {
            "precision": divide_or_nan(true_positives, predicted),
            "recall": divide_or_nan(true_positives, support),
            "f1": divide_or_nan(2 * true_positives, support + predicted),
            "average_precision": divide_or_nan(precision_sums, support),
            "true_positives": true_positives,
            "support": support,
            "predicted": predicted,
        }

    return score_labels


def _average_labels(label_scores: dict[str, np.ndarray]) -> dict[str, float | None]:
    """Return the macro and micro averages of per-label metrics."""
    denominator = label_scores["support"].sum() + label_scores["predicted"].sum()
    return {
        "mean_average_precision": mean_of_finite(label_scores["average_precision"]),
        "macro_f1": mean_of_finite(label_scores["f1"][label_scores["support"] > 0]),
        "micro_f1": float(2 * label_scores["true_positives"].sum() / denominator) if denominator else None,
    }
