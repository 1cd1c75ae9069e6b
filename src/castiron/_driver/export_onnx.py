"""`castiron.export(..., to="onnx")`."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import onnx

from castiron._backends.cpu import targets
from castiron._driver.pipeline import Request
from castiron._driver.prepare import Prepared
from castiron._frontends.torch.capture import Captured
from castiron._frontends.torch.size_coverage import capture_model
from castiron._frontends.torch.sources import quiet_torch
from castiron._interop.onnx.check import check_answers
from castiron._interop.onnx.model import Model, to_model
from castiron._interop.onnx.saturation import with_safe_pairs
from castiron._interop.sizes import unchecked_conditions
from castiron._ir.dynamic import map_nested
from castiron._ir.graph import Graph
from castiron._ir.quantised import is_quantised
from castiron._passes.cse import cse
from castiron._passes.flatten_embeddings import flatten_embeddings
from castiron._passes.fold_batch_norm import fold_batch_norm
from castiron._passes.fold_padding import fold_padding
from castiron._passes.optimise import run_passes
from castiron._passes.strip import stripped
from castiron._passes.unstack_sums import unstack_sums
from castiron._quantise.calibration import samples
from castiron._quantise.quantise import quantise
from castiron._quantise.recipe import Recipe
from castiron._quantise.report import describe_cost
from castiron._quantise.schemes import Schemes
from castiron._reference.interpreter import fold_constants
from castiron._support.atomic_file import atomic_file, check_writable
from castiron._support.errors import CompileError
from castiron._support.notes import tell
from castiron.llm._contents import is_language_model


def export_onnx(request: Request, path: str | os.PathLike[str]) -> None:
    _refuse_other_options(request)
    recipe = Recipe(request.quantize, "float32", request.calibration, request.keep_float)
    check_writable(path)
    with quiet_torch():
        given = (request.source, request.args, request.kwargs, request.dynamic_shapes)
        captured = capture_model(*given, request.outputs, whole_resizes=True)
        notes = unchecked_conditions(captured, "ONNX")
        prepared = _prepared(captured, recipe, request)
        names = captured.signature.input_names, captured.signature.output_names
        model = to_model(stripped(prepared.graph) if request.strip else prepared.graph, *names)
        with _draft(model, Path(path), notes) as (draft, size):
            _check_form(draft)
            if request.verify:
                notes += check_answers(prepared, draft)
    if prepared.account:
        notes.append(describe_cost(recipe.name, {"": prepared.account}, [prepared.exact], size))
    tell(notes)


def cleaned(graph: Graph) -> Graph:
    """The passes that leave fewer and plainer operators. The others suit castiron's own kernels."""
    graph = map_nested(graph, cleaned)
    return run_passes(graph, (fold_batch_norm, fold_padding, unstack_sums, fold_constants, cse))


def _refuse_other_options(request: Request) -> None:
    if is_language_model(request.source) or isinstance(request.source, Mapping):
        raise CompileError(
            "An ONNX file has one method and no state, so it cannot hold a language model or a "
            "dict of methods. Export one module."
        )
    given = {
        "precision": request.precision != "float32",
        "strict_math": request.strict_math,
        "context": request.context is not None,
        "cache": request.cache is not None,
    }
    if names := [name for name, is_given in given.items() if is_given]:
        raise CompileError(f"Only castiron's own code takes {' and '.join(names)}; ONNX does not.")


def _prepared(captured: Captured, recipe: Recipe, request: Request) -> Prepared:
    exact, chosen = cleaned(captured.graph), targets.resolve(request.target)
    recipe.check_paths(node.origin.module for node in exact.nodes)
    if not recipe.quantize:
        return Prepared(captured, exact, exact)
    if is_quantised(exact):
        raise CompileError("The model is quantised already, and keeps its scales. Drop quantize.")
    # Like castiron, runtimes add products of bytes in 16 bits where the CPU has no dot instruction.
    have_dots = (x.multiplies("unsigned bytes") or x.multiplies("signed bytes") for x in chosen)
    needs_headroom = not all(have_dots)
    schemes = Schemes(needs_headroom, has_winograd=False)
    inputs = iter([captured.tensors(captured.source.example)])
    if recipe.calibration is not None:
        inputs = samples(recipe.calibration, captured, captured.method("forward"))
    exact = flatten_embeddings(exact)
    graph, account = quantise(exact, recipe, schemes, inputs)
    if not account.noise:
        raise CompileError(
            f"{recipe.name} suits no layer of this model, or keep_float has them all."
        )
    account = account.with_outputs(graph, captured.signature.output_names)
    graph = with_safe_pairs(graph) if needs_headroom else graph
    return Prepared(captured, exact, cse(graph), account)


@contextlib.contextmanager
def _draft(model: Model, path: Path, notes: list[str]) -> Iterator[tuple[Path, int]]:
    """The model in a temporary folder, and its size. It goes to `path` if the block succeeds."""
    # Runtimes look for the weights beside the name that they are given, even if that is a link.
    beside = path.parent if model.is_large else None
    if beside and ((path.exists() and not path.is_file()) or not str(beside).isprintable()):
        raise CompileError(
            "Weights past 2 GiB go beside the model, so it must be a regular file, in a folder "
            "whose name is plain text."
        )
    with tempfile.TemporaryDirectory(".tmp", ".castiron-", beside) as folder:
        external = model.save(draft := Path(folder, "model.onnx"), path.name)
        yield draft, sum(file.stat().st_size for file in Path(folder).iterdir())
        with atomic_file(path) as file, draft.open("rb") as contents:
            shutil.copyfileobj(contents, file)
            if external:
                external.replace(weights := path.with_name(external.name))
                notes.append(f"The weights are in {weights}, which must stay beside the model.")


def _check_form(file: Path) -> None:
    try:
        onnx.checker.check_model(file, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as problem:
        raise CompileError(f"onnx.checker refuses the model: {problem}") from None
