"""Assigning examples to splits by hashing their content, independently of any seed, file name or order.

Examples that must share a split form a leakage group. Each leakage group is hashed into a bucket, which is
a split or, in cross-validation, a fold. A few groups are then moved to stratify the buckets by label.
"""

import hashlib
from bisect import bisect
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, pairwise, product
from typing import NamedTuple

import numpy as np

from flaxtune.data.example import SPLITS
from flaxtune.data.settings import Splitting
from flaxtune.data.splitting.components import label_connected_components

_BucketCounts = Counter[tuple[str, str]]  # the number of examples for each (label, bucket)


class SplitRecord(NamedTuple):
    """The properties of an example that determine its split.

    Attributes:
        label: the class, or the stratum for a task without classes.
        content_hash: the hash of the example's content.
        exact_duplicate_id: equal for examples that decode to the same image, or have the same content.
        group: the group that the source defines, if any.
        source_split: the split that the source defines, if any.
        pinned_split: the split from a parent run or a splits.csv, which overrides `source_split`.
        duplicate_id: equal for near-duplicates too, such as resized or re-encoded images.
        target: the target as text, for a task without classes.
        variant_id: equal for near-duplicates, and for mirrored, rotated or repunctuated variants.
    """

    label: str
    content_hash: str
    exact_duplicate_id: Hashable
    group: str | None = None
    source_split: str | None = None
    pinned_split: str | None = None
    duplicate_id: Hashable = None
    target: str | None = None
    variant_id: Hashable = None


@dataclass(slots=True)
class _LeakageGroup:
    """Examples that must be in the same split."""

    indices: list[int]
    label_counts: Counter[str]
    hash_value: float  # uniform in [0, 1)
    bucket: str


def assign_splits(records: Sequence[SplitRecord], splitting: Splitting) -> list[str]:
    """Return the split of each record: "train", "val" or "test"."""
    source_splits = {record.source_split for record in records}
    # A source's training data is split again if there is no validation data, or for cross-validation.
    reassignable_splits = (None, "train", "val") if splitting.folds or "val" not in source_splits else (None,)
    fixed_splits = [
        record.pinned_split or (None if record.source_split in reassignable_splits else record.source_split)
        for record in records
    ]
    fractions = _get_bucket_fractions(splitting, include_test=None in source_splits)
    buckets = list(fractions)
    splits, groups = _assign_by_hash(records, fixed_splits, fractions)

    if any(record.group for record in records) and _is_train_split_too_small(groups, fractions):
        _assign_by_size(groups, fractions)
    counts = Counter((record.label, split) for record, split in zip(records, splits, strict=True) if split)
    labels = sorted({record.label for record in records})
    groups_by_label: dict[str, list[_LeakageGroup]] = {label: [] for label in labels}
    for group in sorted(groups, key=lambda group: (group.label_counts.total(), group.hash_value)):
        for label, count in group.label_counts.items():
            groups_by_label[label].append(group)
            counts[label, group.bucket] += count
    _fill_empty_buckets(groups_by_label, counts, buckets)
    has_classes = all(record.target is None for record in records)
    if splitting.stratify == "exact" or (splitting.stratify == "auto" and not has_classes):
        _balance_buckets(groups_by_label, counts, fractions)

    for group in groups:
        group_split = group.bucket
        if group.bucket not in SPLITS:
            is_required_for_training = any(
                _is_only_in_fold(label, group.bucket, counts, buckets) for label in group.label_counts
            )
            is_held_out = group.bucket == f"fold {splitting.fold}" and not is_required_for_training
            group_split = "val" if is_held_out else "train"
        for index in group.indices:
            splits[index] = group_split
    return [str(split) for split in splits]


def find_label_conflicts(records: Sequence[SplitRecord]) -> list[list[int]]:
    """Return the indices of each set of exact duplicates that has more than one class.

    Only classes can conflict, because repeated measurements of a target may differ.
    """
    return [
        indices
        for indices in group_shared_keys(record.exact_duplicate_id for record in records)
        if len({records[index].label for index in indices if not records[index].target}) > 1
    ]


def find_leaks(keys: Iterable[Hashable], splits: Sequence[str]) -> dict[int, int]:
    """Map each example that shares its key with one in an earlier split to that other example, by index.

    The splits are ordered train, val, test.
    """
    leaks: dict[int, int] = {}
    for indices in group_shared_keys(keys):
        first_index = min(indices, key=lambda index: SPLITS.index(splits[index]))
        leaks |= {index: first_index for index in indices if splits[index] != splits[first_index]}
    return leaks


def find_excess_examples(
    records: Sequence[SplitRecord], splits: Sequence[str], per_class: int | None
) -> list[int]:
    """Return the indices of the training examples beyond the first `per_class` of each class.

    The examples are ordered by a hash of their content, so a smaller subset is contained in a larger one.
    """
    if per_class is None:
        return []
    train_indices = [index for index, split in enumerate(splits) if split == "train"]
    train_indices.sort(key=lambda index: _hash_to_unit_interval(f"keep {records[index].content_hash}"))
    ranks_by_class = group_indices(records[index].label for index in train_indices)
    return [train_indices[rank] for ranks in ranks_by_class.values() for rank in ranks[per_class:]]


def group_indices[K: Hashable](keys: Iterable[K]) -> dict[K, list[int]]:
    """Map each distinct key to the indices at which it occurs."""
    indices_by_key = defaultdict(list)
    for index, key in enumerate(keys):
        indices_by_key[key].append(index)
    return indices_by_key


def group_shared_keys(keys: Iterable[Hashable]) -> list[list[int]]:
    """Return the indices of each key, other than None, that occurs more than once.

    >>> group_shared_keys(["a", None, "b", "a", None])
    [[0, 3]]
    """
    keys = list(keys)
    indices_by_key: dict[Hashable, list[int]] = {key: [] for key, count in Counter(keys).items() if count > 1}
    indices_by_key.pop(None, None)
    for index, key in enumerate(keys):
        if key in indices_by_key:
            indices_by_key[key].append(index)
    return list(indices_by_key.values())


def group_by_shared_keys(*columns: Sequence[Hashable]) -> np.ndarray:
    """Return, for each row, the lowest row index that is transitively linked to it by a key in any column.

    >>> group_by_shared_keys(["a", "a", "b", "c"], [None, 1, 1, None]).tolist()
    [0, 0, 0, 3]
    """
    edges = [edge for keys in columns for indices in group_shared_keys(keys) for edge in pairwise(indices)]
    return label_connected_components(len(columns[0]), edges)


def _hash_to_unit_interval(key: str) -> float:
    return int.from_bytes(hashlib.sha256(key.encode(errors="replace")).digest()[:6]) / 2**48


def _get_bucket_fractions(splitting: Splitting, include_test: bool) -> dict[str, float]:
    """Return each bucket's fraction of the examples, in the order in which a small class fills them."""
    test_fraction = splitting.test if include_test else 0.0
    if splitting.folds:
        fractions = {f"fold {fold}": (1 - test_fraction) / splitting.folds for fold in range(splitting.folds)}
    else:
        fractions = {"train": 1 - splitting.val - test_fraction, "val": splitting.val}
    return fractions | ({"test": test_fraction} if test_fraction else {})


def _find_leakage_groups(records: Sequence[SplitRecord]) -> Iterable[list[int]]:
    """Return the indices of each set of examples that groups, duplicates and variants link transitively."""
    component_ids = group_by_shared_keys(
        [record.exact_duplicate_id for record in records],
        [record.duplicate_id for record in records],
        [record.variant_id for record in records],
        [record.group for record in records],
    )
    return group_indices(component_ids.tolist()).values()


def _assign_by_hash(
    records: Sequence[SplitRecord], fixed_splits: Sequence[str | None], fractions: dict[str, float]
) -> tuple[list[str | None], list[_LeakageGroup]]:
    """Propagate each fixed split within its leakage group, and hash the other groups into buckets.

    Returns:
        The split of each record, or None if it is in a hashed group, and the hashed groups.
    """
    buckets = list(fractions)
    boundaries = list(accumulate(fractions.values()))[:-1]
    conflicting_indices = set(chain.from_iterable(find_label_conflicts(records)))
    splits = list(fixed_splits)
    groups = []
    for indices in _find_leakage_groups(records):
        if group_splits := {split for index in indices if (split := fixed_splits[index])}:
            earliest_split = min(group_splits, key=SPLITS.index)
            for index in indices:
                # The source's training data never moves to the test split.
                stays_in_train = earliest_split == "test" and records[index].source_split
                splits[index] = fixed_splits[index] or ("train" if stays_in_train else earliest_split)
        else:
            # A group's name takes precedence over content, so that its split is stable as it grows.
            group_keys = [f"group {records[index].group}" for index in indices if records[index].group]
            # The minimum of several hashes would be biased toward the first bucket, so one key is hashed.
            key = min(group_keys or [records[index].content_hash for index in indices])
            hash_value = _hash_to_unit_interval(key)
            label_counts = Counter(
                records[index].label for index in indices if index not in conflicting_indices
            )
            bucket = buckets[bisect(boundaries, hash_value)]
            groups.append(_LeakageGroup(indices, label_counts, hash_value, bucket))
    return splits, groups


def _is_train_split_too_small(groups: list[_LeakageGroup], fractions: dict[str, float]) -> bool:
    """Return whether hashing a few large groups has left the training split far below its fraction."""
    train_count = sum(len(group.indices) for group in groups if group.bucket == "train")
    return train_count < 0.75 * fractions.get("train", 0) * sum(len(group.indices) for group in groups)


def _assign_by_size(groups: list[_LeakageGroup], fractions: dict[str, float]) -> None:
    """Greedily assign each group, from the largest down, to the bucket with the largest deficit."""
    example_count = sum(len(group.indices) for group in groups)
    deficits = {bucket: fraction * example_count for bucket, fraction in fractions.items()}
    for group in sorted(groups, key=lambda group: (-len(group.indices), group.hash_value)):
        group.bucket = max(deficits, key=deficits.__getitem__)
        deficits[group.bucket] -= len(group.indices)


def _move_group(group: _LeakageGroup, bucket: str, counts: _BucketCounts) -> None:
    for label, count in group.label_counts.items():
        counts[label, group.bucket] -= count
        counts[label, bucket] += count
    group.bucket = bucket


def _is_removable(group: _LeakageGroup, counts: _BucketCounts) -> bool:
    """Return whether the group's bucket would still have each of the group's labels without it."""
    return all(counts[label, group.bucket] > count for label, count in group.label_counts.items())


def _fill_empty_buckets(
    groups_by_label: dict[str, list[_LeakageGroup]], counts: _BucketCounts, buckets: list[str]
) -> None:
    """Give each label a group in each bucket: a removable group, or else one from a later bucket."""
    for bucket_index, bucket in enumerate(buckets):
        for label, groups in groups_by_label.items():
            if not counts[label, bucket]:
                removable_groups = (group for group in groups if _is_removable(group, counts))
                later_groups = (group for group in groups if group.bucket in buckets[bucket_index + 1 :])
                if candidate := next(chain(removable_groups, later_groups), None):
                    _move_group(candidate, bucket, counts)


def _balance_buckets(
    groups_by_label: dict[str, list[_LeakageGroup]], counts: _BucketCounts, fractions: dict[str, float]
) -> None:
    """Move removable groups from buckets above their quota to those below it, to reduce the squared error."""
    quotas = {}
    for label in groups_by_label:
        label_count = sum(counts[label, bucket] for bucket in fractions)
        boundaries = [0, *(round(label_count * boundary) for boundary in accumulate(fractions.values()))]
        for bucket, (start, end) in zip(fractions, pairwise(boundaries), strict=True):
            quotas[label, bucket] = end - start

    def get_excess(label: str, bucket: str) -> int:
        return counts[label, bucket] - quotas[label, bucket]

    for (label, groups), bucket in product(groups_by_label.items(), fractions):
        for group in groups:
            if get_excess(label, bucket) < 0 < get_excess(label, group.bucket) and _is_removable(
                group, counts
            ):
                error_change = sum(
                    count * (get_excess(group_label, bucket) - get_excess(group_label, group.bucket) + count)
                    for group_label, count in group.label_counts.items()
                )
                if error_change < 0:
                    _move_group(group, bucket, counts)


def _is_only_in_fold(label: str, fold: str, counts: _BucketCounts, buckets: list[str]) -> bool:
    """Return whether holding `fold` out would leave `label` without training examples."""
    return not any(counts[label, bucket] for bucket in ("train", *buckets) if bucket not in (fold, "test"))
