"""The groups of a run, and their order from the input to the head."""

import collections
import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any

import jax
from flax import nnx

from flaxtune.config.schedule_spec import serialize_schedule
from flaxtune.core.depth import PartiallyOrderedGroups, create_ordered_groups, get_natural_sort_key
from flaxtune.core.inferred_labels import infer_module_labels
from flaxtune.core.labels import Labels
from flaxtune.core.members import list_leaf_labels
from flaxtune.core.paths import PyTree, flatten_with_keys, format_path
from flaxtune.core.patterns import Pattern, Stacked, compile_glob
from flaxtune.core.slices import get_label_groups
from flaxtune.execution.staged_model import StagedModel, split_module
from flaxtune.models.pretrained import depth_labels
from flaxtune.models.stages import has_stages


def make_default_labels(model: nnx.Module, sample_inputs: PyTree, schedule: Any = None) -> Labels:
    """Return a group for each declared stage, or else for each block in execution order.

    A subtree that the `schedule` setting names as a group stays one group.
    """
    if has_stages(model):
        return depth_labels(model)
    labels = infer_module_labels(model, (sample_inputs,), _collect_group_names(serialize_schedule(schedule)))
    stat_paths = [format_path(keys) for keys in flatten_with_keys(split_module(model)[1].stats)[0]]

    def unstack_pattern(pattern: Pattern) -> Pattern:
        # Scanned layers share one mode flag, so those with statistics must freeze together.
        if isinstance(pattern, Stacked) and any(map(compile_glob(pattern.pattern).match, stat_paths)):
            return pattern.pattern
        return pattern

    rules = tuple((group, unstack_pattern(pattern)) for group, pattern in labels.rules)
    return dataclasses.replace(labels, rules=rules)


def _collect_group_names(spec: Any) -> set[str]:
    """Return the group names in a serialized schedule. A malformed one is reported when it is built."""
    if isinstance(spec, list):
        return set().union(*map(_collect_group_names, spec))
    if not isinstance(spec, dict):
        return set()
    names = _collect_group_names(spec.get("phases"))
    for key in ("rates", "head", "train", "adapters"):
        value = spec.get(key)
        names.update(map(str, value if isinstance(value, list | dict) else filter(None, [value])))
    return names


def order_user_groups(model: StagedModel, default_labels: Labels) -> tuple[str, ...]:
    """Return the groups of the user's labels, ordered so that presets find the head or raise.

    The user's order takes precedence. Execution order decides the rest: catch-all groups, the groups of one
    pattern, and those of a label function that is not a `Labels`.
    """
    depths, last_depth = _find_depths(model, default_labels)
    # A head contains the output layer and not the input layer.
    heads = {
        group
        for group, indices in depths.items()
        if last_depth in indices and (min(indices) > 0 or not last_depth)
    }
    non_heads = {group for group, indices in depths.items() if indices >= set(range(last_depth + 1))} - heads
    ranks: Mapping[str, float]
    if isinstance(model.labels, Labels):
        catch_alls = model.labels.catch_all_groups & set(model.groups)
        catch_all_heads = {
            group for group in catch_alls & heads if depths[group] == {last_depth} or group == "head"
        }
        non_heads |= catch_alls - catch_all_heads
        if catch_alls and not heads - non_heads:
            non_heads = set(model.groups)
        ranks = {
            **_get_pattern_indices(model.groups),
            **dict.fromkeys(catch_alls, -1),
            **dict.fromkeys(catch_all_heads, float("inf")),
        }
        groups = list(model.groups)
    else:
        non_heads = set(model.groups) - heads
        ranks = dict.fromkeys(model.groups, 0)
        groups = sorted(model.groups, key=get_natural_sort_key)
    sort_keys = {group: (ranks[group], min(depths[group])) for group in groups}
    groups.sort(key=sort_keys.__getitem__)
    distinct_keys = sorted(set(sort_keys.values()))
    return create_ordered_groups(
        groups, {group: distinct_keys.index(sort_keys[group]) for group in groups}, non_heads - {"head"}
    )


def _get_pattern_indices(groups: tuple[str, ...]) -> Mapping[str, int]:
    if isinstance(groups, PartiallyOrderedGroups):
        return groups.rule_indices
    return {group: index for index, group in enumerate(groups)}


def _find_depths(model: StagedModel, default_labels: Labels) -> tuple[dict[str, set[int]], int]:
    """Return the indices of the default groups that each group overlaps, and the last index.

    Unused parameters have the index -1.
    """
    params = model.initial_weights.params
    used_groups = [group for group in default_labels.groups(params) if group != default_labels.default]
    indices = {group: index for index, group in enumerate(used_groups)}
    depths = collections.defaultdict(set)
    label_pairs = zip(
        jax.tree.leaves(model.label_tree), list_leaf_labels(default_labels, params), strict=True
    )
    for label, default_label in label_pairs:
        groups = get_label_groups(label)
        default_groups = get_label_groups(default_label)
        is_aligned = len(groups) == len(default_groups)
        pairs = (
            zip(groups, default_groups, strict=True)
            if is_aligned
            else itertools.product(groups, default_groups)
        )
        for group, default_group in pairs:
            depths[group].add(indices.get(default_group, -1))
    used_depths = {group: group_depths - {-1} or group_depths for group, group_depths in depths.items()}
    return used_depths, len(used_groups) - 1
