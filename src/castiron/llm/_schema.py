"""Holds a text to a JSON schema. llguidance tells which tokens may come next."""

import copy
import json
import re
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from castiron._support.distribution import require
from castiron._support.errors import InputError, RunError

if TYPE_CHECKING:
    from llguidance import LLMatcher
    from tokenizers import Tokenizer

_UNUSED_END = "<|end of schema|>"
_MOST_REFERRING = 500
# Free whitespace would let a model that is unsure write it for ever.
LAYOUT: Any = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
}


class Unsatisfied(RunError):
    """A schema has turned out to allow no text, or to be too complex."""


class Grammar(NamedTuple):
    """In place of a schema, for a text with JSON in parts of it."""

    lark: str


class Matcher:
    """Follows one text."""

    def __init__(self, matcher: "LLMatcher", unused_end: int) -> None:
        self._matcher, self._unused_end = matcher, unused_end

    def restrict(self, scores: np.ndarray, ends: Collection[int]) -> None:
        """Rules out what cannot come next. `ends` can, only once the value is whole."""
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        allowed = np.unpackbits(mask, bitorder="little").view(bool)
        allowed[self._unused_end] = False
        allowed[[end for end in ends if 0 <= end < len(allowed)]] = self._matcher.is_accepting()
        np.putmask(scores, ~allowed[: len(scores)], -np.inf)

    def is_completed_by(self, token: int) -> bool:
        """Takes the token, and tells whether nothing more can follow."""
        self._matcher.consume_token(token)
        self._check()
        return self._matcher.is_stopped()

    def _check(self) -> None:
        if self._matcher.is_error():
            cause = self._matcher.get_error().partition("\n")[0]
            raise Unsatisfied(f"the text cannot be held to the schema: {cause}")


class Schemas:
    """Makes matchers for one tokenizer, whose index of tokens takes a while to build."""

    def __init__(self, tokenizer: "Tokenizer", vocabulary: int) -> None:
        require("A schema", "llm", "llguidance", error=InputError)
        from llguidance import LLTokenizer
        from tokenizers.decoders import ByteLevel

        # The library needs a stop token. Streams have their own, so it gets one that is not used.
        tokenizer = copy.copy(tokenizer)
        tokenizer.add_special_tokens([_UNUSED_END])
        size = max(vocabulary, max(tokenizer.get_vocab().values()) + 1)
        # It tokenizes text that the schema forces, which must stay as it is.
        if isinstance(tokenizer.decoder, ByteLevel):
            tokenizer.normalizer = None
        saved = tokenizer.to_str().replace('"add_prefix_space":true', '"add_prefix_space":false')
        try:
            self._tokenizer = LLTokenizer(saved, size, tokenizer.token_to_id(_UNUSED_END))
        except ValueError as error:
            raise InputError(
                f"a schema needs a tokenizer whose tokens stand for bytes, unlike this one: {error}"
            ) from None
        # A grammar must name these by their ids: no text matches them.
        self.special_tokens = {
            token.content: number
            for number, token in tokenizer.get_added_tokens_decoder().items()
            if self._tokenizer.is_special_token(number)
        }

    def matcher(self, schema: object) -> Matcher:
        from llguidance import LLMatcher

        grammar = schema.lark if isinstance(schema, Grammar) else _grammar_of(schema)
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0)
        if matcher.is_error():
            # The library also quotes its own grammar, which the user has not seen.
            cause = re.sub(r"^at \S+: |\n +\d+ \|(?s:.*)", "", matcher.get_error())
            raise InputError(f"cannot hold a text to this schema: {cause}")
        return Matcher(matcher, self._tokenizer.eos_token)


def schema_text(schema: Mapping[str, object]) -> str:
    """llguidance follows a `$ref` by recursion, and a long chain would overflow the stack."""
    try:
        text = json.dumps(dict(schema), allow_nan=False)
    except ValueError as error:
        raise InputError(f"schema must be a JSON schema, as a dict or text: {error}") from None
    if _referring_parts(json.loads(text)) > _MOST_REFERRING:
        raise InputError(
            f"more than {_MOST_REFERRING} of the schema's objects and lists have a $ref within "
            "them. Leave out the definitions that it does not need"
        )
    return text


def _referring_parts(value: object) -> int:
    if not isinstance(value, dict | list):
        return 0
    count = sum(map(_referring_parts, value.values() if isinstance(value, dict) else value))
    return count + bool(count or (isinstance(value, dict) and "$ref" in value))


def _grammar_of(schema: object) -> str:
    from llguidance import LLMatcher

    try:
        parsed = json.loads(schema) if isinstance(schema, str) else schema
        if not isinstance(parsed, Mapping):
            raise TypeError(f"got {type(parsed).__name__}")
        return LLMatcher.grammar_from_json_schema(schema_text(parsed), defaults=LAYOUT)
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"schema must be a JSON schema, as a dict or text: {error}") from None
