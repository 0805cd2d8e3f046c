"""The report's warnings about metrics and overfitting."""

import numpy as np
import pytest

from flaxtune.report.findings import detect_overfitting, list_findings
from flaxtune.tasks.metrics.classification import ACCURACY, compute_split_summary
from tests.helpers.reports import make_epoch_record

pytestmark = pytest.mark.filterwarnings("error")

HISTORIES_WITHOUT_OVERFITTING = {
    "small fluctuation": [
        make_epoch_record(1, 1.0, 0.8),
        make_epoch_record(2, 0.7, 0.5),
        make_epoch_record(3, 0.6, 0.51),
    ],
    "rising accuracy": [
        make_epoch_record(1, 0.7, 0.5, val_accuracy=0.9),
        make_epoch_record(2, 0.4, 0.7, val_accuracy=0.95),
    ],
    "label smoothing after a head fit": [
        make_epoch_record(0, 2.0, 0.2),
        make_epoch_record(1, 1.0, 0.5),
        make_epoch_record(2, 0.9, 0.4),
    ],
    "divergence": [
        make_epoch_record(1, 1.0, 0.8),
        make_epoch_record(2, 3.0, 4.0),
        make_epoch_record(3, None, None, val_accuracy=None),
    ],
}


def summarize_binary_split(accuracy):
    """Return the summary of 400 examples of the classes "a" and "b", with all errors in "b"."""
    labels = np.arange(400) % 2
    predicted = np.where((np.arange(400) < 800 * (1 - accuracy)) & (labels == 1), 0, labels)
    return compute_split_summary(5 * np.eye(2)[predicted], labels, "ab") | {"examples": 400}


def format_findings(val_accuracy, test_accuracy):
    summary = {"val": summarize_binary_split(val_accuracy), "test": summarize_binary_split(test_accuracy)}
    return " ".join(list_findings(summary, ACCURACY))


def test_validation_far_above_test_is_reported():
    assert "rely on the test value" in format_findings(0.99, 0.7)


def test_class_with_low_recall_is_reported():
    assert "most examples of b" in format_findings(0.99, 0.7)


def test_consistent_splits_get_no_warning():
    assert not format_findings(0.99, 0.98)


def test_rising_validation_loss_is_reported():
    history = [make_epoch_record(1, 1.0, 0.8), make_epoch_record(2, 0.7, 0.5), make_epoch_record(3, 0.4, 0.7)]
    (warning,) = detect_overfitting(history)
    assert "shows overfitting" in warning


def test_large_accuracy_gap_is_reported():
    (warning,) = detect_overfitting([make_epoch_record(1, train_accuracy=1.0, val_accuracy=0.6)])
    assert "A gap this wide" in warning


@pytest.mark.parametrize("name", HISTORIES_WITHOUT_OVERFITTING)
def test_history_without_overfitting_gets_no_warning(name):
    assert detect_overfitting(HISTORIES_WITHOUT_OVERFITTING[name]) == []
