"""Tells a near tie from a fault, where floats decide what the rest of a model gets.

Two scores that differ only by rounding can swap two boxes after NMS, and then no answer compares.
So the floats that decide are compared first, and the reference goes on from the program's own.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch

from castiron._ir.graph import Value
from castiron._reference.answers import TOLERANCE, error
from castiron._reference.interpreter import interpret
from castiron._reference.model import Model
from castiron._reference.tensors import comparable, to_tensor
from castiron._runtime.program import Program, run_ports
from castiron._support.errors import Error
from castiron._verify.ties import deciders

Rebuild = Callable[[Model], Program]


def with_own_decisions(
    model: Model, rebuild: Rebuild, inputs: Sequence[torch.Tensor], results: Sequence[Value]
) -> list[np.ndarray] | None:
    """The graph's `results`, if it decides from the compiled floats wherever those are right."""
    graph, signature = model.graph, model.signature
    if not (floats := deciders(graph)):
        return None
    names = (*signature.output_names, *("decider" for _ in floats))
    exposing = replace(
        model,
        graph=replace(graph, outputs=(*graph.outputs, *floats)),
        signature=replace(signature, output_names=names),
    )
    try:
        found = run_ports(rebuild(exposing), [x.clone() for x in inputs])
    except Error:
        return None
    ours = dict(zip(floats, found[len(graph.outputs) :], strict=True))

    def if_close(value: Value, tensor: torch.Tensor) -> torch.Tensor:
        is_close = value in ours and error(ours[value], tensor.numpy(force=True)) <= TOLERANCE
        return to_tensor(ours[value], value.dtype) if is_close else tensor

    tensors = interpret(graph, inputs, if_close, keep=())
    return [comparable(tensors[value]) for value in results]
