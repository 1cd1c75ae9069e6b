"""`/v1/completions`: continues texts."""

from collections.abc import Iterator
from typing import Literal

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response

from castiron._server.endpoints.generation import (
    MOST_CHOICES,
    Alternatives,
    Choice,
    Count,
    Delta,
    Envelope,
    Generating,
    Json,
    logprob_of,
)
from castiron._server.errors import ApiError
from castiron._server.models import admit
from castiron._server.parameters import Texts, listed_texts, read_parameters
from castiron._server.writer import Writer
from castiron.llm import Stream, TokenLogprob

_ENVELOPE = Envelope("cmpl", "text_completion", "text_completion")


class Completing(Generating):
    prompt: Texts
    max_tokens: Count = 16
    logprobs: Alternatives | None = None
    echo: bool = False
    best_of: Count | None = None
    suffix: Literal[""] = ""


async def complete(request: Request) -> Response:
    given = await read_parameters(request, Completing)
    if len(listed_texts(given.prompt)) * given.n > MOST_CHOICES:
        raise ApiError(400, f"the prompts times n must be at most {MOST_CHOICES}", "prompt")
    if given.best_of not in (None, given.n):
        raise ApiError(400, "a best_of other than n is not supported", "best_of")
    if given.echo and given.logprobs is not None:
        raise ApiError(400, "a prompt has no logprobs, so they cannot go with echo", "echo")
    name, writer, ticket = admit(request, given.model, Writer)
    choices = await run_in_threadpool(_choices, writer, given)
    return await _ENVELOPE.answer(request, name, given, choices, ticket)


def _choices(writer: Writer, given: Completing) -> list[Choice]:
    choices: list[Choice] = []
    for prompt in listed_texts(given.prompt):
        tokens = writer.encode(prompt, "prompt")
        for number in range(given.n):
            stream = writer.model.generate(
                tokens, logprobs=given.logprobs, **given.settings(number)
            )
            text = prompt if isinstance(prompt, str) else writer.model.decode(prompt)
            choices.append(_Text(stream, text, given))
    return choices


class _Text(Choice):
    def __init__(self, stream: Stream, prompt: str, given: Completing) -> None:
        super().__init__(stream)
        self._echo = prompt if given.echo else ""
        self._has_logprobs, self._offset = given.logprobs is not None, len(prompt)

    def deltas(self) -> Iterator[Delta]:
        if self._echo:
            yield self.delta(text=self._echo)
        for piece in self.pieces():
            yield self.delta(text=piece)
        yield self.end()

    def chunk(self, delta: Delta) -> Json:
        return self.whole([delta])

    def whole(self, deltas: list[Delta]) -> Json:
        text = "".join(delta.fields.get("text", "") for delta in deltas)
        tokens = [token for delta in deltas for token in delta.logprobs]
        return {"text": text, "logprobs": self._logprobs(tokens) if self._has_logprobs else None}

    def _logprobs(self, tokens: list[TokenLogprob]) -> Json:
        offsets = []
        for token in tokens:
            offsets.append(self._offset)
            self._offset += sum(byte & 0xC0 != 0x80 for byte in token.bytes)  # characters begun
        return {
            "tokens": list(map(_name, tokens)),
            "token_logprobs": list(map(logprob_of, tokens)),
            "top_logprobs": [{_name(x): logprob_of(x) for x in (*t.top, t)} for t in tokens],
            "text_offset": offsets,
        }


def _name(token: TokenLogprob) -> str:
    """Parts of characters would all be one key."""
    if token.text.encode() == token.bytes:
        return token.text
    return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token.bytes)
