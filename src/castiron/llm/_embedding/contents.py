"""What the file of an embedding model or a cross-encoder holds besides its code."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self, TypedDict

# The methods: for several short texts of one length, and for one text of any length.
BATCH, SINGLE = "batch", "single"

_TOKENIZER, _SETTINGS = "tokenizer.json", "embedding.json"


class Chat(TypedDict):
    """How a model puts its texts into messages."""

    template: str
    special_tokens: dict[str, str]  # as the template names them
    variables: dict[str, Any]
    is_flat: bool  # whether a message's content is a string, or else a list of parts
    keeps_ending: bool  # the template's, where a text is cut


@dataclass(frozen=True)
class EmbeddingContents:
    tokenizer: str  # as the `tokenizers` library saves it
    vocabulary: int
    is_cross_encoder: bool
    max_tokens: int
    truncates: bool  # False if the model reads more than `max_tokens`, and the program cannot
    truncates_left: bool
    splits_special_tokens: bool  # those that a text spells out
    special_tokens: list[int]
    padding_token: int
    prompts: dict[str, str]
    default_prompt: str
    pools_prompt: bool
    dimensions: int | None  # how many the model keeps, if not all
    similarity: str | None
    chat: Chat | None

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
