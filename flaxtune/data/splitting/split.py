"""The `Dataset` type, and splitting scanned examples of any input type into train, val and test."""

import json
import os
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from flaxtune.data.example import SPLITS, Example, Source
from flaxtune.data.scan import ScannedExamples, hash_bytes
from flaxtune.data.settings import Splitting
from flaxtune.data.splitting.assign import (
    SplitRecord,
    assign_splits,
    find_excess_examples,
    group_by_shared_keys,
)
from flaxtune.data.splitting.duplicates import find_exact_duplicates, group_duplicates
from flaxtune.data.splitting.history import EMPTY_HISTORY, SplitHistory, read_split_history
from flaxtune.data.splitting.pinning import pin_recorded_splits
from flaxtune.data.splitting.splits_csv import build_header
from flaxtune.data.splitting.validation import (
    check_splits,
    describe_fold,
    find_excluded_examples,
    list_class_notes,
)
from flaxtune.data.splitting.variants import compute_text_key, group_image_variants
from flaxtune.data.tables.reader import write_csv

SplitsFiles = Sequence[str | os.PathLike[str]]


class DatasetRow(NamedTuple):
    """An example with its assigned split."""

    example: Example
    content_hash: str
    split: str
    exclusion_reason: str  # why the example is not used, or empty if it is used
    scan_index: int  # its index in `Dataset.scan`
    duplicate_id: Hashable = None  # as in SplitRecord, if duplicates were searched for
    variant_id: Hashable = None  # as in SplitRecord


@dataclass(frozen=True, eq=False)
class Dataset:
    """Scanned examples with their splits.

    The rows are sorted by class and content hash, so renaming or reordering files changes no result.

    Attributes:
        classes: the class names, in the order of the model's outputs. A task without classes has none.
        notes: warnings about the data, such as duplicates across splits.
        source: the source of the examples.
        rows: all examples, including the excluded ones.
        scan: the decoded examples and their hashes.
        parent_history: the splits of the examples that parent runs used.
    """

    classes: tuple[str, ...]
    notes: list[str]
    source: Source = field(repr=False)
    rows: list[DatasetRow] = field(repr=False)
    scan: ScannedExamples = field(repr=False)
    parent_history: SplitHistory = field(default=EMPTY_HISTORY, repr=False)

    @cached_property
    def names(self) -> list[str]:
        """The name of each example, such as its relative path."""
        return [row.example.name for row in self.rows]

    @cached_property
    def content_hashes(self) -> np.ndarray:
        """The content hash of each example, as ASCII bytes."""
        return np.array([row.content_hash for row in self.rows], "S32")

    @cached_property
    def scan_indices(self) -> np.ndarray:
        """The index of each example in `scan`."""
        return np.array([row.scan_index for row in self.rows], np.intp)

    @cached_property
    def labels(self) -> np.ndarray:
        """The label of each example, as an int32 index into `classes`."""
        class_indices = {name: index for index, name in enumerate(self.classes)}
        return np.array([class_indices[row.example.label] for row in self.rows], np.int32)

    @cached_property
    def splits(self) -> dict[str, np.ndarray]:
        """The indices of the examples in "train", "val" and "test", without the excluded examples."""
        row_splits = np.array(["" if row.exclusion_reason else row.split for row in self.rows])
        return {split: np.flatnonzero(row_splits == split) for split in SPLITS}

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the content, label and split of every example. It does not depend on any path."""
        fields = [
            (row.content_hash, row.example.label, row.split, bool(row.exclusion_reason)) for row in self.rows
        ]
        return hash_bytes(json.dumps([self.classes, fields]).encode())

    @cached_property
    def leakage_groups(self) -> np.ndarray:
        """An ID for each example, equal for those that groups, duplicates or variants link transitively."""
        return group_by_shared_keys(
            [row.example.group or None for row in self.rows],
            [row.duplicate_id for row in self.rows],
            [row.variant_id for row in self.rows],
        )

    @cached_property
    def history(self) -> SplitHistory:
        """The splits of these examples, merged with `parent_history`."""
        fingerprints = self.scan.fingerprints
        current_history = SplitHistory.from_examples(
            [row.content_hash for row in self.rows],
            [row.example.group for row in self.rows],
            [row.split for row in self.rows],
            None if fingerprints is None else fingerprints[self.scan_indices],
            compute_text_keys(self.source, [row.example for row in self.rows]),
        )
        return self.parent_history.merge(current_history)

    def get_batch(self, indices: ArrayLike) -> Any:
        """Return the decoded examples at `indices`, as a batch."""
        return self.scan.get_batch(self.scan_indices[np.asarray(indices, np.intp)])


def split_examples(
    source: Source, scan: ScannedExamples, splitting: Splitting, parent_splits_files: SplitsFiles = ()
) -> Dataset:
    """Assign each example to a split, and exclude those that would leak between splits.

    Args:
        source: the examples.
        scan: the result of scanning `source.examples`.
        splitting: the split settings.
        parent_splits_files: the splits.csv files of parent runs, whose examples keep their splits.

    Raises:
        InputError: if too few examples remain for training or validation.
    """
    examples = source.examples
    classes = source.model_classes or source.classes
    names = [example.name for example in examples]
    parent_history = read_split_history(parent_splits_files)
    text_keys = compute_text_keys(source, examples)
    records = create_split_records(examples, scan, text_keys)
    records, notes = pin_recorded_splits(
        names, records, scan.fingerprints, text_keys, splitting, parent_history
    )
    splits = assign_splits(records, splitting)
    reasons, exclusion_notes = find_excluded_examples(names, records, splits)
    reasons |= dict.fromkeys(find_excess_examples(records, splits, splitting.per_class), "exceeds per_class")
    notes += exclusion_notes

    rows = [
        DatasetRow(
            example,
            record.content_hash,
            splits[index],
            reasons.get(index, ""),
            index,
            record.duplicate_id,
            record.variant_id,
        )
        for index, (example, record) in enumerate(zip(examples, records, strict=True))
    ]
    labels_by_split = {
        split: {row.example.label for row in rows if row.split == split and not row.exclusion_reason}
        for split in SPLITS
    }
    check_splits(source.description, records, splits, splitting, labels_by_split, notes)
    notes += list_class_notes(source.classes, labels_by_split)
    notes += describe_fold(splitting)
    return Dataset(classes, [*source.notes, *notes], source, sort_rows(rows, classes), scan, parent_history)


def sort_rows(rows: Sequence[DatasetRow], classes: Sequence[str]) -> list[DatasetRow]:
    """Return `rows` in the canonical order of a `Dataset`: by class index, and then by content hash."""
    class_indices = {name: index for index, name in enumerate(classes)}

    def get_sort_key(row: DatasetRow) -> tuple[Any, ...]:
        label = row.example.label
        return class_indices.get(label, 0), row.content_hash, row.split, bool(row.exclusion_reason), label

    return sorted(rows, key=get_sort_key)


def compute_text_keys(source: Source, examples: Sequence[Example]) -> list[str] | None:
    """Return the key that each example shares with its variants, or None if they are not texts."""
    return (
        [compute_text_key(str(example.read_content())) for example in examples]
        if source.text_column
        else None
    )


def create_split_records(
    examples: Sequence[Example], scan: ScannedExamples, text_keys: list[str] | None = None
) -> list[SplitRecord]:
    """Return a record for each example. Without fingerprints, only equal content hashes are duplicates."""
    exact_duplicate_ids: list[Any] = scan.content_hashes
    duplicate_ids = exact_duplicate_ids
    variant_ids = text_keys or exact_duplicate_ids
    if scan.fingerprints is not None:
        first_indices = find_exact_duplicates(scan.fingerprints)
        cluster_ids = group_duplicates(scan.fingerprints, first_indices)
        exact_duplicate_ids = first_indices.tolist()
        duplicate_ids = cluster_ids.tolist()
        variant_ids = group_image_variants(scan.fingerprints, first_indices, cluster_ids).tolist()
    return [
        SplitRecord(
            label=example.stratum or example.label,
            content_hash=content_hash,
            exact_duplicate_id=exact_duplicate_id,
            group=example.group or None,
            source_split=example.split,
            duplicate_id=duplicate_id,
            target=example.stratum and example.label,
            variant_id=variant_id,
        )
        for example, content_hash, exact_duplicate_id, duplicate_id, variant_id in zip(
            examples, scan.content_hashes, exact_duplicate_ids, duplicate_ids, variant_ids, strict=True
        )
    ]


def write_splits(dataset: Dataset, path: str | os.PathLike[str]) -> None:
    """Write a splits.csv, which is valid as `Splitting.file` and, for files and texts, as a data source."""
    source = dataset.source
    image_root = os.path.abspath(source.root) if source.root else ""

    def get_cells(row: DatasetRow) -> tuple[Any, ...]:
        example = row.example
        target_cells = example.raw_target if source.columns else [example.label]
        text_or_root = example.read_content() if source.text_column else image_root
        return (
            example.name,
            *target_cells,
            row.split,
            example.group,
            row.exclusion_reason,
            row.content_hash,
            text_or_root,
        )

    header = build_header(source.columns, source.text_column)
    write_csv(path, header, map(get_cells, sorted(dataset.rows, key=lambda row: row.scan_index)))
