"""The description of a metric: its name, its direction and its display format."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from flaxtune.errors import InputError, format_close_matches

MISSING = "-"


@dataclasses.dataclass(frozen=True)
class Metric:
    """A quantity by which models are evaluated and compared.

    Attributes:
        name: its key in a run's files, and the value of `select`.
        function: for a custom metric, `function(outputs, targets)` on a batch of one example. The
            metric is its mean over the examples, unless it returns a `WeightedMean` or is a `PerBatch`.
        lower_is_better: True for a metric such as an error, which is minimized.
        title: its name in a report.
        limits: its minimum and maximum possible values.
        percent: whether it is formatted as a percentage.

    >>> Metric("error", lambda outputs, targets: abs(outputs - targets), lower_is_better=True).merit(0.25)
    -0.25
    """

    name: str
    function: Callable[[Any, Any], Any] | None = None
    lower_is_better: bool = False
    title: str = ""
    limits: tuple[float, float] = (-math.inf, math.inf)
    percent: bool = False

    def __str__(self) -> str:
        return self.title or self.name.replace("_", " ")

    def merit(self, value: float | None) -> float:
        """Return `value` with the sign that makes higher better, or -inf if it is undefined."""
        if value is None:
            return -math.inf
        return -value if self.lower_is_better else value

    def format_value(self, value: float | None, sign: str = "", digits: int = 1) -> str:
        """Return `value` as text, or a dash if it is None.

        Args:
            value: a value of this metric, or a difference between two.
            sign: the sign option of a format specification, such as "+".
            digits: the decimal places of a percentage. Other values get two more.

        >>> accuracy = Metric("accuracy", percent=True)
        >>> accuracy.format_value(0.9312), accuracy.format_value(0.004, "+")
        ('93.1%', '+0.4%')
        >>> Metric("error").format_value(0.25), Metric("error").format_value(4e-5)
        ('0.250', '4e-05')
        """
        if value is None:
            return MISSING
        if self.percent:
            return format(value, f"{sign}.{digits}%")
        return format(value, f"{sign}.3g" if 0 < abs(value) < 0.01 else f"{sign}.{digits + 2}f")


LOSS = Metric("loss", lower_is_better=True, limits=(0.0, math.inf))


def create_fraction_metric(name: str, title: str = "") -> Metric:
    """Return a metric in [0, 1] that is maximized and formatted as a percentage."""
    return Metric(name, title=title, limits=(0.0, 1.0), percent=True)


def find_metric(name: str, metrics: Sequence[Metric]) -> Metric:
    """Return the metric called `name`, or raise an error that suggests similar names."""
    by_name = {metric.name: metric for metric in metrics}
    if name not in by_name:
        raise InputError(
            f"There is no metric {name!r}. The nearest are {format_close_matches(str(name), by_name)}."
        )
    return by_name[name]


def parse_custom_metrics(metrics: Any) -> tuple[Metric, ...]:
    """Parse the `metrics` argument: a list of `Metric`, or a dict of functions to maximize."""
    if isinstance(metrics, Mapping) and all(map(callable, metrics.values())):
        return tuple(Metric(name, function) for name, function in metrics.items())
    is_sequence = isinstance(metrics, list | tuple)
    if is_sequence and all(isinstance(metric, Metric) and metric.function for metric in metrics):
        return tuple(metrics)
    raise InputError(
        "`metrics` is a dict of Python functions, or a list of flaxtune.Metric. It cannot be set in a config."
    )
