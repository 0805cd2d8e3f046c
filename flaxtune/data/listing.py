"""Directory listings that skip hidden files and the system files of operating systems and editors."""

import os
from collections.abc import Callable, Iterator
from typing import NamedTuple

from flaxtune.errors import InputError

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".gif", ".bmp", ".tif", ".tiff", ".webp", ".avif"),
    *(".heic", ".heif", ".hif", ".jp2", ".ppm", ".pgm", ".pbm", ".pnm"),
)
_SYSTEM_FILE_NAMES = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "thumbs.db", "desktop.ini"}


class DirectoryTree(NamedTuple):
    """The recursive listing of a directory. Every list is sorted by name.

    Attributes:
        name: the directory's base name.
        prefix: its path relative to the root of the scan, with a trailing slash, such as "train/cat/".
        example_files: the names of the files directly in it that are examples, such as images.
        other_files: the names of its remaining files.
        children: the subdirectories that contain an example file at any depth.
        empty_children: the subdirectories that contain none.
    """

    name: str
    prefix: str
    example_files: list[str]
    other_files: list[str]
    children: list["DirectoryTree"]
    empty_children: list["DirectoryTree"]


def is_image_file(name: str) -> bool:
    """Return whether `name` has the extension of a supported image format."""
    return name.lower().endswith(IMAGE_SUFFIXES)


def is_visible(name: str) -> bool:
    """Return whether `name` is neither a hidden file nor a system file."""
    return not name.startswith(".") and name.lower() not in _SYSTEM_FILE_NAMES


def scan_directory(
    root: str, root_name: str = "", is_example: Callable[[str], bool] = is_image_file
) -> DirectoryTree:
    """List `root` recursively. Symbolic links are followed, except those that form a cycle.

    Args:
        root: the path of the directory.
        root_name: the `name` of the returned tree.
        is_example: selects the file names that go into `example_files`.
    """

    def scan_subtree(path: str, name: str, prefix: str, ancestors: tuple[str, ...]) -> DirectoryTree:
        tree = DirectoryTree(name, prefix, [], [], [], [])
        real_path = os.path.realpath(path)
        if real_path in ancestors:
            return tree
        for entry in _list_visible_entries(path):
            if entry.is_dir():
                child = scan_subtree(
                    entry.path, entry.name, f"{prefix}{entry.name}/", (*ancestors, real_path)
                )
                if child.example_files or child.children:
                    tree.children.append(child)
                else:
                    tree.empty_children.append(child)
            elif is_example(entry.name):
                tree.example_files.append(entry.name)
            else:
                tree.other_files.append(entry.name)
        return tree

    return scan_subtree(root, root_name, "", ())


def iterate_directories(tree: DirectoryTree) -> Iterator[DirectoryTree]:
    """Yield `tree` and all its descendants, depth first."""
    yield tree
    for child in (*tree.children, *tree.empty_children):
        yield from iterate_directories(child)


def list_example_paths(tree: DirectoryTree) -> list[str]:
    """Return the path of every example file in `tree`, relative to the root of the scan."""
    return [
        directory.prefix + name for directory in iterate_directories(tree) for name in directory.example_files
    ]


def iterate_files(directory: str, ancestors: tuple[str, ...] = ()) -> Iterator[str]:
    """Lazily yield the path of every visible file under `directory`, in sorted order.

    Symbolic links are followed, except into `ancestors`, the real paths of the directories being listed.
    """
    real_path = os.path.realpath(directory)
    if real_path in ancestors:
        return
    for entry in _list_visible_entries(directory):
        if entry.is_dir():
            yield from iterate_files(entry.path, (*ancestors, real_path))
        else:
            yield entry.path


def _list_visible_entries(directory: str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(directory) as entries:
            visible_entries = [entry for entry in entries if is_visible(entry.name)]
    except OSError as error:
        raise InputError(f"Cannot list {directory}: {error.strerror}.") from None
    return sorted(visible_entries, key=lambda entry: entry.name)
