"""Escaping the characters that a terminal would interpret, or that XML forbids."""

import re

# Control characters, line separators, bidirectional overrides, surrogates and noncharacters.
_UNSAFE_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def escape_control_characters(text: str) -> str:
    r"""Return `text` with each unsafe character replaced by its backslash escape.

    >>> print(escape_control_characters("grün\x1b[31m\n"))
    grün\x1b[31m\n
    """
    return _UNSAFE_CHARACTER.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def escape_message(text: str) -> str:
    """Escape `text` as `escape_control_characters` does, but keep its line breaks."""
    return "\n".join(map(escape_control_characters, text.split("\n")))
