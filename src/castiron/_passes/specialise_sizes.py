"""Makes of a dynamic graph the one for given sizes, which saves exporting the model again."""

import functools
from collections.abc import Mapping
from dataclasses import replace

from castiron._ir.conditions import always
from castiron._ir.dynamic import Check, map_nested
from castiron._ir.graph import Graph, Node, Value
from castiron._ir.rewrite import Rewriter, map_values, rewrite
from castiron._ir.sizes import Size, Symbol
from castiron._ir.symbols import specialise


def specialise_sizes(graph: Graph, sizes: Mapping[Symbol, Size]) -> Graph:
    """The symbols must be those of the inputs' shapes. Constants and state stay the same Values."""

    @functools.cache
    def fixed(value: Value) -> Value:
        known = specialise(value.type, sizes)
        return value if known == value.type else replace(value, type=known)

    graph = map_values(map_nested(graph, lambda nested: specialise_sizes(nested, sizes)), fixed)
    nodes = (replace(node, op=specialise(node.op, sizes)) for node in graph.nodes)
    kept = tuple(x for x in nodes if not (isinstance(x.op, Check) and always(x.op.holds)))
    guards = tuple(guard for guard in specialise(graph.guards, sizes) if not always(guard.holds))
    return rewrite(replace(graph, nodes=kept, guards=guards), _skip_idle_view)


def _skip_idle_view(_: Rewriter, node: Node) -> Value | None:
    is_idle = node.op.keeps_order(*node.types) and node.types == (node.output.type,)
    return node.inputs[0] if is_idle else None
