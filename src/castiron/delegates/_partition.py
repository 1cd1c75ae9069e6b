"""Cuts a graph into the largest acyclic regions that a backend accepts.

A Dequantize belongs to no region. Each one that reads it gets a copy, so that only integers pass
between regions, and weights stay integers.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import is_dataclass, replace
from typing import Any

from castiron._ir.builder import Builder
from castiron._ir.conditions import in_order
from castiron._ir.graph import Graph, Node, Op, Value
from castiron._ir.quantised import Dequantize
from castiron._ir.sizes import Symbol, Symbolic
from castiron._ir.symbols import bind_symbols
from castiron._support.dtypes import DType


def operators(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if not isinstance(node.op, Dequantize)]


def in_stages(graph: Graph, accepted: Collection[Node]) -> list[list[Node]]:
    """Stages that can run in this order. The odd ones are the regions, as few as can be."""
    stage_of: dict[Value, int] = {}
    stages: list[list[Node]] = []
    earliest = 0  # nothing moves in front of a check, or of a node that binds a size
    for node in graph.nodes:
        stage = max([earliest, *(stage_of.get(value, 0) for value in node.inputs)])
        if not isinstance(node.op, Dequantize):
            stage += stage % 2 != (node in accepted)
            stages += ([] for _ in range(stage + 1 - len(stages)))
            stages[stage].append(node)
        earliest = stage if node.op.has_effect else earliest
        stage_of.update(dict.fromkeys(node.outputs, stage))
    return stages


class Cut:
    """Some of a graph's nodes, as a graph of their own."""

    def __init__(self, whole: Graph, members: Sequence[Node]) -> None:
        self.members = members
        nodes, inside = tuple(_with_widenings(whole, members)), set(members)
        made = {value for node in nodes for value in node.outputs}
        read = dict.fromkeys(value for node in nodes for value in node.inputs)
        inputs = [value for value in read if value.data is None and value not in made]

        def leaves(value: Value) -> bool:
            return any(
                leaves(user.output)
                if user and isinstance(user.op, Dequantize)
                else user not in inside
                for user in whole.users[value]
            )

        # A size that no input shows by itself arrives as the length of one more.
        b, shapes = Builder(), [value.shape for value in inputs]
        b.origin = members[0].origin
        for symbol in in_order(symbols_of(nodes) - bind_symbols(shapes, shapes).keys()):
            inputs.append(b.expand(b.scalar(0, DType.float32), (symbol,)))
        self.preamble = b.nodes
        outputs = (value for node in members for value in node.outputs if leaves(value))
        self.graph = Graph(tuple(inputs), nodes, tuple(outputs))


def with_regions(graph: Graph, stages: Iterable[Sequence[Node]], done: Mapping[Cut, Op]) -> Graph:
    """Each cut in `done` is one of the stages, and becomes one node."""
    cuts = {cut.members[0]: cut for cut in done}
    nodes: list[Node] = []
    for stage in filter(None, stages):
        if cut := cuts.get(stage[0]):
            node = Node(done[cut], cut.graph.inputs, cut.graph.outputs, stage[0].origin)
            stage = [*cut.preamble, node]
        nodes += stage
    return replace(graph, nodes=tuple(_with_widenings(graph, nodes, graph.results)))


def _with_widenings(
    whole: Graph, nodes: Iterable[Node], results: Iterable[Value] = ()
) -> Iterator[Node]:
    """The nodes, with each Dequantize just before its first reader."""
    placed: set[Node] = set()

    def widenings(values: Iterable[Value]) -> Iterator[Node]:
        for source in map(whole.producers.get, values):
            if source and isinstance(source.op, Dequantize) and source not in placed:
                placed.add(source)
                yield from (*widenings(source.inputs), source)

    for node in nodes:
        yield from (*widenings(node.inputs), node)
    yield from widenings(results)


def symbols_of(nodes: Iterable[Node]) -> set[Symbol]:
    def within(item: Any) -> Iterator[Symbol]:
        if isinstance(item, Symbolic):
            yield from item.symbols
        elif isinstance(item, tuple) or is_dataclass(item):
            for part in item if isinstance(item, tuple) else vars(item).values():
                yield from within(part)

    return {
        symbol
        for node in nodes
        for symbol in within((node.op, *(value.type for value in node.inputs + node.outputs)))
    }
