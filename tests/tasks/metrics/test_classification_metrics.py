"""Classification metrics, compared with scikit-learn and SciPy."""

import json

import numpy as np
import pytest
from scipy import special, stats
from sklearn import metrics as sklearn_metrics

from flaxtune.tasks.metrics.classification import (
    METRICS,
    compute_probabilities,
    compute_scores,
    compute_split_summary,
)

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "ignore:::sklearn")


def sample_logits(example_count, class_count, present_count=None, margin=2.0):
    """Return logits that favor the true class by `margin`, and labels among the first `present_count`."""
    rng = np.random.default_rng(0)
    labels = rng.integers(present_count or class_count, size=example_count)
    logits = rng.normal(size=(example_count, class_count))
    logits[np.arange(example_count), labels] += margin
    return logits.astype(np.float32), labels


def make_class_names(count):
    return [f"c{index}" for index in range(count)]


def compute_accuracy(labels, predicted):
    return np.mean(labels == predicted)


def compute_macro_f1(labels, predicted):
    denominators = np.bincount(labels) + np.bincount(predicted)
    return np.mean(2 * np.bincount(labels[labels == predicted]) / denominators)


@pytest.mark.parametrize(("class_count", "present_count"), [(3, 3), (12, 12), (30, 20)])
@pytest.mark.parametrize("has_ties", [False, True])
def test_metrics_match_scikit_learn(class_count, present_count, has_ties):
    logits, labels = sample_logits(300, class_count, present_count)
    if has_ties:
        logits = np.tile(logits[:30].round(), (10, 1))
    class_probabilities = compute_probabilities(logits)
    predicted = logits.argmax(1)
    present_labels = np.unique(labels)
    precision, recall, f1, _ = sklearn_metrics.precision_recall_fscore_support(
        labels, predicted, labels=present_labels, average="macro"
    )
    areas = [
        sklearn_metrics.roc_auc_score(labels == label, class_probabilities[:, label])
        for label in present_labels
    ]
    expected = {
        "loss": sklearn_metrics.log_loss(labels, class_probabilities, labels=range(class_count)),
        "accuracy": sklearn_metrics.accuracy_score(labels, predicted),
        "balanced_accuracy": sklearn_metrics.balanced_accuracy_score(labels, predicted),
        "top5_accuracy": sklearn_metrics.top_k_accuracy_score(labels, logits, k=5, labels=range(class_count)),
        "macro_precision": precision,
        "macro_recall": recall,
        "macro_f1": f1,
        "roc_auc": np.mean(areas),
    }
    assert list(expected) == [metric.name for metric in METRICS]
    assert compute_scores(logits, labels) == pytest.approx(expected, abs=1e-12)


def test_binary_roc_auc_matches_scikit_learn():
    logits, labels = sample_logits(200, 2, margin=1)
    expected = sklearn_metrics.roc_auc_score(labels, np.diff(logits)[:, 0])
    assert compute_scores(logits, labels)["roc_auc"] == pytest.approx(expected)


@pytest.fixture
def incomplete_split():
    """Labels that lack two of eight classes, predictions that lack two, and the summary as JSON gives it."""
    logits, labels = sample_logits(100, 8, present_count=6)
    logits[:, [0, 7]] = -50
    summary = json.loads(
        json.dumps(compute_split_summary(logits, labels, make_class_names(8)), allow_nan=False)
    )
    return labels, logits.argmax(1), summary


def test_per_class_metrics_match_scikit_learn(incomplete_split):
    labels, predicted, summary = incomplete_split
    expected_columns = sklearn_metrics.precision_recall_fscore_support(
        labels, predicted, labels=range(8), zero_division=np.nan
    )
    for key, expected in zip(["precision", "recall", "f1", "support"], expected_columns, strict=True):
        actual = np.array([class_scores[key] for class_scores in summary["per_class"].values()], float)
        np.testing.assert_allclose(actual, expected)


def test_confusion_matrix_matches_scikit_learn(incomplete_split):
    labels, predicted, summary = incomplete_split
    assert (
        summary["confusion"] == sklearn_metrics.confusion_matrix(labels, predicted, labels=range(8)).tolist()
    )


def test_summary_names_the_absent_classes(incomplete_split):
    _, _, summary = incomplete_split
    assert summary["absent_classes"] == ["c6", "c7"]
    assert summary["macro_classes"] == make_class_names(6)


@pytest.mark.parametrize(
    ("name", "statistic"), [("accuracy", compute_accuracy), ("macro_f1", compute_macro_f1)]
)
def test_confidence_interval_matches_the_bootstrap(name, statistic):
    logits, labels = sample_logits(600, 4)
    expected = stats.bootstrap(
        (labels, logits.argmax(1)), statistic, paired=True, method="percentile", n_resamples=2000, rng=1
    )
    actual = compute_split_summary(logits, labels, make_class_names(4))["interval"][name]
    assert actual == pytest.approx(list(expected.confidence_interval), abs=0.005)


def test_confidence_intervals_are_deterministic():
    arguments = (*sample_logits(600, 4), make_class_names(4))
    assert compute_split_summary(*arguments)["interval"] == compute_split_summary(*arguments)["interval"]


def test_confidence_intervals_contain_the_estimate_with_few_examples_per_class():
    summary = compute_split_summary(*sample_logits(2500, 1000, margin=3.5), make_class_names(1000))
    for name in ["accuracy", "balanced_accuracy", "macro_f1"]:
        low, high = summary["interval"][name]
        assert low < summary[name] < high


@pytest.mark.parametrize("non_finite_value", [np.nan, np.inf])
def test_diverged_model_has_no_metric_values(non_finite_value):
    logits, labels = sample_logits(20, 3)
    logits[4, 1] = non_finite_value
    assert compute_scores(logits, labels) == {metric.name: None for metric in METRICS}
    json.dumps(compute_split_summary(logits, labels, make_class_names(3)), allow_nan=False)


def test_undefined_metrics_are_none():
    assert compute_scores(*sample_logits(10, 3, present_count=1))["roc_auc"] is None
    assert compute_split_summary(*sample_logits(0, 3), make_class_names(3))["accuracy"] is None


def test_large_logits_do_not_overflow():
    logits = np.array([[1e4, -1e4, 0], [0.1, 0.2, 0.3]])
    np.testing.assert_allclose(compute_probabilities(logits), special.softmax(logits, axis=1))
    assert compute_scores(logits[:1], [1])["loss"] == 2e4


def test_perfect_accuracy_has_the_exact_binomial_interval():
    labels = np.arange(31) % 2
    expected = stats.binomtest(31, 31).proportion_ci()
    assert compute_split_summary(np.eye(2)[labels], labels, "ab")["interval"]["accuracy"] == pytest.approx(
        list(expected)
    )


def test_rarest_class_widens_the_interval_of_a_perfect_macro_average():
    labels = np.array([0] * 99 + [1])
    intervals = compute_split_summary(np.eye(2)[labels], labels, "ab")["interval"]
    assert intervals["balanced_accuracy"][0] <= (1 + stats.binomtest(1, 1).proportion_ci().low) / 2
    assert intervals["accuracy"] == pytest.approx(list(stats.binomtest(100, 100).proportion_ci()))
