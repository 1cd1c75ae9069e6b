"""Static quantisation: activations get their scales from calibration data."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from castiron._ir.graph import Graph, Node, Value
from castiron._ir.quantised import Quantize
from castiron._ir.rewrite import Rewriter, Rule, rewrite
from castiron._quantise.ranges import Histogram, scale_and_zero
from castiron._quantise.schemes import Calibrated, simulate
from castiron._quantise.storage import families, integer_readers
from castiron._reference.interpreter import after_call, interpret
from castiron._support.errors import CompileError


class Calibration:
    """Calibrates for all `layers`. To quantise only some of them, `choose` those."""

    def __init__(
        self,
        graph: Graph,
        layers: Collection[Node],
        keeps_float: Callable[[Node], bool],
        op: Quantize,
        samples: Iterable[Sequence[Tensor]],
    ) -> None:
        self._graph, self._keeps_float, self._op = graph, keeps_float, op
        held = [value for family in families(graph, layers, keeps_float) for value in family]
        self._histograms = {x: Histogram() for x in [*held, *(n.inputs[0] for n in layers)]}
        self._sums: dict[Node, Tensor] = {}
        self._readers = {
            x: [n for n in graph.users[x] if n and n in layers] for x in self._histograms
        }
        self._count, self._latest = 0, graph
        for inputs in samples:
            self._count += 1
            self._observe(inputs)
        for layer in layers:
            if not self._histograms[layer.inputs[0]].values.any():
                raise CompileError(
                    f"The input of {layer.origin} is zero or empty in every calibration sample, so "
                    "it has no range. Give samples that reach it, or name it in keep_float."
                )
        self.choose(layers)

    def choose(self, layers: Collection[Node]) -> None:
        self._layers, self._held = layers, families(self._graph, layers, self._keeps_float)
        alone = ([layer.inputs[0]] for layer in layers)
        self._parameters: dict[Value, tuple[float, int]] = {}
        for family in (*self._held, *alone):
            if family[0] not in self._parameters:
                seen = [self._histograms[value] for value in family]
                found = scale_and_zero(seen, self._op.low, self._op.high)
                self._parameters |= dict.fromkeys(family, found)

    def seen(self, layer: Node) -> Calibrated:
        return Calibrated(*self._parameters[layer.inputs[0]], self._sums[layer] / self._count)

    def rewrite(self, swap: Rule) -> Graph:
        held = {value for family in self._held for value in family}
        readers = integer_readers(self._graph, self._layers, self._keeps_float)
        rounded: dict[Value, Value] = {}

        def rule(b: Rewriter, node: Node) -> Value | tuple[Value, ...] | None:
            original = self._graph.producers[node.outputs[0]]
            if original in readers and len(node.outputs) == 1 and not node.op.has_effect:
                pairs = list(zip(original.inputs, node.inputs, strict=True))
                for old, new in pairs:
                    if old in held and old not in rounded:
                        rounded[old] = simulate(b, self._op, new, *self._parameters[old])
                node = replace(node, inputs=tuple(rounded.get(*pair) for pair in pairs))
                return swap(b, node) or b.add(node.op, *node.inputs)
            return swap(b, node)

        return rewrite(self._graph, rule)

    def _observe(self, inputs: Sequence[Tensor]) -> None:
        def record(value: Value, tensor: Tensor) -> Tensor:
            if value in self._histograms:
                self._histograms[value].add(tensor)
                for layer in self._readers[value]:
                    axis = layer.op.channel_axis % tensor.ndim
                    others = [a for a in range(tensor.ndim) if a != axis]
                    means = torch.nan_to_num(tensor.mean(others) if others else tensor, 0, 0, 0)
                    self._sums[layer] = self._sums.get(layer, 0) + means
            return tensor

        not_computed = self._histograms.keys() - self._graph.producers
        try:
            given = interpret(self._latest, inputs, record, not_computed)
        except (RuntimeError, IndexError) as problem:
            if self._latest is not self._graph:  # as when a cache is full
                self._latest = self._graph
                return self._observe(inputs)
            raise CompileError(
                f"The model fails on calibration sample {self._count}: {problem}"
            ) from None
        for value in not_computed:
            record(value, given[value])
        if self._graph.state:  # the samples are calls in a row
            self._latest = after_call(self._latest, given)
