"""The models that a server holds, by name."""

import os
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from types import UnionType
from typing import Any

from starlette.requests import Request

from castiron import llm, speech
from castiron._runtime.program import load as load_program
from castiron._server.errors import ApiError
from castiron._server.slots import Slots, Ticket
from castiron._server.writer import Writer

Model = Writer | llm.EmbeddingModel | llm.Reranker | speech.SpeechModel

_KINDS = {
    Writer: "a language model",
    llm.EmbeddingModel: "an embedding model",
    llm.Reranker: "a reranker",
    speech.SpeechModel: "a speech model",
}


@dataclass(frozen=True)
class Served:
    name: str
    model: Model
    slots: Slots
    created: int = field(default_factory=lambda: int(time.time()))

    def describe(self) -> dict[str, Any]:
        return {"id": self.name, "object": "model", "created": self.created, "owned_by": "castiron"}


def load_model(path: str | os.PathLike[str], threads: int | None) -> Model:
    if speech.holds_speech_model(load_program(path, 1)):
        return speech.load(path, threads)
    model = llm.load(path, threads)
    return Writer(model) if isinstance(model, llm.LanguageModel) else model


def served(request: Request) -> Mapping[str, Served]:
    models: Mapping[str, Served] = request.app.state.models
    return models


def find(request: Request, name: str) -> Served:
    if name not in (models := served(request)):
        message = f"there is no model {name[:100]!r}. The models are {', '.join(models)}"
        raise ApiError(404, message, "model", "model_not_found")
    return models[name]


def admit(request: Request, name: str | None, kind: type | UnionType) -> tuple[str, Any, Ticket]:
    """The name and model of that kind, and a place in its queue until the request ends."""
    suited = [each.name for each in served(request).values() if isinstance(each.model, kind)]
    choices = f"{request.url.path} takes {', '.join(suited) or 'none of these models'}"
    if name is None and len(suited) != 1:
        raise ApiError(400, f"the request names no model. {choices}", "model")
    found = find(request, suited[0] if name is None else name)
    if found.name not in suited:
        raise ApiError(400, f"{name} is {_KINDS[type(found.model)]}. {choices}", "model")
    return found.name, found.model, request.state.cleanup.enter_context(found.slots.admit())
