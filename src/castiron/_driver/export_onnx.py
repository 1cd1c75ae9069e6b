"""`castiron.export(..., to="onnx")`."""

import os
from collections.abc import Mapping
from pathlib import Path

from castiron._backends.cpu import targets
from castiron._backends.cpu.kernels.microkernels import needs_headroom
from castiron._driver.job import Request, started
from castiron._driver.quantising import prepare
from castiron._driver.sources import read_models
from castiron._frontends.hub.repository import hub_kind
from castiron._interop.onnx.check import check_answers
from castiron._interop.onnx.files import drafted
from castiron._interop.onnx.model import to_model
from castiron._interop.onnx.saturation import with_safe_pairs
from castiron._interop.sizes import assumptions, size_conditions
from castiron._ir.dynamic import map_nested
from castiron._ir.graph import Graph
from castiron._passes.cse import cse
from castiron._passes.flatten_embeddings import flatten_embeddings
from castiron._passes.fold_batch_norm import fold_batch_norm
from castiron._passes.fold_padding import fold_padding
from castiron._passes.keep_integer_weights import keep_integer_weights
from castiron._passes.optimise import run_passes
from castiron._passes.strip import stripped
from castiron._passes.unstack_sums import unstack_sums
from castiron._quantise.report import describe_cost
from castiron._quantise.schemes import Schemes
from castiron._reference.interpreter import fold_constants
from castiron._support.atomic_file import check_writable
from castiron._support.errors import CompileError
from castiron._support.hub import HubKind


def export_onnx(request: Request, path: str | os.PathLike[str]) -> None:
    _refuse_other_options(request)
    check_writable(path)
    headroom = needs_headroom(targets.resolve(request.target))  # other runtimes add as we do

    def simplified(graph: Graph) -> Graph:
        return flatten_embeddings(cleaned(graph)) if request.quantize else cleaned(graph)

    def finished(_: str, graph: Graph) -> Graph:
        return cse(with_safe_pairs(graph) if headroom else graph) if request.quantize else graph

    with started(request) as job:
        models = read_models(job, whole_resizes=True)
        assumed = assumptions(models["forward"])
        job.notes += size_conditions(models["forward"], assumed, "ONNX")
        methods = prepare(job, models, Schemes(headroom), simplified, finished)
        (method,), signature = methods.values(), models["forward"].signature
        graph = stripped(method.graph) if request.strip else method.graph
        onnx_model = to_model(graph, signature.input_names, signature.output_names, assumed)
        with drafted(onnx_model, Path(path), job.notes) as (draft, size):
            if request.verify:
                job.progress("checking in ONNX Runtime")
                job.notes += check_answers(method, draft)
        if method.report:
            job.notes.append(describe_cost(job.recipe.name, methods, size))


def cleaned(graph: Graph) -> Graph:
    """The passes that leave fewer and plainer operators. The others suit castiron's own kernels."""
    graph = map_nested(graph, cleaned)
    passes = (
        keep_integer_weights,
        fold_batch_norm,
        fold_padding,
        unstack_sums,
        fold_constants,
        cse,
    )
    return run_passes(graph, passes)


def _refuse_other_options(request: Request) -> None:
    kind = hub_kind(request.source)
    if kind is HubKind.CAUSAL or isinstance(request.source, Mapping):
        raise CompileError(
            "An ONNX file has one method and no state, so it cannot hold a language model or a "
            "dict of methods. Export one module."
        )
    if kind and kind is not HubKind.IMAGE:
        raise CompileError(
            f"{request.source} is {kind.value}, which needs the tokenizer and settings that only "
            "a .iron file holds. Compile it, or export its module with example inputs."
        )
    given = {
        "precision": request.precision != "float32",
        "strict_math": request.strict_math,
        "context": request.context is not None,
        "cache": request.cache is not None,
    }
    if names := [name for name, is_given in given.items() if is_given]:
        raise CompileError(f"Only castiron's own code takes {' and '.join(names)}; ONNX does not.")
