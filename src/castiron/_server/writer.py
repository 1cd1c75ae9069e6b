"""A language model, with what the server must know of its tokens and its template."""

import functools
import json
import re
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from castiron._server.errors import ApiError
from castiron._server.replies.probing import Message, ReplyFormat, find_format
from castiron.llm import LanguageModel

_FORMATS_KEPT = 8


class Writer:
    def __init__(self, model: LanguageModel) -> None:
        self.model, tokenizer, contents = model, model._tokenizer, model._contents
        self._templates = f"{contents.chat_template} {contents.tool_template or ''}"
        self._stops = [tokenizer.id_to_token(token) or "" for token in contents.stop_tokens]
        self._longest_token = max(map(len, tokenizer.get_vocab()))
        special = [x.content for x in tokenizer.get_added_tokens_decoder().values() if x.special]
        self._special = re.compile("|".join(map(re.escape, sorted(special, key=len, reverse=True))))
        self._format = functools.lru_cache(_FORMATS_KEPT)(self._find_format)
        # A tokenizer caches megabytes of words for each thread that calls it.
        self._tokenizing = ThreadPoolExecutor(1, "castiron-tokenizer")

    @property
    def grammar_tokens(self) -> Mapping[str, int]:
        return self.model._schemas.special_tokens

    def template_has(self, word: str) -> bool:
        return re.search(rf"\b{re.escape(word)}\b", self._templates) is not None

    def reply_format(self, variables: Mapping[str, Any]) -> ReplyFormat:
        return self._format(json.dumps(variables))

    def render(
        self, messages: list[Message], tools: list[Message] | None, variables: Mapping[str, Any]
    ) -> str:
        return self.model._render(messages, {**variables, "tools": tools})

    def encode(self, prompt: str | list[int], param: str, is_chat: bool = False) -> list[int]:
        """A text that cannot fit is refused before the time to tokenize it is spent."""
        context, tokens = self.model.context, None
        if not isinstance(prompt, str):
            tokens = prompt
        elif len(prompt) <= context * self._longest_token:
            tokens = self._tokenizing.submit(self.model._tokenize, prompt, not is_chat).result()
        if tokens is None or len(tokens) > context:
            raise ApiError(
                400,
                f"the prompt has {len(tokens) if tokens else 'too many'} tokens, and the context "
                f"holds {context}. Shorten it, or compile the model with a longer context",
                param,
                "context_length_exceeded",
            )
        return tokens

    def without_special_tokens(self, text: str) -> str:
        return self._special.sub("", text)

    def _find_format(self, variables: str) -> ReplyFormat:
        def render(messages: list[Message], tools: list[Message] | None, begins: bool) -> str:
            given = json.loads(variables) | {"add_generation_prompt": begins}
            return self.render(messages, tools, given)

        return find_format(render, self._stops)
