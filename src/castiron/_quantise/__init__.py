"""Quantisation: from a float32 Graph to one on narrower numbers, and what that cost each layer."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from castiron._dtypes import DType
from castiron._errors import CompileError
from castiron._graph import ops
from castiron._graph.builder import Builder
from castiron._graph.dynamic import all_nodes
from castiron._graph.graph import Graph, Node, Origin, Value
from castiron._quantise.noise import SUFFERS_BELOW, Loss, noise_of_layers
from castiron._quantise.schemes import BYTES, SHORTS, Schemes, is_layer, weight_of
from castiron._quantise.static import Static
from castiron._recipe import CALIBRATED, Recipe


@dataclass
class Account:
    """What became of one graph's layers."""

    layers: int
    sample: Sequence[Tensor]  # on which noise is measured
    noise: list[tuple[float, Origin]] = field(default_factory=list)  # of those that are narrow
    spared: list[tuple[float, Origin]] = field(default_factory=list)
    outputs: Mapping[str, Loss] = field(default_factory=dict)


def quantise(
    graph: Graph, recipe: Recipe, schemes: Schemes, samples: Iterable[Sequence[Tensor]]
) -> tuple[Graph, Account]:
    """Noise is measured on the first sample. Only the static schemes read the others."""
    layers = list(filter(is_layer, graph.nodes))
    tables = {weight_of(layer) for layer in layers if isinstance(layer.op, ops.Gather)}

    spared: set[Node] = set()

    def keeps_float(node: Node) -> bool:
        return node in spared or recipe.keeps_float(node.origin.module)

    def first_that_suits(layer: Node, *names: str | None) -> dict[Node, str]:
        suited = (name for name in names if name and name != "float32" and not keeps_float(layer))
        return next(({layer: name} for name in suited if schemes.suits(name, layer)), {})

    chosen: dict[Node, str] = {}
    for layer in layers:
        chosen |= first_that_suits(layer, recipe.quantize, recipe.precision)

    def calibrated() -> dict[Node, str]:
        return {layer: name for layer, name in chosen.items() if name in CALIBRATED}

    samples = iter(samples)
    first = next(samples)
    op, samples = BYTES if recipe.quantize == "int8" else SHORTS, itertools.chain([first], samples)
    static = Static(graph, calibrated(), keeps_float, op, samples if calibrated() else ())

    def swap(b: Builder, layer: Node, original: Node) -> Value | None:
        match name := chosen.get(original):
            case None:
                return None
            case "int8" | "16a4w":
                return schemes.static(b, layer, op, static.seen(original))
            case "int8-dynamic":
                return schemes.dynamic(b, layer)
            case "w4" | "w8":
                # An embedding suffers most from 4 bits, and so does an output layer tied to it.
                is_table = weight_of(original) in tables
                return schemes.grouped(b, layer, 4 if name == "w4" and not is_table else 8)
        return schemes.halved(b, layer, DType[name])

    noise = noise_of_layers(graph, lambda b, node: swap(b, node, node), first)
    account = Account(sum(map(is_layer, all_nodes(graph))), first)
    for layer, decibels in noise.items():
        if chosen[layer] in CALIBRATED and static.saw_only_zeros(layer):
            raise CompileError(
                f"The input of {layer.origin} is zero or empty in every calibration sample, so it "
                "has no range. Give samples that reach it, or name it in keep_float."
            )
        if chosen[layer] == "int8" and decibels < SUFFERS_BELOW:
            del chosen[layer]
            chosen |= first_that_suits(layer, recipe.precision)
            spared.add(layer)
            account.spared.append((decibels, layer.origin))
        else:
            account.noise.append((decibels, layer.origin))
    static.choose(calibrated())
    return static.rewrite(swap), account
