"""The coverage and the width of confidence intervals."""

import numpy as np
import pytest
from scipy.stats import binomtest

from benchmarks.interval_coverage import SCENARIOS, measure_coverage
from flaxtune.tasks.metrics import classification as classification_metrics
from flaxtune.tasks.metrics import multilabel as multilabel_metrics
from flaxtune.tasks.metrics.intervals import compute_binomial_interval, compute_intervals
from flaxtune.tasks.metrics.metric import Metric


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "classes 100+3",
        "classes 10x3",
        "labels 20",
        "regression 30 t(5) errors",
        "custom 30 lognormal",
        "custom 30 indicator",
        "paired classes 10+10",
        "paired regression 30 normal",
    ],
)
def test_intervals_cover_the_population_value_at_small_counts(name):
    coverages = {metric: coverage for metric, (coverage, _) in measure_coverage(SCENARIOS[name], 150).items()}
    assert min(coverages.values()) >= 0.93, coverages


@pytest.mark.slow
@pytest.mark.parametrize("name", ["classes 1500+500", "custom 2000 normal"])
def test_intervals_are_nearly_as_narrow_as_possible_at_large_counts(name):
    widths = {metric: width for metric, (_, width) in measure_coverage(SCENARIOS[name], 50).items()}
    assert max(widths.values()) < 1.35, widths


@pytest.mark.parametrize(("success_count", "trial_count"), [(0, 20), (1, 1), (7, 31), (90_000, 100_000)])
def test_binomial_interval_matches_scipy(success_count, trial_count):
    expected = binomtest(success_count, trial_count).proportion_ci()
    assert compute_binomial_interval(success_count, trial_count) == pytest.approx(list(expected), abs=1e-8)


def test_a_false_positive_does_not_hide_the_uncertainty_of_a_rare_class():
    def compute_lower_bound(error_count):
        labels = np.repeat([0, 1], [100, 3])
        predictions = np.repeat([0, 1], [100 - error_count, 3 + error_count])
        return classification_metrics.compute_split_summary(np.eye(2)[predictions], labels, "ab")["interval"][
            "balanced_accuracy"
        ][0]

    assert compute_lower_bound(0) == pytest.approx((1 + binomtest(3, 3).proportion_ci().low) / 2, abs=0.005)
    assert compute_lower_bound(1) < compute_lower_bound(0)


def test_a_custom_indicator_that_is_always_zero_has_the_binomial_upper_bound():
    metric = Metric("exact_match", lambda outputs, targets: outputs == targets)
    low, high = compute_intervals(lambda weights: {"exact_match": 0.0}, (20,), [metric])["exact_match"]
    assert low == 0
    assert high == pytest.approx(binomtest(0, 20).proportion_ci().high, abs=0.002)


@pytest.mark.parametrize("targets", [[[1.0, 0.0]], [[0.0, 0.0], [0.0, np.nan]], [[1.0, np.nan], [1.0, 0.0]]])
def test_degenerate_label_matrices_have_finite_intervals(targets):
    summary = multilabel_metrics.compute_split_summary(
        np.ones_like(targets), np.array(targets), [0.5, 0.5], "ab"
    )
    low, high = summary["interval"]["micro_f1"]
    assert 0 <= low <= summary["micro_f1"] <= high <= 1
    assert high - low > 0.5
