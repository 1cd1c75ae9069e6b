"""Work that another backend has compiled, and runs."""

from collections.abc import Iterable
from dataclasses import field

from castiron._ir.dynamic import all_nodes
from castiron._ir.graph import Graph, Op, TensorType

PYTORCH = "torch"  # the delegate that a front end may leave an operator to


class Delegated(Op):
    """Only the delegate of that name understands `payload`."""

    folds = False
    makes_non_finite = rounds_input = True

    delegate: str
    payload: bytes = field(repr=False)
    types: tuple[TensorType, ...] = field(repr=False)
    operators: tuple[str, ...]
    flops: int = field(default=0, repr=False)

    def results(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        return self.types


def regions_of(graphs: Iterable[Graph]) -> tuple[tuple[str, bytes], ...]:
    """Each delegate's name with a payload, in the order by which a file's code numbers them."""
    ops = (node.op for graph in graphs for node in all_nodes(graph))
    return tuple(sorted({(op.delegate, op.payload) for op in ops if isinstance(op, Delegated)}))
