"""Turns texts into the tokens that sentence-transformers would give the model.

The tokenizer's own truncation reads all of a text first, and keeps every part that it cuts off.
Here it is given only as much of a long text as is needed.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

from castiron._support.distribution import require
from castiron._support.errors import InputError, LoadError
from castiron.llm._embedding.contents import EmbeddingContents
from castiron.llm._text import open_tokenizer

_CHARACTERS_PER_TOKEN = 8  # a first guess, which is seldom too low
_UNSETTLED_TOKENS = 128  # next to a cut in a text, they may not be those of the whole
_LONGEST_WORD = 32768  # characters
_LONGEST_COUNT = 32  # times the limit: of two texts longer than this, either may count as longer

_Items = TypeVar("_Items", str, list[int])


class Tokens(NamedTuple):
    ids: list[int]
    types: list[int]
    unpooled: int = 0  # how many at the start are left out of the pooling


class _Part(NamedTuple):
    """Of a model's input: one of the texts, or else a special token."""

    text: int | None
    token: int
    type: int


class TextTokenizer:
    def __init__(self, contents: EmbeddingContents) -> None:
        require("Reading text", "llm", "tokenizers", error=LoadError)
        self._tokenizer = open_tokenizer(contents.tokenizer)
        self._tokenizer.encode_special_tokens = contents.splits_special_tokens
        self._contents = contents
        self._parts = _parts(self._tokenizer, 2 if contents.is_cross_encoder else 1)
        self._special_count = sum(part.text is None for part in self._parts)
        self._room = contents.max_tokens - self._special_count

    def texts(self, texts: Sequence[str], prompt: str) -> list[Tokens]:
        unpooled = self._unpooled(prompt)
        found = self._ids([prompt + text for text in texts], [self._room + 1] * len(texts))
        return [self._joined([self._cut(ids, self._room)], unpooled) for ids in found]

    def pairs(self, pairs: Sequence[tuple[str, str]], prompt: str) -> list[Tokens]:
        queries = list(dict.fromkeys(query for query, _ in pairs))
        most = [_LONGEST_COUNT * self._room] * len(queries)
        known = dict(zip(queries, self._ids([prompt + x for x in queries], most), strict=True))
        firsts = [known[query] for query, _ in pairs]
        needed = [max(self._room, len(first)) + 1 for first in firsts]
        seconds = self._ids([text for _, text in pairs], needed)
        return [
            self._joined(list(map(self._cut, pair, _shares(self._room, *map(len, pair)))), 0)
            for pair in zip(firsts, seconds, strict=True)
        ]

    def given(self, ids: list[int], prompt: str) -> Tokens:
        """For ids that hold the prompt and the special tokens already."""
        types = self._joined([ids[self._special_count :]], 0).types[: len(ids)]
        return Tokens(ids, types, self._unpooled(prompt))

    def _unpooled(self, prompt: str) -> int:
        if self._contents.pools_prompt or not prompt:
            return 0
        ids = self.texts([prompt], "")[0].ids
        return len(ids) - (bool(ids) and ids[-1] in self._contents.special_tokens)

    def _ids(self, texts: Sequence[str], needed: Sequence[int]) -> list[list[int]]:
        """All of each text's, or at least as many as are needed, from the end that is kept."""
        wanted = [count + _UNSETTLED_TOKENS for count in needed]
        found: list[list[int]] = [[] for _ in texts]
        rest, guess = list(range(len(texts))), _CHARACTERS_PER_TOKEN
        while rest:
            parts = [self._whole_words(texts[i], guess * wanted[i]) for i in rest]
            encodings = self._tokenizer.encode_batch_fast(parts, add_special_tokens=False)
            for i, encoding in zip(rest, encodings, strict=True):
                found[i] = encoding.ids
            cut = (i for i, part in zip(rest, parts, strict=True) if len(part) < len(texts[i]))
            rest = [i for i in cut if len(found[i]) < wanted[i]]
            guess *= 4
        return found

    def _whole_words(self, text: str, count: int) -> str:
        """At least `count` characters. How a word starts in tokens can depend on how it ends."""
        most = self._kept(text, count + _LONGEST_WORD)
        if self._contents.truncates_left:
            return most[max(most.rfind(" ", 0, max(len(most) - count, 0)), 0) :]
        return most[:space] if (space := most.find(" ", count)) >= 0 else most

    def _cut(self, ids: list[int], count: int) -> list[int]:
        if len(ids) > count and not self._contents.truncates:
            raise InputError(
                f"a text has more than the {self._contents.max_tokens} tokens that the program "
                "holds, and the model would read them. Compile it with a context: longer texts "
                "are then cut to that"
            )
        return self._kept(ids, count)

    def _kept(self, items: _Items, count: int) -> _Items:
        start = max(len(items) - count, 0) if self._contents.truncates_left else 0
        return items[start : start + count]

    def _joined(self, texts: Sequence[list[int]], unpooled: int) -> Tokens:
        tokens = Tokens([], [], unpooled)
        for part in self._parts:
            ids = [part.token] if part.text is None else texts[part.text]
            tokens.ids.extend(ids)
            tokens.types.extend([part.type] * len(ids))
        return tokens


def _parts(tokenizer: Any, count: int) -> list[_Part]:
    """Where the tokenizer puts its special tokens around `count` texts."""
    made = tokenizer.encode(*["a"] * count)
    parts = map(_Part, made.sequence_ids, made.ids, made.type_ids)
    runs = itertools.groupby(parts, lambda part: part.text)
    return [part for text, run in runs for part in (run if text is None else [next(run)])]


def _shares(room: int, first: int, second: int) -> tuple[int, int]:
    """How many tokens each of a pair may keep. The longer loses its tokens first."""
    shorter = min(first, second, room // 2)
    return (room - shorter, shorter) if first > second else (shorter, room - shorter)
