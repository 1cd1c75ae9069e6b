"""Reading at places that come from data. Each is checked before it is used."""

from collections.abc import Callable, Sequence

from castiron._ir import ops
from castiron._ir.graph import Node, Value
from castiron._ir.sizes import Shape, Size, upper
from castiron._lower import loops
from castiron._lower.loops import Expr, apply
from castiron._lower.lowering.elements import broadcast_reader
from castiron._lower.lowering.registry import lowers
from castiron._lower.scheduler import Scheduler


def checked_index(given: Expr, size: Size, wraps: bool) -> tuple[Expr, Expr, str]:
    """The index from the start, whether it is in range, and the fault if it is not."""
    count = loops.number(size)
    if wraps:
        given = apply("where", apply("lt", given, 0), given + count, given)
    fits = apply("bitwise_and", apply("ge", given, 0), apply("lt", given, count))
    return given, fits, f"an index is out of range for a dimension of size {size}"


class Places:
    """Where in `source` each element of `picked` is, for a gather or a scatter."""

    def __init__(
        self, s: Scheduler, op: ops.Indexing, source: Value, indices: Sequence[Value], picked: Value
    ) -> None:
        self._op, self._shape = op, source.shape
        self._readers = [broadcast_reader(s, index, picked) for index in indices]

    def at(self, index: Shape) -> tuple[Shape, Callable[[Expr, Expr], Expr]]:
        """The place, and a function to pass an element through, with the load of that place.

        An address checks the indices in it, but a size of 1 or a repeated constant needs none.
        The function checks those that the load has not.
        """
        place = [0 if size == 1 else i for size, i in zip(self._shape, index, strict=True)]
        checks = []
        for axis, read in zip(self._op.axes, self._readers, strict=True):
            size = self._shape[axis]
            given, fits, fault = checked_index(read(index), size, self._op.wraps)
            place[axis] = loops.as_index(loops.require(given, fits, fault), size)
            checks.append((place[axis], fits, fault))

        def checked(element: Expr, load: Expr) -> Expr:
            for position, fits, fault in checks:
                if position not in load.free:
                    element = loops.require(element, fits, fault)
            return element

        return tuple(place), checked


@lowers(ops.Gather)
def gather(s: Scheduler, op: ops.Gather, node: Node) -> None:
    source, *indices = node.inputs
    read = s.read_table(source)
    places = Places(s, op, source, indices, node.output)
    is_empty = any(upper(size) <= 0 for size in source.shape)

    def element(index: Shape) -> Expr:
        place, checked = places.at(index)
        value = loops.Literal(source.dtype, 0) if is_empty else read(place)
        return checked(value, value)

    s.define(node.output, element)
