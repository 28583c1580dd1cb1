"""Formats plain tables and figures for a terminal. Whatever a cell holds, it stays on one line."""

import unicodedata
from collections.abc import Iterable, Sequence

from actorlite._core.text import printable


def table(title: str, head: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Format a table without its empty columns. A heading that starts with ">" is set right."""
    body = [["" if cell is None else printable(str(cell)) for cell in row] for row in rows]
    lines = [[name.lstrip(">").upper() for name in head], *body]
    columns = []
    for name, cells in zip(head, zip(*lines, strict=True), strict=True):
        if any(cells[1:]):
            widest = max(map(_width, cells))
            pairs = ((" " * (widest - _width(cell)), cell) for cell in cells)
            columns.append([gap + cell if name[:1] == ">" else cell + gap for gap, cell in pairs])
    text = "".join(f"  {'  '.join(line)}".rstrip() + "\n" for line in zip(*columns, strict=True))
    return f"{title}\n{text}" if body else ""


def clip(line: str, columns: int) -> str:
    if _width(line) <= columns:
        return line
    line = line[:columns]
    while line and _width(line) >= columns:
        line = line[:-1]
    return line + ">"


def size(nbytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if nbytes < 1024:
            return f"{nbytes:.{0 if unit == 'B' or nbytes >= 100 else 1}f} {unit}"
        nbytes /= 1024
    return f"{nbytes:,.1f} TiB"


def age(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def _width(text: str) -> int:
    wide = sum(unicodedata.east_asian_width(c) in "WF" for c in text)
    return len(text) + wide - sum(bool(unicodedata.combining(c)) for c in text)
