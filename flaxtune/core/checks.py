"""Validation of user-provided arguments. Each function raises `InputError` for an invalid value.

A group is a named set of model parameters, and a label function maps each parameter to its group.
"""

import math
import numbers
from collections.abc import Collection, Iterable
from typing import Any

from flaxtune.errors import InputError, format_close_matches


def check_count(name: str, value: Any, minimum: int = 1) -> int:
    """Check that the argument `name` is an integer of at least `minimum`, and return it as an int.

    >>> check_count("epochs", 0)
    Traceback (most recent call last):
    flaxtune.errors.InputError: epochs must be an integer of at least 1, not 0.
    """
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise InputError(f"{name} must be an integer of at least {minimum}, not {value!r}.")
    return int(value)


def check_number(name: str, value: Any, *, positive: bool = False, below: float = math.inf) -> float:
    """Check that the argument `name` is in [0, `below`), excluding 0 if `positive`, and return it as a float.

    >>> check_number("lr", "1e-3")
    Traceback (most recent call last):
    flaxtune.errors.InputError: lr must be a finite number of 0 or more, not '1e-3'.
    """
    is_scalar = isinstance(value, int | float) or getattr(value, "shape", None) == ()
    if isinstance(value, bool) or not is_scalar or not 0 <= value < below or (positive and value == 0):
        lower_bound = "above 0" if positive else "of 0 or more"
        upper_bound = f" and below {below:g}" if below < math.inf else ""
        raise InputError(f"{name} must be a finite number {lower_bound}{upper_bound}, not {value!r}.")
    return float(value)


def check_groups(required_groups: Iterable[str], groups: Iterable[str]) -> None:
    """Check that each of `required_groups` is in `groups`.

    >>> check_groups(["haed"], ["stem", "head"])
    Traceback (most recent call last):
    flaxtune.errors.InputError: There is no group 'haed'. The nearest are 'head', 'stem'.
    """
    known_groups = dict.fromkeys(groups)
    for group in required_groups:
        if group not in known_groups:
            suggestions = format_close_matches(str(group), known_groups)
            raise InputError(f"There is no group {group!r}. The nearest are {suggestions}.")


def check_group_names(name: str, value: Any) -> tuple[str, ...]:
    """Check that the argument `name` is a group name or a collection of them, and return it as a tuple.

    >>> check_group_names("groups", "head"), check_group_names("groups", {"head": 0.1})
    (('head',), ('head',))
    """
    groups = [value] if isinstance(value, str) else value
    if not isinstance(groups, Collection) or not all(isinstance(group, str) for group in groups):
        raise InputError(f"{name} must be a group name or a list of group names, not {value!r:.80}.")
    return tuple(groups)


def check_label_fn(labels: Any) -> Any:
    """Check that `labels` is callable, and return it."""
    if not callable(labels):
        raise InputError("labels must be a function of the parameters: pass labels, not labels(params).")
    return labels


def check_params_provided(feature_name: str, params: Any) -> None:
    """Check that `params`, which `feature_name` requires, was passed to `tx.update`."""
    if params is None:
        raise InputError(f"{feature_name} requires params: call tx.update(grads, state, params).")
