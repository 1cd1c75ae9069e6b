"""Text generation, with a language model from `castiron.compile`. It imports no torch."""

import functools
import math
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from castiron._format.reader import read_attachments
from castiron._runtime.program import Program
from castiron._runtime.program import load as load_program
from castiron._support.distribution import require
from castiron._support.errors import InputError, LoadError
from castiron.llm._cache import CachedModel
from castiron.llm._contents import Contents
from castiron.llm._processors import Processors
from castiron.llm._sampling import Sampler
from castiron.llm._settings import listed, resolve
from castiron.llm._text import check_encoding, completes, pieces_of, until

if TYPE_CHECKING:
    from castiron.llm._chat import ChatTemplate

__all__ = ["LanguageModel", "Stream", "load"]

Messages = Sequence[Mapping[str, Any]]


class Stream(Iterator[str]):
    """Pieces of text, each made when it is asked for.

    `tokens` are those made so far, the one that stopped it included. When it has ended, `reason`
    says why: it came to a `stop`, to `max_tokens` or `max_time`, or to the end of the `context`.
    After an error, it makes no more and has no reason.
    """

    tokens: list[int]
    reason: Literal["stop", "max_tokens", "max_time", "context"] | None
    _pieces: Iterator[str]

    def __init__(self) -> None:
        self.tokens, self.reason = [], None

    def __next__(self) -> str:
        return next(self._pieces)


class LanguageModel:
    """It shares `program`'s code and weights, and has a cache of its own for `context` tokens."""

    def __init__(self, program: Program) -> None:
        contents = Contents.read(read_attachments(program._loaded.file))
        if contents is None:
            raise LoadError(
                "this is not a language model: it holds no tokenizer. Make one with "
                "`castiron compile hf:OWNER/NAME`, or from a model's folder"
            )
        require("Generating", "llm", "tokenizers", "jinja2", error=LoadError)
        from tokenizers import Tokenizer

        try:
            self._tokenizer = Tokenizer.from_str(contents.tokenizer)
        except Exception as error:  # the library has no narrower type
            raise LoadError(f"cannot read the tokenizer; upgrade `tokenizers`: {error}") from None
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._contents = contents
        self._model = CachedModel(program.clone())

    @property
    def context(self) -> int:
        return self._contents.context

    @property
    def has_chat_template(self) -> bool:
        return self._contents.chat_template is not None

    def generate(
        self,
        prompt: str | Messages,
        *,
        max_tokens: int | None = None,
        seed: int | None = None,
        stop: str | Sequence[str] = (),
        **settings: Any,
    ) -> Stream:
        """Continues a text, or answers messages such as `{"role": "user", "content": "Hi"}`.

        It follows the model's generation_config.json, which `settings` of the same names override:
        `temperature`, `top_k`, `top_p`, `repetition_penalty` and so on. A `temperature` of 0 takes
        the likeliest token, and any other samples. It ends at the model's own stop tokens, and
        before any text or token in `stop`. What the prompt shares with the start of the last prompt
        and its answer is not read again.
        """
        if max_tokens is not None:
            if not (isinstance(max_tokens, int | np.integer) and max_tokens > 0):
                raise InputError(
                    f"max_tokens must be None or an integer from 1 up, got {max_tokens!r}"
                )
            settings["max_new_tokens"] = max_tokens
        own = self._contents.settings | {"eos_token_id": self._contents.stop_tokens}
        chosen, stops = resolve(own, settings), _checked_stops(stop)
        given, sample = self._encode(prompt), Sampler(chosen, seed)
        process = Processors(chosen, len(given), self._model.vocabulary)
        special = self._tokenizer.get_added_tokens_decoder().items()
        # Special tokens have no text in which to find them.
        ends = {i for i, token in special if token.content in stops}
        stream = Stream()

        def tokens() -> Iterator[int]:
            so_far, deadline = list(given), time.monotonic() + chosen.get("max_time", math.inf)
            while len(so_far) != process.max_length:
                if len(so_far) > self.context:
                    stream.reason = "context"
                    return
                so_far.append(token := sample(process(so_far, self._model.logits_after(so_far))))
                stream.tokens.append(token)
                if token in ends or token in listed(chosen.get("eos_token_id")):
                    return
                yield token
                if completes(self._tokenizer, so_far, listed(chosen.get("stop_strings"))):
                    return
                if time.monotonic() > deadline:
                    stream.reason = "max_time"
                    return
            stream.reason = "max_tokens"

        def pieces() -> Iterator[str]:
            yield from until(pieces_of(self._tokenizer, given, tokens()), stops)
            stream.reason = stream.reason or "stop"

        stream._pieces = pieces()
        return stream

    def _encode(self, prompt: str | Messages) -> list[int]:
        is_plain = isinstance(prompt, str)
        text = prompt if isinstance(prompt, str) else self._template.render(_checked(prompt))
        check_encoding(text, "the prompt")
        # A template writes the special tokens itself.
        tokens: list[int] = self._tokenizer.encode(text, add_special_tokens=is_plain).ids
        if not tokens:
            raise InputError("the prompt is empty, and the model needs a token to start from")
        if len(tokens) > self.context:
            raise InputError(
                f"the prompt has {len(tokens)} tokens, and the context holds {self.context}. "
                "Shorten it, or compile the model with a longer context"
            )
        return tokens

    @functools.cached_property
    def _template(self) -> "ChatTemplate":
        from castiron.llm._chat import ChatTemplate

        if self._contents.chat_template is None:
            raise InputError("the model has no chat template: give it plain text to continue")
        return ChatTemplate(self._contents.chat_template, self._contents.special_tokens)


def load(path: str | os.PathLike[str], threads: int | None = None) -> LanguageModel:
    """As `castiron.load`, for a language model."""
    program = load_program(path, threads)
    try:
        return LanguageModel(program)
    except LoadError as error:
        raise LoadError(f"{os.fsdecode(path)}: {error}") from None


def _checked(messages: object) -> Messages:
    if isinstance(messages, bytes) or not (isinstance(messages, Sequence) and messages):
        raise InputError(
            "the prompt must be text, or a list of dicts with a 'role' and a 'content'"
        )
    return messages


def _checked_stops(stop: object) -> Sequence[str]:
    stops = [stop] if isinstance(stop, str) else stop
    if isinstance(stops, Sequence) and all(isinstance(each, str) and each for each in stops):
        return stops
    raise InputError(f"stop must be text or a list of texts, none of them empty, got {stop!r}")
