"""Exemplar replay, which keeps a classifier's classes when a warm start's data lacks some of them.

A few exemplars in many dimensions are separable from anything, so a head fitted to them alone misplaces its
decision boundary. When classes are added, noise with the within-class covariance therefore substitutes for
the missing examples, and cross-validation then sets the bias between the new and the old classes.

Tasks other than classification have no exemplars.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from flaxtune.data.splitting.split import Dataset
from flaxtune.errors import InputError
from flaxtune.tasks.base import Task
from flaxtune.tasks.calibration import fit_map_estimate
from flaxtune.tasks.classification import Classification
from flaxtune.tasks.exemplars import HeadTrainingData, ReplayExemplars, count_extra_exemplars

FOLD_COUNT = 4
SAMPLES_PER_CLASS = 128
MAX_SAMPLES = 8192  # over all classes, unless there are more exemplars
MAX_RESIDUALS = 1024  # from which the covariance is estimated
PRIOR_STDS = (1.0, 3.0)  # of the log slope and of the bias shift
SHIFT_SHRINKAGE = 0.5  # the full shift, estimated from few exemplars, lowers the new classes' recall

Head = dict[str, np.ndarray]


class ReplayData(NamedTuple):
    """A run's training examples followed by the exemplars, each weighted by the examples it represents."""

    training_data: HeadTrainingData
    is_exemplar: np.ndarray


def select_extra_exemplars(task: Task, dataset: Dataset, budget: float) -> np.ndarray:
    """Return the indices of up to about `budget` training examples to store with the validation examples."""
    if not isinstance(task, Classification):
        return np.empty(0, int)
    train_indices = dataset.splits["train"]
    train_labels = dataset.labels[train_indices]
    val_counts = np.bincount(dataset.labels[dataset.splits["val"]], minlength=len(task.outputs))
    extra_counts = count_extra_exemplars(val_counts, budget)
    return np.concatenate(
        [train_indices[train_labels == label][:count] for label, count in enumerate(extra_counts)]
    )


def create_exemplars(
    task: Task, backbone_hash: str, features: np.ndarray, indices: np.ndarray, dataset: Dataset
) -> ReplayExemplars | None:
    """Return the examples of `dataset` at `indices`, whose head inputs are `features`, as exemplars."""
    if not isinstance(task, Classification):
        return None
    labels = dataset.labels[indices]
    train_counts = np.bincount(dataset.labels[dataset.splits["train"]], minlength=len(task.outputs))
    class_names = np.array(task.outputs)[labels]
    return ReplayExemplars(
        backbone_hash, features, class_names, dataset.content_hashes[indices], train_counts[labels]
    )


def add_exemplars(
    task: Task, data: HeadTrainingData, exemplars: ReplayExemplars | None, *, adds_outputs: bool = False
) -> tuple[Task, HeadTrainingData]:
    """Return the task whose loss covers the exemplars' classes too, and `data` followed by the exemplars.

    Exemplars are weighted to raise their class to a total weight. That total is the mean over the classes
    of `data`. If the run `adds_outputs` without class weights, it is the class's size in the parent runs.
    """
    if not isinstance(task, Classification):
        return task, data
    present_labels = np.unique(data.targets)
    if exemplars is None or not len(exemplars.labels):
        if len(present_labels) == 1:
            raise InputError(
                f"The data has only one class, {task.outputs[present_labels[0]]!r}, and the parent run has "
                "no replay exemplars of the others. Add some examples of the other classes."
            )
        return task.mask_absent_classes(data.targets), data

    labels = np.array([task.outputs.index(name) for name in exemplars.labels], np.int32)
    is_balanced = not adds_outputs or bool(task.class_weights)
    total_weights = data.weights.sum() / len(present_labels) if is_balanced else exemplars.class_counts
    missing_weights = total_weights - np.bincount(data.targets, data.weights, len(task.outputs))[labels]
    weights = np.maximum(1, missing_weights / np.bincount(labels)[labels]).astype(np.float32)
    columns = zip(data, (exemplars.features, labels, weights), strict=True)
    combined = HeadTrainingData(*map(np.concatenate, columns))
    return task.mask_absent_classes(combined.targets), combined


def add_noisy_exemplars(data: ReplayData, is_included: np.ndarray) -> HeadTrainingData:
    """Replace the exemplars with noisy copies. Only included rows have weight or determine the noise.

    The result has the same shape for any `is_included`, so the solver compiles once.
    """
    features, labels, weights = data.training_data
    rng = np.random.default_rng(0)
    residuals = features[is_included]
    included_labels = labels[is_included]
    for label in np.unique(included_labels):
        residuals[included_labels == label] -= residuals[included_labels == label].mean(0)
    residuals = rng.permutation(residuals)[:MAX_RESIDUALS]

    exemplar_indices = np.flatnonzero(data.is_exemplar)
    sample_count = min(SAMPLES_PER_CLASS * len(np.unique(labels[exemplar_indices])), MAX_SAMPLES)
    copy_count = max(1, sample_count // len(exemplar_indices))
    rows = np.concatenate([np.flatnonzero(~data.is_exemplar), np.repeat(exemplar_indices, copy_count)])
    noisy_features = features[rows]
    coefficients = rng.standard_normal((copy_count * len(exemplar_indices), len(residuals)), np.float32)
    noisy_features[data.is_exemplar[rows]] += coefficients @ residuals / len(residuals) ** 0.5

    row_weights = (weights * is_included / np.where(data.is_exemplar, copy_count, 1))[rows]
    class_totals = np.bincount(labels[rows], row_weights)
    scales = np.bincount(labels, weights) / np.where(class_totals > 0, class_totals, 1)
    return HeadTrainingData(
        noisy_features, labels[rows], (row_weights * scales[labels[rows]]).astype(np.float32)
    )


def estimate_bias_shift(
    data: ReplayData, is_new: np.ndarray, fit_head: Callable[[HeadTrainingData], Head]
) -> float:
    """Return what to add to the biases of the new classes, from out-of-fold logits. `is_new` is per class."""
    from scipy.special import logsumexp

    features, labels, weights = data.training_data
    folds = labels.argsort(kind="stable").argsort() % FOLD_COUNT
    folds[np.bincount(labels)[labels] == 1] = -1  # without its only example, a class could not be predicted
    is_scored = folds >= 0
    if len(np.unique(is_new[labels[is_scored]])) < 2:
        return 0.0
    margins = np.zeros(len(labels))
    for fold in np.unique(folds[is_scored]):
        head = fit_head(add_noisy_exemplars(data, folds != fold))
        logits = features[folds == fold] @ head["kernel"] + head["bias"]
        margins[folds == fold] = logsumexp(logits[:, is_new], 1) - logsumexp(logits[:, ~is_new], 1)
    signs = np.where(is_new[labels], 1, -1)
    weights = weights * is_scored / weights.mean()

    def compute_log_loss(parameters: np.ndarray) -> float:
        log_slope, shift = parameters
        return float(weights @ np.logaddexp(0, -signs * np.exp(log_slope) * (margins + shift)))

    _, shift = fit_map_estimate(compute_log_loss, [0.0, 0.0], PRIOR_STDS)
    return SHIFT_SHRINKAGE * float(shift)
