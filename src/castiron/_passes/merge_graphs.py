"""Makes one graph of two that the same model gave, each right where its own guards hold.

Where one does the other's work too, it is kept alone. Otherwise the nodes that they share run
first, and a Branch on the sizes chooses between the rest.
"""

import functools
import itertools
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import fields, is_dataclass, replace
from typing import Any

import numpy as np
import xxhash

from castiron._ir import ops
from castiron._ir.builder import Builder
from castiron._ir.conditions import Points, always, both, either, evaluate, holds_at, select
from castiron._ir.dynamic import Branch
from castiron._ir.graph import Graph, Guard, Node, Origin, TensorType, Value, Write
from castiron._ir.rewrite import drop_dead_code
from castiron._ir.sizes import Size, Symbol, Symbolic, product, symbols, upper
from castiron._passes.deduplicate_constants import deduplicate_constants
from castiron._support.dtypes import DType


def condition_of(graph: Graph) -> Size:
    return both(*(guard.holds for guard in graph.guards))


def merge_graphs(first: Graph, second: Graph, points: Points, origin: Origin) -> Graph:
    """They have the same symbols, and results of the same ranks and dtypes, at all of `points`."""
    first, second = deduplicate_constants([first, _on_ports_of(first, second)])
    in_first, in_second = (holds_at(condition_of(graph), points) for graph in (first, second))
    relaxed = (replace(g, holds=either(g.holds, condition_of(second))) for g in first.guards)
    guards = tuple(guard for guard in relaxed if not always(guard.holds))

    twins = _Twins(first, second, select(points, in_second & ~in_first))
    if twins.are_all:
        return replace(first, guards=guards)
    if _Twins(second, first, select(points, in_first & ~in_second)).are_all:
        return replace(second, guards=guards)
    return _branched(first, second, twins, guards, origin)


def _on_ports_of(first: Graph, second: Graph) -> Graph:
    ports = dict(zip(_ports(second), _ports(first), strict=True))

    def each(values: Iterable[Value]) -> tuple[Value, ...]:
        return tuple(ports.get(value, value) for value in values)

    nodes = tuple(replace(node, inputs=each(node.inputs)) for node in second.nodes)
    writes = tuple(Write(*each((write.target, write.value))) for write in second.writes)
    return Graph(first.inputs, nodes, each(second.outputs), first.state, writes, second.guards)


def _ports(graph: Graph) -> list[Value]:
    return [*graph.inputs, *(state.value for state in graph.state)]


def _targets(*graphs: Graph) -> list[Value]:
    return list(dict.fromkeys(write.target for graph in graphs for write in graph.writes))


def _results(graph: Graph, targets: Sequence[Value]) -> list[Value]:
    written = {write.target: write.value for write in graph.writes}
    return [*graph.outputs, *(written.get(target, target) for target in targets)]


class _Twins:
    """Numbers the values of two graphs, so that those that are equal at `points` get one number."""

    def __init__(self, kept: Graph, other: Graph, points: Points) -> None:
        self._points = points
        self._numbers: dict[Hashable, int] = {}
        self._contents: dict[Value, Hashable] = {}  # the elements, whatever their shape
        self.size = functools.cache(self._size)
        for node in (*kept.nodes, *other.nodes):
            self._number(node)
        theirs = {self.key(value) for node in other.nodes for value in node.outputs}
        self.shared: dict[Hashable, Value] = {}  # of the values that `kept` can make for both
        self.shared_nodes: dict[Node, None] = {}
        for node in kept.nodes:
            makers = (kept.producers[x] for x in node.inputs if x in kept.producers)
            is_wanted = self.key(node.outputs[0]) in theirs or self._is_view(node)
            if is_wanted and all(maker in self.shared_nodes for maker in makers):
                self.shared_nodes[node] = None
                self.shared |= {self.key(value): value for value in node.outputs}
        targets = _targets(kept, other)
        ours, others = (list(map(self.key, _results(graph, targets))) for graph in (kept, other))
        has_effects = any(node.op.has_effect for node in (*kept.nodes, *other.nodes))
        self.are_all = ours == others and not has_effects

    def key(self, value: Value) -> Hashable:
        return self._contents.get(value, value), self._attribute(value.type)

    def _number(self, node: Node) -> None:
        if self._is_view(node):
            self._contents[node.output] = self._contents.get(node.inputs[0], node.inputs[0])
            return
        op = node if node.op.has_effect else self._attribute(node.op)
        for place, value in enumerate(node.outputs):
            made = (op, place, *map(self.key, node.inputs))
            self._contents[value] = self._numbers.setdefault(made, len(self._numbers))

    def _is_view(self, node: Node) -> bool:
        """Whether it gives all of its input's elements, in their order."""
        match node.op:
            case ops.Reshape():
                return self.size(product(node.inputs[0].shape) - product(node.output.shape)) == 0
            case ops.Slice(start=start, step=1):
                moves = [start]
            case ops.Pad(before=before):
                moves = list(before)
            case ops.Expand():
                moves = []
            case _:
                return False
        keeps_type = self._attribute(node.inputs[0].type) == self._attribute(node.output.type)
        return keeps_type and all(self.size(move) == 0 for move in moves)

    def _attribute(self, item: Any) -> Hashable:
        if isinstance(item, Symbolic):
            return self.size(item)
        if isinstance(item, tuple):
            return tuple(map(self._attribute, item))
        if is_dataclass(item):
            parts = (self._attribute(getattr(item, f.name)) for f in fields(item))
            return type(item).__name__, *parts
        return repr(item) if isinstance(item, float) else item  # which tells -0.0 from 0.0

    def _size(self, size: Size) -> Hashable:
        if isinstance(size, int) or not symbols(size) <= self._points.keys():
            return size
        values = np.ascontiguousarray(evaluate(size, self._points), np.int64)
        distinct = values.size == 0 or values.min() < values.max()
        return xxhash.xxh3_128_digest(values.data) if distinct else int(values[0])


def _branched(
    first: Graph, second: Graph, twins: _Twins, guards: tuple[Guard, ...], origin: Origin
) -> Graph:
    targets = _targets(first, second)
    own = {value: value for node in twins.shared_nodes for value in node.outputs}
    lent = {x: twins.shared[key] for x in second.producers if (key := twins.key(x)) in twins.shared}
    arms = [_arm(first, own, targets), _arm(second, lent, targets)]
    operands = tuple(dict.fromkeys(value for arm in arms for value in arm.inputs))
    arms = [replace(arm, inputs=operands) for arm in arms]
    merged: list[Size] = []

    def size(ours: Size, theirs: Size) -> Size:
        if twins.size(ours) == twins.size(theirs):
            return ours
        merged.append(Symbol(f"size{len(merged)}", 0, max(upper(ours), upper(theirs))))
        return merged[-1]

    types = tuple(
        TensorType(ours.dtype, tuple(map(size, ours.shape, theirs.shape)))
        for ours, theirs in zip(arms[0].outputs, arms[1].outputs, strict=True)
    )
    b = Builder()
    for node in twins.shared_nodes:
        b.append(node)
    b.origin = origin
    test = b.scalar(condition_of(first), DType.bool)
    made = iter(b.add_many(Branch(arms[0], arms[1], types, tuple(merged)), test, *operands))
    outputs = tuple(itertools.islice(made, len(first.outputs)))
    writes = tuple(map(Write, targets, made))
    return drop_dead_code(Graph(first.inputs, tuple(b.nodes), outputs, first.state, writes, guards))


def _arm(graph: Graph, outside: dict[Value, Value], targets: Sequence[Value]) -> Graph:
    """What is left of `graph`, given the values that stand for some of its own."""
    b = Builder()

    @functools.cache
    def current(value: Value) -> Value:
        twin = outside.get(value, value)
        return b.reshape(twin, value.shape) if twin.type != value.type else twin

    for node in graph.nodes:
        if node.outputs[0] not in outside:
            b.append(replace(node, inputs=tuple(map(current, node.inputs))))
    outputs = tuple(map(current, _results(graph, targets)))
    arm = drop_dead_code(Graph((), tuple(b.nodes), outputs))
    inputs = (x for x in arm.users if x.data is None and x not in arm.producers)
    return replace(arm, inputs=tuple(inputs))
