"""The metrics and the calibration of multi-label classification, without a model."""

import numpy as np
import pytest
from scipy.special import expit
from sklearn import metrics as sklearn_metrics

from flaxtune.tasks.calibration import Calibration
from flaxtune.tasks.metrics import multilabel as multilabel_metrics
from flaxtune.tasks.multilabel import Multilabel
from tests.helpers.task_data import sample_multilabel_logits

TASK = Multilabel(tuple("abc"))
THRESHOLDS = (0.4, 0.3, 0.2)


@pytest.fixture(params=[False, True], ids=["distinct", "tied"])
def scored_split(request):
    """Logits, their targets and the split summary."""
    logits, targets = sample_multilabel_logits()
    if request.param:
        logits = logits.round()
    return logits, targets, TASK.compute_split_summary(logits, targets, Calibration(thresholds=THRESHOLDS))


def test_averaged_metrics_match_scikit_learn(scored_split):
    logits, targets, summary = scored_split
    predicted = expit(logits) >= THRESHOLDS
    assert summary["mean_average_precision"] == pytest.approx(
        sklearn_metrics.average_precision_score(targets, logits)
    )
    assert summary["loss"] == pytest.approx(sklearn_metrics.log_loss(targets.ravel(), expit(logits).ravel()))
    for average in ("macro", "micro"):
        expected = sklearn_metrics.f1_score(targets, predicted, average=average)
        assert summary[f"{average}_f1"] == pytest.approx(expected)


def test_per_label_metrics_match_scikit_learn(scored_split):
    logits, targets, summary = scored_split
    keys = ("precision", "recall", "f1", "support")
    actual = [[scores[key] for scores in summary["per_tag"].values()] for key in keys]
    expected = sklearn_metrics.precision_recall_fscore_support(
        targets, expit(logits) >= THRESHOLDS, average=None
    )
    np.testing.assert_allclose(actual, expected)


def test_baseline_average_precision_is_the_prevalence(scored_split):
    _, targets, summary = scored_split
    assert summary["baseline"]["mean_average_precision"] == pytest.approx(targets.mean())


def test_confidence_interval_spans_four_standard_errors(scored_split):
    _, _, summary = scored_split
    samples = (sample_multilabel_logits(seed=seed) for seed in range(40))
    standard_error = np.std(
        [sklearn_metrics.average_precision_score(targets, logits) for logits, targets in samples]
    )
    assert np.ptp(summary["interval"]["mean_average_precision"]) == pytest.approx(4 * standard_error, rel=0.4)


def test_calibration_error_is_the_mean_over_labels():
    # The labels' frequencies are 0.25 below and 0.25 above the predicted 0.5.
    targets = np.array([[1, 1], [0, 1], [0, 1], [0, 0], [np.nan, np.nan]])
    summary = multilabel_metrics.compute_split_summary(np.zeros((5, 2)), targets, (0.5, 0.5), "ab")
    assert summary["calibration_error"] == pytest.approx(0.25)


def distort_logits(logits):
    return (logits + 1) / 2


@pytest.fixture(scope="module")
def calibration():
    logits, targets = sample_multilabel_logits(3000)
    return TASK.calibrate(distort_logits(logits), targets, None)


def test_calibration_recovers_the_true_probabilities(calibration):
    logits, _ = sample_multilabel_logits(20000, seed=1)
    probabilities = TASK.compute_predictions(distort_logits(logits), calibration)
    assert np.abs(probabilities - expit(logits)).mean() < 0.02


def test_fitted_thresholds_give_a_higher_f1_than_one_half(calibration):
    logits, targets = sample_multilabel_logits(20000, seed=1)
    predicted = TASK.compute_predictions(distort_logits(logits), calibration) >= calibration.thresholds
    default_f1 = sklearn_metrics.f1_score(targets, logits > 0, average="macro")
    assert sklearn_metrics.f1_score(targets, predicted, average="macro") > default_f1
