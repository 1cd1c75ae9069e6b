"""The text that a template puts around values. A model may space it differently, and choose ids."""

import re

CALL_ID = "call{:05}"  # some templates insist on nine letters and digits

_TAG = r"<[^<>\s]+>|\[[A-Z_/ ]+\]"
_PIECE = re.compile(rf"{_TAG}|\w+|\S")
_ID = re.compile(r"\b(?:call)?\d+\b")


def pattern(markup: str) -> str:
    """A regular expression. It takes no space at either end."""
    pieces = _PIECE.findall(markup)
    return r"\s*".join(r"[\w-]+" if _ID.fullmatch(x) else re.escape(x) for x in pieces)


def end_of(markup: str, text: str, at: int) -> int | None:
    """Where it ends, if it is next in the text."""
    found = re.compile(rf"\s*{pattern(markup)}").match(text, at)
    return found.end() if found else None


def end_of_some(markup: str, text: str, at: int) -> int:
    """Where as much of it as is there ends."""
    for piece in _PIECE.findall(markup):
        at = end_of(piece, text, at) or at
    return at


def may_begin(markup: str, text: str) -> bool:
    """Whether the text is a start of it."""
    return "".join(markup.split()).startswith("".join(text.split()))


def first_tag(markup: str) -> str:
    found = re.match(rf"\s*({_TAG})", markup)
    return found[1] if found else ""


def last_tag(markup: str) -> str:
    found = re.search(rf"(?:{_TAG})\s*$", markup)
    return found[0] if found else ""


def trigger(markup: str) -> str:
    """Enough of its start to know it by."""
    return first_tag(markup) or _ID.split(markup)[0].strip()


def without_start_of(other: str, markup: str) -> str:
    if markup.startswith(other):
        return markup.removeprefix(other)
    pieces = list(_PIECE.finditer(markup))
    count = _shared([x[0] for x in pieces], _PIECE.findall(other))
    return markup[pieces[count - 1].end() :] if count else markup


def without_end_of(other: str, markup: str) -> str:
    pieces = list(_PIECE.finditer(markup))
    count = _shared([x[0] for x in pieces[::-1]], _PIECE.findall(other)[::-1])
    return markup[: pieces[-count].start()].rstrip() if count else markup


def _shared(first: list[str], second: list[str]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((i for i, (a, b) in pairs if a != b), min(len(first), len(second)))
