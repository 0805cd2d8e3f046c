"""Patterns that select parameters: globs over paths, and `stacked` for scanned layers."""

import dataclasses
import functools
import re
from collections.abc import Callable
from typing import Any

from flaxtune.core.checks import check_count
from flaxtune.core.paths import Keys
from flaxtune.errors import InputError

LeafPattern = str | type | Callable[[Keys, Any], bool]

_GLOB_TOKEN_PATTERN = re.compile(r"(?<![^/])\*\*/|\*\*|\[!?[^\]!][^\]]*\]|.", re.DOTALL)
_WILDCARD_REGEXES = {"**/": "(?:.*?/)??", "**": ".*?", "*": "[^/]*", "?": "[^/]"}


@dataclasses.dataclass(frozen=True)
class Stacked:
    """A pattern whose leaves have a layer axis, created by `stacked`."""

    pattern: LeafPattern
    axis: int = 0
    reverse: bool = False  # whether the last slice runs first


Pattern = LeafPattern | Stacked


def stacked(pattern: LeafPattern, axis: int = 0) -> Stacked:
    """Return a pattern for the stacked parameters of scanned layers, with one group for each layer.

    Args:
        pattern: selects the stacked parameters. Every leaf that it matches must have the layer axis.
        axis: the index of the layer axis. It must not be negative.

    Returns:
        A pattern for `by_depth` or `by_path`. It appends "/0", "/1" and so on to the group name.

    >>> import numpy as np, flaxtune as ft
    >>> params = {"blocks": {"kernel": np.ones((2, 4, 4)), "bias": np.ones((2, 4))}, "head": np.ones(4)}
    >>> ft.by_depth([stacked("blocks"), "head"]).groups(params)
    ('blocks/0', 'blocks/1', 'head')
    """
    return Stacked(pattern, check_count("axis", axis, minimum=0))


@functools.lru_cache(maxsize=4096)
def compile_glob(glob: str) -> re.Pattern[str]:
    """Compile `glob` to a regular expression that matches the shortest matching prefix of a path.

    `*`, `?` and `[...]` match within one key, and `**` matches across keys. A match ends at a key boundary.

    >>> compile_glob("layer[12]").match("layer1/conv/kernel").group()
    'layer1'
    >>> compile_glob("layer[12]").match("layer10/conv/kernel") is None
    True
    """
    try:
        return re.compile("".join(map(_translate_token, _GLOB_TOKEN_PATTERN.findall(glob))) + r"(?=/|\Z)")
    except re.error as error:
        raise InputError(f"The pattern {glob!r} is not a valid glob: {error.msg}.") from None


def escape_glob(path: str) -> str:
    """Return a glob that matches `path` literally.

    >>> compile_glob(escape_glob("layers[0]")).match("layers[0]/kernel").group()
    'layers[0]'
    """
    return re.sub(r"[*?[]", r"[\g<0>]", path)


def _translate_token(token: str) -> str:
    if token in _WILDCARD_REGEXES:
        return _WILDCARD_REGEXES[token]
    if len(token) == 1:
        return re.escape(token)
    characters = re.escape(token[1:-1].removeprefix("!")).replace(r"\-", "-")
    negation = "^" if token[1] == "!" else ""
    return f"(?!/)[{negation}{characters}]"
