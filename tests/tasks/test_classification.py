"""The classification task, without a model."""

import json

import numpy as np
import pytest
from scipy.special import softmax
from sklearn.utils.class_weight import compute_class_weight

from flaxtune.tasks.calibration import Calibration
from flaxtune.tasks.classification import Classification, compute_class_weights
from flaxtune.tasks.metrics.classification import compute_split_summary
from tests.helpers.reports import sample_logits


def test_balanced_class_weights_match_scikit_learn():
    labels = np.repeat([0, 1, 2], [70, 9, 1])
    expected = compute_class_weight("balanced", classes=np.arange(3), y=labels)
    np.testing.assert_allclose(compute_class_weights("balanced", labels, "abc"), expected, rtol=1e-6)


def test_gallery_lists_the_most_confident_errors():
    classes = tuple("abcd")
    logits, labels = sample_logits(len(classes))
    probabilities = softmax(logits, axis=1)
    predicted = probabilities.argmax(1)
    confidence = probabilities.max(1)
    indices = sorted(np.flatnonzero(predicted != labels), key=lambda index: -confidence[index])[:12]
    gallery = Classification(classes).sections(
        compute_split_summary(logits, labels, classes), probabilities, labels
    )[1]
    assert list(gallery.captions.items()) == [
        (index, (classes[labels[index]], f"predicted {classes[predicted[index]]} ({confidence[index]:.1%})"))
        for index in indices
    ]


@pytest.fixture
def many_class_split():
    """A task with 2000 classes, and the logits and labels of 300 examples."""
    logits = np.random.default_rng(0).standard_normal((300, 2000))
    return Classification(tuple(map(str, range(2000)))), logits, np.arange(300)


def test_summary_of_many_classes_has_a_sparse_confusion_matrix(many_class_split):
    task, logits, labels = many_class_split
    summary = task.compute_split_summary(logits, labels, Calibration())
    assert len(json.dumps(summary)) < 300_000
    assert sum(count for *_, count in summary["confusion_cells"]) == 300


def test_predictions_of_many_classes_have_no_column_per_class(many_class_split):
    task, logits, labels = many_class_split
    assert len(task.reporter.get_prediction_columns(softmax(logits, axis=1), labels, Calibration())) == 4


def test_split_with_one_class_has_no_baseline():
    assert compute_split_summary(np.eye(2)[[1, 1]], [1, 1], "ab")["baseline"] == {}


@pytest.mark.parametrize(("supports", "expected"), [([1, 9], "accuracy"), ([10, 90], "balanced_accuracy")])
def test_primary_metric_ignores_an_imbalance_that_chance_explains(supports, expected):
    labels = np.repeat([0, 1], supports)
    summary = compute_split_summary(np.eye(2)[labels], labels, "ab")
    assert Classification().reporter.get_headline_metric_names("accuracy", summary)[0] == expected
