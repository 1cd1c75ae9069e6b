"""Writes the grammar that holds a reply to its schemas, in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from castiron._server.replies import markup
from castiron._server.replies.calls import (
    NOTES,
    CallFormat,
    JsonArguments,
    Schema,
    TaggedArguments,
    Tools,
    bare_strings,
    properties_of,
)
from castiron._server.replies.probing import ReplyFormat
from castiron._server.replies.values import PLAIN_QUOTES
from castiron._support.errors import InputError
from castiron.llm._schema import LAYOUT, Grammar, schema_text

_LARGEST = 1 << 20  # characters. Many small arguments can each repeat large definitions.
_DEFINITIONS = ("$defs", "definitions")
_FOR_TAGGED = {"type", "properties", "required", "additionalProperties", *_DEFINITIONS, *NOTES}


@dataclass(frozen=True)
class Wanted:
    """What a reply may be."""

    schema: Schema | None  # of its text
    tools: Tools
    must_call: bool
    may_call_several: bool


def write_grammar(
    form: ReplyFormat, wanted: Wanted, is_thinking: bool, special_tokens: Mapping[str, int]
) -> Grammar:
    writer = _Writer(special_tokens)
    thought = ""
    if form.thought_opening:
        thought = writer.text_ending_in(form.thought_closing)
        if not is_thinking:
            thought = f"({writer.exactly(form.thought_opening)} {thought})?"
    options = []
    if not wanted.must_call:
        text = "TEXT" if wanted.schema is None else writer.json(wanted.schema)
        options.append(f"{writer.exactly(form.text_opening)} {text}")
    if wanted.tools and form.calls:
        follows_text = wanted.schema is None and not (wanted.must_call or form.text_opening)
        options.append(writer.calls(form.calls, wanted, follows_text))
    start = f"start: {thought} ({' | '.join(options)})"
    return Grammar("\n".join([start, "TEXT: /(?s:.*)/", *writer.rules]))


class _Writer:
    """Its methods give expressions, and add the rules that those need."""

    def __init__(self, special_tokens: Mapping[str, int]) -> None:
        self.rules: list[str] = []
        self._size = 0
        self._special_tokens = special_tokens
        names = map(re.escape, sorted(special_tokens, key=len, reverse=True))
        self._special = re.compile(f"({'|'.join(names) or '(?!)'})")

    def exactly(self, text: str) -> str:
        """A character at a time: the lexer takes the longest lexeme, and never goes back."""
        symbols: list[str] = []
        for place, part in enumerate(self._special.split(text)):
            symbols += [f"<[{self._special_tokens[part]}]>"] if place % 2 else map(_string, part)
        return " ".join(symbols) or '""'

    def text_ending_in(self, end: str) -> str:
        end = end.lstrip()
        if plain := self._special.split(markup.trigger(end))[0]:
            lazy = self._rule(f"TEXT {_string(plain)}", "[lazy]")
            return f"{lazy} {self.exactly(end.removeprefix(plain))}"
        return f"TEXT {self.exactly(end)}"

    def json(self, schema: Schema) -> str:
        text = schema_text({**schema, "x-guidance": LAYOUT})
        return self._rule(f"%json {text}")

    def calls(self, form: CallFormat, wanted: Wanted, follows_text: bool) -> str:
        options = [
            f"{self.exactly(name)} {self._arguments(form, name, schema)}"
            for name, schema in wanted.tools.items()
        ]
        calls = call = self._rule(" | ".join(options))
        if wanted.may_call_several and form.separator is not None:
            calls += f" ({self.exactly(form.separator)} {call})*"
        opening = (self.text_ending_in if follows_text else self.exactly)(form.opening)
        return f"{opening} {calls} {self.exactly(form.closing)}"

    def _arguments(self, form: CallFormat, name: str, schema: Schema) -> str:
        if isinstance(form.arguments, JsonArguments):
            return f"{self.exactly(form.arguments.opening)} {self.json(_closed(schema))}"
        _check_tagged(name, schema)
        return self._tagged(form.arguments, schema)

    def _tagged(self, form: TaggedArguments, schema: Schema) -> str:
        """From the last key back: what may follow if some key has come, and if none has."""
        definitions = {name: schema[name] for name in _DEFINITIONS if name in schema}
        required = schema.get("required", [])
        properties = dict(properties_of(schema))
        properties |= {key: {} for key in required if key not in properties}
        after_some, after_none = '""', self.exactly(form.empty)
        for key, own in reversed(properties.items()):
            pair = self._rule(f"{self.exactly(key)} {self._value(form, own, definitions)}")
            first = f"{self.exactly(form.opening)} {pair} {after_some}"
            later = f"({self.exactly(form.separator)} {pair}){'' if key in required else '?'}"
            after_none = self._rule(first if key in required else f"{first} | {after_none}")
            after_some = self._rule(f"{later} {after_some}")
        return after_none

    def _value(self, form: TaggedArguments, schema: Any, definitions: Schema) -> str:
        """A string with further rules is written as JSON, which llguidance can hold to them."""
        if form.quote in PLAIN_QUOTES or not bare_strings(schema):
            value = self.json({"allOf": [schema], **definitions})
            return f"{self.exactly(form.before_other)} {value} {self.exactly(form.after_value)}"
        before, end = self.exactly(form.before_string), form.quote + form.after_value
        if "enum" in schema:
            return f"{before} ({' | '.join(self.exactly(x + end) for x in schema['enum'])})"
        return f"{before} {self.text_ending_in(end)}"

    def _rule(self, body: str, options: str = "") -> str:
        self._size += len(body)
        if self._size > _LARGEST:
            raise InputError("the schemas are too large: their grammar is over 1 MiB. Use less")
        name = f"rule_{len(self.rules)}"
        self.rules.append(f"{name}{options}: {body}")
        return name


def _closed(schema: Schema) -> Schema:
    """A function takes no arguments but those that it names, unless its schema says so."""
    is_simple = schema.keys() <= _FOR_TAGGED and "properties" in schema
    if is_simple and all(key in properties_of(schema) for key in schema.get("required", [])):
        return {"type": "object", "additionalProperties": False, **schema}
    return {"type": "object", **schema}


def _check_tagged(name: str, schema: Schema) -> None:
    unknown = sorted(schema.keys() - _FOR_TAGGED)
    if re.search(r'"\$ref": "#/?"', json.dumps(schema)):
        unknown.append("a $ref to all of it")
    if unknown:
        raise InputError(
            f"this model writes each argument by itself, so a call of {name} cannot be held to "
            f"{unknown[0]}. Give its parameters as properties, with any definitions in $defs"
        )


def _string(text: str) -> str:
    return json.dumps(text, ensure_ascii=text.isascii())
