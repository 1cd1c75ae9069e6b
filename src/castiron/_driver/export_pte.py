"""Writes a model as a `.pte`, once ExecuTorch's runtime has given PyTorch's answers from it."""

import contextlib
import io
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import nn
from torch.export import ExportedProgram

from castiron._backends.cpu.toolchain.commands import scratch_folder
from castiron._driver.calibration import samples_for
from castiron._driver.job import Job, Request, started
from castiron._driver.quantising import check_recipe
from castiron._driver.sources import read_models
from castiron._frontends.hub.repository import hub_kind
from castiron._frontends.torch.advice import summary
from castiron._interop.pte import BACKENDS
from castiron._interop.pte.backends import BY_NAME, Backend
from castiron._interop.pte.calls import STATE, Calls, dynamic_shapes, exported
from castiron._interop.pte.checking import check
from castiron._interop.pte.quantising import quantised, within_noise
from castiron._interop.pte.rewrites import for_executorch, straight_line
from castiron._interop.sizes import Assumption, assumptions, references, size_conditions
from castiron._passes.integer_weights import is_quantised_already
from castiron._quantise.recipe import Recipe
from castiron._reference.model import Model
from castiron._support.atomic_file import atomic_file, check_writable
from castiron._support.errors import CompileError, Error
from castiron._support.hub import HubKind
from castiron._verify.reference import Reference

PathLike = str | os.PathLike[str]

_ADVICE = (
    "Nothing was written. Try the portable backend, which is slow, or run the model on castiron's "
    "kernels with castiron.executorch.CastironPartitioner."
)
_INSTEAD = "Compile the model into a .iron file instead"


def export_pte(
    request: Request, path: PathLike, backend_name: str | None, etrecord: PathLike | None
) -> None:
    backend = _backend(request, backend_name or BACKENDS[0])
    _check_paths(path, etrecord)
    with started(request) as job, scratch_folder() as folder:
        models = read_models(job)
        _refuse_unsuited(models, job.recipe, backend)
        assumed = {name: assumptions(model) for name, model in models.items()}
        for name, model in models.items():
            job.notes += size_conditions(model, assumed[name], "ExecuTorch")
        job.progress("lowering")
        with _failures_as_messages():
            made = {name: _program(job, name, models, assumed[name], backend) for name in models}
            programs = {name: program for name, (program, _) in made.items()}
            files = _write(backend.lower(programs, bool(etrecord)), Path(folder), bool(etrecord))
        if request.verify and backend.chip:
            job.notes.append(
                f"This machine is no {backend.target}, so the program was not checked."
            )
        elif request.verify:
            job.progress("checking in ExecuTorch's runtime")
            job.notes += _check(files[0], models, {name: x for name, (_, x) in made.items()})
        _publish(zip(files, filter(None, (path, etrecord)), strict=True))


def _backend(request: Request, name: str) -> Backend:
    if name not in BY_NAME:
        raise CompileError(f"There is no backend {name!r}. Choose from: {', '.join(BACKENDS)}.")
    if (kind := hub_kind(request.source)) and kind is not HubKind.IMAGE:
        raise CompileError(f"{kind.value.capitalize()} cannot be exported as a .pte. {_INSTEAD}.")
    if request.precision != "float32" or request.strict_math:
        raise CompileError("precision and strict_math are for castiron's kernels, not for a .pte.")
    targets = [request.target] if isinstance(request.target, str) else list(request.target)
    backend = BY_NAME[name](", ".join(targets), request.quantize)
    if backend.chip and request.keep_float:
        raise CompileError(f"The {name} backend chooses what stays float, so drop keep_float.")
    return backend


def _check_paths(path: PathLike, etrecord: PathLike | None) -> None:
    check_writable(path)
    if etrecord is not None:
        check_writable(etrecord)
        if os.path.realpath(etrecord) == os.path.realpath(path):
            raise CompileError("The ETRecord would overwrite the program. Give it another name.")


def _refuse_unsuited(models: Mapping[str, Model], recipe: Recipe, backend: Backend) -> None:
    graphs = [straight_line(model.graph) for model in models.values()]
    for graph in graphs:
        if node := next((node for node in graph.nodes if node.op.has_effect), None):
            raise CompileError(
                f"{node.origin or 'The model'} has a size, a branch or a check that depends on "
                f"data or on a dynamic size, which castiron cannot write into a .pte. {_INSTEAD}, "
                "or leave out that result with `outputs`."
            )
        if backend.chip and dynamic_shapes(graph):
            raise CompileError(f"The {backend.name} backend takes no dynamic sizes.")
        if is_quantised_already(graph):
            raise CompileError("The model is quantised already. Give the float one, and quantize.")
        if any(write.target in graph.inputs for write in graph.writes):
            raise CompileError(f"The model writes to an input. Clone it first. Or: {_INSTEAD}.")
        if graph.state and (len(graphs) > 1 or recipe.quantize):
            raise CompileError(f"A .pte with state has one method, in float. {_INSTEAD}.")
    check_recipe(recipe, models)


def _program(
    job: Job, name: str, models: Mapping[str, Model], assumed: list[Assumption], backend: Backend
) -> tuple[ExportedProgram, nn.Module | None]:
    """The method for ExecuTorch to lower, and its module if it is quantised."""
    model, recipe = models[name], job.recipe
    graph, example = for_executorch(model.graph), model.example
    job.dump.stage("for_executorch", graph)
    program = exported(Calls(graph, assumed), graph, example)
    if not recipe.quantize:
        return program, None
    module = quantised(program, graph, backend, recipe, samples_for(job, name, models))
    return exported(module, graph, example), module


def _write(edge: Any, folder: Path, etrecord: bool) -> list[Path]:
    from executorch.exir import ExecutorchBackendConfig
    from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass

    # Without the pass, state would start as whatever its memory held.
    has_state = any(
        edge.exported_program(x).graph_signature.buffers_to_mutate for x in edge.methods
    )
    passes = [InitializedMutableBufferPass([STATE])] if has_state else []
    program = edge.to_executorch(ExecutorchBackendConfig(passes=passes))
    files = [folder / "model.pte", folder / "etrecord"]
    with open(files[0], "wb") as file:
        program.write_to_file(file)
    if etrecord:
        program.get_etrecord().save(files[1])
    return files[: 1 + etrecord]


def _check(
    file: Path, models: Mapping[str, Model], modules: Mapping[str, nn.Module | None]
) -> list[str]:
    """Returns what the user should know."""
    runs, notes = [], list[str]()
    for name, model in models.items():
        for reference in references(model, notes):
            if (module := modules[name]) is not None:
                is_example = reference.where == Reference.where
                reference, noise = within_noise(reference, module)
                costs = ", ".join(f"{output} {x:.0f} dB" for output, x in noise.items())
                notes += [f"Quantised, {name} is above its noise by: {costs}."] * is_example
            runs.append((name, reference))
    check(file, runs, _ADVICE)
    return notes


def _publish(files: Iterable[tuple[Path, PathLike]]) -> None:
    """None is put in its place until all are written."""
    with contextlib.ExitStack() as stack:
        for made, path in files:
            with open(made, "rb") as source:
                target = stack.enter_context(atomic_file(path))
                shutil.copyfileobj(source, target)
                target.flush()


@contextlib.contextmanager
def _failures_as_messages() -> Iterator[None]:
    try:
        with contextlib.redirect_stdout(io.StringIO()):  # some of its passes print
            yield
    except (Error, OSError):
        raise
    except Exception as failure:
        cause: BaseException = failure
        while cause.__cause__:
            cause = cause.__cause__
        raise CompileError(f"ExecuTorch cannot lower the model: {summary(cause)}") from failure
