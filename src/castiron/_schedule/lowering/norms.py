"""Softmax and the norms: one step gathers statistics, and whoever reads the result applies them."""

from collections.abc import Callable, Sequence

from castiron._dtypes import DType
from castiron._graph import ops
from castiron._graph.graph import Node, Value
from castiron._graph.sizes import Shape, Size, product
from castiron._schedule import loops
from castiron._schedule.loops import Expr, apply, load
from castiron._schedule.lowering.reductions import Chunks, cut, reduction
from castiron._schedule.lowering.registry import lowers
from castiron._schedule.memory import View, temporary
from castiron._schedule.scheduler import Scheduler


@lowers(ops.Softmax)
def softmax(s: Scheduler, op: ops.Softmax, node: Node) -> None:
    (x,) = node.inputs
    read, order = s.read(x), s.view(x).order
    top, scale = (temporary(x.dtype, ops.with_axis(x.shape, op.axis, 1), order) for _ in range(2))
    rows = cut(read, x.shape, order, [op.axis])

    def finish(total: Expr) -> Expr:
        return apply("log" if op.log else "reciprocal", total)

    def statistics(index: Shape) -> list[Expr]:
        peak = rows.fold("maximum", read, index)
        return [peak, finish(rows.fold("add", lambda i: apply("exp", read(i) - peak), index))]

    def shifted(index: Shape) -> Expr:
        return read(index) - load(top, index)

    if rows.count == 1:
        s.fill([top, scale], statistics, "softmax_statistics")
    else:
        peak = reduction(s, "maximum", read, x.shape, order, [op.axis])
        s.fill([top], lambda index: [peak(index)], "softmax_statistics")
        total = reduction(s, "add", lambda i: apply("exp", shifted(i)), x.shape, order, [op.axis])
        s.fill([scale], lambda index: [finish(total(index))], "softmax_statistics")
    if op.log:
        return s.define(node.output, lambda index: shifted(index) - load(scale, index))
    s.define(node.output, lambda index: apply("exp", shifted(index)) * load(scale, index))


@lowers(ops.BatchNorm)
def batch_norm(s: Scheduler, op: ops.BatchNorm, node: Node) -> None:
    x, *per_channel = node.inputs
    read, mean, variance, weight, bias = map(s.read, node.inputs)
    scale = temporary(x.dtype, per_channel[0].shape)
    s.fill([scale], lambda c: [weight(c) * apply("rsqrt", variance(c) + op.epsilon)], "norm_scale")

    def element(index: Shape) -> Expr:
        c = index[1:2]
        return apply("mul_add", read(index) - mean(c), load(scale, c), bias(c))

    s.define(node.output, element)


@lowers(ops.GroupNorm)
def group_norm(s: Scheduler, op: ops.GroupNorm, node: Node) -> None:
    x = node.inputs[0]
    read, weight, bias = map(s.read, node.inputs)
    batch, channels, *space = x.shape
    members = channels // op.groups
    image = s.view(x) if space else s.view(x).reshape((*x.shape, 1))
    assert image
    moments = _Moments(s, image, range(2, len(image.shape)))
    mean, scale = (temporary(x.dtype, (batch, channels)) for _ in range(2))

    def statistics(index: Shape) -> list[Expr]:
        n, group, member = index
        rest = (0,) * (len(image.shape) - 2)
        centre, variance = moments.merged(members, lambda c: (n, group * members + c, *rest))
        factor = loops.cast(apply("rsqrt", variance + op.epsilon), x.dtype)
        return [loops.cast(centre, x.dtype), factor * weight((group * members + member,))]

    grouped = [view.reshape((batch, op.groups, members)) for view in (mean, scale)]
    s.fill([view for view in grouped if view], statistics, "norm_scale")

    def element(index: Shape) -> Expr:
        centred = read(index) - load(mean, index[:2])
        return apply("mul_add", centred, load(scale, index[:2]), bias(index[1:2]))

    s.define(node.output, element)


@lowers(ops.LayerNorm)
def layer_norm(s: Scheduler, op: ops.LayerNorm, node: Node) -> None:
    x: Value = node.inputs[0]
    read, weight, bias = map(s.read, node.inputs)
    first = x.rank - node.inputs[1].rank
    axes, view = range(first, x.rank), s.view(x)
    mean, scale = (
        temporary(x.dtype, x.shape[:first] + (1,) * len(axes), view.order) for _ in range(2)
    )
    rows = cut(read, x.shape, view.order, axes)
    moments = None if rows.count == 1 else _Moments(s, view, axes)

    def statistics(index: Shape) -> list[Expr]:
        centre, variance = (
            moments.merged(1, lambda _: index) if moments else _two_passes(view, rows, index)
        )
        return [loops.cast(x, mean.dtype) for x in (centre, apply("rsqrt", variance + op.epsilon))]

    def element(index: Shape) -> Expr:
        normal = (read(index) - load(mean, index)) * load(scale, index)
        return apply("mul_add", normal, weight(index[first:]), bias(index[first:]))

    s.fill([mean, scale], statistics, "norm_statistics")
    s.define(node.output, element)


def _two_passes(x: View, chunks: Chunks, index: Shape) -> tuple[Expr, Expr]:
    """A chunk's mean and variance. E[x^2] - E[x]^2 would take one pass, but cancels."""
    count = loops.number(chunks.elements(index[chunks.axis]), x.dtype)
    mean = chunks.fold("add", lambda i: load(x, i), index) / count

    def square(index: Shape) -> Expr:
        deviation = load(x, index) - mean
        return deviation * deviation

    return mean, chunks.fold("add", square, index) / count


class _Moments:
    """Adds a step that stores each chunk's mean and variance, to be merged in a fixed order."""

    def __init__(self, s: Scheduler, x: View, axes: Sequence[int]) -> None:
        self.chunks = chunks = cut(lambda index: load(x, index), x.shape, x.order, axes)
        self.elements = product(x.shape[axis] for axis in axes)
        self.mean, self.variance = (temporary(x.dtype, chunks.shape, x.order) for _ in range(2))
        s.fill([self.mean, self.variance], lambda i: _two_passes(x, chunks, i), "norm_statistics")

    def merged(self, count: Size, place: Callable[[Size], Shape]) -> tuple[Expr, Expr]:
        """The float64 mean and variance of all that is reduced at `count` places."""
        chunks, wide = self.chunks, DType.float64

        def average(term: Callable[[Expr, Expr], Expr]) -> Expr:
            def weighted(member: Size, chunk: Size) -> Expr:
                index = ops.with_axis(place(member), chunks.axis, chunk)
                moments = (
                    loops.cast(load(view, index), wide) for view in (self.mean, self.variance)
                )
                return term(*moments) * loops.number(chunks.elements(chunk), wide)

            total = loops.fold(
                "add", chunks.count, lambda j: loops.fold("add", count, lambda c: weighted(c, j))
            )
            return total / loops.number(count * self.elements, wide)

        whole = average(lambda mean, _: mean)
        return whole, average(lambda mean, variance: variance + (mean - whole) * (mean - whole))
