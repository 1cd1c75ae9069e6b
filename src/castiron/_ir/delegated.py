"""Work that another backend has compiled, and runs."""

from collections.abc import Iterable, Iterator
from dataclasses import field

from castiron._ir.dynamic import nested_graphs
from castiron._ir.graph import Graph, Op, TensorType

PYTORCH = "torch"  # the delegate that a front end may leave an operator to


class Delegated(Op):
    """Only the delegate of that name understands `payload`."""

    folds = False
    makes_non_finite = True

    delegate: str
    payload: bytes = field(repr=False)
    types: tuple[TensorType, ...] = field(repr=False)
    operators: tuple[str, ...]
    flops: int = field(default=0, repr=False)

    def result(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        return self.types


def regions_of(graphs: Iterable[Graph]) -> tuple[tuple[str, bytes], ...]:
    """Each delegate's name with a payload, in the order by which a file's code numbers them."""
    return tuple(sorted({(op.delegate, op.payload) for graph in graphs for op in _within(graph)}))


def _within(graph: Graph) -> Iterator[Delegated]:
    for node in graph.nodes:
        if isinstance(node.op, Delegated):
            yield node.op
        for nested in nested_graphs(node.op).values():
            yield from _within(nested)
