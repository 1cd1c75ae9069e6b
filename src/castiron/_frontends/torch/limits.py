"""Chooses an upper bound for a size that data decides, where the model states none.

The arena is planned at compile time, so every size needs one. A first reading of the model shows
which numbers become sizes, and how its tensors grow with them. A second has the bound.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from castiron._ir.dynamic import all_nodes
from castiron._ir.graph import Graph
from castiron._ir.sizes import Size, Symbol, bounds, product, substitute, symbols, upper

LARGEST_SIZE = 2**40

_MOST_ELEMENTS = 1 << 27  # in one tensor, at the bound
LEAST_LIMIT, _USUAL_LIMIT = 1 << 8, 1 << 20


@dataclass
class Limits:
    """A reader is whatever stands for the same place in the model at each reading."""

    chosen: dict[Hashable, int] = field(default_factory=dict)  # by reader
    reader: Hashable = None  # the present one
    unbounded: dict[Symbol, Hashable] = field(default_factory=dict)  # with the reader of each
    wanted: set[Hashable] = field(default_factory=set)  # the readers that turned out to give sizes

    def narrowed(self, lowest: int, highest: int) -> tuple[int, int]:
        """The bounds of a number that the present reader gives."""
        if (limit := self.chosen.get(self.reader)) is None:
            return lowest, highest
        lowest = -limit if lowest < -LARGEST_SIZE else lowest
        return lowest, max(limit, 2 * lowest) if highest > LARGEST_SIZE else highest

    def excuses(self, size: Size) -> bool:
        """Whether another reading may bound this size, which is too large."""
        self.wanted.update(self.unbounded[x] for x in symbols(size) if x in self.unbounded)
        return bool(self.wanted)


def is_unbounded(size: Size) -> bool:
    return max(map(abs, bounds(size))) > LARGEST_SIZE


def with_default_limits(read: Callable[[Limits], Graph]) -> Graph:
    """`read` builds the graph in a Frame that has these limits."""
    chosen: dict[Hashable, int] = {}
    while True:
        graph = read(limits := Limits(chosen))
        if not limits.wanted:
            return graph
        chosen = chosen | dict.fromkeys(limits.wanted, affordable_limit(graph))


def affordable_limit(graph: Graph, is_open: Callable[[Size], bool] = is_unbounded) -> int:
    """A power of two. It is larger for a model whose inputs or other tensors are large."""
    counts = {product(x.shape) for node in all_nodes(graph) for x in node.outputs}
    growing = {count for count in counts if any(map(is_open, symbols(count)))}
    budget = max(_MOST_ELEMENTS, *map(upper, counts - growing), 0)
    given = max((upper(size) for x in graph.inputs for size in x.shape), default=0)

    def largest(limit: int) -> int:
        at_limit = {x: limit for count in growing for x in symbols(count) if is_open(x)}
        return max((upper(substitute(count, at_limit)) for count in growing), default=0)

    limit = max(_USUAL_LIMIT, 16 << given.bit_length())
    while limit > LEAST_LIMIT and largest(limit) > budget:
        limit //= 2
    return limit
