"""Turns tokens into text as they come."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from castiron._support.errors import InputError

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"


def pieces_of(
    tokenizer: "Tokenizer", prompt: Sequence[int], tokens: Iterable[int]
) -> Iterator[str]:
    """A token's text depends on what comes before it, and may be only part of a character."""
    before, pending = list(prompt), list[int]()

    def added() -> str:
        old, new = tokenizer.decode(before), tokenizer.decode(before + pending)
        return str(new[len(old) :])

    for token in tokens:
        pending.append(token)
        if (text := added()) and not text.endswith(_UNFINISHED):
            before, pending = pending, []
            yield text
    if pending and (text := added()):
        yield text


def completes(tokenizer: "Tokenizer", tokens: Sequence[int], texts: Sequence[str]) -> bool:
    """Whether one of `texts` ends within the last token."""
    if not texts:
        return False
    recent = tokens[-max(len(text.encode()) for text in texts) - 1 :]
    old, new = (tokenizer.decode(x, skip_special_tokens=False) for x in (recent[:-1], recent))
    shared = len(old.rstrip(_UNFINISHED))
    return any(text in new[max(shared + 1 - len(text), 0) :] for text in texts)


def check_encoding(text: str, what: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{what} is not valid UTF-8 at character {error.start}") from None


def until(pieces: Iterable[str], stops: Sequence[str]) -> Iterator[str]:
    """The text before the first of `stops`. What may be the start of one is held back."""
    held = ""
    for piece in pieces:
        held += piece
        if found := [held.index(stop) for stop in stops if stop in held]:
            held = held[: min(found)]
            break
        starts = (at for at in range(len(held)) if any(s.startswith(held[at:]) for s in stops))
        if safe := next(starts, len(held)):
            yield held[:safe]
            held = held[safe:]
    if held:
        yield held
