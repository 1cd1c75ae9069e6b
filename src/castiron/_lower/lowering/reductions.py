"""Reductions. A long one goes by chunks, which keeps threads busy."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from castiron._ir import ops
from castiron._ir.graph import Node
from castiron._ir.sizes import Shape, Size, ceil_div, minimum, product, slope, unflatten, upper
from castiron._lower import loops
from castiron._lower.loops import Expr, Reader, apply
from castiron._lower.lowering.registry import lowers
from castiron._lower.memory import Order, temporary
from castiron._lower.scheduler import Scheduler
from castiron._support.dtypes import DType

_COMBINED_BY = {"sum": "add", "mean": "add", "prod": "mul", "amax": "maximum", "amin": "minimum"}

_MOST_IN_FLOAT32 = 4  # terms of a sum. A longer one is gathered in float64.


@dataclass(frozen=True)
class Chunks:
    """Cuts a reduction along its outermost run: axes that one index can walk as if they were one.

    A tensor of partial results has the source's rank, with the chunks along `axis`.
    """

    source: Shape
    runs: tuple[tuple[int, ...], ...]
    length: Size  # of a chunk, along the first run

    @property
    def axis(self) -> int:
        return self.runs[0][0]

    @property
    def count(self) -> Size:
        return 1 if self.length == self._span(0) else ceil_div(self._span(0), self.length)

    @property
    def shape(self) -> Shape:
        reduced = {axis for run in self.runs for axis in run}
        kept = [1 if axis in reduced else size for axis, size in enumerate(self.source)]
        return ops.with_axis(kept, self.axis, self.count)

    def elements(self, chunk: Size) -> Size:
        return product([self._steps(chunk), *map(self._span, range(1, len(self.runs)))])

    def element(self, index: Shape, step: Size) -> Shape:
        """The index `step` places into the chunk that `index`, into `shape`, stands for."""
        return _at(index, self.source, self.runs[0], index[self.axis] * self.length + step)

    def reduce(self, function: str, body: Reader, index: Shape, dtype: DType | None = None) -> Expr:
        """Combine `body` over the chunk that `index` stands for."""
        return self.reduce_each(function, lambda i: [body(i)], index, dtype)[0]

    def reduce_each(
        self,
        function: str,
        bodies: Callable[[Shape], Sequence[Expr]],
        index: Shape,
        dtype: DType | None = None,
    ) -> list[Expr]:
        def over(depth: int, index: Shape) -> Sequence[Expr]:
            if depth == len(self.runs):
                return bodies(index)
            run, count = self.runs[depth], self._span(depth)
            return loops.reduce_each(
                function, count, lambda i: over(depth + 1, _at(index, self.source, run, i)), dtype
            )

        steps = self._steps(index[self.axis])
        return loops.reduce_each(function, steps, lambda i: over(1, self.element(index, i)), dtype)

    def _span(self, depth: int) -> Size:
        return product(self.source[axis] for axis in self.runs[depth])

    def _steps(self, chunk: Size) -> Size:
        if self.count == 1 or self._span(0) % self.length == 0:
            return self.length
        return minimum(self.length, self._span(0) - chunk * self.length)


def _at(index: Shape, shape: Shape, run: Sequence[int], flat: Size) -> Shape:
    places = dict(zip(run, unflatten(flat, [shape[axis] for axis in run]), strict=True))
    return tuple(places.get(axis, i) for axis, i in enumerate(index))


def cut(s: Scheduler, read: Reader, shape: Shape, order: Order, axes: Sequence[int]) -> Chunks:
    def walks_evenly(run: Sequence[int]) -> bool:
        if (count := product(shape[axis] for axis in run)) == 0:
            return False
        flat = loops.loop_index(count)
        element = read(_at((0,) * len(shape), shape, run, flat))
        return all(slope(i, flat) is not None for x in loops.walk([element]) for i in x.indices)

    runs: list[tuple[int, ...]] = []
    for axis in [a for a in order if a in axes and shape[a] != 1] or axes[:1]:
        runs.append((*runs.pop(), axis) if runs and walks_evenly((*runs[-1], axis)) else (axis,))
    span, *inner = (product(shape[axis] for axis in run) for run in runs)
    inside = upper(product(shape[axis] for axis in order[order.index(runs[-1][-1]) + 1 :]))
    limit = s.reduction_chunk(inside, shape[runs[-1][-1]])
    length = max(limit // max(upper(product(inner)), 1), 1)
    return Chunks(shape, tuple(runs), span if upper(span) <= 2 * length else length)


def reduction(
    s: Scheduler,
    function: str,
    read: Reader,
    shape: Shape,
    order: Order,
    axes: Sequence[int],
    dtype: DType | None = None,
) -> Reader:
    """Reads the result, whose reduced axes have size 1. May add steps for partial results."""
    chunks = cut(s, read, shape, order, axes)
    if chunks.count == 1:
        return lambda index: chunks.reduce(function, read, index, dtype)
    partial = temporary(dtype or read((0,) * len(shape)).dtype, chunks.shape, order)
    s.fill([partial], lambda i: [chunks.reduce(function, read, i, dtype)], "partial_reduction")
    return reduction(
        s, function, functools.partial(loops.load, partial), chunks.shape, order, [chunks.axis]
    )


@lowers(ops.Reduce)
def reduce(s: Scheduler, op: ops.Reduce, node: Node) -> None:
    (x,) = node.inputs
    read, order = s.read(x), s.views[x].order if x in s.views else s.orders[x]
    count = product(x.shape[axis] for axis in op.axes)
    if op.kind.startswith("arg"):
        return s.define(node.output, _first_extreme(read, op.kind, op.axes[0], count))
    function = _COMBINED_BY[op.kind]
    is_wide = function == "add" and x.dtype == DType.float32 and upper(count) > _MOST_IN_FLOAT32
    dtype = DType.float64 if is_wide else x.dtype
    total = reduction(s, function, read, x.shape, order, op.axes, dtype)

    def element(index: Shape) -> Expr:
        found, terms = total(index), loops.number(count, dtype)
        if op.kind == "mean":  # the error of a reciprocal in float64 is lost in rounding to float32
            found = found * apply("reciprocal", terms) if is_wide else found / terms
        return loops.cast(found, x.dtype)

    s.define(node.output, element)


def _first_extreme(read: Reader, kind: str, axis: int, count: Size) -> Reader:
    def element(index: Shape) -> Expr:
        def along(i: Size) -> Expr:
            return read(ops.with_axis(index, axis, i))

        def place_if_extreme(i: Size) -> Expr:
            x = along(i)  # a NaN is the extreme, though it does not equal itself
            found = apply("bitwise_or", apply("eq", x, extreme), apply("ne", x, x))
            return apply("where", found, loops.number(i), loops.identity("minimum", DType.int64))

        extreme = loops.reduce("maximum" if kind == "argmax" else "minimum", count, along)
        return loops.reduce("minimum", count, place_if_extreme)

    return element
