"""Renders a chat template as transformers does. It comes with a model, so it runs in a sandbox."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import numpy as np
from jinja2 import ext, nodes, parser, sandbox, utils

from castiron._support.distribution import install_hint, release
from castiron._support.errors import InputError, LoadError
from castiron.llm._text import check_encoding

_OLDEST_JINJA = (3, 1, 6)
_REASONING = ("reasoning_content", "thinking", "reasoning")


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        if release(jinja2.__version__) < _OLDEST_JINJA:
            raise LoadError(
                f"Jinja {jinja2.__version__} is too old: a chat template could escape its sandbox. "
                + install_hint("llm")
            )
        environment = sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[ext.loopcontrols, _Generation]
        )
        environment.filters["tojson"] = _plain_json
        environment.globals.update(
            raise_exception=_refuse, strftime_now=_now, dict=_DictMaker(), namespace=_Namespace
        )
        self._variables = {
            **special_tokens,
            "tools": None,
            "documents": None,
            "add_generation_prompt": True,
        }
        try:
            self._template = environment.from_string(source)
        except (jinja2.TemplateError, SyntaxError, RecursionError) as error:
            raise InputError(f"the model's chat template is not valid: {error}") from None

    def render(self, messages: Sequence[Any], variables: Mapping[str, Any] | None = None) -> str:
        try:
            plain = [_message(each, number) for number, each in enumerate(messages, 1)]
            given = self._variables | _inert(variables or {})
        except RecursionError:
            raise InputError("the messages or tools are nested too deeply") from None
        _check_tools(given["tools"])
        try:
            return self._template.render(given, messages=plain)
        except Exception as error:  # a template can fail in any way that Python can
            raise InputError(f"the model's chat template refuses the messages: {error}") from None


def _message(given: object, number: int) -> dict[str, Any]:
    fields = _inert(given)
    if not (isinstance(fields, dict) and "role" in fields):
        raise InputError(f"message {number} must be a dict with a 'role'")
    check_encoding(str(fields.get("content")), f"message {number}")
    kept = {name: value for name, value in fields.items() if value is not None}
    # Templates know a message's reasoning by different names.
    if found := [kept[name] for name in _REASONING if name in kept]:
        return {"thinking": found[0], **kept, "reasoning_content": found[0]}
    return kept


def _check_tools(tools: object) -> None:
    if tools is not None and not (
        isinstance(tools, list | tuple) and all(isinstance(tool, dict) for tool in tools)
    ):
        raise InputError(
            "tools must be a list of dicts, each a function's JSON schema. "
            "transformers.utils.get_json_schema makes one from a Python function"
        )


def _inert(value: Any) -> Any:
    """Only JSON's own types: the sandbox would let a template call an array's `tofile`."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str):
        return str.__str__(value)  # a subclass has methods of its own
    if isinstance(value, int):
        return int.__int__(value)
    if isinstance(value, float):
        return float.__float__(value)
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_inert, value))
    if isinstance(value, Mapping):
        return dict(map(_inert, value.items()))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {x.name: _inert(getattr(value, x.name)) for x in dataclasses.fields(value)}
    if callable(dump := getattr(value, "model_dump", None)):  # pydantic's
        return _inert(dump())
    return f"<{type(value).__name__}>"


class _DictMaker:
    """Through the class itself, `dict.update(message, ...)` would get round the sandbox."""

    def __call__(self, /, *items: Any, **named: Any) -> dict[Any, Any]:
        return dict(*items, **named)

    def fromkeys(self, keys: Any, value: Any = None) -> dict[Any, Any]:
        return dict.fromkeys(keys, value)


class _Namespace(utils.Namespace):
    """It takes no private name: Python's own code would call a `__html__` outside the sandbox."""

    def __init__(self, /, *items: Any, **named: Any) -> None:
        utils.Namespace.__init__(self)
        for name, value in dict(*items, **named).items():
            self[name] = value

    def __setitem__(self, name: Any, value: Any) -> None:
        if isinstance(name, str) and name.startswith("_"):
            raise sandbox.SecurityError(f"the name {name!r} in a namespace is unsafe")
        utils.Namespace.__setitem__(self, name, value)


class _Generation(ext.Extension):
    """`{% generation %}` marks the text to train on. It changes none, and keeps its variables."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: parser.Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _plain_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes for HTML. Further options would have `json` call a function."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _now(format: str) -> str:
    return datetime.now().strftime(format)
