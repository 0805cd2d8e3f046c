"""A text table of the groups, with their sizes and learning rates."""

import collections
from collections.abc import Mapping

from flaxtune.core.depth import get_natural_sort_key
from flaxtune.core.labels import LabelFn, Labels
from flaxtune.core.members import label_tree, list_tensor_sizes
from flaxtune.core.paths import PyTree
from flaxtune.core.rates import LearningRate, LearningRates
from flaxtune.core.schedule import Phase, Schedule
from flaxtune.system.text_table import format_table


def describe(
    params: PyTree, labels: LabelFn, rates: Mapping[str, LearningRate] | Phase | Schedule | None = None
) -> str:
    """Return a table of each group's tensor count, parameter count and learning rate in each phase.

    Args:
        params: the parameters. Only shapes are read, so the result of `jax.eval_shape` is accepted.
        labels: a label function. Each slice of a stacked leaf counts as one tensor.
        rates: a dict from groups to learning rates, a `Phase` or a `Schedule`.

    Returns:
        The table, as a string.

    >>> import numpy as np, flaxtune as ft
    >>> params = {"body": np.ones((100, 30)), "head": {"w": np.ones((30, 10)), "b": np.ones(10)}}
    >>> print(describe(params, ft.by_depth(["body", "head"]), {"head": 1e-3}))
    group      tensors  parameters  learning rate
    body             1       3,000         frozen
    head             2         310          0.001
    trainable                                 310
    total            3       3,310
    """
    columns = _build_learning_rate_columns(rates)
    trainable_groups = [group for column in columns.values() for group in column]
    tensor_sizes = list_tensor_sizes(params, label_tree(labels, params, trainable_groups))
    sizes_by_group = collections.defaultdict(list)
    for group, size in tensor_sizes:
        sizes_by_group[group].append(size)
    if isinstance(labels, Labels):
        groups = labels.groups(params)
    else:
        groups = tuple(sorted(sizes_by_group, key=get_natural_sort_key))
    parameter_counts = {group: sum(sizes_by_group[group]) for group in groups}

    rows = [["group", "tensors", "parameters", *columns]]
    for group in groups:
        cells = [column.get(group, "frozen") for column in columns.values()]
        rows.append([group, str(len(sizes_by_group[group])), f"{parameter_counts[group]:,}", *cells])
    if columns:
        trainable_counts = [sum(parameter_counts[group] for group in column) for column in columns.values()]
        rows.append(["trainable", "", "", *(f"{count:,}" for count in trainable_counts)])
    rows.append(
        ["total", str(len(tensor_sizes)), f"{sum(parameter_counts.values()):,}", *[""] * len(columns)]
    )
    return format_table(rows)


def _build_learning_rate_columns(
    rates: Mapping[str, LearningRate] | Phase | Schedule | None,
) -> dict[str, dict[str, str]]:
    """Return a dict from each column's header to the cell text of each trainable group."""
    if rates is None:
        return {}
    if isinstance(rates, Schedule):
        return {
            f"{index}: {_format_phase_length(phase)}": _format_phase_cells(phase)
            for index, phase in enumerate(rates.phases)
        }
    if isinstance(rates, Phase):
        return {_format_phase_length(rates): _format_phase_cells(rates)}
    cells = {group: _format_learning_rate(value) for group, value in LearningRates(rates).items()}
    return {"learning rate": cells}


def _format_phase_cells(phase: Phase) -> dict[str, str]:
    if phase.solve:
        return dict.fromkeys(phase.rates, "fitted")
    suffix = " x scale" if phase.relative else ""
    return {group: _format_learning_rate(value) + suffix for group, value in phase.rates.items()}


def _format_learning_rate(learning_rate: LearningRate) -> str:
    return "schedule" if callable(learning_rate) else f"{learning_rate:.3g}"


def _format_phase_length(phase: Phase) -> str:
    if phase.solve:
        return "no steps"
    count = phase.epochs or phase.steps or 0
    unit = "epoch" if phase.epochs else "step"
    prefix = "up to " if phase.until else ""
    plural_suffix = "" if count == 1 else "s"
    return f"{prefix}{round(count, 2):.10g} {unit}{plural_suffix}"
