"""Resolving a table's image paths to files on disk.

A "path" is a cell as written in the table. A "name" is a normalized path relative to the image root.
"""

import os
import posixpath
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice, product
from pathlib import Path
from typing import NamedTuple

from flaxtune.data.example import format_names
from flaxtune.data.listing import is_image_file, is_visible, list_example_paths, scan_directory
from flaxtune.data.split_names import find_split_keyword, parse_unqualified_split
from flaxtune.data.tables.path_matching import (
    PathMatcher,
    create_path_matcher,
    fold_name,
    iterate_path_variants,
    list_lookup_keys,
)
from flaxtune.errors import InputError

_MAX_SEARCH_DEPTH = 3  # levels below the table's directory
_MAX_DIRECTORIES_PER_LEVEL = 2000
_SAMPLE_ROW_COUNT = 200
_MAX_PATH_LENGTH = 4096
_MAX_PATH_DEPTH = 100


class ImagesNotFoundError(InputError):
    """None of the images that a table lists exists."""


class PathQuery(NamedTuple):
    """The image paths of a table, with each row's label and split, which are "" where unknown."""

    table_file: Path | str
    paths: list[str]
    labels: list[str]
    splits: list[str]


def get_relative_name(path: str, root: Path) -> str:
    """Return `path` normalized, with forward slashes, and relative to `root` if it is absolute."""
    path = path.replace("\\", "/")
    # `isabs` is slow, and only a path with a leading slash or a drive letter can be absolute.
    is_absolute = (path.startswith("/") or ":" in path) and os.path.isabs(path)
    name = os.path.relpath(path, root) if is_absolute else os.path.normpath(path)
    return name.replace(os.sep, "/")


def resolve_paths(
    query: PathQuery, root: Path, *, is_root_explicit: bool, search_all_directories: bool
) -> tuple[Path, list[str]]:
    """Find the files that a table lists.

    Args:
        query: the table's paths, labels and splits.
        root: the directory that the paths are expected to be relative to.
        is_root_explicit: whether the user set `root`, in which case no subdirectory may replace it.
        search_all_directories: whether a file may be in any subdirectory of `root`, and not only in one
            that is named for its class or split.

    Returns:
        The image root, and each file's name relative to it. A missing file keeps the table's spelling, and
        is reported later with the other unreadable files.

    Raises:
        ImagesNotFoundError: if no file is found.
    """
    for path in query.paths:
        # A path needs more than _MAX_PATH_DEPTH characters to exceed either limit.
        if len(path) > _MAX_PATH_DEPTH and _exceeds_path_limits(path):
            raise InputError(
                f"In {query.table_file}, {path[:40]!r}... is too long for a path. List image files."
            )
    names = [get_relative_name(path, root) for path in query.paths]
    if _has_any_file(root, _sample_rows(names)):
        return root, _match_names(query, names, root)
    candidate_roots = _find_candidate_roots(query, names, root)
    if root in candidate_roots or _has_any_file(root, names):
        return root, _match_names(query, names, root)
    if len(candidate_roots) == 1 and not is_root_explicit:
        image_root = candidate_roots[0]
        names = [
            get_relative_name(path, image_root) if os.path.isabs(path) else name
            for path, name in zip(query.paths, names, strict=True)
        ]
        return image_root, _match_names(query, names, image_root)
    if candidate_roots and not is_root_explicit:
        full_names = _prepend_directories(query, names, root, search_all_directories=search_all_directories)
        if full_names != names:
            return root, full_names
    hint = "Add --set reading.image_root=DIR, the directory that the table's paths are relative to."
    if len(candidate_roots) > 1:
        hint += (
            f" If the images are in several, such as {candidate_roots[0]} and {candidate_roots[1]}, "
            "include those in the paths."
        )
    raise ImagesNotFoundError(
        f"None of the images in {query.table_file} exists; the first would be {root / names[0]}. {hint}"
    )


def _exceeds_path_limits(path: str) -> bool:
    return len(path) > _MAX_PATH_LENGTH or path.count("/") + path.count("\\") > _MAX_PATH_DEPTH


def _sample_rows(column: list[str]) -> list[str]:
    return column[:: 1 + len(column) // _SAMPLE_ROW_COUNT]


def _has_any_file(root: Path, names: list[str]) -> bool:
    prefix = os.path.join(root, "")
    return any(os.path.isfile(prefix + name) for name in names)


def _find_first_match(
    match_path: PathMatcher, path: str, name: str, root_name: str, *, is_relocated: bool
) -> str | None:
    """Return the first file that matches `name` or, after it, a variant of `path`."""
    variants = chain([name], iterate_path_variants(path, root_name, is_relocated=is_relocated))
    return next(filter(None, map(match_path, variants)), None)


def _find_candidate_roots(query: PathQuery, names: list[str], root: Path) -> list[Path]:
    """Return the shallowest directories at or below `root` in which a sampled path resolves to a file."""
    root_name = root.resolve().name
    sampled_paths = _sample_rows(query.paths)
    sampled_names = _sample_rows(names)
    may_have_test_rows = bool(set(query.splits) & {"", "test"})

    def has_inexact_match(directory: Path) -> bool:
        match_path = create_path_matcher(directory)
        return any(
            _find_first_match(match_path, path, name, root_name, is_relocated=True)
            for path, name in zip(sampled_paths, sampled_names, strict=True)
        )

    level = [root]
    for _ in range(1 + _MAX_SEARCH_DEPTH):
        # Exact matches take precedence, so that a directory of masks or thumbnails causes no ambiguity.
        exact_matches = [directory for directory in level if _has_any_file(directory, sampled_names)]
        if matches := exact_matches or list(filter(has_inexact_match, level)):
            return matches
        subdirectories = chain.from_iterable(map(_list_subdirectories, level))
        level = list(islice(subdirectories, _MAX_DIRECTORIES_PER_LEVEL))
        if not may_have_test_rows:  # test images often reuse the file names of the training images
            level = [directory for directory in level if parse_unqualified_split(directory.name) != "test"]
    return []


def _list_subdirectories(directory: Path) -> list[Path]:
    with suppress(OSError, ValueError), os.scandir(directory) as entries:
        return sorted(Path(entry) for entry in entries if is_visible(entry.name) and entry.is_dir())
    return []


def _match_names(query: PathQuery, names: list[str], root: Path) -> list[str]:
    """Return each of `names` as it is spelled on disk.

    If every sampled name exists, ASCII image names are accepted without a file system lookup.
    """
    prefix = os.path.join(root, "")
    sample_exists = [os.path.isfile(prefix + name) for name in _sample_rows(names)]
    can_skip_lookups = all(sample_exists)
    is_relocated = not any(sample_exists)
    match_path = create_path_matcher(root)
    root_name = root.resolve().name
    matched_names = []
    first_name_by_match: dict[str, str] = {}
    for path, name in zip(query.paths, names, strict=True):
        may_be_external = name.startswith(("../", "data/upload/")) or "%" in name or ":" in name
        is_simple = name.isascii() and is_image_file(name) and not may_be_external
        if (can_skip_lookups and is_simple) or os.path.isfile(prefix + name):
            matched_names.append(name)
            continue
        matched_name = _find_first_match(match_path, path, name, root_name, is_relocated=is_relocated) or name
        first_name = first_name_by_match.setdefault(matched_name, name)
        if fold_name(first_name) != fold_name(name) and posixpath.basename(name) != name:
            raise InputError(
                f"In {query.table_file}, {first_name!r} and {name!r} both resolve to {root / matched_name}. "
                "Write each path as it is on this machine."
            )
        matched_names.append(matched_name)
    return matched_names


def _prepend_directories(
    query: PathQuery, names: list[str], root: Path, *, search_all_directories: bool
) -> list[str]:
    """Complete the `names` that omit the directory of their class or split. Unmatched names are unchanged."""
    # Maps (label, split, lookup key) to files. An empty label or split is a wildcard.
    files_by_key = defaultdict(list)
    depths = {name.count("/") + 1 for name in names}
    for file, label, split, key in _iterate_index_entries(root, depths):
        for scope in product({label, ""}, {split, ""}):
            files_by_key[(*scope, key)].append(file)
    full_names = []
    for name, label, split in zip(names, query.labels, query.splits, strict=True):
        # Validation images are often left in the training directory.
        splits = (split, "train", "") if split == "val" else (split, "")
        scopes = product((fold_name(label), ""), splits)
        keys = [(*scope, fold_name(name)) for scope in scopes if search_all_directories or any(scope)]
        files = next(filter(None, map(files_by_key.get, keys)), [name])
        if len(files) > 1:
            raise InputError(
                f"In {query.table_file}, {name!r} could be any of {format_names(files)}. "
                "Include the directories in the paths."
            )
        full_names.append(files[0])
    return full_names


def _iterate_index_entries(root: Path, depths: set[int]) -> Iterator[tuple[str, str, str, str]]:
    """Yield (file, label, split, lookup key) for each image under `root` and each of `depths`.

    The lookup key is built from the last `depth` components of the file's name. The label is the folded name
    of the directory above them, and the split is the first that any directory above them is named for.
    """
    split_by_directory: dict[str, str] = {}
    for file in list_example_paths(scan_directory(str(root))):
        components = file.split("/")
        for depth in depths:
            if parents := components[:-depth]:
                directory = "/".join(parents)
                if directory not in split_by_directory:
                    split_by_directory[directory] = next(filter(None, map(find_split_keyword, parents)), "")
                for key in list_lookup_keys("/".join(components[-depth:])):
                    yield file, fold_name(parents[-1]), split_by_directory[directory], key
