"""Means and variances, in one pass and in float64, where no square overflows or vanishes."""

from collections.abc import Callable, Sequence

from castiron._ir import ops
from castiron._ir.graph import Node
from castiron._ir.sizes import Shape, Size, minimum, product
from castiron._lower import loops
from castiron._lower.loops import Expr, Reader, apply, load
from castiron._lower.lowering.reductions import cut
from castiron._lower.lowering.registry import lowers
from castiron._lower.memory import Order, temporary
from castiron._lower.scheduler import Scheduler
from castiron._support.dtypes import DType

_WIDE = DType.float64


class Moments:
    """The mean of the elements along `axes`, and the sum of their squared deviations from it.

    E[x^2] - E[x]^2 cancels on offset data, so x is taken from a pivot: one of the elements.
    Even an outlier lies within sqrt(count) deviations of the mean, and float64 has bits for that.
    """

    def __init__(
        self, s: Scheduler, read: Reader, shape: Shape, order: Order, axes: Sequence[int]
    ) -> None:
        self._read, self._chunks = read, cut(s, read, shape, order, axes)
        self.count = product(shape[axis] for axis in axes)
        self._s, self._order = s, order

    def reader(self) -> Callable[[Shape], list[Expr]]:
        """Its index has 0 along the axes. It may add a step."""
        if self._chunks.count == 1:
            return self._of_chunk
        merged = self.merger()
        return lambda index: merged(1, lambda _: index)

    def merger(self) -> Callable[[Size, Callable[[Size], Shape]], list[Expr]]:
        """Adds a step for the chunks. The result merges them over a number of places."""
        chunks = self._chunks
        means, squares = (temporary(_WIDE, chunks.shape, self._order) for _ in range(2))
        self._s.fill([means, squares], self._of_chunk, "norm_statistics")

        def merged(places: Size, place: Callable[[Size], Shape]) -> list[Expr]:
            pivot = load(means, place(0))

            def terms(member: Size, chunk: Size) -> list[Expr]:
                index = ops.with_axis(place(member), chunks.axis, chunk)
                offset = load(means, index) - pivot
                weighted = offset * loops.number(chunks.elements(chunk), _WIDE)
                return [weighted, weighted * offset + load(squares, index)]

            sums = loops.reduce_each(
                "add",
                chunks.count,
                lambda j: loops.reduce_each("add", places, lambda i: terms(i, j)),
            )
            return _centred(pivot, sums, places * self.count)

        return merged

    def _of_chunk(self, index: Shape) -> list[Expr]:
        chunks = self._chunks
        # A loop of at most one turn, since there may be no element to read.
        first = loops.reduce(
            "add", minimum(self.count, 1), lambda i: self._read(chunks.element(index, i))
        )
        pivot = loops.cast(first, _WIDE)

        def terms(index: Shape) -> list[Expr]:
            offset = loops.cast(self._read(index), _WIDE) - pivot
            return [offset, offset * offset]

        sums = chunks.reduce_each("add", terms, index)
        return _centred(pivot, sums, chunks.elements(index[chunks.axis]))


def _centred(pivot: Expr, sums: Sequence[Expr], count: Size) -> list[Expr]:
    offsets, squares = sums
    shift = offsets * apply("reciprocal", loops.number(count, _WIDE))
    return [pivot + shift, squares - offsets * shift]


@lowers(ops.Variance)
def variance(s: Scheduler, op: ops.Variance, node: Node) -> None:
    (x,) = node.inputs
    order = s.views[x].order if x in s.views else s.orders[x]
    moments = Moments(s, s.read(x), x.shape, order, op.axes)
    read, freedom = moments.reader(), loops.number(moments.count, _WIDE) - op.correction

    def element(index: Shape) -> Expr:
        spread = read(index)[1] * apply("reciprocal", apply("relu", freedom))
        return loops.cast(apply("sqrt", spread) if op.kind == "std" else spread, x.dtype)

    s.define(node.output, element)
