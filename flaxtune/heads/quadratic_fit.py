"""Fitting a kernel ridge head that stores no training example.

On unit vectors, exp(a.b - 1) is close to (1 + a.b + (Pa.Pb)^2) / e, where P projects on the directions in
which the data varies most. That kernel's dual solution sums to linear weights and a small quadratic form.

Every stored vector of feature space is then a mixture of examples. An example's *leverage* is the largest
fraction of any linear combination of those vectors that is due to it: at 1, it can be recovered exactly.
"""

import hashlib
import math
from collections.abc import Iterable, Iterator

import numpy as np

from flaxtune.heads import ridge
from flaxtune.heads.kernel_ridge import (
    FeatureNormalizer,
    LandmarkHead,
    QuadraticHead,
    compute_exponential_kernel,
)
from flaxtune.tasks.exemplars import HeadTrainingData

MAX_LEVERAGE = 0.1
_KERNEL_SCALE = math.exp(-1)
_MIN_EXTRA_PENALTY = 0.07
_CONVERSION_PENALTY = 0.003
_ITERATION_COUNT = 10
_NOISE_FREE_RANK = 256
_RANK_TOLERANCE = 1e-3  # one-hot targets leave a null direction, which holds only rounding errors


def create_noise_generator(private_bytes: bytes) -> np.random.Generator:
    """Return a generator that is reproducible from the training data, and not from an export."""
    return np.random.default_rng(list(hashlib.sha256(private_bytes).digest()))


def add_noise_to_normalizer(
    normalizer: FeatureNormalizer, example_count: int, rng: np.random.Generator
) -> FeatureNormalizer:
    """Pool the scales and add noise to the mean, if each example has more than `MAX_LEVERAGE` in them."""
    noise_variance = 1 / (MAX_LEVERAGE * example_count) - 1
    if noise_variance <= 0:
        return normalizer
    scale = normalizer.scale.copy()
    for half_mask in filter(np.any, (normalizer.early_stage_mask, ~normalizer.early_stage_mask)):
        scale[half_mask] = scale[half_mask].mean()
    noise = math.sqrt(noise_variance) * scale * rng.standard_normal(len(scale), np.float32)
    return normalizer._replace(mean=normalizer.mean + noise, scale=scale)


def fit_quadratic_head(
    normalizer: FeatureNormalizer,
    landmarks: HeadTrainingData,
    other_blocks: Iterable[HeadTrainingData] | None,
    penalty: float,
    rng: np.random.Generator,
) -> QuadraticHead:
    """Fit a head to examples whose features are normalized and whose targets are centered.

    Args:
        normalizer: the normalizer of those features, which the head stores.
        landmarks: the examples that span the solution.
        other_blocks: the remaining examples, or None if `landmarks` has them all.
        penalty: the L2 penalty that was chosen for the exponential kernel.
        rng: the source of the basis and of the noise, from `create_noise_generator`.
    """
    points = landmarks.features
    basis = _sample_basis(points, landmarks.targets.shape[1], rng)
    projected = points @ basis
    coefficients = _solve_dual(landmarks, other_blocks, basis, penalty) * _KERNEL_SCALE
    quadratic = np.stack([(projected.T * column) @ projected for column in coefficients.T], axis=-1)
    linear = points.T @ coefficients
    linear += _sample_masking_noise(linear, coefficients, points, rng)
    # BLAS rounds differently for each memory layout, and a checkpoint restores C order.
    arrays = map(np.ascontiguousarray, (basis, quadratic, linear, coefficients.sum(0)))
    return QuadraticHead(normalizer, *arrays)


def convert_landmark_head(head: LandmarkHead) -> QuadraticHead:
    """Fit a head to the outputs that `head` gives for its own landmarks."""
    rng = create_noise_generator(head.landmarks.tobytes())
    outputs = compute_exponential_kernel(head.landmarks @ head.landmarks.T) @ head.coefficients
    mean = outputs.mean(0)
    normalizer = add_noise_to_normalizer(head.normalizer, len(outputs), rng)
    points = head.landmarks
    if normalizer is not head.normalizer:
        points = _renormalize_points(points, head.normalizer, normalizer)
    training_data = HeadTrainingData(points, outputs - mean, np.ones(len(points), np.float32))
    converted = fit_quadratic_head(normalizer, training_data, None, _CONVERSION_PENALTY, rng)
    return converted._replace(bias=converted.bias + mean + head.bias)


def _renormalize_points(
    points: np.ndarray, source: FeatureNormalizer, target: FeatureNormalizer
) -> np.ndarray:
    """Renormalize `points` from `source` to `target`. Their norms were not stored, so the RMS is assumed."""
    target_without_sqrt = target._replace(sqrt_mask=np.zeros_like(target.sqrt_mask))
    scales = np.ones_like(source.scale)
    for half_mask in filter(np.any, (source.early_stage_mask, ~source.early_stage_mask)):
        scales[half_mask] = np.sqrt(np.square(points[:, half_mask]).mean()) + 1e-12
    return target_without_sqrt.normalize(source.mean + source.scale * points / scales)


def _sample_basis(points: np.ndarray, output_count: int, rng: np.random.Generator) -> np.ndarray:
    """Return orthonormal directions in which `points` vary most, each a mixture of all of them.

    Principal components would give an outlier a column of its own. Here each point has a leverage of about
    rank / point_count. The rank also keeps the head from being larger than its dual form.
    """
    point_count, feature_count = points.shape
    dual_size = point_count * (feature_count + output_count)
    ranks = np.arange(1, min(int(MAX_LEVERAGE * point_count), feature_count) + 1)
    head_sizes = feature_count * (ranks + output_count) + ranks**2 * output_count
    rank = int(np.count_nonzero(head_sizes <= dual_size))
    if not rank:  # Orbax cannot store an empty array
        return np.zeros((feature_count, 1), np.float32)
    return _sample_random_span(points, rank, rng)


def _sample_random_span(points: np.ndarray, rank: int, rng: np.random.Generator) -> np.ndarray:
    """Return `rank` orthonormal columns that span random signed sums of `points`."""
    signs = rng.choice(np.array([-1, 1], np.float32), (len(points), rank))
    return np.linalg.qr(points.T @ signs).Q


def _solve_dual(
    landmarks: HeadTrainingData,
    other_blocks: Iterable[HeadTrainingData] | None,
    basis: np.ndarray,
    penalty: float,
) -> np.ndarray:
    """Return the coefficients, of shape [landmarks, outputs]."""
    projected = landmarks.features @ basis

    def compute_kernel(points: np.ndarray) -> np.ndarray:
        kernel = np.square(points @ basis @ projected.T)
        kernel += points @ landmarks.features.T
        kernel += 1
        kernel *= _KERNEL_SCALE
        return kernel

    kernel = compute_kernel(landmarks.features)
    # The terms that this kernel omits from the exponential one lie mostly on the diagonal, as a penalty does.
    penalty += max(_MIN_EXTRA_PENALTY, 1 - float(kernel.diagonal().mean()))
    if other_blocks is None:
        return ridge.solve_exact(kernel, landmarks.targets, penalty / landmarks.weights)

    def iterate_blocks() -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        yield kernel, landmarks.targets, landmarks.weights
        for block in other_blocks:
            yield compute_kernel(block.features), block.targets, block.weights

    return ridge.solve_nystrom(kernel, iterate_blocks(), penalty)


def _sample_masking_noise(
    linear: np.ndarray, coefficients: np.ndarray, points: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return noise for the `linear` weights that lowers every example's leverage to `MAX_LEVERAGE`.

    The weights of a class with one example would otherwise be that example. The noise is added to the example
    and not to the class, so no combination of the other classes' weights cancels it. It avoids the directions
    in which `points` vary most, so it changes the outputs little.
    """
    variances = _find_noise_variances(coefficients)
    if not variances.any():
        return np.zeros_like(linear)
    # Examples largely cancel in the weights. This is the typical variance that each leaves in a feature.
    residual_variance = np.square(linear).sum() / (np.square(coefficients).sum() * len(linear))
    scales = np.sqrt(variances * residual_variance)[:, None]
    noise = rng.standard_normal(points.shape, np.float32).T @ (scales * coefficients)
    protected_basis = _sample_random_span(points, min(*points.shape, _NOISE_FREE_RANK), rng)
    return noise - protected_basis @ (protected_basis.T @ noise)


def _find_noise_variances(coefficients: np.ndarray) -> np.ndarray:
    """Return each example's noise variance, as a multiple of its own, by fixed-point iteration."""
    vectors, singular_values, _ = np.linalg.svd(coefficients, full_matrices=False)
    vectors = vectors[:, singular_values > _RANK_TOLERANCE * singular_values[0]]
    total_variances = np.ones(len(vectors), np.float32)
    for _ in range(_ITERATION_COUNT):
        precision = np.linalg.inv((vectors.T * total_variances) @ vectors)
        leverages = (vectors @ precision * vectors).sum(1)
        total_variances = np.maximum(1, total_variances * leverages / MAX_LEVERAGE)
    return total_variances - 1
