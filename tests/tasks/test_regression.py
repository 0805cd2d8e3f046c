"""The metrics and the fitted head of regression."""

import numpy as np
import pytest
from sklearn import metrics as sklearn_metrics
from sklearn.linear_model import Ridge

from flaxtune.heads import linear
from flaxtune.tasks.exemplars import HeadTrainingData
from flaxtune.tasks.regression import Regression
from tests.helpers.toy_runs import assert_close

REFERENCE_METRICS = {
    "r2": sklearn_metrics.r2_score,
    "mae": sklearn_metrics.mean_absolute_error,
    "rmse": sklearn_metrics.root_mean_squared_error,
}


@pytest.fixture(scope="module")
def scored_split():
    """Targets of very different scales, predictions with errors of half a deviation, and the summary."""
    rng = np.random.default_rng(0)
    targets = rng.normal([1e9, 0.002], [3, 0.001], (300, 2))
    task = Regression(("time", "gap")).fit_to_targets(targets, None)
    outputs = task.get_training_targets(targets) + rng.normal(0, 0.5, targets.shape)
    predictions = task.compute_predictions(outputs, task.default_calibration)
    return targets, predictions, task.compute_split_summary(outputs, targets, task.default_calibration)


@pytest.mark.parametrize("name", REFERENCE_METRICS)
def test_metrics_match_scikit_learn_in_the_target_units(scored_split, name):
    targets, predictions, summary = scored_split
    compute_expected = REFERENCE_METRICS[name]
    assert summary[name] == pytest.approx(compute_expected(targets, predictions))
    per_target = [scores[name] for scores in summary["per_target"].values()]
    assert per_target == pytest.approx(compute_expected(targets, predictions, multioutput="raw_values"))


@pytest.mark.parametrize("name", REFERENCE_METRICS)
def test_confidence_interval_contains_the_estimate(scored_split, name):
    _, _, summary = scored_split
    low, high = summary["interval"][name]
    assert low < summary[name] < high


def test_r2_is_relative_to_the_mean_baseline(scored_split):
    _, _, summary = scored_split
    assert 0.7 < summary["r2"] < 0.8
    assert summary["baseline"]["r2"] == pytest.approx(0, abs=1e-6)


def test_fitted_head_matches_ridge_regression(monkeypatch):
    monkeypatch.setattr(linear, "TOLERANCE", 1e-9)
    rng = np.random.default_rng(0)
    features = rng.normal(2, 3, (100, 6)).astype(np.float32)
    targets = (features[:, :2] + rng.standard_normal((100, 2))).astype(np.float32)
    data = HeadTrainingData(features, targets, np.ones(100, np.float32))
    head = linear.fit_linear_head(Regression(("a", "b")), data, 20.0).params
    standardized = (features - features.mean(0)) / linear.compute_feature_scales(features)
    expected = Ridge(20).fit(standardized, targets).predict(standardized)
    assert_close(features @ head["kernel"] + head["bias"], expected, 5e-3)
