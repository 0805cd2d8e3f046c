"""Fitting the kernel head that stores no training example."""

import jax
import numpy as np
import pytest
from sklearn.kernel_ridge import KernelRidge

from flaxtune.heads import quadratic_fit
from flaxtune.heads.kernel_ridge import FeatureNormalizer, LandmarkHead
from flaxtune.tasks.exemplars import HeadTrainingData
from tests.helpers.toy_runs import assert_close, to_leaf_bytes


def sample_features(count, seed=0, feature_count=600):
    """Return features with 6 latent factors, and classes that are nonlinear in those."""
    rng = np.random.default_rng(seed)
    factors = rng.standard_normal((count, 6))
    loadings = np.random.default_rng(99).standard_normal((6, feature_count))
    features = factors @ loadings + 0.7 * rng.standard_normal((count, feature_count))
    return features.astype(np.float32), (factors[:, 0] * factors[:, 1] > 0).astype(int)


def fit_head(features, labels, private_bytes=b"data"):
    rng = quadratic_fit.create_noise_generator(private_bytes)
    normalizer = quadratic_fit.add_noise_to_normalizer(
        FeatureNormalizer.fit((features,), 0.0), len(features), rng
    )
    targets = np.eye(labels.max() + 1, dtype=np.float32)[labels]
    training_data = HeadTrainingData(
        normalizer.normalize(features), targets - targets.mean(0), np.ones(len(labels), np.float32)
    )
    return quadratic_fit.fit_quadratic_head(normalizer, training_data, None, 0.1, rng), training_data


def compute_cosines_with_span(vectors, columns):
    """Return the highest cosine of each vector with any linear combination of `columns`."""
    projections = columns @ np.linalg.lstsq(columns, vectors.T, rcond=1e-4)[0]
    return np.linalg.norm(projections, axis=0) / np.linalg.norm(vectors, axis=1)


def test_head_equals_kernel_ridge_regression_with_its_kernel():
    head, training_data = fit_head(*sample_features(400))
    test_features, _ = sample_features(50, seed=1)

    def compute_kernel(points):
        quadratic = (points @ head.basis @ (training_data.features @ head.basis).T) ** 2
        return (1 + points @ training_data.features.T + quadratic) / np.e

    reference = KernelRidge(alpha=0.17, kernel="precomputed").fit(
        compute_kernel(training_data.features), training_data.targets
    )
    assert_close(
        head(test_features), reference.predict(compute_kernel(head.normalizer.normalize(test_features))), 1e-3
    )


def test_head_is_as_accurate_as_the_exponential_kernel_and_no_larger():
    head, training_data = fit_head(*sample_features(400))
    test_features, test_labels = sample_features(1000, seed=1)
    reference = KernelRidge(alpha=0.1, kernel="rbf", gamma=0.5).fit(
        training_data.features, training_data.targets
    )
    exact_accuracy = (
        reference.predict(head.normalizer.normalize(test_features)).argmax(1) == test_labels
    ).mean()
    assert (head(test_features).argmax(1) == test_labels).mean() > exact_accuracy - 0.02 > 0.8
    assert sum(array.size for array in head[1:]) < training_data.features.size


@pytest.mark.parametrize("class_sizes", [(1, 1), (2, 2), (1,) * 12, (5, 5, 5), (60, 60, 1), (200, 2, 1)])
def test_no_example_is_a_linear_combination_of_the_stored_vectors(class_sizes):
    labels = np.repeat(np.arange(len(class_sizes)), class_sizes)
    features = np.random.default_rng(0).standard_normal((len(labels), 2000), np.float32)
    head, _ = fit_head(features, labels)
    normalizer = head.normalizer
    stored_vectors = np.column_stack([head.basis, head.linear, normalizer.mean / normalizer.scale])
    for vectors in (features / normalizer.scale, (features - features.mean(0)) / normalizer.scale):
        assert compute_cosines_with_span(vectors, stored_vectors).max() < 0.65


def test_noise_depends_only_on_the_private_bytes():
    features, _ = sample_features(6)
    first, repeated, other = (fit_head(features, np.arange(6), key)[0] for key in (b"a", b"a", b"b"))
    assert to_leaf_bytes(first) == to_leaf_bytes(repeated)
    assert not np.allclose(first.linear, other.linear, atol=1e-3)


def test_converted_head_agrees_with_the_landmark_head():
    head, training_data = fit_head(*sample_features(400))
    reference = KernelRidge(alpha=0.1, kernel="rbf", gamma=0.5).fit(
        training_data.features, training_data.targets
    )
    bias = np.array([3.0, 3.1], np.float32)
    original = LandmarkHead(
        head.normalizer, training_data.features, reference.dual_coef_.astype(np.float32), bias
    )
    converted = quadratic_fit.convert_landmark_head(original)
    test_features, _ = sample_features(1000, seed=1)
    actual = converted(test_features)
    expected = original(test_features)
    is_confident = np.ptp(expected, axis=1) > 0.3
    assert is_confident.mean() > 0.5
    assert (actual.argmax(1) == expected.argmax(1))[is_confident].mean() > 0.98
    assert np.abs(actual - expected).mean() < 0.3 * expected.std()
    assert not any(len(training_data.features) in array.shape for array in jax.tree.leaves(converted))


def test_conversion_masks_the_statistics_of_a_tiny_training_set():
    features = np.random.default_rng(0).standard_normal((2, 2000), np.float32)
    normalizer = FeatureNormalizer.fit(tuple(np.split(features, 2, axis=1)), 0.5)
    coefficients = np.array([[1, -1], [-1, 1]], np.float32)
    original = LandmarkHead(normalizer, normalizer.normalize(features), coefficients, np.zeros(2, np.float32))
    converted = quadratic_fit.convert_landmark_head(original)
    stored_vectors = np.column_stack(
        [converted.linear, converted.normalizer.mean, converted.normalizer.scale]
    )
    assert compute_cosines_with_span(features, stored_vectors).max() < 0.65
    assert converted(features).argmax(1).tolist() == [0, 1]
