"""Label functions, which assign each parameter to a named group."""

import dataclasses
import itertools
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from flaxtune.core.depth import create_ordered_groups, get_natural_sort_key
from flaxtune.core.matching import LeafMatcher, has_nnx_variables, is_variable_type, resolve_pattern
from flaxtune.core.paths import Keys, PyTree, flatten_with_keys
from flaxtune.core.patterns import Pattern, Stacked
from flaxtune.core.slices import Label, StackedLabel, get_label_groups
from flaxtune.errors import InputError, format_close_matches

LabelFn = Callable[[PyTree], PyTree]

_DEFAULT_RULE_INDEX = -1  # so that the default group sorts first


@dataclasses.dataclass(frozen=True)
class Labels:
    """A hashable label function, created by `by_path`, `by_depth` or `infer_labels`.

    Each rule is a pair of a group name and a pattern. If the name is None, each subtree that the pattern
    matches becomes a group named after its path.

    >>> Labels((("body", "layer*"), (None, "head")))({"layer1": 0.0, "head": 0.0})
    {'head': 'head', 'layer1': 'body'}
    """

    rules: tuple[tuple[str | None, Pattern], ...]
    default: str | None = None

    def __post_init__(self) -> None:
        for group, pattern in self.rules:
            if not isinstance(group, str | None):
                raise InputError(f"A group name must be a string, not {group!r}.")
            _check_pattern(pattern.pattern if isinstance(pattern, Stacked) else pattern)

    def __call__(self, params: PyTree) -> PyTree:
        """Return `params` with each leaf replaced by its group name, or a `StackedLabel` if stacked."""
        paths, leaves, treedef = flatten_with_keys(params)
        return treedef.unflatten([label for _, label in self._assign_labels(paths, leaves)])

    def groups(self, params: PyTree) -> tuple[str, ...]:
        """Return the groups of `params` in pattern order, and for each pattern in natural sort order."""
        paths, leaves, _ = flatten_with_keys(params)
        matches = {
            (rule_index, group)
            for rule_index, label in self._assign_labels(paths, leaves)
            for group in get_label_groups(label)
        }
        rule_indices: dict[str, int] = {}
        for rule_index, rule_matches in itertools.groupby(sorted(matches), key=operator.itemgetter(0)):
            pattern = None if rule_index == _DEFAULT_RULE_INDEX else self.rules[rule_index][1]
            reverse = isinstance(pattern, Stacked) and pattern.reverse
            rule_groups = [group for _, group in rule_matches]
            for group in sorted(rule_groups, key=get_natural_sort_key, reverse=reverse):
                rule_indices.setdefault(group, rule_index)
        return create_ordered_groups(rule_indices, rule_indices, self.catch_all_groups - {"head"})

    @property
    def catch_all_groups(self) -> frozenset[str]:
        """The groups that collect all remaining leaves: `default`, and those whose pattern is `*` or `**`."""
        groups = [group for group, pattern in self.rules if pattern in ("*", "**", "**/*")]
        return frozenset(filter(None, [*groups, self.default]))

    def resolve(self, params: PyTree) -> "Labels":
        """Return these labels with NNX type filters replaced by paths, so that they work on plain arrays.

        Args:
            params: a pytree of NNX Variables, such as `nnx.state(model, nnx.Param)`.

        >>> from flax import nnx
        >>> labels = by_path({"adapters": nnx.LoRAParam}, default="base")
        >>> labels.resolve({"a": nnx.LoRAParam(0.0), "w": nnx.Param(0.0)})({"a": 0.0, "w": 0.0})
        {'a': 'adapters', 'w': 'base'}
        """
        paths, leaves, _ = flatten_with_keys(params)
        rules = tuple((group, resolve_pattern(pattern, paths, leaves)) for group, pattern in self.rules)
        return Labels(rules, self.default)

    def _assign_labels(self, paths: list[Keys], leaves: list[Any]) -> list[tuple[int, Label]]:
        """Return, for each leaf, the index of the first rule that matches it, and its label."""
        patterns = [resolve_pattern(pattern, paths, leaves) for _, pattern in self.rules]
        stack_patterns = {
            index: pattern for index, pattern in enumerate(patterns) if isinstance(pattern, Stacked)
        }
        matcher = LeafMatcher(paths, leaves, list(stack_patterns.values()))
        assignments = self._apply_rules(patterns, matcher)
        layer_axes = matcher.find_layer_axes(
            leaf_index for leaf_index, (rule_index, _) in assignments.items() if rule_index in stack_patterns
        )
        return [
            (rule_index, _make_label(group, layer_axes.get(leaf_index), rule_index in stack_patterns))
            for leaf_index, (rule_index, group) in sorted(assignments.items())
        ]

    def _apply_rules(self, patterns: list[Pattern], matcher: LeafMatcher) -> dict[int, tuple[int, str]]:
        """Map each leaf index to its rule index and group. `patterns` has each rule's resolved pattern."""
        assignments: dict[int, tuple[int, str]] = {}
        unmatched_indices = list(range(len(matcher.path_strings)))
        for rule_index, (group, original_pattern) in enumerate(self.rules):
            subtree_paths = matcher.match_pattern(patterns[rule_index], unmatched_indices)
            if not subtree_paths:
                shadowed_indices = matcher.match_pattern(patterns[rule_index], assignments)
                shadowing_groups = [assignments[index][1] for index in shadowed_indices]
                raise InputError(
                    _format_unused_pattern_error(original_pattern, shadowing_groups, matcher.path_strings)
                )
            assignments.update({index: (rule_index, group or path) for index, path in subtree_paths.items()})
            unmatched_indices = [index for index in unmatched_indices if index not in subtree_paths]
        if self.default is not None:
            assignments.update(dict.fromkeys(unmatched_indices, (_DEFAULT_RULE_INDEX, self.default)))
        elif unmatched_indices:
            unmatched_paths = [matcher.path_strings[index] for index in unmatched_indices]
            raise InputError(_format_unmatched_leaves_error(unmatched_paths, len(matcher.path_strings)))
        return assignments


def by_path(groups: Mapping[str, Pattern | Sequence[Pattern]], default: str | None = None) -> Labels:
    """Return labels that assign each leaf to the first group with a matching pattern.

    Args:
        groups: a dict from each group name to a pattern or a list of patterns. A pattern is a glob that
            matches the path of a leaf or subtree from the root, an NNX filter such as `nnx.LoRAParam`, a
            predicate of `(keys, leaf)` in which `leaf` has only a shape and a dtype, or `stacked` applied to
            one of these.
        default: the group of leaves that match no pattern. If None, such leaves are an error.

    Returns:
        A label function.

    >>> labels = by_path({"early": ["stem", "layer1"], "head": "head"})
    >>> labels({"stem": {"w": 0.0}, "layer1": 0.0, "head": 0.0})
    {'head': 'head', 'layer1': 'early', 'stem': {'w': 'early'}}
    """
    if not isinstance(groups, Mapping):
        raise InputError("by_path takes a dict from groups to patterns. For a list of patterns use by_depth.")
    rules: list[tuple[str, Pattern]] = []
    for group, patterns in groups.items():
        if not _to_pattern_list(patterns):
            raise InputError(f"The group {group!r} has no pattern. Add a pattern, or remove the group.")
        rules.extend((group, pattern) for pattern in _to_pattern_list(patterns))
    return Labels(tuple(rules), default)


def by_depth(patterns: Sequence[Pattern], default: str | None = None) -> Labels:
    """Return labels with one group for each subtree that a pattern matches, named after the subtree's path.

    Args:
        patterns: patterns as in `by_path`, ordered from the input to the output.
        default: the group of leaves that match no pattern. If None, such leaves are an error.

    Returns:
        A label function.

    >>> params = dict.fromkeys(["head", "layer10", "layer2", "stem"], 0.0)
    >>> by_depth(["stem", "layer*", "head"]).groups(params)
    ('stem', 'layer2', 'layer10', 'head')
    """
    return Labels(tuple((None, pattern) for pattern in _to_pattern_list(patterns)), default)


def preserve_variable_types(labels: LabelFn) -> LabelFn:
    """Wrap `labels` to cache its resolved NNX filters, as `nnx.Optimizer` passes Variables only to `init`."""
    if not isinstance(labels, Labels) or all(isinstance(pattern, str) for _, pattern in labels.rules):
        return labels
    resolved_labels_by_paths: dict[tuple[Keys, ...], Labels] = {}

    def label_fn(tree: PyTree) -> PyTree:
        paths, leaves, _ = flatten_with_keys(tree)
        if has_nnx_variables(leaves):
            resolved_labels = labels.resolve(tree)
            if resolved_labels_by_paths.setdefault(tuple(paths), resolved_labels) != resolved_labels:
                raise InputError(
                    "This optimizer was already used with the same paths but different Variable types. "
                    "Create one optimizer for each model, and pass params to its update."
                )
        return resolved_labels_by_paths.get(tuple(paths), labels)(tree)

    return label_fn


def _to_pattern_list(patterns: Any) -> Sequence[Pattern]:
    return patterns if isinstance(patterns, list | tuple) else [patterns]


def _check_pattern(pattern: Any) -> None:
    is_function = callable(pattern) and not isinstance(pattern, type)
    if not (isinstance(pattern, str) or is_function or is_variable_type(pattern)):
        raise InputError(
            f"A pattern must be a glob, an NNX filter or a function of (keys, leaf), not {pattern!r}."
        )


def _make_label(group: str, axis_and_length: tuple[int, int] | None, has_group_per_layer: bool) -> Label:
    if axis_and_length is None:
        return group
    axis, layer_count = axis_and_length
    groups = tuple(f"{group}/{index}" if has_group_per_layer else group for index in range(layer_count))
    return StackedLabel(groups, axis)


def _format_unmatched_leaves_error(unmatched_paths: list[str], leaf_count: int) -> str:
    examples = ", ".join(map(repr, unmatched_paths[:5])) + (", ..." if len(unmatched_paths) > 5 else "")
    return (
        f"No pattern matches {len(unmatched_paths)} of the {leaf_count} leaves: {examples}. "
        "Add a pattern for them, or assign them to a group with default='name'."
    )


def _format_unused_pattern_error(pattern: Pattern, shadowing_groups: list[str], paths: list[str]) -> str:
    pattern = pattern.pattern if isinstance(pattern, Stacked) else pattern
    if shadowing_groups:
        group_names = ", ".join(map(repr, dict.fromkeys(shadowing_groups)))
        return (
            f"The pattern {pattern!r} is shadowed: all the leaves that it matches already belong to "
            f"{group_names}. The first matching pattern applies, so list it earlier."
        )
    subtree_paths = [path[: match.start()] for path in paths for match in re.finditer(r"/|\Z", path)]
    suggestions = format_close_matches(str(pattern), subtree_paths)
    return (
        f"The pattern {pattern!r} matches no leaf. The nearest paths are {suggestions}. "
        "A glob is anchored at the root; prefix it with '**/' to match at any depth."
    )
