"""Tells a near tie from a fault, where floats decide which elements the rest of a model gets.

Two scores that differ only by rounding can swap two boxes after NMS, and then no answer compares.
So the floats that decide are compared first, and the reference goes on from the program's own.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch

from castiron._answers import TOLERANCE, error
from castiron._capture import Captured
from castiron._capture.interpreter import interpret
from castiron._capture.tensors import to_tensor
from castiron._dtypes import DType
from castiron._errors import Error
from castiron._graph import dynamic, ops
from castiron._graph.graph import Graph, Value
from castiron._program import Program, run_ports
from castiron._verify.comparable import comparable

Rebuild = Callable[[Captured], Program]


def differs_only_by_close_decisions(
    captured: Captured,
    rebuild: Rebuild,
    inputs: Sequence[torch.Tensor],
    got: Sequence[np.ndarray],
    want: Sequence[np.ndarray],
) -> bool:
    graph, signature = captured.graph, captured.signature
    deciders = _deciders(graph)
    if graph.writes or not deciders or not _agree(graph, interpret(graph, inputs), want):
        return False
    names = (*signature.output_names, *("decider" for _ in deciders))
    exposing = replace(
        captured,
        graph=replace(graph, outputs=(*graph.outputs, *deciders)),
        signature=replace(signature, output_names=names),
    )
    try:
        ours = dict(zip(deciders, run_ports(rebuild(exposing), inputs)[len(got) :], strict=True))
    except Error:
        return False

    def if_close(value: Value, tensor: torch.Tensor) -> torch.Tensor:
        is_close = value in ours and error(ours[value], tensor.numpy(force=True)) <= TOLERANCE
        return to_tensor(ours[value], value.dtype) if is_close else tensor

    return _agree(graph, interpret(graph, inputs, if_close), got)


def _deciders(graph: Graph) -> list[Value]:
    choosers = dynamic.Selection | dynamic.Branch | ops.Argsort
    if not any(isinstance(node.op, choosers) for node in graph.nodes):
        return []
    found = (
        value
        for node in graph.nodes
        if isinstance(node.op, dynamic.Suppress)
        or node.op.name.startswith("arg")
        or node.op.name in ops.PREDICATES
        for value in node.inputs
        if value.dtype == DType.float32 and value in graph.producers
    )
    return list(dict.fromkeys(found))


def _agree(graph: Graph, tensors: dict[Value, torch.Tensor], answer: Sequence[np.ndarray]) -> bool:
    pairs = zip(answer, graph.outputs, strict=True)
    return all(error(array, comparable(tensors[value])) <= TOLERANCE for array, value in pairs)
