"""The arguments of `transcribe` that say how to decode."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple


class Options(NamedTuple):
    """As the user gave them. Each kind of model checks them in its own way."""

    language: str | None
    task: str | None
    prompt: str | None
    temperature: float | Sequence[float] | None
    timestamps: bool | None
    seed: int | None
    max_tokens: int | None
    settings: Mapping[str, Any]
