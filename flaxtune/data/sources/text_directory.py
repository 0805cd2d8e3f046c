"""A directory of labeled texts: class directories of .txt files, or a table for each split."""

import os
from functools import partial
from pathlib import Path

from flaxtune.data.example import Example, Source, format_names
from flaxtune.data.listing import iterate_directories, list_example_paths, scan_directory
from flaxtune.data.settings import Reading
from flaxtune.data.sources.layout_detection import find_split_directories
from flaxtune.data.sources.split_sources import find_split_tables, open_splits
from flaxtune.data.split_names import assign_splits_from_paths
from flaxtune.data.tables.examples import open_text_table
from flaxtune.data.tables.formats import TABLE_SUFFIXES, is_metadata_file, is_table_file, read_text
from flaxtune.errors import InputError

_DOCUMENTATION_STEMS = {"readme", "license", "licence"}
_UNLABELED_DIRECTORY_NAMES = {"unsup", "unsupervised", "unlabeled", "unlabelled"}


def is_text_file(name: str) -> bool:
    """Return whether `name` is a .txt file other than a README or a license."""
    stem, suffix = os.path.splitext(os.path.basename(name).lower())
    return suffix == ".txt" and stem not in _DOCUMENTATION_STEMS


def open_text_directory(root: Path, reading: Reading) -> Source:
    """Return the texts under `root`.

    The layouts are tried in this order: a table for each split, class directories, a .txt table for each
    split, and a single table.
    """
    open_table = partial(open_text_table, reading=reading)
    suffixes = tuple(suffix for suffix in TABLE_SUFFIXES if suffix != ".txt")
    split_sources, notes = find_split_tables(root, suffixes, open_table)
    if split_sources:
        return open_splits(split_sources, root, notes)
    directory_source = _open_class_directories(root, reading)
    if len({example.label for example in directory_source.examples}) > 1:
        return directory_source
    split_sources, notes = find_split_tables(root, (".txt",), open_table)
    if split_sources:
        return open_splits(split_sources, root, notes)
    table_names = sorted(filter(is_table_file, scan_directory(str(root)).other_files))
    table_names = list(filter(is_metadata_file, table_names)) or table_names
    if len(table_names) == 1:
        return open_table(root / table_names[0])
    if directory_source.examples:
        return directory_source
    raise InputError(
        f"{root} has no labeled texts. Arrange it as CLASS/text.txt, as train/CLASS/text.txt, or as tables "
        "such as train.csv, dev.csv and test.csv; or pass one table with the columns text and label."
    )


def _open_class_directories(root: Path, reading: Reading) -> Source:
    tree = scan_directory(str(root), root.name, is_example=is_text_file)
    examples = [
        Example(
            name,
            class_directory.name,
            partial(read_text, root / name, reading.encoding),
            split_directory.split,
        )
        for split_directory in find_split_directories(tree, root)
        for class_directory in split_directory.class_directories
        if class_directory.name.lower() not in _UNLABELED_DIRECTORY_NAMES
        for name in list_example_paths(class_directory)
    ]
    if reading.split_column:
        examples = assign_splits_from_paths(examples)
    all_names = {
        directory.prefix + name
        for directory in iterate_directories(tree)
        for name in (*directory.example_files, *directory.other_files)
    }
    notes: tuple[str, ...] = ()
    if unused_names := sorted(all_names - {example.name for example in examples}):
        notes = (f"Skipped files that are not .txt files or have no class: {format_names(unused_names)}.",)
    return Source(str(root), examples, notes=notes, applicable_settings=frozenset({"encoding"}))
