"""Choosing a kernel head's hyperparameters by leave-group-out error and validation error."""

from typing import NamedTuple

import numpy as np

from flaxtune.heads import ridge
from flaxtune.heads.kernel_ridge import FeatureNormalizer, compute_exponential_kernel

EARLY_STAGE_WEIGHTS = (0.2, 0.5, 1.0)
PENALTIES = (0.003, 0.02, 0.1, 0.5, 2.5)
# The leave-out error is unreliable if it is below this fraction of the validation error, and also this many
# standard errors below it.
UNRELIABLE_ERROR_RATIO = 0.8
UNRELIABLE_STANDARD_ERRORS = 3.0


class SearchData(NamedTuple):
    """The examples of one split that the search uses."""

    features: np.ndarray  # [examples, features]: the concatenated pooled features of all stages
    targets: np.ndarray  # [examples, outputs], minus the training mean


class KernelTrial(NamedTuple):
    """One pair of hyperparameters and its results.

    The errors are each example's squared error, divided by the MSE of predicting the training mean.
    """

    early_stage_weight: float
    penalty: float
    leave_out_predictions: (
        np.ndarray
    )  # the prediction for each training example, from the fit without its group
    training_errors: np.ndarray
    val_errors: np.ndarray


class KernelSearchResult(NamedTuple):
    """The result of `search_hyperparameters`.

    Attributes:
        best: the trial with the lowest error.
        error: that trial's mean error.
        gain_from_later_stages: the fraction of the error that weighting the late stages removes. It may be
            negative.
        is_leave_out_unreliable: whether near-duplicates among the training examples made the leave-out error
            too optimistic, so that only the validation error was used.
    """

    best_trial: KernelTrial
    error: float
    gain_from_later_stages: float
    is_leave_out_unreliable: bool

    def to_dict(self) -> dict[str, float | bool]:
        """Return the value of `wide` in metrics.jsonl. The keys are part of the storage format."""
        return {
            "early_share": self.best_trial.early_stage_weight,
            "penalty": self.best_trial.penalty,
            "error": self.error,
            "gain_from_later_stages": self.gain_from_later_stages,
            "misled": self.is_leave_out_unreliable,
        }


def search_hyperparameters(
    normalizer: FeatureNormalizer,
    training: SearchData,
    val: SearchData,
    weights: np.ndarray,
    groups: np.ndarray,
) -> KernelSearchResult:
    """Choose the early-stage weight at the middle penalty, then move the penalty while the error falls.

    Args:
        normalizer: fitted to the training features. Its early-stage weight is ignored.
        training: the training examples.
        val: the validation examples.
        weights: the weight of each training example.
        groups: the leakage group of each training example.
    """
    balanced_normalizer = normalizer._replace(early_stage_weight=np.array(0.5, np.float32))
    points = balanced_normalizer.normalize(training.features)
    val_points = balanced_normalizer.normalize(val.features)
    early_feature_count = normalizer.early_stage_mask.sum()
    halves = (slice(early_feature_count), slice(early_feature_count, None))
    early_gram, late_gram = (2 * (points[:, half] @ points[:, half].T) for half in halves)
    early_val_gram, late_val_gram = (2 * (val_points[:, half] @ points[:, half].T) for half in halves)
    baseline_error = np.square(training.targets).sum(1).mean() + 1e-12

    def run_trial(early_weight: float, penalty: float) -> KernelTrial:
        kernel = compute_exponential_kernel(early_weight * early_gram + (1 - early_weight) * late_gram)
        val_kernel = compute_exponential_kernel(
            early_weight * early_val_gram + (1 - early_weight) * late_val_gram
        )
        fit = ridge.leave_group_out(kernel, training.targets, penalty / weights, groups)
        val_residuals = val.targets - val_kernel @ fit.coefficients
        return KernelTrial(
            early_weight,
            penalty,
            training.targets - fit.residuals,
            training_errors=np.square(fit.residuals).sum(1) / baseline_error,
            val_errors=np.square(val_residuals).sum(1) / baseline_error,
        )

    middle_index = len(PENALTIES) // 2
    early_weights = EARLY_STAGE_WEIGHTS if early_feature_count else (0.0,)
    trials = [run_trial(early_weight, PENALTIES[middle_index]) for early_weight in early_weights]
    is_unreliable = _is_leave_out_unreliable(trials[0])

    def compute_error(trial: KernelTrial) -> float:
        errors = trial.val_errors if is_unreliable else np.append(trial.training_errors, trial.val_errors)
        return float(np.mean(errors))

    best = min(trials, key=compute_error)
    smaller_penalties = PENALTIES[:middle_index][::-1]
    larger_penalties = PENALTIES[middle_index + 1 :]
    for penalties in (smaller_penalties, larger_penalties):
        for penalty in penalties:
            candidate = run_trial(best.early_stage_weight, penalty)
            if compute_error(candidate) >= compute_error(best):
                break
            best = candidate
        if best.penalty != PENALTIES[middle_index]:
            break
    gain = 1 - compute_error(trials[0]) / (compute_error(trials[-1]) + 1e-12) if len(trials) > 1 else 1.0
    return KernelSearchResult(best, compute_error(best), gain, is_unreliable)


def _is_leave_out_unreliable(trial: KernelTrial) -> bool:
    val_error = trial.val_errors.mean()
    standard_error = trial.val_errors.std() / np.sqrt(len(trial.val_errors))
    limit = min(UNRELIABLE_ERROR_RATIO * val_error, val_error - UNRELIABLE_STANDARD_ERRORS * standard_error)
    return bool(trial.training_errors.mean() < limit)
