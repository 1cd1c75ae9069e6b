"""Operators whose sizes, or whose work, depend on data."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import field, replace
from typing import TypeVar

from castiron._ir.graph import Graph, Node, Op, TensorType
from castiron._ir.requirements import Requirement, same
from castiron._ir.sizes import Shape, Size, upper
from castiron._support.dtypes import DType

STATE_A_BOUND = "For another bound, put torch._check(size <= ...) there and compile again"

T = TypeVar("T")


class Effect(Op):
    """The base of operators that bind a symbol, or can refuse a call."""

    has_effect = makes_non_finite = True


class Bind(Effect):
    """Gives `symbol` the value of an int64 number. One out of its bounds fails with `message`."""

    symbol: Size
    message: str = field(repr=False)
    has_default_bound: bool = field(default=False, repr=False)  # the model stated none

    @property
    def binds(self) -> Shape:
        return (self.symbol,)


class Check(Effect):
    """Refuses the call's inputs unless `holds` is nonzero."""

    holds: Size
    message: str = field(repr=False)
    blames_inputs: bool = field(default=True, repr=False)  # or else it is a layer that fails

    def result(self, *inputs: TensorType) -> TensorType:
        return TensorType(DType.bool, (0,))


class CheckFinite(Effect):
    """Refuses the call's inputs if its operand holds a NaN or an infinity."""

    dtype, shape = DType.bool, (0,)

    message: str = field(repr=False)


class Selection(Effect):
    """The base of operators that give places along their input, and bind `count` to how many."""

    count: Size

    @property
    def binds(self) -> Shape:
        return (self.count,)

    def result(self, *inputs: TensorType) -> TensorType:
        return TensorType(DType.int64, (self.count,))


class Nonzero(Selection):
    """Where a bool vector is true, in order."""


class NMS(Selection):
    """Non-maximum suppression: takes boxes [n, 4], int64 groups and a float64 threshold.

    The boxes come best first. One suppresses only those of its own group.
    """


class Branch(Effect):
    """Takes a bool, and the inputs of both graphs. A size in which they differ binds a symbol."""

    if_true: Graph
    if_false: Graph
    types: tuple[TensorType, ...] = field(repr=False)
    merged_sizes: Shape = field(repr=False)

    @property
    def binds(self) -> Shape:
        return self.merged_sizes

    def results(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        return self.types


class While(Effect):
    """While `condition` gives true, replaces the first of its inputs by the outputs of `body`."""

    condition: Graph
    body: Graph

    def results(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        return inputs[: len(self.body.outputs)]


class For(Effect):
    """Runs `body` for each entry along the first axis of some sequences.

    It takes what is carried from turn to turn, the sequences, and what stays fixed. The body gives
    what is carried on, and then one entry of each other result.
    """

    body: Graph
    carried: int
    sequences: int

    def split(self, inputs: Sequence[T]) -> tuple[Sequence[T], Sequence[T], Sequence[T]]:
        end = self.carried + self.sequences
        return inputs[: self.carried], inputs[self.carried : end], inputs[end:]

    def results(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        count, entries = inputs[self.carried].shape[0], self.body.outputs[self.carried :]
        return *inputs[: self.carried], *(TensorType(x.dtype, (count, *x.shape)) for x in entries)

    def requires(self, result: Shape, *inputs: TensorType) -> Iterable[Requirement]:
        first, *others = self.split(inputs)[1]
        return (same(x.shape[0], first.shape[0]) for x in others)

    def nested_inputs(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        carried, sequences, fixed = self.split(inputs)
        return *carried, *map(row_of, sequences), *fixed


def row_of(sequence: TensorType) -> TensorType:
    return TensorType(sequence.dtype, sequence.shape[1:])


def bound_symbols(graph: Graph) -> list[Size]:
    return [symbol for node in graph.nodes for symbol in node.op.binds]


def all_nodes(graph: Graph) -> Iterator[Node]:
    """Those inside branches and loops too."""
    for node in graph.nodes:
        yield node
        for nested in node.op.subgraphs.values():
            yield from all_nodes(nested)


def default_bounds(graph: Graph) -> Iterator[str]:
    """Notes for the user, of each size whose bound the compiler chose."""
    for node in all_nodes(graph):
        if isinstance(node.op, Bind) and node.op.has_default_bound:
            yield (
                f"{str(node.origin) or 'forward'}: data decides a size, so there is room for up to "
                f"{upper(node.op.symbol)}, and a call that needs more will fail. {STATE_A_BOUND}."
            )


def map_nested(graph: Graph, transform: Callable[[Graph], Graph]) -> Graph:
    """Transform each graph that a node of `graph` holds."""
    nodes = (
        replace(node, op=replace(node.op, **{name: transform(g) for name, g in nested.items()}))
        if (nested := node.op.subgraphs)
        else node
        for node in graph.nodes
    )
    return replace(graph, nodes=tuple(nodes))
