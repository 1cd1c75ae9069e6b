"""The pieces of a Markdown report, laid out to read well in a terminal too."""

import re
import textwrap
from collections.abc import Iterable

_WIDEST_PADDED = 48


def table(header: Iterable[object], rows: Iterable[Iterable[object]]) -> str:
    """Return a table in which columns of figures go to the right, and the others to the left."""
    lines = [[str(cell).replace("|", "\\|") for cell in row] for row in (header, *rows)]
    columns = []
    for title, *cells in zip(*lines, strict=True):
        width = max(3, len(title), *(len(cell) for cell in cells if len(cell) <= _WIDEST_PADDED))
        is_figures = columns and any(re.match(r"[-+*]*\d", cell) for cell in cells)
        pad, rule = (str.rjust, "-" * (width - 1) + ":") if is_figures else (str.ljust, "-" * width)
        columns.append([pad(cell, width) for cell in (title, rule, *cells)])
    return "\n".join(f"| {' | '.join(row)} |" for row in zip(*columns, strict=True))


def number(value: float | None, spec: str, unit: float = 1, suffix: str = "") -> str:
    return "-" if value is None else f"{value / unit:{spec}}{suffix}"


def paragraph(text: object) -> str:
    return textwrap.fill(str(text), 100, break_on_hyphens=False)


def listing(heading: str, items: Iterable[str]) -> list[str]:
    """Return a heading and its list, or nothing if the list is empty."""
    lines = [f"- {item}" for item in dict.fromkeys(items)]
    return [heading, "\n".join(lines)] if lines else []
