"""Takes captured methods through the passes and quantisation, once for all targets."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from castiron._backends.cpu.targets import Target
from castiron._frontends.torch.capture import Captured
from castiron._ir.dynamic import all_nodes
from castiron._ir.graph import Graph
from castiron._ir.quantised import is_quantised
from castiron._passes.deduplicate_constants import deduplicate_constants
from castiron._passes.optimise import finish, simplify
from castiron._passes.strip import stripped
from castiron._quantise.calibration import samples
from castiron._quantise.non_finite import refuse_non_finite
from castiron._quantise.quantise import Account, quantise
from castiron._quantise.recipe import CALIBRATED, Recipe
from castiron._quantise.schemes import Schemes
from castiron._support.dump import Dump
from castiron._support.errors import CompileError
from castiron.delegates import Delegate, PyTorch
from castiron.delegates._placing import check_modules, place


@dataclass(frozen=True)
class Prepared:
    captured: Captured
    exact: Graph  # before any quantisation of ours
    graph: Graph  # to compile
    account: Account | None = None  # if it is quantised, by us or by the user
    notes: Sequence[str] = ()


def prepare(
    methods: Mapping[str, Captured],
    recipe: Recipe,
    targets: Sequence[Target],
    strict_math: bool,
    dump: Dump,
    report: Callable[[str], object],
    delegates: Sequence[Delegate] = (),
    strip: bool = False,
) -> dict[str, Prepared]:
    graphs = [captured.graph for captured in methods.values()]
    recipe.check_paths(node.origin.module for graph in graphs for node in all_nodes(graph))
    check_modules(delegates, graphs)
    if recipe.quantize and any(map(is_quantised, graphs)):
        raise CompileError("The model is quantised already, and keeps its scales. Drop quantize.")
    if recipe.calibration is not None and len(graphs) > 1 and graphs[0].state:
        raise CompileError(
            f"{recipe.quantize} cannot calibrate methods that share state, since it does not know "
            "in what order they are called. Use int8-dynamic, w8 or w4."
        )
    # Without a dot instruction, the fastest way to multiply bytes adds in 16 bits.
    have_dots = (x.multiplies("unsigned bytes") or x.multiplies("signed bytes") for x in targets)
    schemes = Schemes(needs_headroom=not all(have_dots), has_winograd=not strict_math)

    def one(name: str, captured: Captured) -> Prepared:
        exact, notes = simplify(captured.graph, dump), []

        def finished(graph: Graph) -> Graph:
            for delegate in (x for x in delegates if not isinstance(x, PyTorch)):
                report(f"compiling for {delegate.name}")
                graph, note = place(graph, captured, delegate, strip)
                notes.append(f"{name}: {note}" if len(methods) > 1 else note)
            if recipe.quantize in CALIBRATED:
                graph = refuse_non_finite(graph)
            return finish(stripped(graph) if strip else graph, dump)

        rounds = recipe.narrows or not all(x.is_exact or x.dry_run for x in delegates)
        if not rounds and not is_quantised(exact):
            return Prepared(captured, exact, finished(exact), notes=notes)
        report("quantising")
        inputs: Iterable[Sequence[Tensor]] = [_with_signal(captured)]
        if recipe.calibration is not None:
            inputs = samples(data_for(name, methods, recipe), captured, captured.method(name))
        graph, account = quantise(exact, recipe, schemes, inputs)
        dump.stage("quantised", graph)
        graph = finished(graph)
        account = account.with_outputs(graph, captured.signature.output_names)
        return Prepared(captured, exact, graph, account, notes)

    prepared = {name: one(name, captured) for name, captured in methods.items()}
    if recipe.quantize and not any(x.account and x.account.noise for x in prepared.values()):
        raise CompileError(
            f"{recipe.name} suits no layer of this model, or keep_float names them all. "
            "int8-dynamic, w8 and w4 are for linear layers, and int8 takes convolutions too. "
            "The layers must be in float32, and outside any branch or loop."
        )
    if len(prepared) > 1:  # the passes made each method its own copy of some weights
        shared = deduplicate_constants([method.graph for method in prepared.values()])
        for name, graph in zip(prepared, shared, strict=True):
            prepared[name] = replace(prepared[name], graph=graph)
    return prepared


def _with_signal(captured: Captured) -> list[Tensor]:
    """The example inputs. Zeros would round with no noise, so seeded numbers stand in for them."""
    seeded = torch.Generator().manual_seed(0)
    return [
        torch.rand(x.shape, generator=seeded).to(x) if x.is_floating_point() and not x.any() else x
        for x in captured.tensors(captured.source.example)
    ]


def data_for(name: str, methods: Mapping[str, Captured], recipe: Recipe) -> Any:
    data = recipe.calibration
    is_by_method = isinstance(data, Mapping) and data.keys() == methods.keys()
    if len(methods) > 1 and not is_by_method:
        raise CompileError(f"Calibration data must be a dict with the keys {list(methods)}.")
    return data[name] if is_by_method else data
