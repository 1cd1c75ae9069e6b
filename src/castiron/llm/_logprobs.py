"""The log-probabilities that the model gives, before any penalty, temperature or schema."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from castiron._support.errors import InputError
from castiron.llm._text import bytes_of

if TYPE_CHECKING:
    from tokenizers import Tokenizer


class TokenLogprob(NamedTuple):
    """`bytes` are exact where a token is only part of a character, and its `text` cannot be."""

    token: int
    text: str
    bytes: bytes
    logprob: float
    top: "tuple[TokenLogprob, ...]" = ()  # the likeliest tokens in its place, best first


TokenLogprob.__module__ = "castiron.llm"


class Logprobs:
    def __init__(self, tokenizer: "Tokenizer", count: int) -> None:
        if isinstance(count, bool) or not (isinstance(count, int | np.integer) and count >= 0):
            raise InputError(
                f"logprobs must be None, or how many alternatives to give, from 0 up; got {count!r}"
            )
        self._tokenizer, self._count = tokenizer, int(count)

    @np.errstate(invalid="ignore")  # with remove_invalid_values, logits may not be finite
    def __call__(self, logits: np.ndarray, chosen: int) -> TokenLogprob:
        shifted = logits - logits.max()
        total = float(np.log(np.exp(shifted).sum()))

        def entry(token: int, *top: TokenLogprob) -> TokenLogprob:
            raw = bytes_of(self._tokenizer, token)
            logprob = float(shifted[token]) - total
            return TokenLogprob(token, raw.decode(errors="replace"), raw, logprob, top)

        count = min(self._count, len(logits))
        best = np.argpartition(logits, -count)[-count:].tolist() if count else []
        return entry(chosen, *map(entry, sorted(best, key=lambda x: (-logits[x], x))))
