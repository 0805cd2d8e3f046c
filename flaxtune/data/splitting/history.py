"""The split of every example that a run or its ancestors used, which prevents leakage in warm starts."""

import os
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from flaxtune.data.example import SPLITS, require_split
from flaxtune.data.images.loader import compute_file_fingerprint
from flaxtune.data.scan import hash_bytes
from flaxtune.data.splitting.duplicates import FINGERPRINT_DTYPE, find_exact_duplicates, group_duplicates
from flaxtune.data.splitting.splits_csv import ROOT_COLUMN, read_splits_csv
from flaxtune.data.splitting.variants import compute_text_key, group_image_variants
from flaxtune.errors import InputError
from flaxtune.system.atomic_files import atomic_write
from flaxtune.system.concurrency import THREAD_COUNT, parallel_map

HISTORY_FILE = "seen.npz"  # next to a run's splits.csv
# The keys are the storage format, so they never change.
_STORED_KEYS = {
    "contents": "content_hashes",
    "groups": "group_hashes",
    "splits": "splits",
    "sketches": "fingerprints",
    "text_keys": "text_keys",
}


class SplitHistory(NamedTuple):
    """Parallel arrays with one element for each example."""

    content_hashes: np.ndarray
    group_hashes: np.ndarray  # hashes of the group names; empty for an example without a group
    splits: np.ndarray  # indices into SPLITS
    fingerprints: np.ndarray  # zero where unknown, and for examples that are not images
    text_keys: np.ndarray  # from compute_text_key; empty where unknown

    @classmethod
    def from_examples(
        cls,
        content_hashes: Sequence[str],
        groups: Sequence[str | None],
        splits: Sequence[str],
        fingerprints: np.ndarray | None,
        text_keys: Sequence[str] | None = None,
    ) -> "SplitHistory":
        """Create a history from sequences with one element for each example."""
        example_count = len(content_hashes)
        return cls(
            content_hashes=np.array(content_hashes, "S32"),
            group_hashes=np.array(list(map(_hash_group, groups)), "S32"),
            splits=np.array([SPLITS.index(split) for split in splits], np.uint8),
            fingerprints=np.zeros(example_count, FINGERPRINT_DTYPE) if fingerprints is None else fingerprints,
            text_keys=np.array(text_keys or [""] * example_count, "S32"),
        )

    def merge(self, other: "SplitHistory") -> "SplitHistory":
        """Return the union of two histories. An example in both gets the split that is first in `SPLITS`."""
        combined = SplitHistory(*map(np.concatenate, zip(self, other, strict=True)))
        order = combined.splits.argsort(kind="stable")
        keys = np.char.add(combined.content_hashes, combined.group_hashes)[order]
        unique_indices = order[np.unique(keys, return_index=True)[1]]
        merged = SplitHistory(*(column[unique_indices] for column in combined))
        # The retained entry may come from a run that stored no text keys.
        return merged._replace(text_keys=_look_up_text_keys(merged.content_hashes, combined))


def write_split_history(history: SplitHistory, directory: Path) -> None:
    """Write `history` atomically to seen.npz in `directory`."""
    arrays = {key: getattr(history, field) for key, field in _STORED_KEYS.items()}
    with atomic_write(directory / HISTORY_FILE) as temporary_path, temporary_path.open("wb") as stream:
        np.savez(stream, allow_pickle=False, **arrays)


def read_split_history(splits_files: Sequence[str | os.PathLike[str]]) -> SplitHistory:
    """Return the merged history of the runs with these splits.csv files.

    The seen.npz next to each file is read if it exists, and otherwise the file itself.
    """
    history = EMPTY_HISTORY
    for splits_file in map(Path, splits_files):
        history_file = splits_file.with_name(HISTORY_FILE)
        if history_file.exists():
            history = history.merge(_read_history_file(history_file, splits_file))
        else:
            history = history.merge(_rebuild_history(splits_file))
    return history


def look_up_splits(
    history: SplitHistory,
    content_hashes: Sequence[str],
    groups: Sequence[str | None],
    fingerprints: np.ndarray | None,
    text_keys: Sequence[str] | None = None,
) -> list[str | None]:
    """Return the split that `history` implies for each example, or None if it has no related example.

    Examples are related by content, by group, or as near-duplicates or variants. If related examples are in
    several splits, the one that is first in `SPLITS` is returned.
    """
    example_count = len(content_hashes)
    if not len(history.content_hashes):
        return [None] * example_count
    # The variant IDs of the examples are followed by those of the history.
    variant_ids = [key.encode() for key in text_keys or [""] * example_count] + history.text_keys.tolist()
    if fingerprints is not None:
        all_fingerprints = np.concatenate([fingerprints, history.fingerprints])
        exact_duplicate_ids = find_exact_duplicates(all_fingerprints)
        duplicate_ids = group_duplicates(all_fingerprints, exact_duplicate_ids)
        variant_ids = group_image_variants(all_fingerprints, exact_duplicate_ids, duplicate_ids).tolist()
    earliest_splits: dict[bytes | int, int] = {}
    for keys in (history.content_hashes.tolist(), history.group_hashes.tolist(), variant_ids[example_count:]):
        for key, split_index in zip(keys, history.splits.tolist(), strict=True):
            earliest_splits[key] = min(split_index, earliest_splits.get(key, split_index))
    earliest_splits.pop(b"", None)

    def look_up_split(content_hash: str, group: str | None, variant_id: bytes | int) -> str | None:
        example_keys = (content_hash.encode(), _hash_group(group), variant_id)
        split_indices = [earliest_splits[key] for key in example_keys if key in earliest_splits]
        return SPLITS[min(split_indices)] if split_indices else None

    return list(map(look_up_split, content_hashes, groups, variant_ids))


def _hash_group(group: str | None) -> bytes:
    return hash_bytes(f"group {group}".encode(errors="replace")).encode() if group else b""


EMPTY_HISTORY = SplitHistory.from_examples([], [], [], None)


def _look_up_text_keys(content_hashes: np.ndarray, history: SplitHistory) -> np.ndarray:
    """Return the text key that `history` has for each content hash, or an empty key if it has none."""
    has_key = history.text_keys != b""
    keys_by_hash = dict(
        zip(history.content_hashes[has_key].tolist(), history.text_keys[has_key].tolist(), strict=True)
    )
    return np.array([keys_by_hash.get(content_hash, b"") for content_hash in content_hashes.tolist()], "S32")


def _read_history_file(history_file: Path, splits_file: Path) -> SplitHistory:
    try:
        with np.load(history_file, allow_pickle=False) as arrays:
            if "text_keys" in arrays:
                return SplitHistory(**{field: arrays[key] for key, field in _STORED_KEYS.items()})
            fields = {field: arrays[key] for key, field in _STORED_KEYS.items() if key != "text_keys"}
    except (zipfile.BadZipFile, ValueError, KeyError, EOFError) as error:
        raise InputError(f"{history_file} is corrupt ({error}). Restore it from a backup.") from None
    # A run of format 3 or earlier stored no text keys, but its splits.csv has its texts.
    is_image_run = fields["fingerprints"]["range"].any()
    text_history = (
        EMPTY_HISTORY if is_image_run or not splits_file.exists() else _rebuild_history(splits_file)
    )
    return SplitHistory(**fields, text_keys=_look_up_text_keys(fields["content_hashes"], text_history))


def _rebuild_history(splits_file: Path) -> SplitHistory:
    """Build a history from a splits.csv alone, computing fingerprints for the images that still exist."""
    rows = {line: row for line, row in read_splits_csv(splits_file).items() if row.get("content")}
    unknown_fingerprint = np.zeros((), FINGERPRINT_DTYPE)  # matches no image, as its value range is empty

    def compute_row_fingerprint(row: dict[str, str]) -> np.ndarray:
        # An image that was moved, deleted or corrupted is identified by its content hash alone.
        with suppress(Exception):
            if row.get(ROOT_COLUMN):
                return compute_file_fingerprint(Path(row[ROOT_COLUMN], row["image"]))
        return unknown_fingerprint

    splits = [require_split(row["split"], f"{splits_file}, line {line}") for line, row in rows.items()]
    fingerprints = list(parallel_map(compute_row_fingerprint, rows.values(), THREAD_COUNT, 4 * THREAD_COUNT))
    return SplitHistory.from_examples(
        [row["content"] for row in rows.values()],
        [row.get("group") for row in rows.values()],
        splits,
        np.array(fingerprints, FINGERPRINT_DTYPE),
        [compute_text_key(row["text"]) if "text" in row else "" for row in rows.values()],
    )
