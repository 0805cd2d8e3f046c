"""Finds outliers among regression targets: values beyond a gap too wide for the distribution's tail."""

import re
from typing import NamedTuple

import numpy as np

_SENTINEL_PATTERN = re.compile(r"-?9{2,}(?:\.9*)?")  # such as 999, a conventional code for a missing value
_SENTINEL_PROBABILITY = 0.01  # that a real extreme value matches that pattern
_MIN_REFERENCE_COUNT = 5
_MAX_REFERENCE_COUNT = 50
_MIN_TAIL_SCALE = 0.15  # ties among counts or ratings would otherwise suggest that there is no tail
_MIN_VARIANCE_RATIO = 1.25  # outliers that raise the variance by less are harmless


class OutlierCriterion(NamedTuple):
    """The thresholds at which a value is an outlier."""

    max_p_value: float
    min_gap_ratio: float  # of the distances from the median on the two sides of the gap
    max_fraction: float  # of the values; up to three may always be outliers


CERTAIN = OutlierCriterion(max_p_value=2e-4, min_gap_ratio=10, max_fraction=0.05)
SUSPECTED = OutlierCriterion(max_p_value=0.02, min_gap_ratio=3, max_fraction=0)


def find_outliers(values: np.ndarray, criterion: OutlierCriterion) -> np.ndarray:
    """Return the sorted indices of the outliers among `values`. Zeros are ignored, for zero-inflated data.

    >>> find_outliers(np.append(np.arange(40.0), 99999), CERTAIN).tolist()
    [40]
    >>> find_outliers(2.0 ** np.arange(40), CERTAIN).tolist()
    []
    """
    negatives = np.unique(values[values < 0])
    if len(negatives) == 1 and _is_sentinel(negatives[0]) and (values >= 0).any():
        return np.flatnonzero(values < 0)
    indices = np.flatnonzero(np.isfinite(values) & (values != 0))
    if len(np.unique(values[indices])) < 2:
        return indices[:0]
    resolution = np.diff(np.unique(np.append(values[indices], 0))).min()
    distances = np.abs(values[indices] - np.median(values[indices])) + resolution
    order = np.argsort(-distances, kind="stable")
    indices = indices[order]
    log_distances = np.log(distances[order])
    gaps = -np.diff(log_distances)
    max_count = max(3, criterion.max_fraction * len(indices))
    # From the innermost gap, so that one outlier cannot hide a smaller one.
    for count in np.flatnonzero(gaps[: len(indices) // 2] >= np.log(criterion.min_gap_ratio))[::-1] + 1:
        distinct_values = np.unique(values[indices[:count]])
        if sum(not _is_sentinel(value) for value in values[indices[:count]]) > max_count:
            continue
        p_value = _compute_p_value(gaps[count - 1 :], len(distinct_values))
        if all(map(_is_sentinel, distinct_values)):
            p_value *= _SENTINEL_PROBABILITY
        inliers = np.delete(values, indices[:count])
        if p_value <= criterion.max_p_value and np.nanvar(values) > _MIN_VARIANCE_RATIO * np.nanvar(inliers):
            return np.sort(indices[:count])
    return indices[:0]


def _compute_p_value(gaps: np.ndarray, rank: int) -> float:
    """Return the probability of a gap as wide as `gaps[0]` at `rank`, given the log-scale gaps below it.

    In a power-law tail, the gaps times their ranks are exponential with one scale (Renyi's representation),
    which Hill's estimator gives. A lighter tail makes the result conservative.
    """
    reference_count = int(np.clip(len(gaps) // 4, _MIN_REFERENCE_COUNT, _MAX_REFERENCE_COUNT))
    if len(gaps) <= reference_count:
        return 1.0
    scaled_gaps = gaps[: reference_count + 1] * np.arange(rank, rank + reference_count + 1)
    scale = max(scaled_gaps[1:].mean(), _MIN_TAIL_SCALE)
    p_value = (1 + scaled_gaps[0] / (reference_count * scale)) ** -reference_count
    # Few values estimate the scale poorly, but a tail with a finite mean has a scale below 1.
    return float(min(p_value, np.exp(-scaled_gaps[0] / max(1, scale))))


def _is_sentinel(value: float) -> bool:
    return bool(_SENTINEL_PATTERN.fullmatch(f"{value:.15g}"))
