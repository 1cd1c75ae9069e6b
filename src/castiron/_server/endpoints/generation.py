"""What chat and text completions share: their settings, their choices and their envelope."""

import secrets
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from castiron._server.errors import ApiError
from castiron._server.exchange import event, event_stream
from castiron._server.parameters import List, Parameters
from castiron._server.slots import Ticket
from castiron.llm import Stream, TokenLogprob

Json = dict[str, Any]
Share = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Count = Annotated[int, Field(ge=1, lt=2**31)]
Alternatives = Annotated[int, Field(ge=0, le=20)]
Stop = Annotated[str, Field(min_length=1, max_length=256)]

MOST_CHOICES = 128

_FILTERS = {"top_p", "top_k", "min_p"}
_SETTINGS = _FILTERS | {
    *("temperature", "presence_penalty", "frequency_penalty", "repetition_penalty"),
    *("logit_bias", "stop", "max_tokens"),
}
_LEAST_LOGPROB = -9999.0  # JSON has no infinity


class StreamOptions(Parameters):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class Generating(Parameters):
    model: str | None = None
    max_tokens: Count | None = None
    n: Annotated[int, Field(ge=1, le=MOST_CHOICES)] = 1
    seed: int | None = None
    stop: Stop | Annotated[List[Stop], Field(max_length=16)] | None = None
    stream: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Share | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    logit_bias: dict[str, Any] | None = None
    user: str | None = None  # a label, which changes no answer
    # As other servers name them
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = None
    min_p: Share | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None

    def settings(self, choice: int) -> Json:
        """For `generate`. What the request leaves out is the model's own."""
        settings = self.model_dump(include=_SETTINGS, exclude_none=True)
        biases = (self.logit_bias or {}).values()
        if not all(type(bias) in (int, float) and abs(bias) <= 100 for bias in biases):
            raise ApiError(400, "logit_bias takes numbers from -100 to 100", "logit_bias")
        if self.temperature is None and settings.keys() & _FILTERS:
            settings["do_sample"] = True
        if self.top_k == -1:
            settings["top_k"] = 0
        if self.top_p == 0:
            settings |= {"top_p": None, "top_k": 1}
        if self.seed is not None:
            settings["seed"] = (self.seed + choice) % 2**64
        return settings


class Delta(NamedTuple):
    """More of a choice. The last has its finish reason."""

    fields: Json
    logprobs: list[TokenLogprob]
    finish_reason: str | None = None


class Choice:
    """It gives each token's log-probability with the delta that its text is in."""

    def __init__(self, stream: Stream) -> None:
        self.stream, self._read, self._given = stream, 0, 0

    def pieces(self) -> Iterator[str]:
        for piece in self.stream:
            self._read = len(self.stream.logprobs)
            yield piece

    def delta(self, **fields: Any) -> Delta:
        start, self._given = self._given, self._read
        return Delta(fields, self.stream.logprobs[start : self._given])

    def end(self, reason: str = "stop") -> Delta:
        if self.stream.reason != "stop":  # otherwise the tokens that are left are the stop's
            self._read, reason = len(self.stream.logprobs), "length"
        return self.delta()._replace(finish_reason=reason)

    def deltas(self) -> Iterator[Delta]:
        raise NotImplementedError

    def chunk(self, delta: Delta) -> Json:
        """Its fields in a streamed answer."""
        raise NotImplementedError

    def whole(self, deltas: list[Delta]) -> Json:
        raise NotImplementedError


@dataclass(frozen=True)
class Envelope:
    id_prefix: str
    whole: str
    chunk: str

    async def answer(
        self,
        request: Request,
        name: str,
        given: Generating,
        choices: Sequence[Choice],
        ticket: Ticket,
    ) -> Response:
        for choice in choices:
            request.state.cleanup.enter_context(choice.stream)
        head = {
            "id": f"{self.id_prefix}-{secrets.token_hex(12)}",
            "object": self.chunk if given.stream else self.whole,
            "created": int(time.time()),
            "model": name,
        }

        def usage() -> Json:
            return _usage([each.stream for each in choices], given.n)

        if given.stream:
            events = _events(head, choices, ticket, usage, given.stream_options.include_usage)
            return event_stream(events)
        works = [_whole(index, choice) for index, choice in enumerate(choices)]
        made = sorted([each async for each in ticket.run(works)], key=lambda each: each["index"])
        return JSONResponse(head | {"choices": made, "usage": usage()})


def logprob_of(token: TokenLogprob) -> float:
    return token.logprob if token.logprob > _LEAST_LOGPROB else _LEAST_LOGPROB


async def _events(
    head: Json, choices: Sequence[Choice], ticket: Ticket, usage: Callable[[], Json], counts: bool
) -> AsyncIterator[str]:
    def chunks(index: int, choice: Choice) -> Iterator[str]:
        for delta in choice.deltas():
            made = {"index": index, **choice.chunk(delta), "finish_reason": delta.finish_reason}
            yield event(head | {"choices": [made]} | ({"usage": None} if counts else {}))

    async for each in ticket.run([chunks(*pair) for pair in enumerate(choices)]):
        yield each
    if counts:
        yield event(head | {"choices": [], "usage": usage()})
    yield "data: [DONE]\n\n"


def _whole(index: int, choice: Choice) -> Iterator[Json]:
    deltas = list(choice.deltas())
    yield {"index": index, **choice.whole(deltas), "finish_reason": deltas[-1].finish_reason}


def _usage(streams: Sequence[Stream], per_prompt: int) -> Json:
    firsts = streams[::per_prompt]
    read, made = sum(len(x.prompt_tokens) for x in firsts), sum(len(x.tokens) for x in streams)
    return {
        "prompt_tokens": read,
        "completion_tokens": made,
        "total_tokens": read + made,
        "prompt_tokens_details": {"cached_tokens": sum(x.cached_tokens for x in firsts)},
    }
