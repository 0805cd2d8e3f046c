"""Calibration of a model's outputs, and the expected calibration error."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

CONFIDENCE_BIN_COUNT = 15
MAX_DISTANCE_FROM_PRIOR = 10  # bounds the search for a parameter


class Calibration(NamedTuple):
    """An affine map of the outputs, and decision thresholds.

    Attributes:
        scale: the factor of the outputs: one for all, or one for each output.
        shift: what is then added: one value for all, or one for each output.
        thresholds: in multi-label classification, the probability from which each label is predicted.
    """

    scale: tuple[float, ...] = (1.0,)
    shift: tuple[float, ...] = (0.0,)
    thresholds: tuple[float, ...] = ()

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "Calibration":
        """Return the calibration in a run's summary, or in an epoch record of its history."""
        return cls(**{key: tuple(values) for key, values in record.get("calibration", {}).items()})

    def to_dict(self) -> dict[str, list[float]]:
        """Return the JSON value that `from_record` reads under the key `calibration`."""
        return {key: list(values) for key, values in self._asdict().items()}

    def apply(self, outputs: np.ndarray) -> np.ndarray:
        """Return `outputs * scale + shift`, in float64."""
        return np.asarray(outputs, np.float64) * self.scale + self.shift


def fit_map_estimate(
    negative_log_likelihood: Callable[[np.ndarray], float],
    prior_means: Sequence[float],
    prior_stds: Sequence[float],
) -> np.ndarray:
    """Return the maximum a posteriori parameters under independent Gaussian priors.

    With few examples in the likelihood, the result stays close to `prior_means`.

    >>> fit_map_estimate(lambda x: float(x[0] - 3) ** 2 / 2, [0.0], [1.0]).round(2).tolist()
    [1.5]
    """
    from scipy.optimize import minimize

    def compute_objective(parameters: np.ndarray) -> float:
        prior_penalty = float(np.square((parameters - prior_means) / prior_stds).sum()) / 2
        return negative_log_likelihood(parameters) + prior_penalty

    bounds = [(mean - MAX_DISTANCE_FROM_PRIOR, mean + MAX_DISTANCE_FROM_PRIOR) for mean in prior_means]
    result = minimize(
        compute_objective, np.array(prior_means), method="L-BFGS-B", bounds=bounds, options={"ftol": 1e-7}
    )
    return result.x


def compute_calibration_error(probabilities: np.ndarray, outcomes: np.ndarray) -> float:
    """Return the expected calibration error of `probabilities` for binary `outcomes`, over equal-width bins.

    >>> round(compute_calibration_error(np.array([0.9, 0.9]), np.array([True, False])), 2)
    0.4
    """
    bins = np.ceil(probabilities * CONFIDENCE_BIN_COUNT).astype(int)
    return float(np.abs(np.bincount(bins, probabilities - outcomes)).sum() / len(probabilities))
