"""The confusion matrix, rendered from an SVG template, as matplotlib takes 1 ms for each label and cell."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from flaxtune.report import formats
from flaxtune.report.pages import render_template

MAX_CLASSES = 100  # with more, only a submatrix is plotted
SUBMATRIX_CLASSES = 50


class ConfusionCell(NamedTuple):
    """A nonzero entry of a confusion matrix."""

    true_index: int
    predicted_index: int
    example_count: int
    fraction: float  # of the true class's examples


def find_confused_pairs(matrix: np.ndarray, max_count: int = 10) -> list[ConfusionCell]:
    """Return the largest off-diagonal entries, in descending order."""
    errors = [cell for cell in _list_cells(matrix, matrix.sum(1)) if cell.true_index != cell.predicted_index]
    return sorted(errors, key=lambda cell: (-cell.example_count, -cell.fraction))[:max_count]


def plot_confusion_matrix(matrix: np.ndarray, classes: Sequence[str]) -> str:
    """Return `matrix` as SVG. With over `MAX_CLASSES` classes, plot only the most confused ones."""
    indices = _select_classes(matrix)
    names = [classes[index] for index in indices]
    cell_size = min(48, 900 // len(indices))
    font_size = min(13, cell_size - 1)
    return render_template(
        "confusion.svg",
        names=names,
        class_count=len(classes),
        cells=_list_cells(matrix[np.ix_(indices, indices)], matrix.sum(1)[indices]),
        cell_size=cell_size,
        font_size=font_size,
        margin=round(font_size * max(map(formats.estimate_text_width, names))) + 32,
    )


def _list_cells(matrix: np.ndarray, support: np.ndarray) -> list[ConfusionCell]:
    true_indices, predicted_indices = matrix.nonzero()
    counts = matrix[true_indices, predicted_indices]
    fields = (true_indices, predicted_indices, counts, counts / support[true_indices])
    return list(map(ConfusionCell, *(values.tolist() for values in fields)))


def _select_classes(matrix: np.ndarray) -> list[int]:
    all_indices = list(range(len(matrix)))
    if len(matrix) <= MAX_CLASSES:
        return all_indices
    pairs = find_confused_pairs(matrix, len(matrix))
    confused_indices = [index for cell in pairs for index in (cell.true_index, cell.predicted_index)]
    return sorted(list(dict.fromkeys(confused_indices + all_indices))[:SUBMATRIX_CLASSES])
