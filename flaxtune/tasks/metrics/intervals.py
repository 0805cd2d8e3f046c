"""95% confidence intervals of metrics.

A small sample often lacks the rare examples that would change a metric most, and resampling cannot supply
them. So each bound is computed as if the sample had one more example that moves the metric towards that
bound, as Clopper-Pearson and Fay-Feuer intervals do. The jackknife gives the observed examples' influence.
benchmarks/interval_coverage.py measures the coverage.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from flaxtune.tasks.metrics.metric import LOSS, Metric

TAIL_PROBABILITY = 0.025
MIN_GROUPS = 100  # of examples that the jackknife leaves out together
MAX_GROUPS = 1000
# An unbounded metric's unobserved example has this multiple of the largest observed influence.
EXTRAPOLATION_FACTOR = 1.5
MIN_LOG_LOSS_DIFFERENCE = 1.0  # nats between two models on an unobserved target
_NORMAL_QUANTILE = 1.96
_EXPONENTIAL_QUANTILE = 3.66  # as approximated below, so that a perfect score's interval spans the margin
_BISECTION_STEPS = 40
_MAX_ELEMENTS = 2e6  # scored over all jackknife replicates
_MACRO_METRICS = frozenset(
    ["balanced_accuracy", "macro_precision", "macro_recall", "macro_f1", "roc_auc", "mean_average_precision"]
)

# Returns each metric's value, given a weight for each example. The weights sum to the example count.
ScoreFunction = Callable[[np.ndarray], Mapping[str, float | None]]


def compute_intervals(
    score_fn: ScoreFunction,
    shape: tuple[int, ...],
    metrics: Sequence[Metric],
    margins: Mapping[str, float] | None = None,
) -> dict[str, list[float]]:
    """Return the interval of each of the `metrics` that `score_fn` defines.

    Args:
        score_fn: computes the metrics from example weights.
        shape: the shape of the outputs, examples first.
        metrics: gives each metric's name and limits.
        margins: from `compute_margins`, for bounded metrics that weight the examples unequally.
    """
    intervals = {}
    for metric, values in _run_jackknife(score_fn, shape, metrics).items():
        low, high = _infer_limits(metric, values)
        margin = (margins or {}).get(metric.name, (high - low) * compute_margin(shape[:1]))
        if bounds := _compute_bounds(values, shape[0], margin, (low, high)):
            intervals[metric.name] = bounds
    return intervals


def compute_difference_intervals(
    score_new: ScoreFunction,
    score_old: ScoreFunction,
    shape: tuple[int, ...],
    metrics: Sequence[Metric],
    targets: Any,
) -> dict[str, list[float]]:
    """Return the interval of each metric's paired difference, `score_new` minus `score_old`."""
    has_labels = any(metric.name in _MACRO_METRICS and not metric.function for metric in metrics)
    margins = compute_margins(targets) if has_labels else {}
    old_values = _run_jackknife(score_old, shape, metrics)
    intervals = {}
    for metric, values in _run_jackknife(score_new, shape, metrics).items():
        if metric not in old_values:
            continue
        width = max(np.ptp(_infer_limits(metric, side)) for side in (values, old_values[metric]))
        margin = margins.get(metric.name, width * compute_margin(shape[:1]))
        # A sample without a misclassified example does not show how much the log loss can differ on one.
        is_log_loss = has_labels and metric == LOSS
        min_influence = MIN_LOG_LOSS_DIFFERENCE / np.size(targets) if is_log_loss else 0.0
        differences = values - old_values[metric]
        if bounds := _compute_bounds(differences, shape[0], margin, (-width, width), min_influence):
            intervals[metric.name] = bounds
    return intervals


def compute_binomial_interval(success_count: int, trial_count: int) -> list[float]:
    """Return the Clopper-Pearson interval of a proportion.

    >>> np.round(compute_binomial_interval(0, 20), 3).tolist()
    [0.0, 0.168]
    """
    failure_count = trial_count - success_count
    return [_find_lower_bound(success_count, trial_count), 1 - _find_lower_bound(failure_count, trial_count)]


def _find_lower_bound(success_count: int, trial_count: int) -> float:
    """Bisect for the proportion that gives `success_count` or more with `TAIL_PROBABILITY`.

    SciPy has this quantile, but importing scipy.special would add a tenth to the start-up time of `evaluate`.
    """
    counts = np.arange(trial_count + 1)
    log_factorials = np.log(counts.clip(1)).cumsum()
    log_coefficients = log_factorials[-1] - log_factorials - log_factorials[::-1]
    low = 0.0
    for exponent in range(1, _BISECTION_STEPS):
        candidate = low + 0.5**exponent
        log_masses = log_coefficients + counts * math.log(candidate) + counts[::-1] * math.log1p(-candidate)
        if np.exp(log_masses[success_count:]).sum() <= TAIL_PROBABILITY:
            low = candidate
    return low


def compute_margin(example_counts: Sequence[int] | np.ndarray) -> float:
    """Return the mean error rate over classes that a sample without errors does not exclude.

    `example_counts` has one count for each class, rarest class first, because errors in the rarest classes
    are the likeliest to go unobserved.

    >>> round(compute_margin([20]), 3), round(compute_margin([3, 100]), 3)
    (0.168, 0.354)
    """
    totals = np.cumsum(example_counts).clip(1)
    class_fractions = np.arange(1, len(totals) + 1) / len(totals)
    return float(np.max(class_fractions * (1 - TAIL_PROBABILITY ** (1 / totals)), initial=0))


def compute_margins(targets: np.ndarray) -> dict[str, float]:
    """Return `compute_margin` by metric name, for class indices or for a matrix of label indicators."""
    if targets.ndim == 1:
        counts = np.sort(np.unique_counts(targets).counts)
    else:
        is_positive = targets == 1
        support = is_positive.sum(0)
        is_positive = is_positive[is_positive.any(1)][:, np.argsort(support)]
        # Errors within an example are correlated, so it counts only towards its rarest label.
        counts = np.bincount(is_positive.argmax(1), minlength=len(support))[np.sort(support) > 0]
    margins = dict.fromkeys(_MACRO_METRICS, compute_margin(counts))
    return margins | {"micro_f1": compute_margin([int(counts.sum())])}


def _run_jackknife(
    score_fn: ScoreFunction, shape: tuple[int, ...], metrics: Sequence[Metric]
) -> dict[Metric, np.ndarray]:
    """Return each defined metric's value on all examples, followed by its value without each group."""
    example_count = shape[0]
    group_count = min(
        example_count, int(np.clip(_MAX_ELEMENTS / max(math.prod(shape), 1), MIN_GROUPS, MAX_GROUPS))
    )
    replicates = [score_fn(np.ones(example_count))]
    if group_count > 1:
        groups = np.random.default_rng(0).permutation(example_count) % group_count
        masks = (groups != group for group in range(group_count))
        replicates += [score_fn(mask * (example_count / np.count_nonzero(mask))) for mask in masks]
    return {
        metric: np.array([replicate.get(metric.name) for replicate in replicates], float)
        for metric in metrics
        if replicates[0].get(metric.name) is not None
    }


def _infer_limits(metric: Metric, values: np.ndarray) -> tuple[float, float]:
    """Return the metric's limits. A custom metric that is 0 or 1 on every example is a proportion."""
    if metric.function and math.isinf(np.ptp(metric.limits)):
        group_count = len(values) - 1
        pseudovalues = group_count * values[0] - (group_count - 1) * values[1:]
        if np.isin(pseudovalues.round(5), (0, 1)).all() and 0 <= values[0] <= 1:
            return 0.0, 1.0
    return metric.limits


def _compute_bounds(
    values: np.ndarray,
    example_count: int,
    margin: float,
    limits: tuple[float, float],
    min_influence: float = 0.0,
) -> list[float] | None:
    """Return the interval for jackknife `values`, if there is one. An unbounded metric's `margin` is inf."""
    estimate = values[0]
    replicates = values[1:][np.isfinite(values[1:])]
    group_count = len(replicates)
    mean = replicates.mean() if group_count else estimate
    influences = mean - replicates
    bias = (group_count - 1) * (mean - estimate)
    if math.isinf(margin) and group_count < 2:
        return None
    bounds = []
    for sign in (-1, 1):
        if math.isinf(margin):
            group_size = example_count / group_count
            max_influence = np.max(sign * influences) / math.sqrt(group_size)
            unobserved_influence = max(EXTRAPOLATION_FACTOR * max_influence, min_influence)
        else:
            unobserved_influence = margin / _EXPONENTIAL_QUANTILE
        quantile = _compute_upper_quantile(np.append(sign * influences, unobserved_influence))
        distance = unobserved_influence + quantile
        bounds.append(float(np.clip(estimate + sign * (distance + max(-sign * bias, 0)), *limits)))
    return bounds


def _compute_upper_quantile(influences: np.ndarray) -> float:
    """Return the 97.5% quantile of the sum of `influences` under centered exponential weights.

    This is the Bayesian bootstrap, approximated by the gamma distribution with the same three moments.
    """
    deviation = float(np.linalg.norm(influences))
    if not deviation:
        return 0.0
    # A negative skewness would narrow the interval, and is too noisy for that.
    skewness = max(2 * np.sum((influences / deviation) ** 3), 1e-3)
    cube_root = 1 + skewness * _NORMAL_QUANTILE / 6 - skewness**2 / 36  # Wilson-Hilferty
    return float(deviation * 2 / skewness * (cube_root**3 - 1))


def finite_or_none(value: float | np.floating) -> float | None:
    """Return `value` as a float, or None if it is NaN or infinite, which JSON cannot hold."""
    return float(value) if np.isfinite(value) else None


def mean_of_finite(values: np.ndarray) -> float | None:
    """Return the mean of the finite `values`, or None if there are none."""
    finite = values[np.isfinite(values)]
    return float(finite.mean()) if len(finite) else None


def divide_or_nan(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """Return the elementwise quotient, or NaN where `denominator` is not positive."""
    quotient = np.full(np.shape(denominator), np.nan)
    return np.divide(numerator, denominator, out=quotient, where=denominator > 0)
