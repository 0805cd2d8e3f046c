"""The kernel head: kernel ridge regression on the pooled features of every stage.

A stage is one of the submodules that a model applies in sequence.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import nnx

from flaxtune.core.paths import PyTree
from flaxtune.models.stages import apply_with_pooling, get_stage, get_stage_names
from flaxtune.ops.backend import full_precision

_SQRT_EPSILON = 1e-4  # keeps the derivative of the square root finite
_MIN_SCALE_FRACTION = 0.1  # of the mean standard deviation, so that a near-constant feature is not amplified


class FeatureNormalizer(NamedTuple):
    """Maps the concatenated pooled features of all stages to unit vectors, in NumPy or in JAX.

    Attributes:
        sqrt_mask: for each feature, whether it was never negative, in which case its square root is used.
        mean: each feature's mean, after any square root.
        scale: each feature's regularized standard deviation, after any square root.
        early_stage_mask: for each feature, whether it comes from the first half of the stages.
        early_stage_weight: the fraction of a normalized vector's squared norm that those features get.
    """

    sqrt_mask: Any
    mean: Any
    scale: Any
    early_stage_mask: Any
    early_stage_weight: Any

    @classmethod
    def fit(cls, pooled_features: tuple[np.ndarray, ...], early_stage_weight: float) -> "FeatureNormalizer":
        """Fit a normalizer to `pooled_features`, which has an array [examples, features] for each stage."""
        features = np.concatenate(pooled_features, axis=1)
        early_feature_count = sum(array.shape[1] for array in pooled_features[: len(pooled_features) // 2])
        is_early = np.arange(features.shape[1]) < early_feature_count
        sqrt_mask = features.min(0) >= 0
        features = _apply_sqrt(features, sqrt_mask)
        scale = features.std(0)
        mean_scale = np.where(is_early, _compute_mean(scale[is_early]), _compute_mean(scale[~is_early]))
        scale += _MIN_SCALE_FRACTION * mean_scale + 1e-12
        weight = np.array(early_stage_weight * is_early.any(), np.float32)
        return cls(sqrt_mask, features.mean(0), scale, is_early, weight)

    def standardize(self, features: Any) -> Any:
        """Return `features`, of shape [examples, features], centered and scaled."""
        return (_apply_sqrt(features, self.sqrt_mask) - self.mean) / self.scale

    def normalize(self, features: Any) -> Any:
        """Standardize `features`, and scale the early and the late half of each row to its weight."""
        xp = features.__array_namespace__()
        standardized = self.standardize(features)
        half_masks = xp.stack([self.early_stage_mask, ~self.early_stage_mask]).astype(np.float32)
        half_weights = xp.stack([self.early_stage_weight, 1 - self.early_stage_weight])
        squared_norms = (standardized * standardized) @ half_masks.T
        return standardized * (xp.sqrt(half_weights / (squared_norms + 1e-12)) @ half_masks)


def _apply_sqrt(features: Any, sqrt_mask: Any) -> Any:
    xp = features.__array_namespace__()
    return xp.where(sqrt_mask, xp.sqrt(xp.maximum(features, 0) + _SQRT_EPSILON), features)


def _compute_mean(values: np.ndarray) -> np.float32:
    """Return the mean of `values`, or 0 if there are none."""
    return values.sum() / max(1, len(values))


def compute_exponential_kernel(dot_products: Any) -> Any:
    """Return exp(a.b - 1) from the dot products of unit vectors. It is 1 for equal vectors."""
    return dot_products.__array_namespace__().exp(dot_products - 1)


class QuadraticHead(NamedTuple):
    """A linear function of the normalized features, plus a quadratic form of their projection on `basis`."""

    normalizer: FeatureNormalizer
    basis: Any  # [features, rank]
    quadratic: Any  # [rank, rank, outputs]
    linear: Any  # [features, outputs]
    bias: Any  # [outputs]

    def __call__(self, features: Any) -> Any:
        """Map concatenated pooled features [examples, features] to outputs [examples, outputs]."""
        points = self.normalizer.normalize(features)
        projected = points @ self.basis
        rank, _, output_count = self.quadratic.shape
        products = (projected @ self.quadratic.reshape(rank, -1)).reshape(-1, rank, output_count)
        return (products * projected[:, :, None]).sum(1) + points @ self.linear + self.bias

    def scale_outputs(self, scale: np.ndarray, shift: np.ndarray) -> "QuadraticHead":
        """Return the head that computes `outputs * scale + shift`."""
        return self._replace(
            quadratic=self.quadratic * scale, linear=self.linear * scale, bias=self.bias * scale + shift
        )


class LandmarkHead(NamedTuple):
    """The head of format 3 runs. It stores training examples' features, so it is never exported."""

    normalizer: FeatureNormalizer
    landmarks: Any  # [landmarks, features]
    coefficients: Any  # [landmarks, outputs]
    bias: Any  # [outputs]

    def __call__(self, features: Any) -> Any:
        """Map concatenated pooled features [examples, features] to outputs [examples, outputs]."""
        kernel = compute_exponential_kernel(self.normalizer.normalize(features) @ self.landmarks.T)
        return kernel @ self.coefficients + self.bias

    def scale_outputs(self, scale: np.ndarray, shift: np.ndarray) -> "LandmarkHead":
        """Return the head that computes `outputs * scale + shift`."""
        return self._replace(coefficients=self.coefficients * scale, bias=self.bias * scale + shift)


type KernelHead = QuadraticHead | LandmarkHead


class KernelHeadModel(nnx.Module):
    """A model whose last stage is replaced by a kernel head.

    Attributes:
        backbone: the model with its linear head, which is unused and may be untrained.
        wide: the kernel head.
    """

    def __init__(self, backbone: nnx.Module, head: KernelHead) -> None:
        self.backbone = backbone
        self.wide = nnx.data(head)

    def __call__(self, x: PyTree) -> Any:
        """Return the kernel head's outputs for a prepared batch."""
        pooled_features = []
        for name in get_stage_names(self.backbone)[:-1]:
            x, stage_features = apply_with_pooling(get_stage(self.backbone, name), x)
            pooled_features.append(stage_features)
        with full_precision():
            return self.wide(jnp.concatenate(pooled_features, axis=1))
