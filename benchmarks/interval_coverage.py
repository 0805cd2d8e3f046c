"""Measure how often each 95% interval contains the population value, on simulated predictions.

    python benchmarks/interval_coverage.py [--trials 1000] [--seed 0] [SCENARIO_SUBSTRING]

Each line has a scenario, a metric, the coverage, and the median width divided by the width of the central
95% of the estimates (1 is ideal at large counts). A "paired" scenario measures `evaluate --against`.
"""

import argparse
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from flaxtune.tasks.classification import Classification
from flaxtune.tasks.metrics import classification, multilabel
from flaxtune.tasks.metrics.intervals import compute_difference_intervals, compute_intervals
from flaxtune.tasks.metrics.metric import Metric
from flaxtune.tasks.regression import Regression

POPULATION_SIZE = 200_000
# Draws (outputs, outputs of a similar model, targets) for a number of examples.
Sampler = Callable[[np.random.Generator, int], tuple[np.ndarray, np.ndarray, np.ndarray]]


class Scenario(NamedTuple):
    sample: Sampler
    example_count: int
    metrics: tuple[Metric, ...]
    score: Callable[[np.ndarray, np.ndarray], dict]
    compute_case_intervals: Callable[[np.ndarray, np.ndarray], dict]
    is_paired: bool = False


def make_classification(class_sizes: list[int], separation: float) -> Scenario:
    """The class sizes are fixed, as in a stratified split."""
    task = Classification(tuple(map(str, range(len(class_sizes)))))

    def sample(rng, count):
        labels = np.repeat(np.arange(len(class_sizes)), np.multiply(class_sizes, count // sum(class_sizes)))
        logits = rng.normal(size=(len(labels), len(class_sizes))) + np.log(class_sizes) / separation
        logits[np.arange(len(labels)), labels] += separation
        return separation * logits, separation * (logits + rng.normal(0, 0.4, logits.shape)), labels

    def compute_case_intervals(logits, labels):
        return task.compute_split_summary(logits, labels, task.default_calibration)["interval"]

    return Scenario(sample, sum(class_sizes), classification.METRICS, task.scores, compute_case_intervals)


def make_multilabel(count: int, prevalences: list[float], separation: float, masked: float = 0) -> Scenario:
    thresholds = [0.5] * len(prevalences)

    def sample(rng, row_count):
        # Each label occurs in every `count` rows, so that a sample and the population have the same labels.
        is_forced = np.arange(row_count)[:, None] % count == np.arange(len(prevalences))
        targets = ((rng.random(is_forced.shape) < prevalences) | is_forced).astype(float)
        logits = rng.normal(size=targets.shape) + separation * (targets - 0.6)
        is_masked = (rng.random(targets.shape) < masked) & ~is_forced
        return logits, logits + rng.normal(0, 0.4, logits.shape), np.where(is_masked, np.nan, targets)

    def compute_case_intervals(logits, targets):
        return multilabel.compute_split_summary(logits, targets, thresholds, list(map(str, prevalences)))[
            "interval"
        ]

    score = functools.partial(multilabel.compute_scores, thresholds=thresholds)
    return Scenario(sample, count, multilabel.METRICS, score, compute_case_intervals)


def make_regression(count: int, draw_errors: Callable, draw_values: Callable) -> Scenario:
    task = Regression(("value",), means=(0.0,), scales=(1.0,))

    def sample(rng, count):
        values = draw_values(rng, (count, 1))
        return values, values + rng.normal(0, 0.2, (count, 1)), values + draw_errors(rng, (count, 1)) / 2

    def compute_case_intervals(values, targets):
        return task.compute_split_summary(values, targets, task.default_calibration)["interval"]

    return Scenario(sample, count, task.metrics, task.scores, compute_case_intervals)


def make_custom(count: int, draw_values: Callable) -> Scenario:
    metrics = (Metric("mean", lambda outputs, targets: outputs),)

    def sample(rng, count):
        values = draw_values(rng, count).astype(float)
        return values, np.where(rng.random(count) < 0.5, values, draw_values(rng, count)), values

    def compute_case_intervals(values, _):
        return compute_intervals(lambda weights: {"mean": weights @ values / count}, (count,), metrics)

    return Scenario(sample, count, metrics, lambda values, _: {"mean": values.mean()}, compute_case_intervals)


def list_scenarios() -> Iterator[tuple[str, Scenario]]:
    def draw_normal(rng, shape):
        return rng.normal(size=shape)

    def draw_student(rng, shape):
        return rng.standard_t(5, shape)

    def draw_lognormal(rng, shape):
        return rng.lognormal(size=shape)

    def draw_indicator(rng, shape):
        return rng.random(shape) < 0.08

    for name, sizes, separation in [
        ("10+10", [10, 10], 2.0),
        ("100+3", [100, 3], 3.5),
        ("100+3 weak", [100, 3], 1.5),
        ("60+20+5+1", [60, 20, 5, 1], 3.0),
        ("10x3", [3] * 10, 3.0),
        ("40x2", [2] * 40, 3.0),
        ("long tail", [40 // rank for rank in range(1, 21)], 3.0),
        ("50x8", [8] * 50, 3.5),
        ("1500+500", [1500, 500], 2.0),
    ]:
        yield f"classes {name}", make_classification(sizes, separation)
    yield "labels 20", make_multilabel(20, [0.5, 0.3, 0.2], 3.0)
    yield "labels 60 rare", make_multilabel(60, [0.4, 0.05, 0.05], 4.0)
    yield "labels 60 weak", make_multilabel(60, [0.1] * 8, 1.5)
    yield "labels 60 masked", make_multilabel(60, [0.4, 0.2, 0.1], 2.5, masked=0.3)
    yield "labels 100 many rare", make_multilabel(100, [0.03] * 20, 2.0)
    yield "labels 100 many rare weak", make_multilabel(100, [0.02] * 30, 1.0)
    yield "labels 2000", make_multilabel(2000, [0.4, 0.3, 0.2], 2.0)
    for count in (10, 30, 100, 2000):
        yield f"regression {count} normal", make_regression(count, draw_normal, draw_normal)
        yield f"regression {count} t(5) errors", make_regression(count, draw_student, draw_normal)
        yield f"regression {count} lognormal", make_regression(count, draw_normal, draw_lognormal)
        yield f"custom {count} normal", make_custom(count, draw_normal)
        yield f"custom {count} lognormal", make_custom(count, draw_lognormal)
        yield f"custom {count} indicator", make_custom(count, draw_indicator)


SCENARIOS = dict(list_scenarios())
SCENARIOS |= {f"paired {name}": scenario._replace(is_paired=True) for name, scenario in SCENARIOS.items()}


def compute_estimates(scenario: Scenario, new: np.ndarray, old: np.ndarray, targets: np.ndarray) -> dict:
    new_scores = scenario.score(new, targets)
    if not scenario.is_paired:
        return new_scores
    old_scores = scenario.score(old, targets)
    return {name: value - old_scores[name] for name, value in new_scores.items() if value is not None}


def compute_case_intervals(scenario: Scenario, new: np.ndarray, old: np.ndarray, targets: np.ndarray) -> dict:
    if not scenario.is_paired:
        return scenario.compute_case_intervals(new, targets)

    def make_score_function(outputs):
        return lambda weights: scenario.score(outputs[weights > 0], targets[weights > 0])

    return compute_difference_intervals(
        make_score_function(new), make_score_function(old), new.shape, scenario.metrics, targets
    )


def measure_coverage(scenario: Scenario, trial_count: int, seed: int = 0) -> dict[str, tuple[float, float]]:
    """Return each metric's coverage and relative width."""
    rng = np.random.default_rng(seed)
    population_values = compute_estimates(scenario, *scenario.sample(rng, POPULATION_SIZE))
    samples = [scenario.sample(rng, scenario.example_count) for _ in range(trial_count)]
    estimates = [compute_estimates(scenario, *sample) for sample in samples]
    bounds = [compute_case_intervals(scenario, *sample) for sample in samples]
    result = {}
    for name in bounds[0]:
        low, high = np.array([trial[name] for trial in bounds]).T
        coverage = np.mean((low <= population_values[name]) & (population_values[name] <= high))
        ideal_width = 2 * 1.96 * np.std([trial[name] for trial in estimates])
        result[name] = float(coverage), float(np.median(high - low) / ideal_width) if ideal_width else np.inf
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("substring", nargs="?", default="")
    parser.add_argument("--trials", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    for name, scenario in SCENARIOS.items():
        if arguments.substring not in name:
            continue
        for metric, (coverage, width) in measure_coverage(scenario, arguments.trials, arguments.seed).items():
            print(f"{name:36} {metric:24} {coverage:6.1%} {width:5.2f}", flush=True)


if __name__ == "__main__":
    main()
