"""What a speech model's file holds besides its code."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from castiron._support.errors import LoadError
from castiron._support.hub import SPEECH
from castiron.speech._windows import Framing

_TOKENIZER = "tokenizer.json"


@dataclass(frozen=True)
class WhisperContents:
    sampling_rate: int
    tokenizer: str  # as the `tokenizers` library saves it
    framing: Framing
    timestamp_frames: int  # from one timestamp to the next
    context: int
    decoder_start: int
    settings: dict[str, Any]  # of generation_config.json: those that a language model has too
    protocol: dict[str, Any]  # and those that only Whisper has
    language_codes: dict[str, str]  # by name

    def attachments(self) -> dict[str, bytes]:
        rest = {name: value for name, value in vars(self).items() if name != "tokenizer"}
        return {_TOKENIZER: self.tokenizer.encode(), SPEECH: _dumped("whisper", rest)}


@dataclass(frozen=True)
class CtcContents:
    sampling_rate: int
    hop: int  # samples from one frame of logits to the next
    pieces: list[str]  # each token's text, which is empty for the blank
    tidies_spaces: bool

    def attachments(self) -> dict[str, bytes]:
        return {SPEECH: _dumped("ctc", vars(self))}


def read_contents(attachments: Mapping[str, bytes]) -> WhisperContents | CtcContents:
    """Settings that a later castiron adds are left aside."""
    if SPEECH not in attachments:
        raise LoadError(
            "this is not a speech model. Make one with `castiron compile hf:openai/whisper-base`, "
            "or from a model's folder"
        )
    found = json.loads(attachments[SPEECH])
    if found["decoding"] == "ctc":
        return CtcContents(**{x.name: found[x.name] for x in fields(CtcContents)})
    if found["decoding"] != "whisper":
        raise LoadError(f"its decoding, {found['decoding']!r}, needs a newer castiron")
    found |= {"tokenizer": attachments[_TOKENIZER].decode(), "framing": Framing(*found["framing"])}
    return WhisperContents(**{x.name: found[x.name] for x in fields(WhisperContents)})


def _dumped(decoding: str, values: Mapping[str, Any]) -> bytes:
    return json.dumps({"decoding": decoding, **values}).encode()
