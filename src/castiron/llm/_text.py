"""Turns tokens into text as they come."""

import functools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from castiron._support.errors import InputError, LoadError

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"
_SPACED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")  # in this order
# A byte-level tokenizer spells a byte as itself if that is printable, and the rest from U+0100 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTES = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + place): byte for place, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}


def open_tokenizer(saved: str) -> "Tokenizer":
    """One that neither cuts nor pads a text."""
    from tokenizers import Tokenizer

    try:
        tokenizer: Tokenizer = Tokenizer.from_str(saved)
    except Exception as error:  # the library has no narrower type
        raise LoadError(f"cannot read the tokenizer; upgrade `tokenizers`: {error}") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def pieces_of(
    tokenizer: "Tokenizer", prompt: Sequence[int], tokens: Iterable[int], skip_special: bool = True
) -> Iterator[str]:
    """A token's text depends on what comes before it, and may be only part of a character."""
    before, pending = list(prompt), list[int]()

    def added() -> str:
        old, new = (tokenizer.decode(x, skip_special) for x in (before, before + pending))
        return str(new[len(old) :])

    for token in tokens:
        pending.append(token)
        if (text := added()) and not text.endswith(_UNFINISHED):
            before, pending = pending, []
            yield text
    if pending and (text := added()):
        yield text


def bytes_of(tokenizer: "Tokenizer", token: int) -> bytes:
    """In the middle of a text: some tokenizers drop a space from the first token."""
    once, twice = (tokenizer.decode([token] * n, skip_special_tokens=False) for n in (1, 2))
    if _UNFINISHED in once:
        name = tokenizer.id_to_token(token) or ""
        if byte := re.fullmatch("<0x([0-9A-F]{2})>", name):
            return bytes.fromhex(byte[1])
        if {*name} <= _BYTES.keys():
            return bytes(_BYTES[each] for each in name)
    return str(twice[len(once) :]).encode()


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
        if safe := _settled(held, stops):
            yield held[:safe]
            held = held[safe:]
    if held:
        yield held


def tidied(pieces: Iterable[str]) -> Iterator[str]:
    """Without spaces before punctuation, as transformers' `clean_up_tokenization_spaces` has it."""
    return functools.reduce(_closed_up, _SPACED, iter(pieces))


def _closed_up(pieces: Iterable[str], spaced: str) -> Iterator[str]:
    held = ""
    for piece in pieces:
        *before, rest = (held + piece).split(spaced)
        safe = _settled(rest, [spaced])
        held = rest[safe:]
        if text := spaced.strip().join([*before, rest[:safe]]):
            yield text
    if held:
        yield held


def _settled(text: str, sought: Sequence[str]) -> int:
    """How much of it comes before anything that may be the start of one of `sought`."""
    starts = (at for at in range(len(text)) if any(x.startswith(text[at:]) for x in sought))
    return next(starts, len(text))
