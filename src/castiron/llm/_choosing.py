"""Chooses one stream's tokens, and tells where its text ends."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from castiron.llm._logprobs import Logprobs, TokenLogprob
from castiron.llm._processors import Processors
from castiron.llm._sampling import Sampler
from castiron.llm._schema import Matcher

Reason = Literal["stop", "max_tokens", "max_time", "context", "closed"]


class Choice(NamedTuple):
    token: int
    is_shown: bool  # a stop token is not
    reason: Reason | None  # why it is the last, if it is
    logprob: TokenLogprob | None


@dataclass(frozen=True)
class Chooser:
    process: Processors
    sample: Sampler
    ends: Collection[int]
    context: int
    matcher: Matcher | None
    logprobs: Logprobs | None

    def __call__(self, text: list[int], logits: np.ndarray) -> Choice:
        """It may change `logits`."""
        scores = self.process.in_place(text, logits.copy() if self.logprobs else logits)
        if self.matcher:
            self.matcher.restrict(scores, self.ends)
        return self.take(text, logits, self.sample(scores))

    def take(self, text: list[int], logits: np.ndarray, token: int) -> Choice:
        is_shown = token not in self.ends
        reason: Reason | None = None
        if not is_shown or (self.matcher and self.matcher.is_completed_by(token)):
            reason = "stop"
        elif len(text) + 1 == self.process.max_length:
            reason = "max_tokens"
        elif len(text) >= self.context:
            reason = "context"
        logprob = self.logprobs(logits, token) if self.logprobs else None
        return Choice(token, is_shown, reason, logprob)
