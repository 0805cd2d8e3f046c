"""Abstaining on examples that have low confidence or are out of distribution (OOD)."""

import dataclasses
import functools
import math
from pathlib import Path
from typing import NamedTuple

import numpy as np

from flaxtune.errors import InputError
from flaxtune.heads import ridge
from flaxtune.heads.kernel_ridge import FeatureNormalizer
from flaxtune.storage.arrays import parse_arrays, read_npz, serialize_arrays, write_npz
from flaxtune.storage.schema import ABSTENTION_FILE, ABSTENTION_KEYS, NORMALIZER_KEYS
from flaxtune.training.kernel_fitting import sample_evenly

MAX_REFERENCE_POINTS = 1024
MIN_ERROR_COUNT = 3  # a target accuracy is measurable only if it allows this many validation errors
# The fractions of in-distribution examples that each of the two OOD tests rejects.
VARIANCE_FALSE_POSITIVE_RATE = 0.02
NORM_FALSE_POSITIVE_RATE = 0.01
_NOISE_VARIANCE = np.array(0.03, np.float32)  # of the Gaussian process

type PooledFeatures = tuple[np.ndarray, ...]  # an array [examples, features] for each stage


class _GaussianProcess(NamedTuple):
    points: np.ndarray
    inverse_factor: np.ndarray  # from `ridge.compute_inverse_factor`
    variance_threshold: float


@dataclasses.dataclass(frozen=True, eq=False)
class AbstentionModel:
    """The statistics of a run's validation examples that decide when to abstain.

    Attributes:
        confidence: each validation example's highest probability.
        is_correct: whether each was predicted correctly.
        normalizer: standardizes pooled features.
        points: the in-distribution reference: up to `MAX_REFERENCE_POINTS` embedded examples, in float16.
    """

    confidence: np.ndarray
    is_correct: np.ndarray
    normalizer: FeatureNormalizer
    points: np.ndarray

    @classmethod
    def fit(
        cls, probabilities: np.ndarray, is_correct: np.ndarray, pooled_features: PooledFeatures
    ) -> "AbstentionModel":
        """Fit to the validation examples. `probabilities` has the shape [examples, classes]."""
        indices = sample_evenly(len(is_correct), MAX_REFERENCE_POINTS)
        reference_features = tuple(stage_features[indices] for stage_features in pooled_features)
        normalizer = _fit_balanced_normalizer(reference_features)
        points = _embed_features(normalizer, reference_features).astype(np.float16)
        return cls(probabilities.max(1), is_correct, normalizer, points)

    def find_confidence_threshold(self, target_accuracy: float) -> float:
        """Return the lowest confidence at which accepted validation predictions reach `target_accuracy`."""
        if not 0 < target_accuracy < 1:
            raise InputError(
                f"abstain is {target_accuracy}; it must be a target accuracy between 0 and 1, such as 0.95."
            )
        required_count = math.ceil(MIN_ERROR_COUNT / (1 - target_accuracy) - 1e-9)
        if len(self.is_correct) < required_count:
            raise InputError(
                f"abstain={target_accuracy} requires {required_count} validation examples, but the run has "
                f"{len(self.is_correct)}. Lower abstain, or increase split.val."
            )
        order = np.argsort(-self.confidence, kind="stable")
        accepted_counts = np.arange(1, len(order) + 1)
        reaches_target = self.is_correct[order].cumsum() >= target_accuracy * accepted_counts
        valid_ranks = np.flatnonzero(reaches_target & (accepted_counts >= required_count / 2))
        if not len(valid_ranks):
            raise InputError(
                f"Even the most confident validation predictions do not reach abstain={target_accuracy}. "
                "Lower abstain."
            )
        last_rank = valid_ranks[-1]
        return 0.0 if last_rank == len(order) - 1 else float(self.confidence[order[last_rank]])

    def compute_ood_scores(self, pooled_features: PooledFeatures) -> np.ndarray:
        """Return each example's posterior variance under a Gaussian process on the reference points."""
        return self._compute_variances(_embed_features(self.normalizer, pooled_features))

    def is_out_of_distribution(self, pooled_features: PooledFeatures) -> np.ndarray:
        """Return whether each example has a high OOD score, or early-stage features far from the mean.

        The second test detects a blank image, whose OOD score can be that of a low-texture example.
        """
        points = _embed_features(self.normalizer, pooled_features)
        has_large_norm = self._compute_early_stage_norms(points) > self._norm_threshold
        return has_large_norm | (self._compute_variances(points) > self._gaussian_process.variance_threshold)

    def should_abstain(
        self, probabilities: np.ndarray, pooled_features: PooledFeatures, target_accuracy: float
    ) -> np.ndarray:
        """Return whether each example's confidence is too low for `target_accuracy`, or it is OOD."""
        has_low_confidence = probabilities.max(1) < self.find_confidence_threshold(target_accuracy)
        return has_low_confidence | self.is_out_of_distribution(pooled_features)

    def _compute_variances(self, points: np.ndarray) -> np.ndarray:
        kernel = _compute_rbf_kernel(points, self._gaussian_process.points)
        return 1 - np.square(kernel @ self._gaussian_process.inverse_factor.T).sum(1)

    def _compute_early_stage_norms(self, points: np.ndarray) -> np.ndarray:
        return np.linalg.norm(points[:, self.normalizer.early_stage_mask], axis=1)

    @functools.cached_property
    def _norm_threshold(self) -> float:
        norms = self._compute_early_stage_norms(self._gaussian_process.points)
        return float(np.quantile(norms, 1 - NORM_FALSE_POSITIVE_RATE))

    @functools.cached_property
    def _gaussian_process(self) -> _GaussianProcess:
        points = self.points.astype(np.float32)
        inverse_factor = ridge.compute_inverse_factor(_compute_rbf_kernel(points, points), _NOISE_VARIANCE)
        variances = ridge.compute_predictive_variance(inverse_factor, _NOISE_VARIANCE)
        variance_threshold = float(np.quantile(variances, 1 - VARIANCE_FALSE_POSITIVE_RATE))
        return _GaussianProcess(points, inverse_factor, variance_threshold)


def _fit_balanced_normalizer(pooled_features: PooledFeatures) -> FeatureNormalizer:
    """Return a normalizer that scales the early and the late stages to a mean squared norm of 0.5 each."""
    normalizer = FeatureNormalizer.fit(pooled_features, early_stage_weight=0.5)
    mean_squares = np.square(normalizer.standardize(np.concatenate(pooled_features, axis=1))).mean(0)
    is_early = normalizer.early_stage_mask
    squared_norms = np.where(is_early, mean_squares[is_early].sum(), mean_squares[~is_early].sum())
    return normalizer._replace(scale=normalizer.scale * np.sqrt(2 * squared_norms + 1e-12))


def _embed_features(normalizer: FeatureNormalizer, pooled_features: PooledFeatures) -> np.ndarray:
    """Standardize each example, and shrink its norm to the square root of that norm.

    Both matter: an unknown class changes the direction, and a blank image changes the norm.
    """
    standardized = normalizer.standardize(np.concatenate(pooled_features, axis=1))
    return standardized / np.sqrt(np.linalg.norm(standardized, axis=1, keepdims=True) + 1e-12)


def _compute_rbf_kernel(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    squared_distances = np.square(x).sum(1)[:, None] + np.square(y).sum(1) - 2 * x @ y.T
    return np.exp(-squared_distances / 2)


def write_abstention_model(model: AbstentionModel, directory: Path) -> None:
    """Store the abstention model of the run in `directory`."""
    arrays = serialize_arrays(model, ABSTENTION_KEYS) | serialize_arrays(model.normalizer, NORMALIZER_KEYS)
    write_npz(directory / ABSTENTION_FILE, arrays)


def read_abstention_model(directory: Path) -> AbstentionModel:
    """Return the abstention model of the run in `directory`, or raise if it has none."""
    if not (directory / ABSTENTION_FILE).exists():
        raise InputError(
            f"{directory} has no {ABSTENTION_FILE}, so it cannot abstain. That needs a finished "
            "classification run of format 3 or later, whose model has stages. To update an older run, train "
            "from it with --epochs 0."
        )
    arrays = read_npz(directory / ABSTENTION_FILE)
    return AbstentionModel(
        normalizer=FeatureNormalizer(**parse_arrays(arrays, NORMALIZER_KEYS)),
        **parse_arrays(arrays, ABSTENTION_KEYS),
    )
