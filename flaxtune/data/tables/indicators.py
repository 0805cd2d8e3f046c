"""Parsing binary indicators: the cells of a column that marks which examples have one particular label."""

from enum import IntEnum

from flaxtune.data.tables.cells import Cell, format_cell
from flaxtune.data.tables.split_columns import FALSE_WORDS, TRUE_WORDS

_UNKNOWN_WORDS = ("?", "u", "uncertain", "unsure", "unknown", "maybe", "na", "n/a", "<na>", "nan", "null")


class Indicator(IntEnum):
    """The value of one cell. The meaning of MINUS_ONE and BLANK depends on the other cells of its column."""

    NEGATIVE = 0
    POSITIVE = 1
    MINUS_ONE = 2
    UNKNOWN = 3
    BLANK = 4
    INVALID = 5


_INDICATORS = (
    dict.fromkeys(FALSE_WORDS, Indicator.NEGATIVE)
    | dict.fromkeys((*TRUE_WORDS, "+1"), Indicator.POSITIVE)
    | dict.fromkeys(("-1", "-1.0"), Indicator.MINUS_ONE)
    | dict.fromkeys((*_UNKNOWN_WORDS, "-100", "-100.0"), Indicator.UNKNOWN)  # -100 is PyTorch's ignore_index
    | {"": Indicator.BLANK}
)
BINARY_INDICATORS = frozenset({Indicator.NEGATIVE, Indicator.POSITIVE})


def parse_indicator(cell: Cell) -> Indicator:
    """Return the indicator value that `cell` represents.

    >>> [parse_indicator(cell).name for cell in ("Yes", 0.0, "u", None, 2)]
    ['POSITIVE', 'NEGATIVE', 'UNKNOWN', 'BLANK', 'INVALID']
    """
    return _INDICATORS.get(format_cell(cell).strip().lower(), Indicator.INVALID)
