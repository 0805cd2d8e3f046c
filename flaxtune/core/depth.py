"""The depth order of groups, from the input to the head. An order that is merely alphabetical is rejected."""

import dataclasses
import itertools
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from flaxtune.core.checks import check_group_names, check_groups
from flaxtune.errors import InputError

GroupNames = str | Sequence[str]


class PartiallyOrderedGroups(tuple[str, ...]):
    """A tuple of groups in which the depth of some is unknown.

    Either they come from one pattern and their names differ by more than a number, or they span several
    depths, as a catch-all group does.
    """

    rule_indices: Mapping[str, int]  # the index of the rule that produced each group
    non_head_groups: Collection[str]  # these are the head only if the `head` argument names them

    def __getitem__(self, index: Any) -> Any:
        result = super().__getitem__(index)
        if isinstance(index, slice):
            return create_ordered_groups(result, self.rule_indices, self.non_head_groups)
        return result


def create_ordered_groups(
    groups: Iterable[str], rule_indices: Mapping[str, int], non_head_groups: Collection[str] = ()
) -> tuple[str, ...]:
    """Return `groups` as a tuple, which is a `PartiallyOrderedGroups` if the depth of any is unknown.

    Args:
        groups: the groups, from the input to the head.
        rule_indices: the index of the rule that produced each group.
        non_head_groups: the groups that presets must not use as the default head.
    """
    result = PartiallyOrderedGroups(groups)
    result.rule_indices = rule_indices
    result.non_head_groups = non_head_groups
    has_unknown_order = any(_is_order_unknown(result, *pair) for pair in itertools.pairwise(result))
    if has_unknown_order or any(group in non_head_groups for group in result):
        return result
    return tuple(result)


def get_natural_sort_key(name: str) -> tuple[list[str | int], str]:
    """Return a sort key that compares runs of digits as integers.

    >>> sorted(["layer10", "layer2"], key=get_natural_sort_key)
    ['layer2', 'layer10']
    """
    tokens = re.split(r"(\d+)", name)
    return [int(token) if index % 2 else token for index, token in enumerate(tokens)], name


def check_group_sequence(groups: Sequence[str]) -> None:
    """Raise `InputError` unless `groups` is a non-empty list or tuple of distinct names.

    >>> check_group_sequence(["stem", "head"])
    """
    if not isinstance(groups, list | tuple) or not groups or len(set(groups)) < len(groups):
        raise InputError(
            "groups must list distinct names from the input to the head, as labels.groups(params) does, "
            f"not {groups!r:.80}."
        )


def select_groups(argument_name: str, names: GroupNames, groups: Sequence[str]) -> tuple[str, ...]:
    """Validate `names`, the value of the argument `argument_name`, and return it in the order of `groups`."""
    check_group_sequence(groups)
    selected_groups = check_group_names(argument_name, names)
    if not selected_groups:
        raise InputError(f"{argument_name} must name at least one group.")
    check_groups(selected_groups, groups)
    return tuple(group for group in groups if group in selected_groups)


@dataclasses.dataclass(frozen=True)
class DepthLevels:
    """Groups arranged by depth. Each level is one group, except that the head may be several.

    >>> depth = DepthLevels.from_groups(["embed", "body", "norm"], head=["embed", "norm"])
    >>> depth.compute_learning_rates(head_learning_rate=1.0, decay=0.5)
    {'body': 0.5, 'embed': 1.0, 'norm': 1.0}
    """

    groups: Sequence[str]
    levels: tuple[tuple[str, ...], ...]
    has_explicit_head: bool

    @classmethod
    def from_groups(cls, groups: Sequence[str], head: GroupNames | None = None) -> "DepthLevels":
        """Return the levels of `groups`. The head is `head`, or by default the last group."""
        check_group_sequence(groups)
        head_groups = (groups[-1],) if head is None else select_groups("head", head, groups)
        backbone_levels = [(group,) for group in groups if group not in head_groups]
        return cls(groups, (*backbone_levels, head_groups), head is not None)

    def __len__(self) -> int:
        return len(self.levels)

    def get_last_groups(self, level_count: int) -> tuple[str, ...]:
        """Return the groups of the last `level_count` levels."""
        first_index = max(len(self) - level_count, 0)
        if level_count == 1 or first_index > 0:
            self._check_head_known()
        self._check_order_known(first_index)
        return tuple(itertools.chain(*self.levels[first_index:]))

    def compute_learning_rates(
        self, head_learning_rate: float, decay: float, level_count: int | None = None
    ) -> dict[str, float]:
        """Apply layer-wise learning rate decay to the last `level_count` levels, or by default to all."""
        learning_rates = {}
        first_index = 0 if level_count is None else len(self) - level_count
        if first_index > 0:
            self._check_head_known()
        self._check_order_known(first_index)
        for index in range(first_index, len(self)):
            if decay != 1:
                self._check_order_known(index)
            learning_rate = head_learning_rate * decay ** (len(self) - 1 - index)
            learning_rates.update(dict.fromkeys(self.levels[index], learning_rate))
        return learning_rates

    def _check_head_known(self) -> None:
        """Raise `InputError` if the last group would be the head only because it is listed last."""
        if self.has_explicit_head or not isinstance(self.groups, PartiallyOrderedGroups):
            return
        if self.groups[-1] in self.groups.non_head_groups:
            raise InputError(
                f"This schedule needs the head, but the last group, {self.groups[-1]!r}, is not exactly the "
                "output layer: it is a catch-all group, or another group contains that layer. Add a separate "
                "pattern for the output layer and list it last, or set the preset's `head` argument "
                "(for lora, head=[] trains only the adapters)."
            )

    def _check_order_known(self, index: int) -> None:
        """Raise `InputError` if level `index` follows the previous level only alphabetically."""
        if index == 0 or (self.has_explicit_head and index == len(self) - 1):
            return
        previous_group = self.levels[index - 1][0]
        group = self.levels[index][0]
        if _is_order_unknown(self.groups, previous_group, group):
            raise InputError(
                f"{previous_group!r} precedes {group!r} only in alphabetical order, but the learning rates "
                "depend on their depth. List a separate pattern for each, from the input to the head. If "
                "they are parts of scanned layers, use by_depth([..., flaxtune.stacked('blocks'), ...]). "
                "flaxtune.infer_labels finds the order by tracing the model."
            )


def _is_order_unknown(groups: Sequence[str], first_group: str, second_group: str) -> bool:
    """Return whether both groups come from one rule, and their names do not first differ by a number."""
    if not isinstance(groups, PartiallyOrderedGroups):
        return False
    if groups.rule_indices[first_group] != groups.rule_indices[second_group]:
        return False
    first_tokens, _ = get_natural_sort_key(first_group)
    second_tokens, _ = get_natural_sort_key(second_group)
    token_pairs = zip(first_tokens, second_tokens, strict=False)
    first_difference = next((first for first, second in token_pairs if first != second), None)
    return not isinstance(first_difference, int)
