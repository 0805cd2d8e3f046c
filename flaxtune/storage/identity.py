"""Comparing a run's recorded identity, its settings and digests, with a requested one."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from flaxtune.errors import InputError

DATA_KEY = "images, labels and splits"
_MAX_LISTED_DIFFERENCES = 8


class RunMismatchError(InputError):
    """The directory holds a run with other settings, data or weights."""


def check_same_identity(directory: Path, recorded: Mapping[str, Any], requested: Mapping[str, Any]) -> None:
    """Raise RunMismatchError if a key that both identities have differs.

    A key that only one has is skipped: a code fingerprint's key names the library versions that traced it.
    """
    requested = json.loads(json.dumps(requested))
    differences = [
        line
        for key in recorded
        if key in requested
        for line in _list_differences(key, recorded[key], requested[key])
    ]
    if differences:
        lines = [
            f"{directory} holds a run that differs from this one:",
            *differences[:_MAX_LISTED_DIFFERENCES],
            "Repeat the first command to resume it, or give another --out. Nothing was changed.",
        ]
        raise RunMismatchError("\n".join(lines))


def _list_differences(key: str, recorded: Any, requested: Any) -> list[str]:
    """Return a line for each innermost value that differs."""
    old = dict(enumerate(recorded)) if isinstance(recorded, list) else recorded
    new = dict(enumerate(requested)) if isinstance(requested, list) else requested
    if isinstance(old, dict) and isinstance(new, dict) and old.keys() == new.keys():
        return [line for name in old for line in _list_differences(f"{key}.{name}", old[name], new[name])]
    return [] if recorded == requested else [f"  {key}: was {recorded!s:.150}, now {requested!s:.150}"]
