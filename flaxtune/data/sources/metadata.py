"""Finding the metadata tables in an image directory, and merging them with its class directories."""

import os
import posixpath
import re
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from flaxtune.data.example import Example, Source, format_names
from flaxtune.data.listing import DirectoryTree
from flaxtune.data.settings import CellReading, Reading
from flaxtune.data.sources.layout_detection import SplitDirectory
from flaxtune.data.split_names import parse_unqualified_split, tokenize_name
from flaxtune.data.tables.examples import open_image_table, open_metadata_table
from flaxtune.data.tables.formats import is_metadata_file, is_table_file
from flaxtune.data.tables.path_matching import fold_name
from flaxtune.errors import InputError

_SHARD_DIRECTORY_WORDS = {"images", "imgs", "batch", "shard", "chunk"}
_STANDARD_METADATA_STEMS = {"metadata", "labels", "_classes", "_annotations"}


class MetadataTable(NamedTuple):
    """A table in an image directory. Both paths are relative to the dataset's root."""

    path: str
    image_root: str  # the directory that the table's image paths are relative to
    split: str | None  # the split that the table's file name specifies


def find_metadata_tables(tree: DirectoryTree, split_directories: list[SplitDirectory]) -> list[MetadataTable]:
    """Return the tables in `tree` whose names denote metadata.

    If there are none and there are fewer than two classes, a single top-level table of any name is used.
    """
    if tables := list(_iterate_metadata_tables(tree, split_directories)):
        return tables
    table_names = list(filter(is_table_file, tree.other_files))
    class_names = {directory.name for split in split_directories for directory in split.class_directories}
    return [MetadataTable(table_names[0], "", None)] if len(table_names) == 1 and len(class_names) < 2 else []


def apply_metadata(
    source: Source,
    root: Path,
    tables: list[MetadataTable],
    split_directories: list[SplitDirectory],
    reading: Reading,
) -> Source:
    """Return `source` with the labels, splits and groups that `tables` specify.

    The tables' labels either replace the class directories, or must agree with them.

    Args:
        source: the examples of the class directories, of which there may be none.
        root: the dataset's root directory.
        tables: the result of `find_metadata_tables`.
        split_directories: the layout of `root`.
        reading: the column settings.
    """
    directory_names = {example.label for example in source.examples}
    are_shards = _are_shard_directories(directory_names)
    directory_classes = set() if len(directory_names) < 2 or are_shards else directory_names
    rows_by_name: dict[str, Example] = {}
    used_tables = []
    for table in tables:
        table_source = open_metadata_table(
            root / table.path, root / table.image_root, table.split, reading, directory_classes
        )
        if table_source is None:
            continue
        used_tables.append(table.path)
        source = replace(
            source,
            notes=(*source.notes, *table_source.notes),
            class_order=source.class_order or table_source.class_order,
            applicable_settings=source.applicable_settings
            | (table_source.applicable_settings - {"image_root"}),
            columns=table_source.columns,
            is_semicolon_delimited=table_source.is_semicolon_delimited,
        )
        for row in _iterate_rebased_rows(table_source, root, table, split_directories):
            if row.name in rows_by_name:
                row = _merge_rows(rows_by_name[row.name], row, root, used_tables)
            rows_by_name[row.name] = row
    labeled_rows = [row for row in rows_by_name.values() if row.label or row.raw_target is not None]
    if not labeled_rows and (not directory_names or are_shards):
        open_image_table(
            root / tables[0].path, reading
        )  # raises an error that names the missing column or files
    if not used_tables:
        note = f"Skipped tables that list none of the images: {format_names(table.path for table in tables)}."
        return replace(source, notes=(note,))

    table_paths = ", ".join(str(root / path) for path in used_tables)
    if labeled_rows and _should_use_table_labels(source.examples, rows_by_name, table_paths, reading):
        examples = labeled_rows
        note = f"The labels are read from {table_paths}."
    else:
        examples = _annotate_examples(source.examples, rows_by_name)
        source = replace(source, class_order=())
        note = f"The classes are the directory names; any splits and groups are read from {table_paths}."
    names_without_split = [example.name for example in examples if not example.split]
    if 0 < len(names_without_split) < len(examples):
        raise InputError(
            f"There are splits in {table_paths}, but none for {format_names(names_without_split)}. "
            "Assign those images a split too, or pass one table as the data."
        )
    return replace(source, examples=examples, notes=(note, *source.notes))


def _iterate_metadata_tables(
    tree: DirectoryTree, split_directories: list[SplitDirectory]
) -> Iterator[MetadataTable]:
    """Search `tree` breadth first. A table's image root is its nearest ancestor that contains images."""
    split_prefixes = [split.tree.prefix for split in split_directories]
    class_prefixes = {
        directory.prefix for split in split_directories for directory in split.class_directories
    }
    queue = deque([(tree, "", False)])
    while queue:
        directory, image_root, is_inside_class = queue.popleft()
        if directory.example_files or directory.children:
            image_root = directory.prefix
            # A directory that is neither inside a split nor an ancestor of one is not part of the dataset.
            if not any(
                image_root.startswith(prefix) or prefix.startswith(image_root) for prefix in split_prefixes
            ):
                continue
        is_inside_class = is_inside_class or (directory.prefix in class_prefixes and len(class_prefixes) > 1)
        for name in filter(is_metadata_file, directory.other_files):
            stem = os.path.splitext(name)[0]
            # In a class directory, a table with a nonstandard name probably describes a single image.
            if not is_inside_class or stem.lower() in _STANDARD_METADATA_STEMS:
                yield MetadataTable(directory.prefix + name, image_root, parse_unqualified_split(stem))
        children = (*directory.children, *directory.empty_children)
        queue.extend((child, image_root, is_inside_class) for child in children)


def _are_shard_directories(names: set[str]) -> bool:
    """Return whether directories only store files and are not classes, like `images_1` and `images_2`."""
    return _differ_only_in_digits(names) and bool(_SHARD_DIRECTORY_WORDS & set(tokenize_name(min(names))))


def _differ_only_in_digits(names: set[str]) -> bool:
    return len({re.sub(r"\d+", "", name) for name in names}) == 1


def _iterate_rebased_rows(
    table_source: Source, root: Path, table: MetadataTable, split_directories: list[SplitDirectory]
) -> Iterator[Example]:
    """Yield a table's rows, named relative to `root`. The split defaults to the table's or directory's."""
    relative_root = Path(os.path.relpath(table_source.root or root, root)).as_posix()
    for row in table_source.examples:
        name = row.name if relative_root == "." else posixpath.normpath(f"{relative_root}/{row.name}")
        directory_split = next(
            (directory.split for directory in split_directories if name.startswith(directory.tree.prefix)),
            None,
        )
        split = row.split
        for default_split in filter(None, (table.split, directory_split)):
            # Held-out images are often listed separately but left in the training directory.
            if split and default_split not in (split, "train"):
                raise InputError(
                    f"{table_source.description} puts {name!r} in the {split} split, but its table or "
                    f"directory is named for {default_split}. Correct one of them, or pass the table as the "
                    "data."
                )
            split = split or default_split
        yield row._replace(name=name, split=split)


def _merge_rows(first: Example, second: Example, root: Path, table_paths: list[str]) -> Example:
    """Merge the rows that two tables have for one image. A value that both specify must be equal."""
    merged_values = {}
    for field in ("label", "raw_target", "split", "group"):
        first_value = getattr(first, field)
        second_value = getattr(second, field)
        if first_value and second_value and first_value != second_value:
            noun = "label" if field == "raw_target" else field
            raise InputError(
                f"In {root}, the tables {format_names(table_paths)} give {first.name!r} different {noun}s, "
                f"{first_value!r} and {second_value!r}. Correct them, or pass one table as the data."
            )
        merged_values[field] = first_value or second_value
    return first._replace(**merged_values)


def _should_use_table_labels(
    examples: list[Example], rows_by_name: dict[str, Example], table_paths: str, reading: Reading
) -> bool:
    """Return whether the tables' labels replace the directory names. A conflict raises an InputError."""
    if isinstance(reading, CellReading):
        return True
    # Maps each (directory name, table label) pair to the name of one image that has it.
    image_by_pair = {
        (example.label, row.label): example.name
        for example in examples
        if (row := rows_by_name.get(example.name)) and row.label
    }
    mismatches = [
        (directory, label)
        for directory, label in image_by_pair
        if _fold_label(directory) != _fold_label(label)
    ]
    directory_names = {_fold_label(directory) for directory, _ in image_by_pair}
    table_labels = {_fold_label(label) for _, label in image_by_pair}
    are_disjoint = directory_names.isdisjoint(table_labels)
    if len({example.label for example in examples}) < 2 and are_disjoint:
        return True
    if not mismatches:
        return False
    if reading.label_column != "label":
        return True
    if are_disjoint:
        if len(image_by_pair) == len(directory_names) == len(table_labels):
            # The mapping is one-to-one. Directory names are more readable than numeric class IDs.
            are_class_ids = all(label.isdecimal() for label in table_labels)
            return not are_class_ids or _are_shard_directories(directory_names)
        if _differ_only_in_digits(directory_names):
            return True
    directory, label = mismatches[0]
    raise InputError(
        f"The class directories disagree with {table_paths}: {image_by_pair[directory, label]!r} is in "
        f"{directory!r} but is labeled {label!r}. To use the table's labels, pass it as the data; "
        "to use the directories, move the table elsewhere."
    )


def _fold_label(label: str) -> str:
    """Return a key that ignores case, Unicode form, and the difference between spaces and underscores."""
    return re.sub(r"[\s_]+", " ", fold_name(label))


def _annotate_examples(examples: list[Example], rows_by_name: dict[str, Example]) -> list[Example]:
    """Return `examples` with the tables' splits and groups, followed by other files that the tables label."""
    annotated_examples = {}
    for example in examples:
        row = rows_by_name.get(example.name, example)
        split = row.split or example.split
        annotated_examples[example.name] = Example(
            example.name, example.label, example.read_content, split, row.group
        )
    other_rows = [row for row in rows_by_name.values() if row.label and row.name not in annotated_examples]
    return [*annotated_examples.values(), *(row for row in other_rows if os.path.exists(row.read_content()))]
