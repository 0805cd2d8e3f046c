"""The accuracy-coverage curve and the reliability diagram of a classifier, rendered from an SVG template."""

import math

import numpy as np

from flaxtune.report.pages import render_template

MAX_BIN_COUNT = 10
MAX_CURVE_POINTS = 200
MIN_EXAMPLES_PER_POINT = 5


def plot_coverage(confidence: np.ndarray, is_correct: np.ndarray) -> str:
    """Return an SVG plot of accuracy against coverage, abstaining on the least confident examples first."""
    example_count = len(is_correct)
    accepted_counts = np.arange(1, example_count + 1)
    accuracy = is_correct[np.argsort(-confidence, kind="stable")].cumsum() / accepted_counts
    first_index = min(MIN_EXAMPLES_PER_POINT, example_count) - 1
    indices = np.unique(np.linspace(first_index, example_count - 1, MAX_CURVE_POINTS).astype(int))
    y_min = min(0.9, math.floor(10 * accuracy[indices].min()) / 10)
    coverage = accepted_counts[indices] / example_count
    return _plot_curve(coverage, accuracy[indices], y_min, "coverage", "accuracy of accepted predictions")


def plot_reliability(confidence: np.ndarray, is_correct: np.ndarray) -> str:
    """Return an SVG plot of accuracy against mean confidence, over bins with equal example counts."""
    bin_count = max(1, min(MAX_BIN_COUNT, len(is_correct) // MIN_EXAMPLES_PER_POINT))
    bins = np.array_split(np.argsort(confidence, kind="stable"), bin_count)
    mean_confidence = np.array([confidence[indices].mean() for indices in bins])
    accuracy = np.array([is_correct[indices].mean() for indices in bins])
    return _plot_curve(mean_confidence, accuracy, 0.0, "confidence", "accuracy", has_diagonal=True)


def _plot_curve(
    x: np.ndarray, y: np.ndarray, y_min: float, x_label: str, y_label: str, *, has_diagonal: bool = False
) -> str:
    """Return an SVG line plot whose x axis spans [0, 1] and whose y axis spans [y_min, 1]."""
    heights = (y - y_min) / (1 - y_min)
    return render_template(
        "confidence.svg",
        points=list(zip(x.tolist(), heights.tolist(), strict=True)),
        y_min=y_min,
        x_label=x_label,
        y_label=y_label,
        has_diagonal=has_diagonal,
    )
