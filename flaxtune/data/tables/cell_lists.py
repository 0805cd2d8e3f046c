"""Parsing lists in table cells, in the notations of JSON, Python, NumPy, R and Label Studio."""

import ast
import json
import re
from typing import Any

from flaxtune.data.tables.cells import Cell, format_cell
from flaxtune.errors import InputError

_STRING = r"""u?(?:'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+")"""
_SCALAR = rf"{_STRING}|-?[0-9]++(?:\.[0-9]*+)?|True|False|None|nan"
_ELEMENT = re.compile(rf"(?:np\.\w+\(({_SCALAR})\)|(?:np\.(?=True_|False_))?({_SCALAR})_?)(?:\s*,\s*|\s+|$)")
_CONSTRUCTOR = re.compile(r"(?:array|tensor|list|frozenset)\((.*?)(?:,\s*dtype=[^()]*)?\)", re.DOTALL)
_BRACKETS = re.compile(r"\[(.*)\]|\{(.*)\}|c?\((.*)\)", re.DOTALL)
# A parenthesis may also start a label, as in "(none)".
_LIST_START = re.compile(
    r"""[\[{]|(?:array|tensor|list|frozenset)\([\[{]|c?\((?:u?["']|np\.|\)|(?:-?[0-9.]+|True|False),)"""
)
_EMPTY_LISTS = {"set()", "frozenset()", "character(0)"}
_CONSTANTS = {"True": True, "False": False, "None": None, "nan": None}


def is_list_cell(cell: Cell) -> bool:
    """Return whether `cell` is a list, a dict, or text that starts like a serialized one."""
    if isinstance(cell, str):
        return cell in _EMPTY_LISTS or bool(_LIST_START.match(cell))
    return isinstance(cell, list | dict)


def parse_list(cell: Cell) -> list[Cell] | None:
    """Return the scalar elements of a list cell, or None if it is not a flat list.

    >>> [parse_list(cell) for cell in ("['a' 'b']", "[0 1.]", "(np.str_('a'),)", '{"choices": ["a"]}', "[a")]
    [['a', 'b'], [0.0, 1.0], ['a'], ['a'], None]
    """
    try:
        value = _parse_text(cell) if isinstance(cell, str) else cell
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return None
    if isinstance(value, dict):  # Label Studio
        value = value.get("choices")
    if not isinstance(value, list) or {list, tuple, dict} & set(map(type, value)):
        return None
    return value


def require_list(cell: Cell, location: str) -> list[Cell]:
    """Return the elements of a list cell, or raise an InputError that names its `location`."""
    elements = parse_list(cell)
    if elements is None:
        raise InputError(
            f"{location}: {format_cell(cell)[:80]} is not a list of labels. "
            'Write the labels as a, b or as ["a", "b"].'
        )
    return elements


def _parse_text(text: str) -> Any:
    """Parse a serialized list or dict, trying JSON before the other notations."""
    if text in _EMPTY_LISTS:
        return []
    if re.match(rf"\{{\s*{_STRING}\s*:", text):
        return json.loads(text) if text[1:].lstrip().startswith('"') else ast.literal_eval(text)
    if constructor := _CONSTRUCTOR.fullmatch(text):
        text = constructor[1]
    try:
        value = json.loads(text)
    except ValueError:
        return _parse_repr(text)
    return [] if value == {} else value


def _parse_repr(text: str) -> list[Cell]:
    """Parse the Python, NumPy or R representation of a flat list.

    Elements are parsed individually, because `ast.literal_eval` would concatenate NumPy's ['a' 'b'].
    """
    brackets = _BRACKETS.fullmatch(text)
    if not brackets:
        raise ValueError(text)
    body = brackets[brackets.lastindex or 1].strip()
    elements: list[Cell] = []
    offset = 0
    while offset < len(body):
        match = _ELEMENT.match(body, offset)
        if not match:
            raise ValueError(text)
        elements.append(_parse_scalar(match[1] or match[2]))
        offset = match.end()
    return elements


def _parse_scalar(token: str) -> Cell:
    if token in _CONSTANTS:
        return _CONSTANTS[token]
    return str(ast.literal_eval(token)) if token[-1] in "'\"" else float(token)
