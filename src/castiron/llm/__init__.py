"""Generating, embedding and ranking text, with a compiled model. It imports no torch."""

import functools
import math
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from castiron._format.reader import read_attachments
from castiron._runtime.program import Program
from castiron._runtime.program import load as load_program
from castiron._support.distribution import require
from castiron._support.errors import InputError, LoadError
from castiron._support.hub import SPEECH
from castiron.llm._beams import BeamJob, Beams, split_settings
from castiron.llm._cache import Cache
from castiron.llm._choosing import Chooser
from castiron.llm._contents import Contents
from castiron.llm._embedding.contents import EmbeddingContents
from castiron.llm._embedding.models import EmbeddingModel, Reranker
from castiron.llm._encoder_decoder import EncodedCache
from castiron.llm._logprobs import Logprobs, TokenLogprob
from castiron.llm._processors import Processors
from castiron.llm._sampling import Sampler
from castiron.llm._scheduler import Busy, Job, Scheduler
from castiron.llm._schema import Schemas
from castiron.llm._settings import Settings, check_count, listed, resolve
from castiron.llm._stream import Answer, Stream
from castiron.llm._text import check_encoding, completes, open_tokenizer, tidied

if TYPE_CHECKING:
    from castiron.llm._chat import ChatTemplate

__all__ = ["Busy", "EmbeddingModel", "LanguageModel", "Reranker", "Stream", "TokenLogprob", "load"]

Messages = Sequence[Mapping[str, Any]]
Prompt = str | Messages | Sequence[int] | np.ndarray

# Options that transformers' apply_chat_template acts on itself. A template would ignore them.
_NOT_VARIABLES = ("continue_final_message", "sanitize_control_tokens")


class LanguageModel:
    """It shares `program`'s code and weights. Each open stream has a cache for `context` tokens.

    With `max_streams` of them open, `generate` raises `Busy`.
    """

    def __init__(self, program: Program, max_streams: int | None = None) -> None:
        check_count("max_streams", max_streams)
        contents = Contents.read(attachments := read_attachments(program._loaded.file))
        if SPEECH in attachments:
            raise LoadError("this is a speech model: use `castiron transcribe`, or castiron.speech")
        if contents is None:
            raise LoadError(
                "this is not a language model: it holds no tokenizer. Make one with "
                "`castiron compile hf:OWNER/NAME`, or from a model's folder"
            )
        require("Generating", "llm", "tokenizers", "jinja2", error=LoadError)
        self._tokenizer = open_tokenizer(contents.tokenizer)
        self._contents = contents
        self._vocabulary = program.method("decode")._method.outputs[0].shape[0].upper
        cache_type, self._most_beams = Cache, 0
        if contents.decoder_start is not None:
            cache_type = EncodedCache
            self._most_beams = program.method("decode_beams")._method.inputs[0].shape[0].upper
        self._scheduler = Scheduler(program, lambda clone: cache_type(clone, contents), max_streams)
        self._templates: dict[str, ChatTemplate] = {}

    @property
    def context(self) -> int:
        return self._contents.context

    @property
    def max_streams(self) -> int | None:
        return self._scheduler.max_streams

    @property
    def chat_template(self) -> str | None:
        return self._contents.chat_template

    @property
    def has_chat_template(self) -> bool:
        return self.chat_template is not None

    def generate(
        self,
        prompt: Prompt,
        *,
        max_tokens: int | None = None,
        seed: int | None = None,
        stop: str | Sequence[str] | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        enable_thinking: bool | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        schema: Mapping[str, Any] | str | None = None,
        logprobs: int | None = None,
        skip_special_tokens: bool = True,
        **settings: Any,
    ) -> Stream:
        """Continues a text or token ids, or answers messages: `{"role": "user", "content": "Hi"}`.

        It follows the model's generation_config.json, which `settings` of the same names override:
        `temperature`, `top_k`, `top_p`, `repetition_penalty` and so on. A `temperature` of 0 takes
        the likeliest token, and any other samples. It ends at the model's own stop tokens, and
        before any text or token in `stop`. With `schema`, the text is JSON that fits it. With
        `logprobs`, the stream keeps those of its tokens, and of that many alternatives to each.

        Streams that are read together are decoded as one batch. What a prompt shares with the start
        of an earlier prompt and its answer is not read again.
        """
        check_count("max_tokens", max_tokens)
        if max_tokens is not None:
            settings["max_new_tokens"] = max_tokens
        own: Settings = self._contents.settings | {"eos_token_id": self._contents.stop_tokens}
        asked: Settings = settings
        beams = Beams()
        if self._most_beams:
            own, asked, beams = split_settings(own, asked, self._most_beams, schema is not None)
        chosen, stops = resolve(own, asked), _checked_stops(stop)
        given = self.encode(
            prompt,
            tools=tools,
            enable_thinking=enable_thinking,
            chat_template_kwargs=chat_template_kwargs,
        )
        self._check_length(given)
        start = given if (first := self._contents.decoder_start) is None else [first]
        chooser = Chooser(
            Processors(chosen, len(start), self._vocabulary, given),
            Sampler(chosen, seed),
            {*listed(chosen.get("eos_token_id")), *self._added_tokens(stops)},
            self.context,
            None if schema is None else self._schemas.matcher(schema),
            None if logprobs is None else Logprobs(self._tokenizer, logprobs),
        )
        job, scheduler = Job(given, start, chooser), self._scheduler
        if beams.num_beams > 1:
            chosen, texts = dict(chosen), listed(chosen.get("stop_strings"))
            is_stopped = functools.partial(completes, self._tokenizer, texts=texts)
            job = BeamJob(
                given, start, chooser, beams, is_stopped, chosen.pop("max_time", math.inf)
            )
        skips, tidies = bool(skip_special_tokens), self._contents.tidies_spaces and schema is None
        stream = Stream(Answer(scheduler, job, self._tokenizer, chosen, stops, skips, tidies))
        scheduler.open(job)
        return stream

    def encode(
        self,
        prompt: Prompt,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        enable_thinking: bool | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[int]:
        """The tokens that `generate` reads for this prompt."""
        if not isinstance(chat_template_kwargs, Mapping | None):
            raise InputError("chat_template_kwargs must be a dict of the template's variables")
        named = {"tools": tools, "enable_thinking": enable_thinking}
        variables = {name: value for name, value in named.items() if value is not None}
        variables = {**(chat_template_kwargs or {}), **variables}
        if unfit := [name for name in _NOT_VARIABLES if variables.get(name)]:
            raise InputError(f"castiron has no {unfit[0]}. Give the prompt as token ids instead")
        items = None if isinstance(prompt, str) else _as_list(prompt)
        if items and not isinstance(items[0], int | np.integer):
            # A template writes the special tokens itself.
            return self._tokenize(self._render(items, variables), add_special_tokens=False)
        if variables:
            raise InputError(
                f"{next(iter(variables))} is for the chat template, so the prompt must be messages"
            )
        if isinstance(prompt, str):
            return self._tokenize(prompt, add_special_tokens=True)
        return self._checked_ids(items or [])

    def decode(self, tokens: Sequence[int] | np.ndarray, skip_special_tokens: bool = True) -> str:
        """The text of token ids."""
        text = str(self._tokenizer.decode(self._checked_ids(list(tokens)), skip_special_tokens))
        return "".join(tidied([text])) if self._contents.tidies_spaces else text

    def _tokenize(self, text: str, add_special_tokens: bool) -> list[int]:
        check_encoding(text, "the prompt")
        return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)

    def _checked_ids(self, tokens: list[Any]) -> list[int]:
        for token in tokens:
            is_integer = isinstance(token, int | np.integer) and not isinstance(token, bool)
            if not (is_integer and 0 <= token < self._vocabulary):
                raise InputError(
                    f"a token id must be an integer from 0 to {self._vocabulary - 1}, got {token!r}"
                )
        return list(map(int, tokens))

    def _check_length(self, tokens: list[int]) -> None:
        if not tokens:
            raise InputError("the prompt is empty, and the model needs a token to start from")
        if len(tokens) > self.context:
            raise InputError(
                f"the prompt has {len(tokens)} tokens, and the context holds {self.context}. "
                "Shorten it, or compile the model with a longer context"
            )

    def _added_tokens(self, names: Sequence[str]) -> list[int]:
        """Special tokens have no text in which to find them."""
        added = self._tokenizer.get_added_tokens_decoder() if names else {}
        return [number for number, token in added.items() if token.content in names]

    def _render(self, messages: list[Any], variables: Mapping[str, Any]) -> str:
        from castiron.llm._chat import ChatTemplate

        contents = self._contents
        has_tools = variables.get("tools") is not None
        source = (contents.tool_template if has_tools else None) or contents.chat_template
        if source is None:
            raise InputError("the model has no chat template: give it plain text to continue")
        if source not in self._templates:
            self._templates[source] = ChatTemplate(source, contents.special_tokens)
        return self._templates[source].render(messages, variables)

    @functools.cached_property
    def _schemas(self) -> Schemas:
        return Schemas(self._tokenizer, self._vocabulary)


def load(
    path: str | os.PathLike[str], threads: int | None = None, *, max_streams: int | None = None
) -> Any:
    """As `castiron.load`. It gives a LanguageModel, an EmbeddingModel or a Reranker."""
    program = load_program(path, threads)
    try:
        if found := EmbeddingContents.read(read_attachments(program._loaded.file)):
            return (Reranker if found.is_cross_encoder else EmbeddingModel)(program)
        return LanguageModel(program, max_streams)
    except LoadError as error:
        raise LoadError(f"{os.fsdecode(path)}: {error}") from None


def _as_list(prompt: Any) -> list[Any]:
    """Messages, or token ids, which may come in an array or a tensor."""
    items = prompt.tolist() if hasattr(prompt, "tolist") else prompt
    is_list = isinstance(items, Sequence) and not isinstance(items, bytes | bytearray)
    if not is_list or (items and isinstance(items[0], list | str | float)):
        raise InputError(
            "the prompt must be text, or a list of dicts with a 'role' and a 'content', or a flat "
            "list of token ids"
        )
    return list(items)


def _checked_stops(stop: object) -> Sequence[str]:
    stops = () if stop is None else [stop] if isinstance(stop, str) else stop
    if isinstance(stops, Sequence) and all(isinstance(each, str) and each for each in stops):
        return stops
    raise InputError(f"stop must be text or a list of texts, none of them empty, got {stop!r}")
