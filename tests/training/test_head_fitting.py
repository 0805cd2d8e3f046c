"""Fitting a linear head, and sampling the examples for it."""

import jax
import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

from flaxtune.heads import linear
from flaxtune.tasks.classification import Classification
from flaxtune.tasks.exemplars import HeadTrainingData
from tests.helpers.toy_runs import assert_close

IMBALANCED_LABELS = np.random.default_rng(0).permutation(np.repeat([0, 1, 2], [900, 19, 1]))


def test_fit_linear_head_matches_weighted_logistic_regression(monkeypatch):
    monkeypatch.setattr(linear, "TOLERANCE", 1e-9)
    rng = np.random.default_rng(0)
    labels = rng.choice(3, 200, p=[0.7, 0.2, 0.1]).astype(np.int32)
    features = (3 * rng.standard_normal((200, 6)) + 2 * np.eye(6)[labels] + 5).astype(np.float32)
    weights = np.array([0.5, 2, 4], np.float32)[labels]
    params = linear.fit_linear_head(
        Classification(tuple("abc")), HeadTrainingData(features, labels, weights), 1.0
    ).params
    standardized = (features - features.mean(0)) / linear.compute_feature_scales(features)
    reference = LogisticRegression(tol=1e-8).fit(standardized, labels, sample_weight=weights)
    probabilities = jax.nn.softmax(features @ params["kernel"] + params["bias"])
    assert_close(probabilities, reference.predict_proba(standardized), 5e-3)


def test_sample_examples_returns_all_indices_if_max_count_is_the_example_count():
    sampled_indices, _ = Classification().sample_examples(IMBALANCED_LABELS, 920)
    assert sampled_indices.tolist() == list(range(920))


@pytest.mark.parametrize(("max_count", "expected_counts"), [(100, [80, 19, 1]), (1, [1, 1, 1])])
def test_sample_examples_keeps_rare_classes_and_total_class_weights(max_count, expected_counts):
    sampled_indices, sample_weights = Classification().sample_examples(IMBALANCED_LABELS, max_count)
    sampled_labels = IMBALANCED_LABELS[sampled_indices]
    assert np.bincount(sampled_labels).tolist() == expected_counts
    assert_close(np.bincount(sampled_labels, sample_weights), np.bincount(IMBALANCED_LABELS))
