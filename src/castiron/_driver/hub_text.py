"""The readers of the Hub's models of text and speech. Each gives the file its attachments."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

from castiron._driver.job import Job, Request
from castiron._frontends.hub.repository import hub_kind
from castiron._quantise.recipe import CALIBRATED
from castiron._reference.model import Model
from castiron._support.distribution import require_sentence_transformers, require_transformers
from castiron._support.errors import CompileError
from castiron._support.hub import HubKind


def _language_model(job: Job) -> Mapping[str, Model]:
    request = job.request
    if request.describes_calls:
        raise CompileError("A language model takes no args, kwargs, dynamic_shapes or outputs.")
    if job.recipe.quantize in CALIBRATED:
        raise CompileError("A language model takes w4, w8 or int8-dynamic, with no calibration.")
    from castiron._frontends.hub.methods import capture_methods  # it imports transformers

    cache = request.cache or ("float32" if job.recipe.is_exact else "float16")
    models, attachments, notes = capture_methods(request.source, request.context, cache)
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
    """For an embedding model or a cross-encoder, int8 takes its scales from each token."""
    if request.quantize != "int8" or request.calibration is not None:
        return request
    is_dynamic = hub_kind(request.source) in (HubKind.EMBEDDING, HubKind.RERANKING)
    return replace(request, quantize="int8-dynamic") if is_dynamic else request


READERS: Mapping[HubKind, Callable[[Job], Mapping[str, Model]]] = {
    HubKind.CAUSAL: _language_model,
    HubKind.EMBEDDING: partial(_embedding_model, kind=HubKind.EMBEDDING),
    HubKind.RERANKING: partial(_embedding_model, kind=HubKind.RERANKING),
}
