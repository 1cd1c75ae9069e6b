"""Offers a graph to each delegate in turn, checks what they make of it, and says what happened."""

import difflib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from torch import Tensor

from castiron._ir.delegated import Delegated
from castiron._ir.graph import Graph, Node, Op, Value
from castiron._ir.rewrite import drop_dead_code
from castiron._ir.sizes import symbols
from castiron._passes.strip import stripped
from castiron._quantise.recipe import is_inside
from castiron._reference.interpreter import interpret
from castiron._reference.model import Model
from castiron._reference.tensors import to_array
from castiron._support.errors import CompileError
from castiron._verify.probes import inputs_at, probe_points
from castiron.delegates._check import difference
from castiron.delegates._child import try_all
from castiron.delegates._interface import Delegate
from castiron.delegates._partition import Cut, in_stages, operators, symbols_of, with_regions
from castiron.delegates._region import Region

_PLACES_SHOWN = 3

Reasons = dict[Node, str]  # why castiron keeps a node


def check_modules(delegates: Sequence[Delegate], graphs: Sequence[Graph]) -> None:
    """A mistyped name would otherwise keep nothing out."""
    modules = sorted({node.origin.module for graph in graphs for node in graph.nodes})
    for path in (path for delegate in delegates for path in delegate.keep_modules):
        if not any(is_inside(module, path) for module in modules):
            near = ", ".join(map(repr, difflib.get_close_matches(path, modules, cutoff=0)))
            raise CompileError(
                f"keep_modules names {path!r}, but no layer of the model is in that module. "
                f"The nearest are: {near}."
            )


def place(graph: Graph, model: Model, delegate: Delegate, strip: bool = False) -> tuple[Graph, str]:
    """The graph with the delegate's regions as single nodes, and what to tell the user."""
    offered = [node for node in operators(graph) if not isinstance(node.op, Delegated)]
    kept: Reasons = {x: why for x in offered if (why := _refusal(graph, x, delegate))}
    stages = in_stages(graph, set(offered) - kept.keys())
    cuts = []
    for members in filter(None, stages[1::2]):
        if len(members) < delegate.min_block_size and not delegate.require_full:
            why = f"its region is smaller than min_block_size, {delegate.min_block_size}"
            kept |= dict.fromkeys(members, why)
        else:
            cuts.append(Cut(graph, members))
    if delegate.dry_run:
        return graph, "\n".join(_report(delegate, "would run", cuts, kept, offered, is_full=True))
    _insist(delegate, kept)

    done: dict[Cut, Op] = {}
    failed: Reasons = {}
    regions = _with_examples(graph, model, cuts, strip)
    for cut, region, trial in zip(cuts, regions, try_all(delegate, regions), strict=True):
        if why := trial.failure or difference(region, trial.results, delegate.is_exact):
            failed |= dict.fromkeys(cut.members, f"its region fell back: {why}")
            continue
        types = tuple(value.type for value in cut.graph.outputs)
        names = tuple(dict.fromkeys(node.op.name for node in cut.members))
        work = sum(node.flops for node in cut.members)
        done[cut] = Delegated(delegate.name, trial.payload, types, names, work)
    _insist(delegate, failed)
    lines = _report(delegate, "runs", list(done), failed, offered, is_full=False)
    return drop_dead_code(with_regions(graph, stages, done)), "\n".join(lines)


def _refusal(graph: Graph, node: Node, delegate: Delegate) -> str | None:
    if node.op.name in delegate.keep_operators:
        return "keep_operators names it"
    if any(is_inside(node.origin.module, path) for path in delegate.keep_modules):
        return "keep_modules names it"
    given = {s for value in graph.inputs for size in value.shape for s in symbols(size)}
    if node.op.has_effect or not symbols_of([node]) <= given:
        return "its size or its work depends on data"
    if any(state.value in node.inputs for state in graph.state):
        return "it reads state"
    return delegate.refusal(Region(Cut(graph, [node]).graph))


def _insist(delegate: Delegate, kept: Reasons) -> None:
    if delegate.require_full and kept:
        head = f"require_full is on, but {delegate.name} would leave these to castiron:"
        raise CompileError("\n".join([head, *_reasons(kept)]))


def _with_examples(graph: Graph, model: Model, cuts: Sequence[Cut], strip: bool) -> list[Region]:
    preambles = tuple(node for cut in cuts for node in cut.preamble)
    wanted = {value for cut in cuts for value in cut.graph.inputs}
    graph = replace(graph, nodes=graph.nodes + preambles)
    probes = (inputs_at(model, x) for x in probe_points(model) if all(x.values()))
    calls: list[Mapping[Value, Tensor]] = []
    for inputs in (model.example, *probes) if cuts else ():
        try:
            calls.append(interpret(graph, inputs, keep=wanted))
        except (RuntimeError, IndexError) as problem:
            if not calls:
                raise CompileError(f"The model fails on its example inputs: {problem}") from None
    return [
        Region(
            stripped(x.graph) if strip else x.graph,
            [[to_array(call[v].contiguous()) for v in x.graph.inputs] for call in calls],
        )
        for x in cuts
    ]


def _report(
    delegate: Delegate,
    verb: str,
    cuts: Sequence[Cut],
    kept: Reasons,
    offered: Sequence[Node],
    is_full: bool,
) -> Iterator[str]:
    taken = [node for cut in cuts for node in cut.members]
    work = sum(node.flops for node in offered)
    share = f", {sum(node.flops for node in taken) / work:.0%} of the arithmetic" if work else ""
    regions = f"{len(cuts)} region{'s' * (len(cuts) != 1)}"
    yield f"{delegate.name} {verb} {len(taken)} of {len(offered)} operators{share}, in {regions}."
    names = dict.fromkeys(node.op.name for node in offered)
    for name in (name for name in delegate.keep_operators if name not in names):
        yield f"keep_operators names {name!r}, but the operators are: {', '.join(names)}."
    for number, cut in enumerate(cuts, 1) if is_full else ():
        first, last = (str(cut.members[end].origin) or "forward" for end in (0, -1))
        counts = Counter(node.op.name for node in cut.members)
        ports = (", ".join(str(x.type) for x in xs) for xs in (cut.graph.inputs, cut.graph.outputs))
        yield f"  region {number}, from {first} to {last}"
        yield f"    {', '.join(f'{count} {name}' for name, count in counts.items())}"
        yield f"    {' -> '.join(ports)}"
    if kept:
        yield from ("castiron keeps:", *_reasons(kept))


def _reasons(kept: Reasons) -> Iterator[str]:
    for why in dict.fromkeys(kept.values()):
        nodes = [node for node, reason in kept.items() if reason == why]
        places = list(dict.fromkeys(str(node.origin) or "forward" for node in nodes))
        more = f", and {len(places) - _PLACES_SHOWN} more" * (len(places) > _PLACES_SHOWN)
        yield f"  {', '.join(dict.fromkeys(node.op.name for node in nodes))}: {why}"
        yield f"    in {', '.join(places[:_PLACES_SHOWN])}{more}"
