"""Finds how a model writes a reply, by having its template write some replies with known parts."""

import contextlib
import itertools
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from castiron._server.replies import markup
from castiron._server.replies.calls import Call, CallFormat, JsonArguments, TaggedArguments
from castiron._server.replies.values import read_value
from castiron._support.errors import InputError

Message = dict[str, Any]
# From messages, tools, and whether to begin the assistant's turn.
Render = Callable[[list[Message], list[Message] | None, bool], str]

_QUESTION, _THOUGHT, _TEXT = "probe_question", "probe_thought", "probe_text"
_NAME, _OTHER_NAME = "probe_tool", "probe_second"
_KEYS = "probe_a", "probe_b"  # in order, since some templates sort them
_STRINGS, _NUMBERS = ("probe_x", "probe_y"), (70123, 80123)
_EMPTY_ELEMENT = re.compile(r"^\s*(?:<[^<>\s]+>\s*)?</[^<>\s]+>")
_MIXED = {"probe_a": "two words", "probe_b": {"list": [1.5, "x", True]}}
_SCHEMA = {
    "type": "object",
    "properties": {key: {"type": ["string", "number", "object"]} for key in _KEYS},
}
_TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": "A tool.",
            "parameters": {
                "type": "object",
                "properties": {key: {"type": "string", "description": "Text."} for key in _KEYS},
                "required": [],
            },
        },
    }
    for name in (_NAME, _OTHER_NAME)
]


@dataclass(frozen=True)
class ReplyFormat:
    """A reply is perhaps a thought, and then text, calls, or both. Unknown markup is empty."""

    thought_opening: str = ""
    thought_closing: str = ""
    text_opening: str = ""
    calls: CallFormat | None = None


def find_format(render: Render, stops: Collection[str]) -> ReplyFormat:
    """`stops` are the tokens at which the model ends."""
    for tools in (_TOOLS, None):
        with contextlib.suppress(InputError, ValueError):
            return _Prober(render, stops, tools).format()
    return ReplyFormat()


class _Prober:
    """Its methods raise ValueError or InputError if the template leaves out or refuses a part."""

    def __init__(self, render: Render, stops: Collection[str], tools: list[Message] | None) -> None:
        self._render, self._stops, self._tools = render, stops, tools
        self._question = {"role": "user", "content": _QUESTION}
        whole = render([self._question], tools, True)
        self._shows_tools, self._prompt = _NAME in whole, _around(whole, _QUESTION)[1]
        self._text_head, self._text_tail = _around(self._turn(content=_TEXT), _TEXT)
        self._thought_opening = self._after_thought = ""
        with contextlib.suppress(InputError, ValueError):
            turn = self._turn(content=_TEXT, reasoning_content=_THOUGHT)
            head, between, _ = _around(turn, _THOUGHT, _TEXT)
            opening = markup.without_start_of(self._prompt, head)
            opening = opening if opening.strip() else markup.last_tag(head)
            if opening and markup.first_tag(between):
                self._thought_opening, self._after_thought = opening, between

    def format(self) -> ReplyFormat:
        text_opening = self._written(self._text_head)
        text_opening = text_opening if text_opening.strip() else ""
        closing = self._after_thought.removesuffix(text_opening)
        calls = None
        with contextlib.suppress(InputError, ValueError):
            calls = self._calls() if self._shows_tools else None
        return ReplyFormat(self._thought_opening, closing, text_opening, calls)

    def _calls(self) -> CallFormat:
        numbers = Call(_NAME, dict(zip(_KEYS, _NUMBERS, strict=True)))
        head, body = _around(self._calling(numbers), _NAME)
        arguments, end = _json_arguments(body, numbers) or self._tagged_arguments(body)
        separator = None
        with contextlib.suppress(InputError, ValueError):
            both = self._calling(numbers, numbers._replace(name=_OTHER_NAME))
            between = _around(both, _NAME, _OTHER_NAME)[1][end:]
            separator = between if between == self._until_stop(between) else None
        opening = self._written(head)
        form = CallFormat(opening, arguments, separator, self._closing(body[end:]))
        # It must read back what the template writes of other calls.
        calls = [Call(_NAME, _MIXED), Call(_OTHER_NAME, {})][: 1 if separator is None else 2]
        found, _ = form.read(self._calling(*calls), {_NAME: _SCHEMA, _OTHER_NAME: _SCHEMA})
        if found != calls or not markup.trigger(opening):
            raise ValueError("its calls are of no known form")
        return form

    def _tagged_arguments(self, body: str) -> tuple[TaggedArguments, int]:
        """`body` follows the name in a call with numbers. Also gives where its arguments end."""
        (key, last_key), (number, last_number) = _KEYS, map(str, _NUMBERS)
        opening, before, between, _, tail = _around(body, key, number, last_key, last_number)
        strings = self._calling(Call(_NAME, dict(zip(_KEYS, _STRINGS, strict=True))))
        _, before_string, after_string, _ = _around(strings, key, _STRINGS[0], last_key)
        empty_tail = _around(self._calling(Call(_NAME, {})), _NAME)[1]
        after_value = markup.without_end_of(empty_tail, tail)
        quote = after_string.removesuffix(between)
        if not (between.startswith(after_value) and (quote or after_value)):
            raise ValueError("nothing ends a value")
        separator, empty = between[len(after_value) :], markup.without_end_of(tail, empty_tail)
        found = TaggedArguments(
            opening, before_string, before, quote, after_value, separator, empty
        )
        return found, len(body) - len(tail) + len(after_value)

    def _written(self, head: str) -> str:
        """The part of a turn's start that the model writes, after any thought."""
        rest = markup.without_start_of(self._prompt, head)
        if self._after_thought:
            rest = rest.rpartition(markup.first_tag(self._after_thought))[2]
        # Some templates begin each turn with an empty thought, though they show no other.
        rest = _EMPTY_ELEMENT.sub("", rest)
        return rest.lstrip() if markup.first_tag(rest) else rest

    def _closing(self, tail: str) -> str:
        return self._until_stop(markup.without_end_of(self._text_tail, tail)).rstrip()

    def _until_stop(self, text: str) -> str:
        return min((text.partition(stop)[0] for stop in self._stops if stop), key=len, default=text)

    def _calling(self, *calls: Call) -> str:
        listed = [
            {"id": markup.CALL_ID.format(i), "type": "function", "function": call._asdict()}
            for i, call in enumerate(calls)
        ]
        return self._turn(content="", tool_calls=listed)

    def _turn(self, **fields: Any) -> str:
        messages = [self._question, {"role": "assistant", **fields}]
        return _around(self._render(messages, self._tools, False), _QUESTION)[1]


def _json_arguments(body: str, call: Call) -> tuple[JsonArguments, int] | None:
    start = body.rfind("{", 0, body.find(f'"{_KEYS[0]}"') + 1)
    with contextlib.suppress(ValueError):
        value, end = read_value(body, start)
        if start >= 0 and value == call.arguments:
            return JsonArguments(body[:start]), end
    return None


def _around(text: str, *marks: str) -> list[str]:
    """The texts before, between and after them."""
    bounds = [0]
    for mark in marks:
        start = text.index(mark, bounds[-1])
        bounds += [start, start + len(mark)]
    return [text[a:b] for a, b in itertools.pairwise([*bounds, len(text)])][::2]
