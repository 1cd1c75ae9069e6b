"""The readers of the Hub's models of text and speech. Each gives the file its attachments."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from castiron._driver.job import Job, Request
from castiron._frontends.hub.repository import hub_kind
from castiron._quantise.recipe import CALIBRATED
from castiron._reference.model import Model
from castiron._support.distribution import require_sentence_transformers, require_transformers
from castiron._support.errors import CompileError
from castiron._support.hub import HubKind
from castiron.llm._contents import CACHE_TYPES

if TYPE_CHECKING:
    from castiron._frontends.hub.seq2seq.loading import Captured


def _language_model(job: Job) -> Mapping[str, Model]:
    source, cache = _checked_source(job, HubKind.CAUSAL)
    from castiron._frontends.hub.methods import capture_methods  # it imports transformers

    models, attachments, notes = capture_methods(source, job.request.context, cache)
    job.attachments |= attachments
    job.notes += notes
    return models


def _embedding_model(job: Job, kind: HubKind) -> Mapping[str, Model]:
    request, what = job.request, kind.value.capitalize()
    if request.describes_calls or request.cache is not None:
        raise CompileError(f"{what} takes no args, kwargs, dynamic_shapes, outputs or cache.")
    if job.recipe.quantize in CALIBRATED:
        raise CompileError(f"{what} takes int8, w8 or w4, with no calibration.")
    require_transformers()
    require_sentence_transformers()
    from castiron._frontends.hub.embedding.methods import capture_methods  # it imports both

    is_cross_encoder = kind is HubKind.RERANKING
    models, attachments, notes = capture_methods(request.source, is_cross_encoder, request.context)
    job.recipe = replace(job.recipe, rounds_tables=True)
    job.attachments |= attachments
    job.notes += notes
    return models


def with_own_scheme(request: Request) -> Request:
    """For a model with an encoder of text or speech, int8 takes its scales from each token."""
    if request.quantize != "int8" or request.calibration is not None:
        return request
    is_dynamic = hub_kind(request.source) not in (None, HubKind.IMAGE, HubKind.CAUSAL)
    return replace(request, quantize="int8-dynamic") if is_dynamic else request


def _encoder_decoder(job: Job) -> Mapping[str, Model]:
    source, cache = _checked_source(job, HubKind.ENCODER_DECODER)
    from castiron._frontends.hub.seq2seq.text import capture_methods  # it imports transformers

    return _taken(job, capture_methods(source, job.request.context, cache), cache)


def _speech_model(job: Job) -> Mapping[str, Model]:
    source, cache = _checked_source(job, HubKind.SPEECH)
    if job.request.context is not None:
        raise CompileError("A speech model takes no context: it hears audio of any length.")
    from castiron._frontends.hub.architectures import read_config  # it imports transformers
    from castiron._frontends.hub.speech import ctc, windowed

    if not (config := read_config(source)).is_encoder_decoder:
        if job.request.cache is not None:
            raise CompileError("A CTC model has no cache.")
        return _taken(job, ctc.capture_methods(source, config), cache)
    if not job.recipe.is_exact:  # quiet bands would drown in the rounding of loud ones
        job.recipe = replace(job.recipe, keep_float=(*job.recipe.keep_float, windowed.FRONT_END))
    return _taken(job, windowed.capture_methods(source, config, cache), cache)


def _checked_source(job: Job, kind: HubKind) -> tuple[str, str]:
    """And the type of its cache."""
    request, what = job.request, kind.value.capitalize()
    if request.describes_calls:
        raise CompileError(f"{what} takes no args, kwargs, dynamic_shapes or outputs.")
    if job.recipe.quantize in CALIBRATED:
        raise CompileError(f"{what} takes w4, w8 or int8-dynamic, with no calibration.")
    cache = request.cache or ("float32" if job.recipe.is_exact else "float16")
    if cache not in CACHE_TYPES:
        raise CompileError(f"cache must be {' or '.join(CACHE_TYPES)}; got {cache!r}.")
    return os.fsdecode(request.source), cache


def _taken(job: Job, captured: "Captured", cache: str) -> Mapping[str, Model]:
    job.attachments |= captured.attachments
    job.notes += captured.notes
    is_exact = job.recipe.is_exact and all(x.is_exact for x in job.delegates)
    job.recipe = replace(job.recipe, halves_exact_weights=is_exact)
    if captured.check and is_exact and cache == "float32":
        job.checks.append(captured.check)
    return captured.methods


READERS: Mapping[HubKind, Callable[[Job], Mapping[str, Model]]] = {
    HubKind.CAUSAL: _language_model,
    HubKind.EMBEDDING: partial(_embedding_model, kind=HubKind.EMBEDDING),
    HubKind.RERANKING: partial(_embedding_model, kind=HubKind.RERANKING),
    HubKind.ENCODER_DECODER: _encoder_decoder,
    HubKind.SPEECH: _speech_model,
}
