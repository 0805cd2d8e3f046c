"""Warnings about a run's metrics and training history that could affect the decision to deploy it."""

from collections.abc import Mapping, Sequence
from typing import Any

from flaxtune.report.formats import format_percent
from flaxtune.tasks.metrics.metric import Metric

MIN_EXAMPLE_COUNT = 100
MAX_CALIBRATION_ERROR = 0.08
MIN_RECALL = 0.5
MIN_CLASS_SUPPORT = 10  # for a class's recall to be checked
MAX_LISTED_CLASSES = 3
MAX_VAL_LOSS_RATIO = 1.05  # of the last epoch's validation loss to the lowest
MAX_ACCURACY_GAP = 0.15  # between training and validation


def list_findings(summary: Mapping[str, Any], metric: Metric) -> list[str]:
    """Return the warnings about the metrics in `summary`. `metric` is the report's primary metric."""
    has_test_split = bool(summary.get("test"))
    scores = summary["test" if has_test_split else "val"]
    messages = [
        _describe_validation_gap(summary, metric) if has_test_split else None,
        _describe_baseline_overlap(scores, metric),
    ]
    if not has_test_split:
        messages.append(
            "There is no test data. The validation split selected the model, so its metrics are optimistic."
        )
    calibration_error = scores.get("calibration_error") or 0
    if scores["examples"] < MIN_EXAMPLE_COUNT:
        messages.append(
            f"Only {scores['examples']} examples are scored, so rely on the confidence interval and not on "
            "the point estimate."
        )
    elif calibration_error > MAX_CALIBRATION_ERROR:
        messages.append(
            f"The calibration error is {format_percent(calibration_error)}, so the probabilities are "
            "unreliable."
        )
    messages.append(_describe_low_recall(scores))
    return [message for message in messages if message]


def _describe_validation_gap(summary: Mapping[str, Any], metric: Metric) -> str | None:
    """Return a warning if the validation confidence interval is entirely better than the test one."""
    val_interval = summary["val"]["interval"].get(metric.name)
    test_interval = summary["test"]["interval"].get(metric.name)
    if val_interval is None or test_interval is None:
        return None
    if min(map(metric.merit, val_interval)) <= max(map(metric.merit, test_interval)):
        return None
    val_text = metric.format_value(summary["val"][metric.name])
    test_text = metric.format_value(summary["test"][metric.name])
    return (
        f"Validation {metric} is {val_text} and test {metric} only {test_text}, which is more than chance "
        "explains. The validation split is closer to the training distribution, so rely on the test value."
    )


def _describe_baseline_overlap(scores: Mapping[str, Any], metric: Metric) -> str | None:
    """Return a warning unless the confidence interval is entirely better than the baseline."""
    interval = scores["interval"].get(metric.name)
    baseline = scores.get("baseline", {}).get(metric.name)
    if not interval or baseline is None or min(map(metric.merit, interval)) > metric.merit(baseline):
        return None
    return (
        f"The model is not clearly better than the baseline, whose {metric} is "
        f"{metric.format_value(baseline)}."
    )


def _describe_low_recall(scores: Mapping[str, Any]) -> str | None:
    """Return a warning that names the classes or labels whose recall is below `MIN_RECALL`."""
    per_class = scores.get("per_class") or scores.get("per_tag") or {}
    recalls = {
        name: class_scores["recall"] or 0
        for name, class_scores in per_class.items()
        if class_scores["support"] >= MIN_CLASS_SUPPORT
    }
    names = sorted((name for name in recalls if recalls[name] < MIN_RECALL), key=recalls.__getitem__)
    if not names:
        return None
    text = ", ".join(
        f"{name} (recall {format_percent(recalls[name])})" for name in names[:MAX_LISTED_CLASSES]
    )
    if len(names) > MAX_LISTED_CLASSES:
        text += f" and {len(names) - MAX_LISTED_CLASSES} more"
    return f"The model misses most examples of {text}."


def detect_overfitting(history: Sequence[Mapping[str, Any]]) -> list[str]:
    """Return one warning if the epoch records of `history` show overfitting, and otherwise none."""
    # A head fit is skipped: label smoothing can raise the loss above its level while the model improves.
    records = [
        record
        for record in history
        if not record["solved"] and None not in (record["train_loss"], record["val_loss"])
    ]
    if not records:
        return []
    best = min(records, key=lambda record: record["val_loss"])
    last = records[-1]
    val_loss_rose = last["val_loss"] > MAX_VAL_LOSS_RATIO * best["val_loss"]
    if (
        val_loss_rose
        and last.get("val_accuracy", 0) <= best.get("val_accuracy", 0)
        and last["train_loss"] < best["train_loss"]
    ):
        return [
            f"Validation shows overfitting: its loss rose from {best['val_loss']:.3f} at epoch "
            f"{best['epoch']} to {last['val_loss']:.3f} at epoch {last['epoch']}, while the training loss "
            "fell. Try fewer epochs, fewer trainable groups or more augmentation."
        ]
    if "train_accuracy" in last and last["train_accuracy"] - last["val_accuracy"] > MAX_ACCURACY_GAP:
        return [
            f"Accuracy ends at {format_percent(last['train_accuracy'])} in training and "
            f"{format_percent(last['val_accuracy'])} in validation. A gap this wide means overfitting, or a "
            "distribution shift between the two splits."
        ]
    return []
