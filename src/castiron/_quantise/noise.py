"""What rounding costs each layer, and the results."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor

from castiron._answers import decibels
from castiron._capture.interpreter import interpret
from castiron._graph.builder import Builder
from castiron._graph.graph import Graph, Node, Value


def noise_of_layers(
    graph: Graph, swap: Callable[[Builder, Node], Value | None], inputs: Sequence[Tensor]
) -> dict[Node, float]:
    """In decibels, for each layer that `swap` replaces, while its input is still exact."""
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

    interpret(replace(graph, nodes=tuple(b.nodes)), inputs, compare, keep=())
    return found


def noise_of_outputs(exact: Graph, narrow: Graph, inputs: Sequence[Tensor]) -> list[float]:
    def outputs(graph: Graph) -> list[np.ndarray]:
        tensors = interpret(graph, inputs, keep=())
        return [tensors[value].double().numpy() for value in graph.outputs]

    pairs = zip(outputs(narrow), outputs(exact), strict=True)
    return [decibels(got, want) if got.shape == want.shape else 0.0 for got, want in pairs]
