"""Combining separate data for each split, from a dict or from a directory of tables, into one `Source`."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from flaxtune.data.example import SPLITS, Source, format_names, parse_split_name, require_split
from flaxtune.data.listing import iterate_files
from flaxtune.data.split_names import find_split_keyword, parse_unqualified_split
from flaxtune.data.tables.cells import format_cell
from flaxtune.data.tables.example_columns import UnlabeledTableError
from flaxtune.data.tables.formats import is_table_file
from flaxtune.errors import InputError

_PLACEHOLDER_LABELS = {"", "-1", "-1.0"}
_SHARD_SUFFIX = re.compile(r"-\d+-of-\d+(-[0-9a-f]+)?$")  # as in train-00000-of-00002


class SplitSource(NamedTuple):
    """The unopened data of one split, or of one shard of a split."""

    key: str  # the dict key or the table's path, which prefixes the names of its examples
    split_name: str
    open: Callable[[], Source]


def open_splits(
    split_sources: Sequence[SplitSource], root: Path | None = None, notes: Sequence[str] = ()
) -> Source:
    """Open and concatenate `split_sources`, skipping the held-out ones that have no labels.

    Args:
        split_sources: the data of each split.
        root: the directory that contains them, or None if they come from a dict.
        notes: notes to include in the result.
    """
    sources = _open_labeled_splits(split_sources)
    skipped_keys = [split_source.key for split_source in split_sources if split_source not in sources]
    notes = [*notes, *(f"{key!r} has no labels, and is not used." for key in skipped_keys)]
    examples = []
    for (key, split_name, _), source in sources.items():
        split = require_split(split_name, "In the dict of data")
        if any(example.split not in (None, split) for example in source.examples):
            hint = "Pass that table as the data." if root else "Pass it without the dict."
            raise InputError(f"The data for {key!r} has other splits of its own. {hint}")
        examples += [
            example._replace(name=f"{key}/{example.name}", split=split) for example in source.examples
        ]
        notes += source.notes
    target_columns = {source.columns for source in sources.values()}
    if len(target_columns) > 1:
        raise InputError(f"The tables of the splits have different target columns: {sorted(target_columns)}.")
    description = "; ".join(
        f"{split_source.key}: {source.description}" for split_source, source in sources.items()
    )
    return Source(
        str(root or description or "an empty dict"),
        examples,
        _find_shared_root(sources),
        tuple(notes),
        class_order=_get_training_class_order(sources),
        applicable_settings=frozenset(
            name for source in sources.values() for name in source.applicable_settings
        ),
        columns=max(target_columns, default=()),
        is_semicolon_delimited=any(source.is_semicolon_delimited for source in sources.values()),
    )


def find_split_tables(
    root: Path, suffixes: tuple[str, ...], open_table: Callable[[Path], Source]
) -> tuple[list[SplitSource], tuple[str, ...]]:
    """Find the shallowest tables under `root` that are named for a split.

    Args:
        root: the directory to search.
        suffixes: the file extensions to consider.
        open_table: opens one table.

    Returns:
        The selected tables, and a note on any other tables that are named for a split.
    """
    prefix = os.path.join(root, "")
    paths = [
        PurePosixPath(Path(file.removeprefix(prefix)).as_posix())
        for file in iterate_files(prefix)
        if file.lower().endswith(suffixes)
    ]
    split_by_path = {path: split for path in paths if (split := _infer_table_split(path))}
    min_depth = min((len(path.parts) for path in split_by_path), default=0)
    candidates = defaultdict(list)
    for path, split in split_by_path.items():
        if len(path.parts) == min_depth:
            candidates[split].append(path)
    selected = {path: split for split in SPLITS for path in _select_tables(root, split, candidates[split])}
    split_sources = [
        SplitSource(str(path), split, partial(open_table, root / path)) for path, split in selected.items()
    ]
    unused_paths = [str(path) for path in split_by_path if path not in selected]
    notes = (f"These tables in {root} are not used: {format_names(unused_paths)}.",) if unused_paths else ()
    return split_sources, notes


def _open_labeled_splits(split_sources: Sequence[SplitSource]) -> dict[SplitSource, Source]:
    """Open the splits that have labels.

    Public datasets often withhold their test labels: the column is absent, empty, or -1 in every row.
    """
    sources = {}
    for split_source in split_sources:
        try:
            sources[split_source] = split_source.open()
        except UnlabeledTableError:
            if parse_split_name(split_source.split_name) in ("train", "val") or len(split_sources) == 1:
                raise
    training_sources = _list_training_sources(sources)
    if not training_sources:
        return sources
    placeholders = _PLACEHOLDER_LABELS.difference(*map(_collect_labels, training_sources))
    return {
        split_source: source
        for split_source, source in sources.items()
        if _is_training_split(split_source) or not _collect_labels(source) <= placeholders
    }


def _collect_labels(source: Source) -> set[str]:
    """Return the distinct labels, or the distinct target cells of a table, as text."""
    if source.columns:
        return {format_cell(cell) for example in source.examples for cell in example.raw_target}
    return {example.label for example in source.examples}


def _is_training_split(split_source: SplitSource) -> bool:
    return parse_split_name(split_source.split_name) == "train"


def _list_training_sources(sources: dict[SplitSource, Source]) -> list[Source]:
    return [source for split_source, source in sources.items() if _is_training_split(split_source)]


def _find_shared_root(sources: dict[SplitSource, Source]) -> Path | None:
    """Return the directory that the example names are relative to, if there is one.

    Names start with their key, so they are paths only if the keys are the names of sibling directories.
    """
    parents = set()
    for split_source, source in sources.items():
        if source.root is None or source.root.name != split_source.key:
            return None
        parents.add(source.root.absolute().parent)
    return parents.pop() if len(parents) == 1 else None


def _get_training_class_order(sources: dict[SplitSource, Source]) -> tuple[str, ...]:
    """Return the class order that the training data declares, if it covers all the training labels."""
    training_sources = _list_training_sources(sources)
    class_order = tuple(name for source in training_sources for name in source.class_order)
    labels = {example.label for source in training_sources for example in source.examples}
    return class_order if labels <= set(class_order) else ()


def _infer_table_split(path: PurePosixPath) -> str | None:
    if path.suffix.lower() == ".txt":  # needs an exact name, as most are prose or lists like urls_train.txt
        return parse_split_name(path.stem)
    if not is_table_file(path.name):
        return None
    return find_split_keyword(path.stem) or parse_unqualified_split(path.parent.name)


def _select_tables(root: Path, split: str, paths: list[PurePosixPath]) -> list[PurePosixPath]:
    """Return the table of `split`, or its shards. An exact name like train.csv beats train_extra.csv."""
    paths = [path for path in paths if parse_split_name(_SHARD_SUFFIX.sub("", path.stem))] or paths
    unsharded_names = {(path.parent, _remove_shard_number(path), path.suffix) for path in paths}
    if len(unsharded_names) > 1:
        raise InputError(
            f"In {root}, each of {format_names(map(str, paths))} could be the {split} split. "
            "Keep one of them there, or pass one table as the data."
        )
    return paths


def _remove_shard_number(path: PurePosixPath) -> str:
    """Return the stem of `path` without its shard number, which may be bare, as in train/0000.parquet."""
    stem = _SHARD_SUFFIX.sub("", path.stem)
    return re.sub(r"\d+", "", stem) if parse_unqualified_split(path.parent.name) else stem
