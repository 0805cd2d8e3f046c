"""The typed value of a table cell, and its text form."""

import json
import math
from typing import Any

# None represents an empty cell, a null or NaN. Delimited text is untyped, so its other cells are all str.
type Cell = bool | int | float | str | list[Any] | dict[str, Any] | None


def format_cell(cell: Cell) -> str:
    """Return the text that a spreadsheet shows for `cell`. A list or a dict is written as JSON.

    >>> [format_cell(cell) for cell in (7.0, 7.5, "007", None, True, ["cat"])]
    ['7', '7.5', '007', '', 'True', '["cat"]']
    """
    if isinstance(cell, str):
        return cell
    if cell is None or (isinstance(cell, float) and math.isnan(cell)):
        return ""
    if isinstance(cell, float) and cell.is_integer():
        return str(int(cell))
    if isinstance(cell, list | dict):
        return json.dumps(cell, ensure_ascii=False, default=str)
    return str(cell)
