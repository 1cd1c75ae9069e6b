"""What the user should know about a job that has succeeded."""

import logging
from collections.abc import Iterable


def escaped(text: str) -> str:
    """Spells out control characters, as `\\x1b`, which a model's names could send to a terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def tell(notes: Iterable[str]) -> None:
    for note in dict.fromkeys(notes):
        logging.getLogger("castiron").warning("%s", "\n".join(map(escaped, note.split("\n"))))
