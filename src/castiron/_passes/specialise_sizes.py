"""Makes of a dynamic graph the one for given sizes, which saves exporting the model again."""

import functools
from collections.abc import Mapping
from dataclasses import replace

from castiron._ir.conditions import always
from castiron._ir.dynamic import Check, map_nested
from castiron._ir.graph import Graph, Node, Value, Write
from castiron._ir.rewrite import Rewriter, rewrite
from castiron._ir.sizes import Size, Symbol
from castiron._ir.symbols import specialise


def specialise_sizes(graph: Graph, sizes: Mapping[Symbol, Size]) -> Graph:
    """The symbols must be those of the inputs' shapes. Constants and state stay the same Values."""

    @functools.cache
    def fixed(value: Value) -> Value:
        known = specialise(value.type, sizes)
        return value if known == value.type else replace(value, type=known)

    def each(values: tuple[Value, ...]) -> tuple[Value, ...]:
        return tuple(map(fixed, values))

    graph = map_nested(graph, lambda nested: specialise_sizes(nested, sizes))
    nodes = (
        Node(specialise(node.op, sizes), each(node.inputs), each(node.outputs), node.origin)
        for node in graph.nodes
    )
    graph = Graph(
        each(graph.inputs),
        tuple(node for node in nodes if not (isinstance(node.op, Check) and always(node.op.holds))),
        each(graph.outputs),
        graph.state,
        tuple(Write(fixed(write.target), fixed(write.value)) for write in graph.writes),
        tuple(guard for guard in specialise(graph.guards, sizes) if not always(guard.holds)),
    )
    return rewrite(graph, _skip_idle_view)


def _skip_idle_view(_: Rewriter, node: Node) -> Value | None:
    is_idle = node.op.keeps_order(*node.types) and node.types == (node.output.type,)
    return node.inputs[0] if is_idle else None
