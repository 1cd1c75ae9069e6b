"""What rounding costs each layer, and the results."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from castiron._ir import ops
from castiron._ir.builder import Builder
from castiron._ir.graph import Graph, Node, Value
from castiron._reference.answers import balanced_decibels, decibels, informative
from castiron._reference.interpreter import interpret
from castiron._support import spill
from castiron._support.dtypes import FLOATS, DType

SUFFERS_BELOW = 15  # decibels; eight bits give most layers some 35


def noise_of_layers(
    graph: Graph,
    swap: Callable[[Builder, Node], Value | tuple[Value, ...] | None],
    inputs: Sequence[Tensor],
) -> tuple[dict[Node, float], list[Tensor]]:
    """In decibels, for each layer that `swap` replaces, while its input is still exact.

    The same run gives the graph's own outputs, which come second.
    """
    b, twins = Builder(), dict[Value, Node]()
    for node in graph.nodes:
        b.append(node)
        if twin := swap(b, node):
            twins[twin[0] if isinstance(twin, tuple) else twin] = node
    exact = dict.fromkeys((layer.outputs[0] for layer in twins.values()), np.empty(0))
    found = {}

    def compare(value: Value, tensor: Tensor) -> Tensor:
        if value in exact:
            exact[value] = tensor.numpy()
        elif layer := twins.get(value):
            found[layer] = decibels(tensor.numpy(), exact.pop(layer.outputs[0]))
            spill.release()
            return tensor.new_empty(0)
        return tensor

    tensors = interpret(replace(graph, nodes=tuple(b.nodes)), inputs, compare, keep=())
    return found, [tensors[value] for value in graph.outputs]


@dataclass(frozen=True)
class Loss:
    """Of one output. Magnitudes have decibels, and labels a share of elements that differ."""

    text: str
    decibels: float = 0
    balanced_decibels: float = 0
    share: float = 1  # of its informative elements


def in_words(found: float) -> str:
    return "exact" if found == math.inf else f"{found:.1f} dB"


def is_magnitude(graph: Graph, value: Value) -> bool:
    """As against a label. The pixels of an image are magnitudes, even as bytes."""
    while value.dtype not in FLOATS and value.dtype != DType.bool:
        node = graph.producers.get(value)
        if not node or not node.op.keeps_values:
            return False
        value = node.inputs[0]
    return value.dtype in FLOATS


def _is_ranked(graph: Graph, value: Value) -> bool:
    """Whether sorting picks its elements after the last layer, as it picks a detector's boxes."""
    seen, pending = set[Node](), [value]
    while pending:
        node = graph.producers.get(pending.pop())
        if node and node not in seen and not node.op.has_weights:
            seen.add(node)
            pending += node.inputs
    return any(isinstance(node.op, ops.Argsort) for node in seen)


def loss_of(
    got: np.ndarray, want: np.ndarray, of_magnitudes: bool, is_ranked: bool = False
) -> Loss:
    if got.shape != want.shape:
        return Loss(f"shape {list(got.shape)}, where float32 gives {list(want.shape)}")
    if not of_magnitudes:
        count = int(np.sum(got != want))
        return Loss(f"{count} of {want.size} differ", share=count / max(informative(want), 1))
    got, want = got.astype(float), want.astype(float)
    found = decibels(got, want)
    why = (
        "but rows with close scores may have changed places"
        if is_ranked
        else "so much of it is noise"
    )
    warning = f", {why}" * (found < SUFFERS_BELOW)
    return Loss(in_words(found) + warning, found, balanced_decibels(got, want))


def noise_of_outputs(graph: Graph, inputs: Sequence[Tensor], exact: Sequence[Tensor]) -> list[Loss]:
    tensors = interpret(graph, inputs, keep=())
    return [
        loss_of(
            tensors[value].double().numpy(),
            want.double().numpy(),
            is_magnitude(graph, value),
            _is_ranked(graph, value),
        )
        for value, want in zip(graph.outputs, exact, strict=True)
    ]
