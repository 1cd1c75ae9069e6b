"""Makes one graph of two that the same model gave, each right where its own guards hold.

Where one does the other's work too, it is kept alone. Otherwise a Branch on the sizes holds
what differs. The nodes that they share before and after it stay outside, where they are stored once
and can be quantised.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import fields, is_dataclass, replace
from typing import Any

import numpy as np
import xxhash

from castiron._ir import ops
from castiron._ir.builder import Builder
from castiron._ir.conditions import Points, always, both, either, evaluate, holds_at, select
from castiron._ir.dynamic import Branch
from castiron._ir.graph import Graph, Guard, Node, Origin, TensorType, Value, Write, without_repeats
from castiron._ir.rewrite import drop_dead_code, map_values
from castiron._ir.sizes import Size, Symbol, Symbolic, product, symbols, upper
from castiron._passes.deduplicate_constants import deduplicate_constants
from castiron._support.dtypes import DType

Pair = tuple[Value, Value]  # of the first graph, and what the second has in its place


def condition_of(graph: Graph) -> Size:
    return both(*(guard.holds for guard in graph.guards))


def merge_graphs(first: Graph, second: Graph, points: Points, origin: Origin) -> Graph:
    """They have the same symbols, and results of the same ranks and dtypes, at all of `points`."""
    first, second = _with_same_ports(first, second)
    first, second = deduplicate_constants([first, second])
    in_first, in_second = (holds_at(condition_of(graph), points) for graph in (first, second))
    relaxed = (replace(g, holds=either(g.holds, condition_of(second))) for g in first.guards)
    guards = tuple(guard for guard in relaxed if not always(guard.holds))

    numbering = _ValueNumbering(first, second, select(points, in_second & ~in_first))
    if numbering.are_equivalent:
        return replace(first, guards=guards)
    if _ValueNumbering(second, first, select(points, in_first & ~in_second)).are_equivalent:
        return replace(second, guards=guards)
    return _branched(first, second, numbering, guards, origin)


def _with_same_ports(first: Graph, second: Graph) -> tuple[Graph, Graph]:
    """State goes by its name. A graph leaves alone any that only the other has."""
    known = {(x.value.name, x.value.type): x for x in first.state}
    ports = dict(zip(second.inputs, first.inputs, strict=True))
    for x in second.state:
        ports[x.value] = known.setdefault((x.value.name, x.value.type), x).value
    state = tuple(known.values())
    second = map_values(replace(second, state=state), lambda value: ports.get(value, value))
    return replace(first, state=state), second


def _targets(*graphs: Graph) -> list[Value]:
    return list(dict.fromkeys(write.target for graph in graphs for write in graph.writes))


def _results(graph: Graph, targets: Sequence[Value]) -> list[Value]:
    written = {write.target: write.value for write in graph.writes}
    return [*graph.outputs, *(written.get(target, target) for target in targets)]


class _ValueNumbering:
    """Numbers the values of two graphs, so that those that are equal at `points` get one number."""

    def __init__(self, kept: Graph, other: Graph, points: Points) -> None:
        self._points, self._producers = points, kept.producers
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
        self.are_equivalent = ours == others and not has_effects

    def key(self, value: Value) -> Hashable:
        if value.data is not None and 0 in value.data.strides:  # these are not deduplicated
            once = without_repeats(value.data)
            return once.shape, once.tobytes(), value.type
        return self._contents.get(value, value), self._attribute(value.type)

    def is_common(self, ours: Value, theirs: Value) -> bool:
        """Whether `ours` is there before the Branch, and serves both."""
        is_early = ours not in self._producers or self._producers[ours] in self.shared_nodes
        return is_early and self.key(ours) == self.key(theirs)

    def is_identity(self, node: Node) -> bool:
        types = (self._attribute(x.type) for x in (*node.inputs, *node.outputs))
        return self._is_view(node) and len(set(types)) == 1

    def do_alike(self, ours: Node, theirs: Node) -> bool:
        """Whether `ours` can stand for `theirs`, given its operands."""
        if ours.op.has_effect or theirs.op.has_effect:
            return False
        left, right = (
            self._attribute((node.op, tuple(x.type for x in (*node.inputs, *node.outputs))))
            for node in (ours, theirs)
        )
        sizes = (size for value in ours.inputs for size in value.shape)
        are_known = all(symbols(size) <= self._points.keys() for size in sizes)
        pairs = zip(ours.inputs, theirs.inputs, strict=True)
        agree = (
            self.key(a) == self.key(b) or (a.data is None and b.data is None) for a, b in pairs
        )
        return are_known and left == right and all(agree)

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


def _tail(
    first: Graph, second: Graph, numbering: _ValueNumbering, results: Sequence[Pair]
) -> dict[Node, list[Pair]]:
    """The last nodes of `first` that can do the work of `second` too, each with its operands."""
    tail: dict[Node, list[Pair]] = {}
    counterparts: dict[Value, set[Value]] = defaultdict(set)
    in_arm: set[Value] = set()

    def operands(node: Node) -> Sequence[Value] | None:
        wanted = [(place, x) for place, made in enumerate(node.outputs) for x in counterparts[made]]
        if not wanted or node in numbering.shared_nodes or in_arm.intersection(node.outputs):
            return None
        if numbering.is_identity(node):
            return [wanted[0][1]] if len(wanted) == 1 else None
        same = second.producers.get(wanted[0][1])
        if same and numbering.do_alike(node, same) and all(same.outputs[i] is x for i, x in wanted):
            return same.inputs
        return None

    def source(value: Value) -> Value:
        node = second.producers.get(value)
        return source(node.inputs[0]) if node and numbering.is_identity(node) else value

    for ours, theirs in results:
        counterparts[ours].add(source(theirs))
    for node in reversed(first.nodes):
        if (found := operands(node)) is None:
            in_arm.update(node.inputs)
            continue
        tail[node] = list(zip(node.inputs, map(source, found), strict=True))
        for ours, theirs in tail[node]:
            counterparts[ours].add(theirs)
    return dict(reversed(tail.items()))


def _branched(
    first: Graph,
    second: Graph,
    numbering: _ValueNumbering,
    guards: tuple[Guard, ...],
    origin: Origin,
) -> Graph:
    targets = _targets(first, second)
    results = list(zip(_results(first, targets), _results(second, targets), strict=True))
    tail = _tail(first, second, numbering, results)
    early = [
        pair
        for pair in dict.fromkeys(itertools.chain(results, *tail.values()))
        if first.producers.get(pair[0]) not in tail
    ]
    # Where only their checks differ, the Branch still needs a result.
    chosen = [pair for pair in early if not numbering.is_common(*pair)] or early[:1]
    own = {value: value for node in numbering.shared_nodes for value in node.outputs}
    lent = {
        x: numbering.shared[key]
        for x in second.producers
        if (key := numbering.key(x)) in numbering.shared
    }
    arms = [_arm(first, own, [x for x, _ in chosen]), _arm(second, lent, [x for _, x in chosen])]
    operands = tuple(dict.fromkeys(value for arm in arms for value in arm.inputs))
    arms = [replace(arm, inputs=operands) for arm in arms]
    merged: list[Size] = []

    def size(ours: Size, theirs: Size) -> Size:
        if numbering.size(ours) == numbering.size(theirs):
            return ours
        merged.append(Symbol(f"size{len(merged)}", 0, max(upper(ours), upper(theirs))))
        return merged[-1]

    types = tuple(
        TensorType(ours.dtype, tuple(map(size, ours.shape, theirs.shape)))
        for ours, theirs in zip(arms[0].outputs, arms[1].outputs, strict=True)
    )
    b = Builder()
    for node in numbering.shared_nodes:
        b.append(node)
    b.origin = origin
    test = b.scalar(condition_of(first), DType.bool)
    branch = Branch(arms[0], arms[1], types, tuple(merged))
    either_one = dict(zip(chosen, b.add_many(branch, test, *operands), strict=True))
    for node, pairs in tail.items():
        b.append(replace(node, inputs=tuple(either_one.get(pair, pair[0]) for pair in pairs)))
    made = (either_one.get(pair, pair[0]) for pair in results)
    outputs = tuple(itertools.islice(made, len(first.outputs)))
    writes = tuple(map(Write, targets, made))
    return drop_dead_code(Graph(first.inputs, tuple(b.nodes), outputs, first.state, writes, guards))


def _arm(graph: Graph, outside: dict[Value, Value], results: Sequence[Value]) -> Graph:
    """What is left of `graph`, given the values that stand for some of its own."""
    b = Builder()

    @functools.cache
    def current(value: Value) -> Value:
        same = outside.get(value, value)
        for axis, size in enumerate(value.shape):  # equal in this arm, but maybe spelled otherwise
            same = same if same.shape[axis] == size else b.slice(same, axis, 0, size)
        return same

    for node in graph.nodes:
        if node.outputs[0] not in outside:
            b.append(replace(node, inputs=tuple(map(current, node.inputs))))
    outputs = tuple(map(current, results))
    arm = drop_dead_code(Graph((), tuple(b.nodes), outputs))
    inputs = (x for x in arm.users if x.data is None and x not in arm.producers)
    return replace(arm, inputs=tuple(inputs))
