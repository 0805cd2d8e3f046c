"""Data classes for the sections that a task can add to a run's HTML report."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

MAX_GALLERY_SIZE = 12


class Table(NamedTuple):
    """A table of formatted cells, with an optional note above it."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    note: str = ""


class Gallery(NamedTuple):
    """Examples with captions, and with thumbnails if the inputs are images."""

    title: str
    note: str
    captions: dict[int, tuple[str, str]]  # example index in the split -> (target text, prediction text)


class ConfusionMatrix(NamedTuple):
    """A confusion matrix, with a row for each true class and a column for each predicted class."""

    matrix: np.ndarray
    classes: Sequence[str]


class ScatterPlot(NamedTuple):
    """A plot of predictions against targets for each output. The arrays have shape (examples, outputs)."""

    names: Sequence[str]
    targets: np.ndarray
    predictions: np.ndarray


class ConfidencePlots(NamedTuple):
    """An accuracy-coverage curve and a reliability diagram. The arrays have shape (examples,).

    Coverage is the fraction of examples whose confidence reaches a threshold.
    """

    confidence: np.ndarray
    is_correct: np.ndarray


ReportSection = Table | Gallery | ConfusionMatrix | ScatterPlot | ConfidencePlots


def find_largest_errors(errors: np.ndarray) -> list[int]:
    """Return the indices of the largest positive `errors`, in descending order, for a gallery."""
    indices = np.flatnonzero(errors > 0)
    return indices[np.argsort(-errors[indices], kind="stable")[:MAX_GALLERY_SIZE]].tolist()
