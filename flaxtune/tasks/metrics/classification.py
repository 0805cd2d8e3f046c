"""Classification metrics from logits. They equal scikit-learn's, which takes a second to import.

Macro averages cover the classes that occur in the labels; among those, one that is never predicted has
precision 0. An undefined metric is None, and so is every metric of a model that has diverged.
"""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from flaxtune.tasks.calibration import compute_calibration_error
from flaxtune.tasks.metrics.intervals import (
    compute_binomial_interval,
    compute_intervals,
    compute_margin,
    compute_margins,
)
from flaxtune.tasks.metrics.metric import LOSS, Metric, create_fraction_metric

ACCURACY = create_fraction_metric("accuracy")
METRICS = (
    LOSS,
    ACCURACY,
    create_fraction_metric("balanced_accuracy"),
    create_fraction_metric("top5_accuracy", "top-5 accuracy"),
    create_fraction_metric("macro_precision"),
    create_fraction_metric("macro_recall"),
    create_fraction_metric("macro_f1", "macro F1"),
    Metric("roc_auc", title="ROC AUC", limits=(0.0, 1.0)),
)
_METRIC_NAMES = [metric.name for metric in METRICS]
IMBALANCE_RATIO = 3  # of the largest class size to the smallest, from which classes are imbalanced
MAX_DENSE_CLASSES = 100  # with more, files omit the dense confusion matrix and the probability columns


class _ClassCounts(NamedTuple):
    """For each class, the possibly weighted counts of true positives, examples and predictions."""

    true_positives: np.ndarray
    support: np.ndarray
    predicted: np.ndarray


def choose_primary_metric(class_sizes: Collection[int]) -> str:
    """Return the name of a metric on which the majority-class baseline scores poorly.

    >>> choose_primary_metric([50, 40]), choose_primary_metric([490, 10])
    ('accuracy', 'balanced_accuracy')
    """
    is_imbalanced = class_sizes and max(class_sizes) >= IMBALANCE_RATIO * min(class_sizes)
    return "balanced_accuracy" if is_imbalanced else "accuracy"


def log_softmax(logits: Any) -> Any:
    """Return the log-softmax over the last axis of a NumPy or JAX array, in that library and dtype."""
    xp = logits.__array_namespace__()
    with np.errstate(invalid="ignore"):
        shifted = logits - logits.max(-1, keepdims=True)
    return shifted - xp.log(xp.exp(shifted).sum(-1, keepdims=True))


def softmax(logits: Any) -> Any:
    """Return the softmax over the last axis of a NumPy or JAX array, in that library and dtype."""
    return logits.__array_namespace__().exp(log_softmax(logits))


def compute_probabilities(logits: ArrayLike) -> np.ndarray:
    """Return the softmax of each row, in float64."""
    return softmax(np.asarray(logits, np.float64))


def compute_scores(logits: ArrayLike, labels: ArrayLike) -> dict[str, float | None]:
    """Return each of `METRICS`, for logits of shape (examples, classes) and integer labels.

    >>> compute_scores([[2.0, 0.0], [1.0, 0.0], [0.0, 3.0], [0.0, 1.0]], [0, 1, 1, 1])["accuracy"]
    0.75
    """
    log_probabilities = log_softmax(np.asarray(logits, np.float64))
    labels = np.asarray(labels, int)
    if len(labels) == 0 or np.isnan(log_probabilities).any():
        return dict.fromkeys(_METRIC_NAMES)
    counts = _count_by_class(labels, log_probabilities.argmax(1), log_probabilities.shape[1])
    values = {
        "loss": -log_probabilities[np.arange(len(labels)), labels].mean(),
        "top5_accuracy": (_rank_true_classes(log_probabilities, labels) < 5).mean(),
        "roc_auc": _compute_roc_auc(np.exp(log_probabilities), labels),
        **_compute_averages(counts),
    }
    return {name: float(values[name]) if np.isfinite(values[name]) else None for name in _METRIC_NAMES}


def compute_split_summary(logits: ArrayLike, labels: ArrayLike, classes: Sequence[str]) -> dict[str, Any]:
    """Return the scores, per-class metrics, the confusion matrix, confidence intervals and a baseline."""
    summary: dict[str, Any] = compute_scores(logits, labels)
    is_defined = summary["accuracy"] is not None
    labels = np.asarray(labels, int)
    predicted_labels = np.asarray(logits).argmax(1)
    matrix = compute_confusion_matrix(labels, predicted_labels, len(classes))
    support = matrix.sum(1).tolist()
    class_scores = map(_compute_class_scores, matrix.diagonal().tolist(), support, matrix.sum(0).tolist())
    summary["per_class"] = dict(zip(classes, class_scores, strict=True))
    if len(classes) <= MAX_DENSE_CLASSES:
        summary["confusion"] = matrix.tolist()
    nonzero_cells = np.argwhere(matrix).tolist()
    return summary | {
        "confusion_cells": [[row, column, int(matrix[row, column])] for row, column in nonzero_cells],
        "macro_classes": [name for name, count in zip(classes, support, strict=True) if count],
        "absent_classes": [name for name, count in zip(classes, support, strict=True) if not count],
        "interval": _compute_intervals(labels, predicted_labels, len(classes)) if is_defined else {},
        "baseline": _compute_majority_baseline(np.array(support)),
        "calibration_error": _compute_top_label_calibration_error(logits, labels) if is_defined else None,
    }


def compute_confusion_matrix(
    labels: np.ndarray, predicted_labels: np.ndarray, class_count: int
) -> np.ndarray:
    """Return the example counts, with a row for each true class and a column for each predicted class."""
    matrix = np.zeros((class_count, class_count), np.int32)
    np.add.at(matrix, (labels, predicted_labels), 1)
    return matrix


def _compute_majority_baseline(support: np.ndarray) -> dict[str, float]:
    """Return the metrics of always predicting the largest class, or none if only one class occurs."""
    if np.count_nonzero(support) < 2:
        return {}
    is_majority = np.arange(len(support)) == support.argmax()
    counts = _ClassCounts(support * is_majority, support, support.sum() * is_majority)
    return {name: float(value) for name, value in _compute_averages(counts).items()}


def _compute_top_label_calibration_error(logits: ArrayLike, labels: np.ndarray) -> float:
    class_probabilities = compute_probabilities(logits)
    return compute_calibration_error(class_probabilities.max(1), class_probabilities.argmax(1) == labels)


def _divide_or_zero(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    return np.divide(numerator, denominator, out=np.zeros(denominator.shape), where=denominator > 0)


def _rank_true_classes(log_probabilities: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return how many classes rank above the true one. A tie goes to the higher index, as in scikit-learn."""
    true_scores = np.take_along_axis(log_probabilities, labels[:, None], 1)
    has_higher_index = np.arange(log_probabilities.shape[1]) > labels[:, None]
    wins_tie = (log_probabilities == true_scores) & has_higher_index
    return ((log_probabilities > true_scores) | wins_tie).sum(1)


def _compute_roc_auc(class_probabilities: np.ndarray, labels: np.ndarray) -> float:
    """Return the one-vs-rest ROC AUC, averaged over the classes that occur. A tie counts as a half."""
    present_labels = np.unique(labels)
    if len(present_labels) < 2:
        return np.nan
    areas = []
    for label in present_labels:
        positives = class_probabilities[labels == label, label]
        negatives = np.sort(class_probabilities[labels != label, label])
        doubled_ranks = negatives.searchsorted(positives, "left") + negatives.searchsorted(positives, "right")
        areas.append(doubled_ranks.mean() / (2 * len(negatives)))
    return float(np.mean(areas))


def _count_by_class(
    labels: np.ndarray, predicted_labels: np.ndarray, class_count: int, weights: np.ndarray | int = 1
) -> _ClassCounts:
    weights = np.broadcast_to(weights, labels.shape)
    return _ClassCounts(
        np.bincount(labels, weights * (labels == predicted_labels), class_count),
        np.bincount(labels, weights, class_count),
        np.bincount(predicted_labels, weights, class_count),
    )


def _compute_averages(counts: _ClassCounts) -> dict[str, Any]:
    """Return the accuracy and the macro averages."""
    true_positives, support, predicted = counts
    present_class_count = np.count_nonzero(support, axis=-1)
    recall = _divide_or_zero(true_positives, support).sum(-1) / present_class_count
    return {
        "accuracy": true_positives.sum(-1) / support.sum(-1),
        "balanced_accuracy": recall,
        "macro_precision": _divide_or_zero(true_positives, predicted).sum(-1) / present_class_count,
        "macro_recall": recall,
        "macro_f1": _divide_or_zero(2 * true_positives, support + predicted).sum(-1) / present_class_count,
    }


def _compute_class_scores(true_positives: int, support: int, predicted: int) -> dict[str, float | None]:
    return {
        "precision": true_positives / predicted if predicted else None,
        "recall": true_positives / support if support else None,
        "f1": 2 * true_positives / (support + predicted) if support + predicted else None,
        "support": support,
    }


def _compute_intervals(
    labels: np.ndarray, predicted_labels: np.ndarray, class_count: int
) -> dict[str, list[float]]:
    counts = _count_by_class(labels, predicted_labels, class_count)
    precision_margin = compute_margin(np.sort(counts.predicted[counts.support > 0]))
    intervals = compute_intervals(
        lambda weights: _compute_averages(_count_by_class(labels, predicted_labels, class_count, weights)),
        (len(labels), 3),  # each example enters three counts
        METRICS,
        compute_margins(labels) | {"macro_precision": precision_margin},
    )
    return intervals | {"accuracy": compute_binomial_interval(int(counts.true_positives.sum()), len(labels))}
