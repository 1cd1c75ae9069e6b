"""Turns an ONNX model into a Graph and the way to call it."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from castiron._format.bundle import Parameter, Tree
from castiron._frontends.onnx.context import Context, Findings
from castiron._frontends.onnx.dimensions import (
    Bounds,
    dimensions,
    graph_inputs,
    how_to_bound,
    input_values,
    read_bounds,
    with_example_sizes,
)
from castiron._frontends.onnx.examples import given_example, made_up_example
from castiron._frontends.onnx.files import File, open_file
from castiron._frontends.onnx.idioms import fuse_idioms
from castiron._frontends.onnx.importer import Importer
from castiron._frontends.onnx.model import OnnxModel
from castiron._frontends.torch.limits import LEAST_LIMIT, affordable_limit
from castiron._ir import ops
from castiron._ir.conditions import evaluate
from castiron._ir.graph import Graph, State, Value, Write, constant
from castiron._ir.sizes import Symbol, symbols
from castiron._reference.model import Signature, chosen_outputs
from castiron._reference.tensors import to_constant
from castiron._support.errors import CompileError
from castiron._verify.probes import example_point, pinned_sizes

_ATTACHMENT = "onnx-bounds"


def capture_onnx(
    source: Any,
    args: Any,
    kwargs: Mapping[str, Any] | None,
    dynamic_shapes: Any,
    outputs: Sequence[str] | None,
) -> OnnxModel:
    """It reads the graph again if a reading shows that it needs a bound, or an input's value."""
    file = open_file(source)
    ports = graph_inputs(file.proto.graph)
    names = [port.name for port in ports]
    example, bounds = given_example(names, args, kwargs), read_bounds(dynamic_shapes, ports)
    bounds = bounds if example is None else with_example_sizes(bounds, ports, example)
    inputs, signature = input_values(ports, bounds, example), _signature(file, names, outputs)
    fixed, notes = dict[str, Tensor](), list[str]()
    while True:
        findings, refusal = Findings(bounds), None
        try:
            graph = _read(file, inputs, fixed, signature, findings)
        except CompileError as error:
            refusal = error
        if example is not None and (wanted := sorted(findings.wanted_inputs - fixed.keys())):
            fixed |= {name: example[names.index(name)] for name in wanted}
        elif refusal:
            raise refusal
        elif findings.unbounded:
            bounds |= _chosen_bounds(file, graph, signature, findings, notes)
        else:
            break
    _refuse_unknown_names(file, findings)
    notes += (
        f"The input {name!r} decides a shape or an axis, so the program takes only the example's "
        f"value for it, {x.tolist()}."
        for name, x in fixed.items()
    )
    graph = fuse_idioms(graph)
    model = OnnxModel(
        graph,
        signature,
        file,
        made_up_example(graph) if example is None else example,
        findings,
        fixed,
        is_made_up=example is None,
        notes=tuple(notes),
    )
    _refuse_pinned_sizes(model)
    return model


def attachment(model: OnnxModel) -> dict[str, bytes]:
    """With it, a later check reads the model within the same bounds."""
    bounds = {name: (x.start, x.stop, x.step) for name, x in model.findings.bounds.items()}
    return {_ATTACHMENT: json.dumps(bounds).encode()}


def attached_bounds(attachments: Mapping[str, bytes]) -> Bounds | None:
    stored = attachments.get(_ATTACHMENT)
    return None if stored is None else {k: range(*x) for k, x in json.loads(bytes(stored)).items()}


def _signature(file: File, inputs: Sequence[str], outputs: Sequence[str] | None) -> Signature:
    known = [port.name for port in file.proto.graph.output]
    names = chosen_outputs(known if outputs is None else outputs, known, known)
    kept = tuple(dict.fromkeys(names))
    fields = [[name, {"tensor": kept.index(name)}] for name in names]
    result: Tree = {"record": fields} if len(names) > 1 else {"tensor": 0}
    parameters = tuple(Parameter(name, {"tensor": i}, True) for i, name in enumerate(inputs))
    taken, places = tuple(range(len(inputs))), tuple(map(known.index, kept))
    return Signature(parameters, tuple(inputs), taken, tuple(inputs), result, kept, places)


def _read(
    file: File,
    inputs: Sequence[Value],
    fixed: Mapping[str, Tensor],
    signature: Signature,
    findings: Findings,
) -> Graph:
    c = Context(findings)
    c.guarded.update(symbol for x in inputs for size in x.shape for symbol in symbols(size))
    values = {x.name: _pinned(c, x, fixed[x.name]) if x.name in fixed else x for x in inputs}
    outputs = Importer(file).run(c, values, signature.output_names)
    for name, result in zip(signature.output_names, outputs, strict=True):
        if not isinstance(result, Value):
            raise CompileError(
                f"Cannot compile the output {name!r}: it is a sequence, an optional, or of a type "
                "that castiron lacks. Leave it out with `outputs`."
            )
    graph = Graph(tuple(inputs), (), tuple(outputs), guards=tuple(c.guards))
    if findings.draws:
        state = State(stream := findings.stream, np.zeros(3, np.int64))
        next_call = c.apply("add", stream, constant(np.array([0, 1, 0])))
        graph = replace(graph, state=(state,), writes=(Write(stream, next_call),))
    return replace(graph, nodes=tuple(c.nodes))


def _pinned(c: Context, x: Value, example: Tensor) -> Value:
    """The example's value. A call with another is refused."""
    known = to_constant(example.clone())
    is_same = c.add(
        ops.Reduce("amin", (0,)), c.reshape(c.apply("eq", x, known), (example.numel(),))
    )
    c.require(
        c.bind(is_same, 0, 1), f"input '{x.name}' was fixed to {example.tolist()} at compile time"
    )
    return known


def _chosen_bounds(
    file: File, graph: Graph, signature: Signature, findings: Findings, notes: list[str]
) -> dict[str, range]:
    """For sizes from data: what follows from the bound on an output's dimension, or a default."""
    sizes = {name: findings.data_sizes[name] for name in findings.unbounded}
    limit = affordable_limit(graph, lambda size: not symbols(size).isdisjoint(sizes.values()))
    chosen = {}
    for name, size in sizes.items():
        if isinstance(size, Symbol) and (
            implied := list(_implied(file, graph, signature, findings, size))
        ):
            chosen[name] = range(min(implied) + 1)
            continue
        if limit == LEAST_LIMIT:
            raise CompileError(
                "castiron plans memory ahead of time, so it needs a bound on each size that comes "
                f"from data. These are named after their nodes: {', '.join(sizes)}. "
                f"{how_to_bound(sizes)}"
            )
        chosen[name] = range((size if isinstance(size, int) else limit) + 1)
        notes.append(
            f"Data decides the size {name}, and a call in which it passes {chosen[name][-1]} will "
            f"be refused. For another bound, and less memory with a lower one: --dim {name}=0..N"
        )
    return chosen


def _implied(
    file: File, graph: Graph, signature: Signature, findings: Findings, symbol: Symbol
) -> Iterator[int]:
    for place, value in zip(signature.kept, graph.outputs, strict=True):
        for name, size in zip(
            dimensions(file.proto.graph.output[place]), value.shape, strict=False
        ):
            if name in findings.bounds and symbols(size) == {symbol}:
                most = findings.bounds[str(name)][-1]
                tried = np.arange(min(most, 1 << 24) + 1)
                yield int(tried[evaluate(size, {symbol: tried}) <= most].max(initial=0))


def _refuse_pinned_sizes(model: OnnxModel) -> None:
    for symbol in pinned_sizes(model):
        guard = next(x for x in model.graph.guards if symbol in symbols(x.holds))
        size = (example_point(model) or {})[symbol]
        raise CompileError(
            f"The file calls {symbol} dynamic, but its nodes work only where that is {size}: "
            f"{guard.message}. Give it that one size, or export the model again."
        )


def _refuse_unknown_names(file: File, findings: Findings) -> None:
    graph = file.proto.graph
    own = [x for port in graph_inputs(graph) for x in dimensions(port) if isinstance(x, str)]
    known = [*dict.fromkeys(own), *findings.data_sizes]
    of_outputs = {name for port in graph.output for name in dimensions(port)}
    if unknown := [name for name in findings.bounds if name not in (*known, *of_outputs)]:
        those = f"It has: {', '.join(known)}." if known else "The file fixes all of its sizes."
        raise CompileError(f"The model has no open dimension named {unknown[0]!r}. {those}")
