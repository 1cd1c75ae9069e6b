"""Reads a model's value: JSON, a Python literal, or JSON with bare keys and its own quotes."""

import json
import re
from typing import Any

_WORDS = {"True": "true", "False": "false", "None": "null"}
_TOKENS = (
    r"""(?P<string>"(?:\\.|[^"\\])*+"|'(?:\\.|[^'\\])*+')"""
    r"|(?P<key>[\w$-]+(?=\s*:))|(?P<word>[\w.+-]+)|[][{}:,]"
)
_IN_JSON = {"\\'": "'", '"': '\\"'}
_DEEPEST = 64

PLAIN_QUOTES = ('"', "'")


def read_value(text: str, at: int, quote: str = "") -> tuple[Any, int]:
    """The value that starts there, and its end. Nothing is escaped within the model's `quote`."""
    own = re.escape(quote) if quote not in ("", *PLAIN_QUOTES) else "(?!)"
    token = re.compile(rf"\s*(?:{own}(?P<raw>.*?){own}|{_TOKENS})", re.DOTALL)
    parts, depth = list[str](), 0
    while depth or not parts:
        if not (found := token.match(text, at)) or depth > _DEEPEST:
            raise ValueError("no whole value")
        parts.append(part := _as_json(found))
        at, depth = found.end(), depth + (part in ("[", "{")) - (part in ("]", "}"))
    value = json.loads(" ".join(parts), strict=False)
    json.dumps(value, allow_nan=False, ensure_ascii=False).encode()  # JSON must be able to say it
    return value, at


def _as_json(token: re.Match[str]) -> str:
    match token.lastgroup:
        case "raw" | "key":
            return json.dumps(token[token.lastgroup])
        case "string":
            inside = re.sub(r'\\.|"', lambda x: _IN_JSON.get(x[0], x[0]), token["string"][1:-1])
            return f'"{inside}"'
        case "word":
            return _WORDS.get(token["word"], token["word"])
    return token[0].strip()
