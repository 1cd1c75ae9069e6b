"""What a language model's file holds besides its code."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

CACHE_TYPES = ("float16", "float32")

_TOKENIZER, _SETTINGS = "tokenizer.json", "generation.json"


@dataclass(frozen=True)
class Contents:
    tokenizer: str  # as the `tokenizers` library saves it
    context: int
    stop_tokens: list[int]
    chat_template: str | None
    special_tokens: dict[str, str]  # as the template names them
    settings: dict[str, Any] = field(default_factory=dict)  # the rest of generation_config.json
    tool_template: str | None = None  # for a chat with tools, if the model has one apart
    # How many tokens a call may go back, where a window or a recurrent state forgets earlier ones.
    rewind: int | None = None
    forgets_after: int = 0  # the tokens that such a cache holds before it has forgotten any
    decoder_start: int | None = None  # an encoder-decoder's first token
    tidies_spaces: bool = False  # whether a decoded text loses those before its punctuation

    def resumable(self, position: int, furthest: int) -> bool:
        """Whether a call may start there, if those since position 0 have read up to `furthest`."""
        if self.rewind is None or position == 0 or furthest <= self.forgets_after:
            return True
        return position >= furthest - self.rewind

    def attachments(self) -> dict[str, bytes]:
        settings = {name: value for name, value in vars(self).items() if name != "tokenizer"}
        return {_TOKENIZER: self.tokenizer.encode(), _SETTINGS: json.dumps(settings).encode()}

    @classmethod
    def read(cls, attachments: Mapping[str, bytes]) -> Self | None:
        """Settings that a later castiron adds are left aside."""
        if _TOKENIZER not in attachments or _SETTINGS not in attachments:
            return None
        found = json.loads(attachments[_SETTINGS]) | {"tokenizer": attachments[_TOKENIZER].decode()}
        return cls(**{name: found[name] for name in cls.__dataclass_fields__ if name in found})
