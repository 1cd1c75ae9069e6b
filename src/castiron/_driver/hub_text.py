"""The readers of the Hub's models of text and speech. Each gives the file its attachments."""

from collections.abc import Callable, Mapping

from castiron._driver.job import Job
from castiron._quantise.recipe import CALIBRATED
from castiron._reference.model import Model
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


READERS: Mapping[HubKind, Callable[[Job], Mapping[str, Model]]] = {
    HubKind.CAUSAL: _language_model,
}
