"""Pinning examples to the splits that a splits.csv or a parent run recorded.

A parent run is the earlier run whose weights this run starts from.
"""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from flaxtune.data.example import SPLITS, require_split
from flaxtune.data.settings import Splitting
from flaxtune.data.splitting.assign import SplitRecord
from flaxtune.data.splitting.history import SplitHistory, look_up_splits, read_split_history
from flaxtune.data.splitting.splits_csv import read_splits_csv
from flaxtune.data.tables.path_resolution import get_relative_name
from flaxtune.errors import InputError


def pin_recorded_splits(
    names: list[str],
    records: list[SplitRecord],
    fingerprints: np.ndarray | None,
    text_keys: list[str] | None,
    splitting: Splitting,
    parent_history: SplitHistory,
) -> tuple[list[SplitRecord], list[str]]:
    """Set `pinned_split` for the examples in `parent_history`, and for the others in `splitting.file`.

    Returns:
        The updated records, and notes for the user.

    Raises:
        InputError: if `splitting.file` has none of the examples, or if cross-validation would validate on
            examples of a parent run.
    """
    notes = []
    content_hashes = [record.content_hash for record in records]
    pinned_splits: list[str | None] = [None] * len(records)
    if splitting.file:
        pinned_splits = _read_listed_splits(splitting.file, names, content_hashes)
        if None in pinned_splits:
            file_history = read_split_history([splitting.file])
            duplicate_splits = look_up_splits(
                file_history, content_hashes, [None] * len(records), fingerprints, text_keys
            )
            pinned_splits = _coalesce_splits(pinned_splits, duplicate_splits)
        if not any(pinned_splits):
            raise InputError(
                f"{splitting.file} lists none of these examples. Give the splits.csv of a run on this data."
            )
        if unlisted_count := pinned_splits.count(None):
            notes.append(f"{unlisted_count} examples are not in {splitting.file}, and are split as new data.")
    if splitting.file and splitting.folds:  # the file's test split is kept, and the rest is split into folds
        records = [
            record._replace(source_split=split or record.source_split or "train")
            for record, split in zip(records, pinned_splits, strict=True)
        ]
        pinned_splits = [None] * len(records)

    groups = [record.group for record in records]
    parent_splits = look_up_splits(parent_history, content_hashes, groups, fingerprints, text_keys)
    if any(parent_splits):
        if splitting.folds:
            raise InputError(
                "The parent run used some of these examples, so folds would validate on training data. "
                "Unset split.folds, or start from the parent run's initial model."
            )
        pinned_splits = _coalesce_splits(parent_splits, pinned_splits)
    records = [
        record._replace(pinned_split=split) if split else record
        for record, split in zip(records, pinned_splits, strict=True)
    ]
    overridden_count = sum(
        record.source_split in ("val", "test") and record.pinned_split not in (None, record.source_split)
        for record in records
    )
    if overridden_count:
        notes.append(
            f"{overridden_count} of the data's validation and test examples keep another split, "
            "from a parent run or a splits.csv."
        )
    return records, notes


def _coalesce_splits(preferred: Sequence[str | None], fallbacks: Sequence[str | None]) -> list[str | None]:
    """Return `preferred`, with each None replaced by the corresponding element of `fallbacks`."""
    return [split or fallback for split, fallback in zip(preferred, fallbacks, strict=True)]


def _read_listed_splits(
    splits_file: str | os.PathLike[str], names: Sequence[str], content_hashes: Sequence[str]
) -> list[str | None]:
    """Return each example's split in `splits_file`. A row matches by content hash, or by name without one."""
    splits_by_key: dict[tuple[str | None, str | None], str] = {}
    for line, row in read_splits_csv(splits_file).items():
        split = require_split(row["split"], f"{splits_file}, line {line}")
        name = get_relative_name(row["image"].strip(), Path(splits_file).parent)
        content_hash = row.get("content", "").strip()
        for key in ((name, content_hash), (None, content_hash)) if content_hash else ((name, None),):
            splits_by_key[key] = min(split, splits_by_key.get(key, split), key=SPLITS.index)
    return [
        splits_by_key.get((name, content_hash))
        or splits_by_key.get((None, content_hash))
        or splits_by_key.get((name, None))
        for name, content_hash in zip(names, content_hashes, strict=True)
    ]
