"""Formatting tables as plain text."""

import shutil
from collections.abc import Sequence

from flaxtune.system.escaping import escape_control_characters


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """Return `rows` with the first column aligned left and the others aligned right.

    Columns that exceed the terminal's width, or 80 characters without one, wrap into a further block.

    >>> print(format_table([["class", "train"], ["cat", "7"]]))
    class  train
    cat        7
    """
    rows = [[escape_control_characters(cell) for cell in row] for row in rows]
    first_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    max_width = shutil.get_terminal_size().columns
    row_headers = [row[0].ljust(first_width) for row in rows]
    blocks = [row_headers]
    for index, width in enumerate(widths, 1):
        if index > 1 and len(blocks[-1][0]) + 2 + width > max_width:
            blocks.append(row_headers)
        blocks[-1] = [f"{line}  {row[index]:>{width}}" for line, row in zip(blocks[-1], rows, strict=True)]
    return "\n\n".join("\n".join(map(str.rstrip, block)) for block in blocks)
