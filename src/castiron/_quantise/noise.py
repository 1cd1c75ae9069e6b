"""What rounding costs each layer, and the results."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from castiron._answers import decibels
from castiron._capture.interpreter import interpret
from castiron._graph.builder import Builder
from castiron._graph.graph import Graph, Node, Value

SUFFERS_BELOW = 15  # decibels; eight bits give most layers some 35


def noise_of_layers(
    graph: Graph, swap: Callable[[Builder, Node], Value | None], inputs: Sequence[Tensor]
) -> tuple[dict[Node, float], list[Tensor]]:
    """In decibels, for each layer that `swap` replaces, while its input is still exact.

    The same run gives the graph's own outputs, which come second.
    """
    b, twins = Builder(), dict[Value, Node]()
    for node in graph.nodes:
        b.append(node)
        if twin := swap(b, node):
            twins[twin] = node
    exact = dict.fromkeys((layer.output for layer in twins.values()), np.empty(0))
    found = {}

    def compare(value: Value, tensor: Tensor) -> Tensor:
        if value in exact:
            exact[value] = tensor.numpy()
        elif layer := twins.get(value):
            found[layer] = decibels(tensor.numpy(), exact.pop(layer.output))
            return tensor.new_empty(0)
        return tensor

    tensors = interpret(replace(graph, nodes=tuple(b.nodes)), inputs, compare, keep=())
    return found, [tensors[value] for value in graph.outputs]


@dataclass(frozen=True)
class Loss:
    """Of one output. Floats have decibels, and other types a share of elements that differ."""

    text: str
    decibels: float = 0
    share: float = 1


def in_words(found: float) -> str:
    return "exact" if found == math.inf else f"{found:.1f} dB"


def noise_of_outputs(
    narrow: Graph, inputs: Sequence[Tensor], exact: Sequence[Tensor]
) -> list[Loss]:
    def loss(got: Tensor, want: Tensor) -> Loss:
        if got.shape != want.shape:
            return Loss(f"shape {list(got.shape)}, where float32 gives {list(want.shape)}")
        if not want.is_floating_point():
            count = int((got != want).sum())
            return Loss(f"{count} of {want.numel()} differ", share=count / max(want.numel(), 1))
        found = decibels(got.double().numpy(), want.double().numpy())
        warning = ", so much of it is noise" * (found < SUFFERS_BELOW)
        return Loss(in_words(found) + warning, found)

    tensors = interpret(narrow, inputs, keep=())
    return [loss(tensors[value], want) for value, want in zip(narrow.outputs, exact, strict=True)]
