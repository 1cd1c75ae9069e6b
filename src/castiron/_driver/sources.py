"""Chooses the front end for what the user gave."""

import os
from collections.abc import Mapping
from dataclasses import replace

from torch import Tensor
from torch.export import ExportedProgram

from castiron._driver.calibration import check_calibration, check_exported_calibration
from castiron._driver.hub_images import read_image_model
from castiron._driver.hub_text import READERS
from castiron._driver.job import Job, Request
from castiron._frontends.hub.repository import hub_kind
from castiron._frontends.kinds import STATE_DICT, Kind, kind_of
from castiron._frontends.torch.capture import capture
from castiron._frontends.torch.size_coverage import capture_model, covered
from castiron._frontends.torch.sources import Source, open_source
from castiron._reference.model import Model
from castiron._reference.torch_private import pytree
from castiron._support.errors import CompileError
from castiron._support.hub import HubKind
from castiron._support.onnx_packages import require_onnx
from castiron.delegates import PyTorch
from castiron.ultralytics._metadata import require_ultralytics


def read_models(job: Job, whole_resizes: bool = False) -> Mapping[str, Model]:
    """One for each method of the program."""
    request, kind = job.request, kind_of(job.request.source)
    job.progress("exporting")
    if (model_kind := hub_kind(request.source)) and model_kind is not HubKind.IMAGE:
        return READERS[model_kind](job)
    if request.context is not None or request.cache is not None:
        raise CompileError("context and cache are for a language model: hf:NAME, or its folder.")
    match kind:
        case Kind.HUB:
            return read_image_model(job, lambda inner: read_models(inner, whole_resizes))
        case Kind.ONNX:
            return {"forward": _onnx_model(job)}
        case Kind.ULTRALYTICS:
            request = _ultralytics_network(job)
    return _torch_models(job, request, whole_resizes)


def _torch_models(job: Job, request: Request, whole_resizes: bool) -> Mapping[str, Model]:
    check_calibration(job, request)
    calls_torch = any(isinstance(x, PyTorch) for x in job.delegates)

    def opened(source: Source) -> None:
        job.dump.stage("exported", source.program.graph)
        job.progress("reading the graph")

    def opened_alone(source: Source) -> None:
        check_exported_calibration(job, {"forward": source})
        opened(source)

    if not isinstance(request.source, Mapping):
        given = (request.source, request.args, request.kwargs, request.dynamic_shapes)
        model = capture_model(
            *given,
            request.outputs,
            opened_alone,
            whole_resizes=whole_resizes,
            calls_torch=calls_torch,
        )
        return {"forward": model}
    sources = _open_methods(request)
    check_exported_calibration(job, sources)
    for source in sources.values():
        opened(source)
    models = capture(sources.values(), None, whole_resizes, calls_torch)
    return dict(zip(sources, map(covered, models), strict=True))


def _onnx_model(job: Job) -> Model:
    require_onnx("Compiling an ONNX model")
    from castiron._frontends.onnx.capture import attachment, capture_onnx  # it imports onnx

    request = job.request
    job.progress("reading the graph")
    given = (request.args, request.kwargs, request.dynamic_shapes, request.outputs)
    model = capture_onnx(request.source, *given)
    job.attachments |= attachment(model)
    return model


def _ultralytics_network(job: Job) -> Request:
    """The request, with the model's network as its source."""
    request = job.request
    if request.outputs is not None:
        raise CompileError(
            "An Ultralytics model returns only what its predict reads, so it takes no outputs."
        )
    require_ultralytics("Compiling this checkpoint", CompileError)
    from castiron._frontends.ultralytics.model import read_yolo  # it imports Ultralytics

    yolo = read_yolo(request.source, request.args, request.kwargs, request.dynamic_shapes)
    job.attachments |= yolo.attachments
    job.notes += yolo.notes
    return replace(request, source=yolo.network, args=yolo.args, dynamic_shapes=yolo.dynamic_shapes)


def _open_methods(request: Request) -> dict[str, Source]:
    methods, exported = request.source.items(), (ExportedProgram, str, os.PathLike)
    if any(isinstance(x, Tensor) for x in pytree.tree_leaves(dict(methods))):
        raise CompileError(f"This dict is {'. '.join(STATE_DICT)}")
    if not methods or not all(
        isinstance(k, str) and k and isinstance(v, exported) for k, v in methods
    ):
        raise CompileError(
            "A dict gives methods by name, each an ExportedProgram or a .pt2 path, as in "
            "castiron.compile({'encode': torch.export.export(encoder, (x,)), ...})."
        )
    if request.describes_calls:
        raise CompileError(
            "Each method has its own inputs and results, so a dict of methods takes no args, "
            "kwargs, dynamic_shapes or outputs."
        )
    return {name: open_source(source, None, None) for name, source in methods}
