"""The table of lowerings, and the walk through a graph that calls them."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from castiron._ir.dynamic import bound_symbols
from castiron._ir.graph import Node, Op
from castiron._ir.sizes import symbols
from castiron._lower.memory import View
from castiron._lower.scheduler import Scheduler

Lowering = TypeVar("Lowering", bound=Callable[[Scheduler, Any, Node], None])

LOWERINGS: dict[type[Op], Callable[[Scheduler, Any, Node], None]] = {}


def lowers(*kinds: type[Op]) -> Callable[[Lowering], Lowering]:
    def register(lower: Lowering) -> Lowering:
        LOWERINGS.update(dict.fromkeys(kinds, lower))
        return lower

    return register


def lower_graph(s: Scheduler, outputs: Sequence[View]) -> None:
    """`s` was made for these outputs, and has views of its graph's inputs and state."""
    graph, unknown = s.graph, set(bound_symbols(s.graph))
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
