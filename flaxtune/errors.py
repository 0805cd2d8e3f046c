"""The exception for invalid user input, which the command line reports without a traceback."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """An error in the user's data, settings or environment. The message names the cause and the fix."""


def format_close_matches(word: str, names: Iterable[str], n: int = 3) -> str:
    """Return the `n` names that are most similar to `word`, quoted for an error message.

    >>> format_close_matches("haed", ["stem", "head"], n=1)
    "'head'"
    """
    unique_names = list(dict.fromkeys(names))
    return ", ".join(map(repr, difflib.get_close_matches(word, unique_names, n, cutoff=0)))
