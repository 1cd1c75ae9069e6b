"""Puts anyone's text and bytes into C, where they stay text and bytes."""

import re
from collections.abc import Iterable

# A question mark could start a trigraph.
_SPELLINGS = [
    chr(byte) if 32 <= byte < 127 and chr(byte) not in '"\\?' else f"\\{byte:03o}"
    for byte in range(256)
]


def escaped(text: str | bytes) -> str:
    """For a string literal, or a comment that ends with its line."""
    data = text.encode(errors="backslashreplace") if isinstance(text, str) else text
    return data.decode("latin-1").translate(_SPELLINGS)


def quoted(text: str | bytes) -> str:
    return f'"{escaped(text)}"'


def word(text: str) -> str:
    """What an identifier can keep of `text`. It may be empty, or start with a digit."""
    return "_".join(re.findall("[A-Za-z0-9]+", text))


class Names:
    """Hands out identifiers that differ even in capitals."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = {name.upper() for name in taken}

    def new(self, *parts: str) -> str:
        name = stem = word(" ".join(parts))
        number = 1
        while name.upper() in self._taken:
            number += 1
            name = f"{stem}_{number}"
        self._taken.add(name.upper())
        return name
