"""The text that `generate` returns, as its reader sees it."""

import math
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Self

from castiron.llm._choosing import Reason
from castiron.llm._logprobs import TokenLogprob
from castiron.llm._scheduler import Job, Scheduler
from castiron.llm._settings import Settings, listed
from castiron.llm._text import completes, pieces_of, tidied, until

if TYPE_CHECKING:
    from tokenizers import Tokenizer


@dataclass
class Answer:
    """It is apart from its Stream, so that a dropped one is in no cycle and closes at once."""

    scheduler: Scheduler
    job: Job
    tokenizer: "Tokenizer"
    settings: Settings
    stops: Sequence[str]
    skip_special_tokens: bool
    tidies_spaces: bool
    tokens: list[int] = field(default_factory=list)
    logprobs: list[TokenLogprob] = field(default_factory=list)
    ending: Reason = "stop"  # which is the reason, too, if one of `stops` cuts it short

    def pieces(self) -> Iterator[str]:
        start = list(self.job.text)
        pieces = pieces_of(self.tokenizer, start, self._shown(start), self.skip_special_tokens)
        yield from until(tidied(pieces) if self.tidies_spaces else pieces, self.stops)

    def _shown(self, start: list[int]) -> Iterator[int]:
        text, stop_strings = list(start), listed(self.settings.get("stop_strings"))
        deadline = time.monotonic() + self.settings.get("max_time", math.inf)
        while choice := self.scheduler.take(self.job):
            text.append(choice.token)
            self.tokens.append(choice.token)
            if choice.logprob:
                self.logprobs.append(choice.logprob)
            if choice.is_shown:
                yield choice.token
            if completes(self.tokenizer, text, stop_strings):
                return
            if choice.reason or time.monotonic() > deadline:
                self.ending = choice.reason or "max_time"
                return


class Stream(Iterator[str]):
    """Pieces of text, made as they are asked for. Any thread may read it, or close it.

    When it has ended, `reason` says why: it came to a `stop`, to `max_tokens` or `max_time`, or to
    the end of the `context`, or it was `closed`. After an error, it ends with no reason.
    """

    __module__ = "castiron.llm"

    def __init__(self, answer: Answer) -> None:
        self._answer, self._job, self._pieces = answer, answer.job, answer.pieces()
        self._reading = threading.Lock()
        self.prompt_tokens = list(answer.job.prompt)
        self.tokens = answer.tokens  # those read so far, the one that stopped it included
        self.logprobs = answer.logprobs  # one for each of those, if they were asked for
        self.reason: Reason | None = None

    @property
    def cached_tokens(self) -> int:
        """How many of the prompt's tokens a cache held. It is known from the first piece."""
        return self._job.cached_tokens

    def __next__(self) -> str:
        with self._reading:
            try:
                piece = None if self._job.is_closed else next(self._pieces, None)
            except BaseException:
                self._job.is_closed = True
                raise
            if piece is None or self._job.is_closed:
                self._end(self._answer.ending)
                raise StopIteration
            return piece

    def close(self) -> None:
        """Ends it, and frees its cache for another. It does not wait for the model."""
        self._end("closed")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        self.close()

    def _end(self, reason: Reason) -> None:
        if not self._job.is_closed:
            self.reason = reason
            self._job.is_closed = True
