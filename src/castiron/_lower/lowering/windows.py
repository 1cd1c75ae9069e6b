"""Pooling and resizing."""

import functools
import math
from collections.abc import Callable, Sequence

from castiron._ir import ops
from castiron._ir.conditions import equal
from castiron._ir.graph import Node
from castiron._ir.sizes import Shape, Size, ceil_div, clamp, dot, maximum, minimum, product, upper
from castiron._lower import loops
from castiron._lower.loops import Expr, Reader, apply, number
from castiron._lower.lowering.registry import lowers
from castiron._lower.memory import temporary
from castiron._lower.scheduler import Scheduler
from castiron._support.dtypes import FLOATS, DType

Cells = tuple[Size, Size, int]  # along one axis: the first, how many, and the step between them


def reduce_cells(function: str, cells: Sequence[Cells], body: Reader, index: Shape = ()) -> Expr:
    """Combine `body` over a box of cells, whose places extend `index`."""
    if not cells:
        return body(index)
    (first, count, step), *rest = cells
    return loops.reduce(
        function, count, lambda i: reduce_cells(function, rest, body, (*index, first + i * step))
    )


def cells_inside(window: ops.Window, axis: int, position: Size, size: Size) -> Cells:
    """The part of a window that does not lie in the padding."""
    start = position * window.stride[axis] - window.before[axis]
    step = window.dilation[axis]
    skipped = maximum(ceil_div(-start, step), 0)
    stop = minimum(ceil_div(size - start, step), window.kernel[axis])
    return start + skipped * step, stop - skipped, step


def _share(position: Size, size: Size, shares: Size) -> Cells:
    """An adaptive pool's window."""
    first = position * size // shares
    return first, ceil_div((position + 1) * size, shares) - first, 1


@lowers(ops.MaxPool, ops.ArgmaxPool, ops.AdaptiveMaxPool, ops.AdaptiveArgmaxPool)
def max_pool(s: Scheduler, op: ops.Pool | ops.Resample, node: Node) -> None:
    read, space = s.read(node.inputs[0]), node.inputs[0].shape[2:]
    if isinstance(op, ops.MaxPool) and _overlaps_much(op.window):
        return _max_pool_by_axes(s, op.window, node)

    def element(index: Shape) -> Expr:
        if isinstance(op, ops.Resample):
            cells = list(map(_share, index[2:], space, op.space))
        else:
            cells = [cells_inside(op.window, a, index[a + 2], n) for a, n in enumerate(space)]
        peak = reduce_cells("maximum", cells, read, index[:2])
        if isinstance(op, ops.MaxPool | ops.AdaptiveMaxPool):
            return peak

        def search(function: str, matches: Callable[[Expr], Expr]) -> Expr:
            def place(cell: Shape) -> Expr:
                flat = dot(cell[2:], (product(space[a + 1 :]) for a in range(len(space))))
                nowhere = loops.identity(function, DType.int64)
                return apply("where", matches(read(cell)), number(flat), nowhere)

            return reduce_cells(function, cells, place, index[:2])

        last_nan = search("maximum", lambda x: apply("ne", x, x))
        first_peak = search("minimum", lambda x: apply("eq", x, peak))
        return apply("where", apply("ne", peak, peak), last_nan, first_peak)

    s.define(node.output, element)


def _overlaps_much(w: ops.Window) -> bool:
    return math.prod(w.kernel) > 2 * sum(w.kernel) * math.prod(w.stride)


def _max_pool_by_axes(s: Scheduler, window: ops.Window, node: Node) -> None:
    """The peak of a box is the peak of its rows' peaks, which neighbouring boxes share."""
    (x,), result = node.inputs, node.output

    def pooled(read: Reader, axis: int) -> Reader:
        def element(index: Shape) -> Expr:
            cells = cells_inside(window, axis - 2, index[axis], x.shape[axis])
            return reduce_cells("maximum", [cells], lambda i: read(ops.with_axis(index, axis, *i)))

        return element

    read, order = s.read(x), s.order_of_step(result)
    for axis in range(x.rank - 1, 2, -1):
        peaks = temporary(x.dtype, x.shape[:axis] + result.shape[axis:], order)
        s.fill([peaks], functools.partial(_listed, pooled(read, axis)), "pool_rows")
        read = functools.partial(loops.load, peaks)
    s.define(result, pooled(read, 2))


def _listed(read: Reader, index: Shape) -> list[Expr]:
    return [read(index)]


@lowers(ops.AvgPool)
def avg_pool(s: Scheduler, op: ops.AvgPool, node: Node) -> None:
    read, space, w = s.read(node.inputs[0]), node.inputs[0].shape[2:], op.window

    def counted(axis: int, position: Size) -> Size:
        start, margin = position * w.stride[axis] - w.before[axis], op.counted[axis]
        return minimum(start + w.kernel[axis], space[axis] + margin) - maximum(start, -margin)

    def element(index: Shape) -> Expr:
        cells = [cells_inside(w, axis, index[axis + 2], size) for axis, size in enumerate(space)]
        divisor = op.divisor or product(map(counted, range(len(space)), index[2:]))
        total = reduce_cells("add", cells, read, index[:2])
        divide = "div" if total.dtype in FLOATS else "trunc_divide"
        return apply(divide, total, number(divisor, total.dtype))

    s.define(node.output, element)


@lowers(ops.AdaptiveAvgPool)
def adaptive_avg_pool(s: Scheduler, op: ops.AdaptiveAvgPool, node: Node) -> None:
    read, space = s.read(node.inputs[0]), node.inputs[0].shape[2:]

    def element(index: Shape) -> Expr:
        cells = list(map(_share, index[2:], space, op.space))
        divisor = number(product(count for _, count, _ in cells), node.output.dtype)
        return reduce_cells("add", cells, read, index[:2]) / divisor

    s.define(node.output, element)


@lowers(ops.Resize)
def resize(s: Scheduler, op: ops.Resize, node: Node) -> None:
    (x,) = node.inputs
    read = s.read(x)
    axes = [_Sampling(op, axis, size, x.dtype) for axis, size in enumerate(x.shape[2:])]
    if op.mode != "linear":
        return s.define(node.output, lambda i: read((*i[:2], *map(_Sampling.nearest, axes, i[2:]))))

    def blended(read: Reader, chosen: Sequence[_Sampling]) -> Reader:
        def element(index: Shape) -> Expr:
            cells = zip(axes, index[2:], strict=True)
            return _blend(
                read, index[:2], [a.linear(i) if a in chosen else [(i, None)] for a, i in cells]
            )

        return element

    if any(a.resized == a.size for a in axes):  # PyTorch blends a kept axis too, by 1 and 0
        read = functools.partial(_plus_none_of_itself, read)

    # Vectors cannot run along an axis that is being blended. If the result's rows are contiguous,
    # stretch the input's few rows first, and then blend whole rows.
    order, stretched = s.order_of_step(node.output), (*x.shape[:-1], op.space[-1])
    if order[-1] == x.rank - 1 and 2 * upper(product(stretched)) <= upper(
        product(node.output.shape)
    ):
        rows, stretch = temporary(x.dtype, stretched, order), blended(read, axes[-1:])
        s.fill([rows], lambda index: [stretch(index)], "stretch_rows")
        return s.define(node.output, blended(functools.partial(loops.load, rows), axes[:-1]))
    s.define(node.output, blended(read, axes))


def _plus_none_of_itself(read: Reader, index: Shape) -> Expr:
    """An infinity becomes NaN."""
    x = read(index)
    return apply("mul_add", x, 0, x)


def _blend(read: Reader, index: Shape, axes: Sequence[Sequence[tuple[Size, Expr | None]]]) -> Expr:
    """Each axis lists its cells with their weights, or one cell with none."""
    if not axes:
        return read(index)
    (place, weight), *others = axes[0]
    total = _blend(read, (*index, place), axes[1:])
    total = total * weight if weight else total
    for place, weight in others:
        total = apply("mul_add", _blend(read, (*index, place), axes[1:]), weight or 1, total)
    return total


class _Sampling:
    """Where an output position reads one axis. Rounding decides, so the precision is PyTorch's."""

    def __init__(self, op: ops.Resize, axis: int, size: Size, dtype: DType) -> None:
        self.op, self.size, self.resized = op, size, op.space[axis]
        self.factor = op.scales[axis] if op.scales else None
        self.dtype = dtype if dtype == DType.float64 and op.mode == "linear" else DType.float32

    @property
    def step(self) -> Expr:
        """The distance in the input between two outputs."""
        if self.op.align_corners:
            return number(self.size - 1, self.dtype) / number(
                maximum(self.resized - 1, 1), self.dtype
            )
        if self.factor:
            return loops.Literal(self.dtype, 1 / self.factor)
        return number(self.size, self.dtype) / number(self.resized, self.dtype)

    def nearest(self, position: Size) -> Size:
        for factor in (1, 2, 4, 8):
            if self.resized == self.size * factor and self.factor in (None, factor):
                return position // factor
        centre = number(position, self.dtype) + (0.5 if self.op.mode == "nearest-exact" else 0)
        return self._cell(centre * self.step)

    def linear(self, position: Size) -> list[tuple[Size, Expr | None]]:
        """The cells to blend, each with its weight."""
        if self.resized == self.size:
            return [(position, None)]
        place = number(position, self.dtype)
        if self.op.align_corners:
            place *= self.step
        else:
            # Fused, as in PyTorch's kernels. That decides whether a weight is exactly zero.
            place = apply("relu", apply("mul_add", place + 0.5, self.step, -0.5))
        if (
            kept := equal(self.resized, self.size)
        ) != 0:  # PyTorch then copies, whatever the factor
            place = apply("where", number(kept, DType.bool), number(position, self.dtype), place)
        first = self._cell(place)
        second = clamp(first + 1 - kept, 0, self.size - 1)
        weight = apply("clamp_max", place - number(first, self.dtype), 1)
        return [(first, apply("sub", 1, weight)), (second, weight)]

    def _cell(self, place: Expr) -> Size:
        cell = apply("minimum", loops.cast(place, DType.int64), number(self.size - 1))
        return loops.as_index(cell, self.size)
