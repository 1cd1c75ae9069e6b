"""Lowers a whole graph: a method's, or one that a branch or a loop holds."""

from collections.abc import Sequence

from castiron._ir.dynamic import bound_symbols
from castiron._ir.graph import Graph
from castiron._ir.sizes import symbols
from castiron._lower.lowering.registry import LOWERINGS
from castiron._lower.memory import View
from castiron._lower.scheduler import Scheduler


def lower_graph(s: Scheduler, graph: Graph, outputs: Sequence[View]) -> None:
    """`s` was made for this graph and these outputs, and has views of the inputs and the state."""
    unknown = set(bound_symbols(graph))
    for s.node in graph.nodes:
        # A place in a concat can depend on a size that data gives only later.
        for value in s.node.outputs if unknown else ():
            to = s.destinations.get(value)
            if to and any(symbols(x) & unknown for x in (to.memory.offset, *to.strides)):
                del s.destinations[value]
        LOWERINGS[type(s.node.op)](s, s.node.op, s.node)
        unknown.difference_update(s.node.op.binds)
    s.node = None
    for value, output in zip(graph.outputs, outputs, strict=True):
        s.copy(s.view(value), output)
