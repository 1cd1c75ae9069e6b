"""Text for people. Names come from files and models, so none reaches a terminal unescaped."""

import sys
import unicodedata
from collections.abc import Collection, Sequence

from castiron._support.notes import escaped


def printable(text: str) -> str:
    """Spells out control characters, as `\\x1b`, and any that standard output cannot encode."""
    encoding = sys.stdout.encoding or "utf-8"
    return escaped(text).encode(encoding, "backslashreplace").decode(encoding)


def harmless(text: str) -> str:
    """Unlike in a name, lines, tabs and the characters that join others must stay."""
    shown = "".join(
        printable(each) if unicodedata.category(each) == "Cc" and each not in "\n\t" else each
        for each in text
    )
    encoding = sys.stdout.encoding or "utf-8"
    return shown.encode(encoding, "backslashreplace").decode(encoding)


def say(line: str = "") -> None:
    print(printable(line))


def say_table(
    rows: Sequence[Sequence[object]], indent: int = 0, right: Collection[int] = ()
) -> None:
    """`right` holds the columns that are aligned to the right."""
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = (
            cell.rjust(width) if column in right else cell.ljust(width)
            for column, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        print((" " * indent + "  ".join(padded)).rstrip())
