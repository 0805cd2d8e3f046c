"""Replay exemplars: the head's input features for a few examples of each class.

A run stores them, so that a warm start whose data lacks a class can still separate it from the others.
"""

from typing import Any, NamedTuple

import numpy as np

MAX_PER_CLASS = 32
MIN_PER_CLASS = 8  # regardless of the cost of computing the features of training examples


class HeadTrainingData(NamedTuple):
    """The data to which a head is fitted. Each field has a row for each example."""

    features: np.ndarray
    targets: Any
    weights: np.ndarray


class ReplayExemplars(NamedTuple):
    """Stored examples. Each array has a row for each exemplar.

    Attributes:
        backbone_hash: a digest of everything that computed the features, which are invalid for other weights.
        features: the inputs of the head.
        labels: the class names.
        content_hashes: the hashes of the examples' content.
        class_counts: the number of training examples in each exemplar's class, or 0 if it is unknown.
    """

    backbone_hash: str
    features: np.ndarray
    labels: np.ndarray
    content_hashes: np.ndarray
    class_counts: np.ndarray

    def select(self, indices: np.ndarray) -> "ReplayExemplars":
        """Return the exemplars at `indices`, which may be a boolean mask."""
        return ReplayExemplars(self.backbone_hash, *(column[indices] for column in self[1:]))

    def concatenate(self, other: "ReplayExemplars") -> "ReplayExemplars":
        """Return these exemplars followed by those of `other`, which has the same backbone."""
        columns = zip(self[1:], other[1:], strict=True)
        combined = ReplayExemplars(self.backbone_hash, *map(np.concatenate, columns))
        # The two runs may have shared examples, so a class gets the larger count and not the sum.
        class_indices = np.unique(combined.labels, return_inverse=True)[1]
        counts = np.zeros(len(class_indices), int)
        np.maximum.at(counts, class_indices, combined.class_counts)
        return combined._replace(class_counts=counts[class_indices])

    def limit_per_class(self) -> "ReplayExemplars":
        """Return the first `MAX_PER_CLASS` exemplars of each class."""
        indices_by_class = [np.flatnonzero(self.labels == label) for label in np.unique(self.labels)]
        return self.select(np.concatenate([indices[:MAX_PER_CLASS] for indices in indices_by_class]))


def count_extra_exemplars(val_counts: np.ndarray, budget: float) -> np.ndarray:
    """Return how many training examples bring every class to the largest size within `budget` examples.

    >>> count_extra_exemplars(np.array([0, 10, 50]), budget=14).tolist()
    [12, 2, 0]
    """
    class_sizes = np.arange(MIN_PER_CLASS, MAX_PER_CLASS + 1)
    candidates = (class_sizes[:, None] - val_counts).clip(0)
    return candidates[np.count_nonzero(candidates[1:].sum(1) <= budget)]
