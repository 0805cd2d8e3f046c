"""Matching a table's path to a file despite differences in case, Unicode form, extension or URL encoding."""

import os
import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from urllib.parse import unquote

from flaxtune.data.example import format_names
from flaxtune.data.listing import is_image_file
from flaxtune.errors import InputError

PathMatcher = Callable[[str], str | None]
_LABEL_STUDIO_LOCAL_PREFIX = re.compile(r"/data/local-files/?\?d=")
_LABEL_STUDIO_UPLOAD_PREFIX = re.compile(r"[0-9a-f]{8}-")  # prepended to the name of an uploaded file
_URL_PREFIX = re.compile(r"[a-zA-Z][a-zA-Z0-9]+://|/?data/upload/|/data/local-files")
_EXTERNAL_PATH_PREFIX = re.compile(r"/|[a-zA-Z]:/|\.\./|~/")


def create_path_matcher(root: Path) -> PathMatcher:
    """Return a function that maps a path relative to `root` to its spelling on disk, or to None.

    Matching ignores case and Unicode normalization, and an image's extension may be omitted. The function
    caches directory listings, and raises an InputError for an ambiguous path.
    """

    @cache
    def index_entries(directory: str, is_directory: bool) -> dict[str, list[str]]:
        try:
            with os.scandir(root / directory) as entries:
                names = [entry.name for entry in entries if entry.is_dir() == is_directory]
        except (OSError, ValueError):
            return {}
        names_by_key = defaultdict(list)
        for name in names:
            for key in list_lookup_keys(name):
                names_by_key[key].append(name)
        return names_by_key

    @cache
    def match_directory(path: str) -> str | None:
        return path if not path or os.path.isdir(root / path) else match_path(path, is_directory=True)

    def match_path(path: str, is_directory: bool = False) -> str | None:
        parent, _, name = path.rpartition("/")
        directory = match_directory(parent)
        if directory is None:
            return None
        matches = index_entries(directory, is_directory).get(fold_name(name), [])
        if name in matches:
            matches = [name]
        elif len(matches) > 1:
            matches = [match for match in matches if _remove_extension(match) == name] or matches
        if len(matches) > 1:
            raise InputError(
                f"In {root / directory}, {name!r} could be any of {format_names(sorted(matches))}. "
                "Write the exact file name, including its extension."
            )
        return posixpath.join(directory, matches[0]) if matches else None

    return match_path


def list_lookup_keys(name: str) -> list[str]:
    """Return the folded names by which a table may refer to a file. An image's extension is optional."""
    key = fold_name(name)
    return [key, _remove_extension(key)] if is_image_file(name) else [key]


def fold_name(name: str) -> str:
    """Return `name` case-folded and in Unicode form NFC."""
    return unicodedata.normalize("NFC", name).casefold()


def iterate_path_variants(path: str, root_name: str, *, is_relocated: bool) -> Iterator[str]:
    """Yield the other relative paths that `path` may refer to, longest first.

    Args:
        path: a path or URL as written in the table. A URL is tried with each suffix of its components.
        root_name: the base name of the root directory.
        is_relocated: whether the data may have moved since the table was written. If so, a path outside the
            root is treated like a URL, and a leading `root_name` is dropped.
    """
    path = path.replace("\\", "/")
    is_url = bool(_URL_PREFIX.match(path))
    if is_url:
        path = _LABEL_STUDIO_LOCAL_PREFIX.split(path)[-1]
        path = re.split(r"[?&]", path)[0]
    for variant in dict.fromkeys([unquote(path), path]):
        components = [component for component in variant.split("/") if component not in ("", ".")]
        if not components:
            continue
        if is_url or (is_relocated and _EXTERNAL_PATH_PREFIX.match(variant)):
            yield from ("/".join(components[start:]) for start in range(len(components)))
        elif variant != path:
            yield "/".join(components)
        if is_relocated and components[0] == root_name:
            yield "/".join(components[1:])
        if is_url and (upload_prefix := _LABEL_STUDIO_UPLOAD_PREFIX.match(components[-1])):
            yield components[-1][upload_prefix.end() :]


def _remove_extension(name: str) -> str:
    return name.rpartition(".")[0]
