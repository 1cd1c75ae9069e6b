"""What the user should know about a job that has succeeded."""

import contextlib
import logging
import sys
from collections.abc import Iterable, Iterator
from contextvars import ContextVar

_held: ContextVar[list[str] | None] = ContextVar("held_summaries", default=None)


def escaped(text: str) -> str:
    """Spells out control characters, as `\\x1b`, which a model's names could send to a terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def tell(notes: Iterable[str]) -> None:
    for note in dict.fromkeys(notes):
        logging.getLogger("castiron").warning("%s", "\n".join(map(escaped, note.split("\n"))))


def tell_summary(line: str) -> None:
    """It is logged as information. Unless logging is set up, only a person is shown it."""
    logger = logging.getLogger("castiron")
    if (held := _held.get()) is not None:
        held.append(line)
    elif logger.isEnabledFor(logging.INFO):
        logger.info("%s", escaped(line))
    elif logger.level == logging.NOTSET and logger.isEnabledFor(logging.WARNING) and _is_watched():
        print(f"castiron: {escaped(line)}", file=sys.stderr)


@contextlib.contextmanager
def holding_summaries() -> Iterator[list[str]]:
    """For a caller whose own work goes on after a compile."""
    token = _held.set(held := list[str]())
    try:
        yield held
    finally:
        _held.reset(token)


def _is_watched() -> bool:
    """In a terminal or a notebook."""
    return "ipykernel" in sys.modules or getattr(sys.stderr, "isatty", bool)()
