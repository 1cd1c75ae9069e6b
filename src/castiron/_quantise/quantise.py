"""Quantisation: from a float32 Graph to one of lower precision, and what that cost each layer."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from torch import Tensor

from castiron._ir import ops
from castiron._ir.builder import Builder
from castiron._ir.dynamic import all_nodes
from castiron._ir.experts import IndexedLinear
from castiron._ir.graph import Graph, Node, Origin, Value, are_equal_constants
from castiron._ir.recurrent import Recurrent
from castiron._ir.rewrite import rewrite
from castiron._quantise.calibration import Calibration
from castiron._quantise.gptq import fit_in_order
from castiron._quantise.noise import SUFFERS_BELOW, Loss, noise_of_layers, noise_of_outputs
from castiron._quantise.recipe import CALIBRATED, Recipe
from castiron._quantise.schemes import BYTES, SHORTS, Schemes, is_layer, weight_of
from castiron._support.dtypes import DType


@dataclass(frozen=True)
class Report:
    """What became of one graph's layers."""

    layers: int
    sample: Sequence[Tensor]  # on which noise is measured
    answers: Sequence[Tensor]  # the float graph's, on the sample
    noise: Sequence[tuple[float, Origin]]  # of those that are quantised
    kept_float: Sequence[tuple[float, Origin]]
    outputs: Mapping[str, Loss] = field(default_factory=dict)

    def with_outputs(self, graph: Graph, names: Sequence[str]) -> "Report":
        found = noise_of_outputs(graph, self.sample, self.answers)
        return replace(self, outputs=dict(zip(names, found, strict=True)))


def quantise(
    graph: Graph,
    recipe: Recipe,
    schemes: Schemes,
    samples: Iterable[Sequence[Tensor]],
    other_methods: Iterable[Graph] = (),
) -> tuple[Graph, Report]:
    """Noise is measured on the first sample. Only the static schemes read the others."""
    layers = list(filter(is_layer, graph.nodes))
    tables = _tables(layers) | _tied_elsewhere(layers, other_methods)

    kept_float: dict[Node, float] = {}

    def keeps_float(node: Node) -> bool:
        return node in kept_float or recipe.keeps_float(node.origin.module)

    def first_that_suits(layer: Node, *names: str | None) -> dict[Node, str]:
        suited = (name for name in names if name and name != "float32" and not keeps_float(layer))
        return next(({layer: name} for name in suited if schemes.suits(name, layer)), {})

    chosen: dict[Node, str] = {}
    tied = tables & {weight_of(layer) for layer in layers if isinstance(layer.op, ops.Linear)}
    in_blocks = tables if recipe.rounds_tables else tied
    for layer in layers:
        # An embedding cannot read its rows from weights that are rotated.
        is_table = recipe.quantize == "int8-dynamic" and weight_of(layer) in in_blocks
        # A recurrent layer feeds its errors back, so it keeps 8 bits, and a state of 16 or more.
        is_w8 = is_table or (recipe.quantize and isinstance(layer.op, Recurrent))
        # Experts have kernels only for weights in blocks.
        is_w8 = is_w8 or (
            isinstance(layer.op, IndexedLinear) and recipe.quantize not in (None, "w4")
        )
        chosen |= first_that_suits(layer, "w8" if is_w8 else recipe.quantize, recipe.precision)

    samples = iter(samples)
    first, op, calibration = next(samples), BYTES if recipe.quantize == "int8" else SHORTS, None
    if calibrated := {layer: name for layer, name in chosen.items() if name in CALIBRATED}:
        calibration = Calibration(
            graph, calibrated, keeps_float, op, itertools.chain([first], samples)
        )

    def swap(b: Builder, layer: Node) -> Value | tuple[Value, ...] | None:
        original = graph.producers[layer.outputs[0]]
        match name := chosen.get(original):
            case None:
                return None
            case _ if isinstance(layer.op, Recurrent):
                return schemes.recurrent(b, layer.op, layer, name)
            case _ if isinstance(layer.op, IndexedLinear):
                return schemes.indexed(b, layer.op, layer, name)
            case "int8" | "16a4w":
                assert calibration
                return schemes.static(b, layer, op, calibration.seen(original))
            case "int8-dynamic":
                return schemes.dynamic(b, layer)
            case "w4" | "w8":
                # An embedding suffers most from 4 bits, and so does an output layer tied to it.
                is_table = weight_of(original) in tables
                return schemes.grouped(b, layer, 4 if name == "w4" and not is_table else 8)
        return schemes.halved(b, layer, DType[name])

    noise, answers = noise_of_layers(graph, swap, first)
    for layer, decibels in list(noise.items()):
        if chosen[layer] == "int8" and decibels < SUFFERS_BELOW:
            del chosen[layer], calibrated[layer]
            chosen |= first_that_suits(layer, recipe.precision)
            kept_float[layer] = noise.pop(layer)
    if calibration and kept_float:
        calibration.choose(calibrated)
    count = sum(map(is_layer, all_nodes(graph)))
    report = Report(count, first, answers, _by_origin(noise), _by_origin(kept_float))
    return calibration.rewrite(swap) if calibration else rewrite(graph, swap), report


def fit_4_bits(
    graph: Graph, recipe: Recipe, schemes: Schemes, calls: Sequence[Sequence[Tensor]]
) -> None:
    """Has `schemes` round the linear layers of `w4` to suit their inputs in these calls."""
    layers = list(filter(is_layer, graph.nodes))
    tables = _tables(layers)
    linear = (x for x in layers if isinstance(x.op, ops.Linear) and weight_of(x) not in tables)
    chosen = {
        x for x in linear if not recipe.keeps_float(x.origin.module) and schemes.suits("w4", x)
    }
    fit_in_order(graph, chosen, calls, schemes.fit)


def _tables(layers: Iterable[Node]) -> set[Value]:
    return {weight_of(layer) for layer in layers if isinstance(layer.op, ops.Gather)}


def _tied_elsewhere(layers: Sequence[Node], methods: Iterable[Graph]) -> set[Value]:
    """Weights that other methods read as embeddings. Rounded alike, they are stored once."""
    tables = _tables(node for graph in methods for node in graph.nodes if is_layer(node))
    weights = {weight_of(x) for x in layers if isinstance(x.op, ops.Linear)} - _tables(layers)
    return {x for x in weights if any(are_equal_constants(x, table) for table in tables)}


def _by_origin(decibels: Mapping[Node, float]) -> list[tuple[float, Origin]]:
    return [(found, layer.origin) for layer, found in decibels.items()]
