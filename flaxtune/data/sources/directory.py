"""Image directories: labeled class directories for training, and unlabeled ones for prediction."""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from flaxtune.data.example import Example, Source, format_names
from flaxtune.data.listing import (
    IMAGE_SUFFIXES,
    DirectoryTree,
    is_image_file,
    iterate_directories,
    iterate_files,
    list_example_paths,
    scan_directory,
)
from flaxtune.data.settings import Reading
from flaxtune.data.sources.layout_detection import SplitDirectory, find_split_directories
from flaxtune.data.sources.metadata import apply_metadata, find_metadata_tables
from flaxtune.data.split_names import assign_splits_from_paths
from flaxtune.errors import InputError


def open_directory(root: Path, reading: Reading) -> Source:
    """Return the images under `root`, labeled by their class directories and by any metadata tables."""
    tree = scan_directory(str(root), root.name)
    split_directories = find_split_directories(tree, root)
    prefix = os.path.join(root, "")
    examples = [
        Example(name, class_directory.name, partial(str, prefix + name), split_directory.split)
        for split_directory in split_directories
        for class_directory in split_directory.class_directories
        for name in list_example_paths(class_directory)
    ]
    source = Source(str(root), examples, root)
    if tables := find_metadata_tables(tree, split_directories):
        source = apply_metadata(source, root, tables, split_directories, reading)
    if not source.examples:
        raise InputError(
            f"{root} has no class directories that contain images. Arrange it as CLASS/photo.jpg or "
            "train/CLASS/photo.jpg, or pass the path of a table with the columns image and label."
        )
    notes = (*source.notes, *_describe_unused_files(tree, split_directories, source.examples))
    examples = assign_splits_from_paths(source.examples) if reading.split_column else source.examples
    return replace(source, examples=examples, notes=notes)


def _describe_unused_files(
    tree: DirectoryTree, split_directories: list[SplitDirectory], examples: list[Example]
) -> Iterator[str]:
    """Yield notes on the files that are not `examples`, and on the directories that are not classes."""
    used_names = {example.name for example in examples}
    labels = {example.label for example in examples}
    class_directories = [
        directory
        for split in split_directories
        for directory in split.class_directories
        if directory.name in labels
    ]
    empty_directories = [directory for split in split_directories for directory in split.empty_directories]
    unused_names = [name for name in list_example_paths(tree) if name not in used_names]
    for directory in (*class_directories, *empty_directories):
        for descendant in iterate_directories(directory):
            unused_names += [descendant.prefix + name for name in descendant.other_files]
    if unused_names:
        yield f"Skipped files that are not images or have no class: {format_names(sorted(unused_names))}."
    if empty_names := sorted({directory.name for directory in empty_directories} - labels):
        yield f"Directories with no images, which are not classes: {format_names(empty_names)}."


def find_images(
    paths: Iterable[str | os.PathLike[str]], read_table_images: Callable[[str], Iterable[Any]] = lambda _: []
) -> Iterator[str]:
    """Return a lazy iterator over the unlabeled images that `paths` refer to.

    Directories that contain no images are reported in one InputError, after the last image is yielded.

    Args:
        paths: directories, which are searched recursively, tables or image files.
        read_table_images: takes a path, and returns its images if it is a table and otherwise an empty list.
    """
    path_strings = [os.fspath(path) for path in paths]
    if missing_paths := [path for path in path_strings if not os.path.exists(path)]:
        raise InputError(f"No such file or directory: {format_names(missing_paths)}.")
    # Tables are opened eagerly, so that an invalid one fails before any image is processed.
    return _iterate_path_images([(path, read_table_images(path)) for path in path_strings])


def _iterate_path_images(entries: list[tuple[str, Iterable[Any]]]) -> Iterator[str]:
    empty_paths = []
    for path, table_images in entries:
        images = (
            filter(is_image_file, iterate_files(path))
            if os.path.isdir(path)
            else iter(table_images or [path])
        )
        if (first_image := next(images, None)) is None:
            empty_paths.append(path)
        else:
            yield first_image
            yield from images
    if empty_paths:
        raise InputError(
            f"{', '.join(empty_paths)} {'holds' if len(empty_paths) == 1 else 'hold'} no images. "
            f"The supported extensions are {', '.join(IMAGE_SUFFIXES)}."
        )
