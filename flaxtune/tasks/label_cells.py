"""Splits the cells of one multi-label column into their elements."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence

from flaxtune.data.tables.cell_lists import is_list_cell, require_list
from flaxtune.data.tables.cells import Cell, format_cell
from flaxtune.errors import InputError

LABEL_SEPARATOR = re.compile(r"[,;|]")
# doccano's separator. It needs a label on both sides, so "C#" and "#news" are one label, and "C##Go" is two.
HASH_SEPARATOR = re.compile(r"(?<=\S)#(?=[^#\s,;|])")
_DEFAULT_SEPARATOR = re.compile(r"[,;|\t\r\n]")
_UNSUPPORTED_SEPARATOR = re.compile(r"[/+&\u3001\uff0c\uff1b]")  # includes the CJK commas and semicolon
_LABEL_STUDIO_CHOICES = re.compile(r"""\{\s*["']choices""")
_BIT_STRING = re.compile(r"[01]{3,}")


def split_cells(
    cells: Sequence[Cell], locations: Sequence[str], model_labels: Collection[str]
) -> list[list[Cell]]:
    """Return the elements of each cell, with one separator convention for the whole column.

    Args:
        cells: a list, the text of a list, or labels with separators, for each example.
        locations: the source location of each cell, for error messages.
        model_labels: the labels of a trained model, which are never split.

    >>> split_cells(["C#", "C##Go", "Go", None], "1234", ())
    [['C#'], ['C#', 'Go'], ['Go'], []]
    """
    lists = {row: require_list(cell, locations[row]) for row, cell in enumerate(cells) if is_list_cell(cell)}
    texts = {row: format_cell(cell).strip() for row, cell in enumerate(cells) if row not in lists}
    if not texts:
        return list(lists.values())
    distinct_texts = set(texts.values())
    if any(_LABEL_STUDIO_CHOICES.match(format_cell(cells[row])) for row in lists):
        known_labels = distinct_texts  # Label Studio writes a single choice without the dict
    else:
        listed_labels = (label for labels in lists.values() for label in labels if isinstance(label, str))
        known_labels = {*model_labels, *listed_labels}
    split_text = _choose_splitter(distinct_texts, known_labels)

    def parse_text(text: str) -> list[Cell]:
        if text and text in known_labels:
            return [text]
        return [label for part in split_text(text) if (label := part.strip())]

    labels_by_text = {text: parse_text(text) for text in distinct_texts}
    if lists:
        _check_no_null_cells(texts, locations, known_labels, has_empty_list=[] in lists.values())
    elif not model_labels:
        _check_not_concatenated(texts, labels_by_text, locations)
    return [lists[row] if row in lists else labels_by_text[texts[row]] for row in range(len(cells))]


def _choose_splitter(texts: set[str], known_labels: Collection[str]) -> Callable[[str], list[str]]:
    if _is_hash_separated(texts, known_labels):
        return HASH_SEPARATOR.split
    if not any(map(LABEL_SEPARATOR.search, texts)) and _is_space_separated(texts, known_labels):
        return str.split
    return _DEFAULT_SEPARATOR.split


def _is_hash_separated(texts: set[str], known_labels: Collection[str]) -> bool:
    """Return whether the parts recur as labels do, unlike those of "issue#12" and "issue#13"."""
    split_texts = [
        parts for text in texts if text not in known_labels and len(parts := HASH_SEPARATOR.split(text)) > 1
    ]
    counts = Counter(part for parts in split_texts for part in set(parts))
    standalone_labels = {*texts, *known_labels}
    return any(
        any(part in standalone_labels for part in parts) or all(counts[part] > 1 for part in parts)
        for parts in split_texts
    )


def _is_space_separated(texts: set[str], known_labels: Collection[str]) -> bool:
    """Return True for "haze" and "haze road", and False for "leaf rust" and "leaf miner"."""
    if any(" " in label for label in known_labels):
        return False
    words = {word for text in texts if " " in text for word in text.split()}
    is_numeric = bool(words) and all(word.lstrip("-").replace(".", "").isdecimal() for word in words)
    return is_numeric or bool(words & {*texts, *known_labels}) or len(words) < len(texts) - 1


def _check_no_null_cells(
    texts: dict[int, str], locations: Sequence[str], known_labels: set[str], *, has_empty_list: bool
) -> None:
    """Reject a null cell in a column of lists. A blank is null only if the column also has an empty list."""
    null_texts = ({"None", "null", ""} if has_empty_list else {"None", "null"}) - known_labels
    for row, text in texts.items():
        if text in null_texts:
            raise InputError(
                f"{locations[row]}: the label cell is null in a column of lists, so the example may be "
                "unlabeled. Remove the row, or write [] if it has no labels."
            )


def _check_not_concatenated(
    texts: dict[int, str], labels_by_text: dict[str, list[Cell]], locations: Sequence[str]
) -> None:
    """Reject a column in which no cell was split, although some cell evidently holds several labels."""
    if any(len(labels) > 1 for labels in labels_by_text.values()):
        return
    has_equal_lengths = len(set(map(len, labels_by_text))) == 1
    has_bit_strings = has_equal_lengths and all(map(_BIT_STRING.fullmatch, labels_by_text))
    for row, text in texts.items():
        parts = [part.strip() for part in _UNSUPPORTED_SEPARATOR.split(text)]
        joins_labels = len(parts) > 1 and all(part and part in labels_by_text for part in parts)
        joins_words = any(part[0].isalpha() for part in HASH_SEPARATOR.split(text)[1:])
        if has_bit_strings or joins_labels or joins_words:
            raise InputError(
                f"{locations[row]}: {text[:80]!r} may be one label or several. "
                f'Put commas between its parts, or write ["{text[:80]}"] for one label.'
            )
