"""The forms of tool calls, and reading calls from a text."""

import contextlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from castiron._server.replies import markup
from castiron._server.replies.values import read_value

Schema = Mapping[str, Any]
Tools = Mapping[str, Schema]  # each one's parameters, by its name

NOTES = {"description", "title", "default", "examples", "$schema", "$comment"}  # they rule out none

_TYPES = {str: "string", bool: "boolean", list: "array", dict: "object", type(None): "null"}
_HEADER = re.compile(r"[^{}\n]{0,80}(?=\{)")


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class JsonArguments:
    """One object."""

    opening: str  # after the name

    def read(self, text: str, at: int, schema: Schema) -> tuple[dict[str, Any], int]:
        # What a model puts before them is not always what its template does.
        header = _HEADER.match(text, at)
        start = markup.end_of(self.opening, text, at) or (header.end() if header else at)
        value, at = read_value(text, start)
        if isinstance(value, str):
            value, _ = read_value(value, 0)
        if not isinstance(value, dict):
            raise ValueError("the arguments are no object")
        return value, at


@dataclass(frozen=True)
class TaggedArguments:
    """Keys and values with markup between them, as in XML or in a call in Python."""

    opening: str  # from the name to the first key
    before_string: str
    before_other: str
    quote: str  # it ends a string. With none, `after_value` does.
    after_value: str
    separator: str  # from there to the next key
    empty: str  # after the name, if there are no arguments

    def read(self, text: str, at: int, schema: Schema) -> tuple[dict[str, Any], int]:
        properties, arguments = properties_of(schema), dict[str, Any]()
        keys = "|".join([*map(re.escape, properties), r"[\w.$@-]+"])
        after = markup.pattern(self.before_other)
        if not self.quote and self.before_string != self.before_other:
            after = f"(?P<string>{markup.pattern(self.before_string)})|{after}"

        def key_after(before: str) -> re.Match[str] | None:
            whole = rf"\s*{markup.pattern(before)}\s*(?P<key>{keys})\s*(?:{after})"
            return re.compile(whole).match(text, at)

        while found := key_after(self.separator if arguments else self.opening):
            key = found["key"]
            if self.quote:
                arguments[key], at = read_value(text, found.end(), self.quote)
                at = markup.end_of_some(self.after_value, text, at)
            else:
                raw, at = self._unquoted(text, found.end())
                is_string = found.groupdict().get("string")
                arguments[key] = raw if is_string else _typed(raw, properties.get(key))
        return arguments, at if arguments else markup.end_of_some(self.empty, text, at)

    def _unquoted(self, text: str, at: int) -> tuple[str, int]:
        """Only the template's own spacing is taken off."""
        before, after = self.before_string, self.after_value
        if not (end := re.compile(markup.pattern(after)).search(text, at)):
            raise ValueError("a value has no end")
        raw = text[at : end.start()].removeprefix(before[len(before.rstrip()) :])
        return raw.removesuffix(after.removesuffix(after.lstrip())), end.end()


@dataclass(frozen=True)
class CallFormat:
    opening: str  # before the first name
    arguments: JsonArguments | TaggedArguments
    separator: str | None  # from the arguments to the next name, if a turn can have several calls
    closing: str

    def read(self, text: str, tools: Tools) -> tuple[list[Call], str]:
        """The whole calls of those tools, and the rest of the text."""
        names = "|".join(map(re.escape, sorted(tools, key=len, reverse=True)))
        name = rf"\s*(?P<name>{names})(?![\w-])"
        first = re.compile(markup.pattern(self.opening) + name)
        later = re.compile(rf"\s*{markup.pattern(self.separator or self.opening)}{name}")
        calls, rest, done = list[Call](), "", 0
        found = first.search(text)
        while found:
            try:
                arguments, at = self.arguments.read(text, found.end(), tools[found["name"]])
                following = later.match(text, at)
                if not (arguments or following or self._is_closed(text, at)):
                    raise ValueError("it was cut off before its arguments")
            except ValueError:
                found = first.search(text, found.end())
                continue
            calls.append(Call(found["name"], arguments))
            rest += text[done : found.start()]
            done = at if following else self._end_of_closing(text, at)
            found = following or first.search(text, done)
        return calls, rest + text[done:]

    def _end_of_closing(self, text: str, at: int) -> int:
        """The reply may have been cut off in the middle of it."""
        is_cut = markup.may_begin(self.closing, text[at:])
        return len(text) if is_cut else markup.end_of_some(self.closing, text, at)

    def _is_closed(self, text: str, at: int) -> bool:
        is_json = isinstance(self.arguments, JsonArguments)
        return is_json or markup.end_of(self.closing, text, at) is not None


def properties_of(schema: Schema) -> Mapping[str, Any]:
    found = schema.get("properties")
    return found if isinstance(found, Mapping) else {}


def bare_strings(schema: Any) -> bool:
    """Whether it takes any string, or only some that it lists, and nothing else."""
    if not (isinstance(schema, Mapping) and schema.keys() <= {"type", "enum", *NOTES}):
        return False
    return _types(schema) == {"string"} and schema.get("enum") != []


def _typed(raw: str, schema: Any) -> Any:
    """Where strings have no quotes, only the schema can tell "12" from 12."""
    if not bare_strings(schema):
        with contextlib.suppress(ValueError):
            value, end = read_value(raw, 0)
            types = _types(schema)
            if not raw[end:].strip() and (_type_of(value) in types or "string" not in types):
                return value
    return raw


def _types(schema: Any) -> set[str]:
    """Those that it names."""
    match schema:
        case {"enum": [*values]}:
            return set(map(_type_of, values))
        case {"type": str(name)}:
            return {name.replace("integer", "number")}
        case {"type": [*names]}:
            return {x for name in names for x in _types({"type": str(name)})}
        case {"anyOf": [*options]} | {"oneOf": [*options]}:
            return {x for option in options for x in _types(option) or {"array", "object"}}
    return set()


def _type_of(value: Any) -> str:
    return _TYPES.get(type(value), "number")
