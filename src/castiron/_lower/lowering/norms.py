"""Softmax and the norms: one step gathers statistics, and whoever reads the result applies them."""

import functools
from collections.abc import Sequence

from castiron._ir import ops
from castiron._ir.graph import Node, Value
from castiron._ir.sizes import Shape, Size
from castiron._lower import loops
from castiron._lower.loops import Expr, apply, load
from castiron._lower.lowering.moments import Moments
from castiron._lower.lowering.reductions import cut, reduction
from castiron._lower.lowering.registry import lowers
from castiron._lower.memory import temporary
from castiron._lower.scheduler import Scheduler
from castiron._support.dtypes import DType


@lowers(ops.Softmax)
def softmax(s: Scheduler, op: ops.Softmax, node: Node) -> None:
    (x,) = node.inputs
    read, order = s.read(x), s.view(x).order
    top, scale = (temporary(x.dtype, ops.with_axis(x.shape, op.axis, 1), order) for _ in range(2))
    rows = cut(s, read, x.shape, order, [op.axis])

    def finish(total: Expr) -> Expr:
        return apply("log" if op.log else "reciprocal", total)

    def statistics(index: Shape) -> list[Expr]:
        peak = rows.reduce("maximum", read, index)
        return [peak, finish(rows.reduce("add", lambda i: apply("exp", read(i) - peak), index))]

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
    axes = range(2, len(image.shape))
    moments = Moments(s, functools.partial(load, image), image.shape, image.order, axes)
    merged = moments.merger()
    mean, scale, shift = (temporary(x.dtype, (batch, channels)) for _ in range(3))

    def statistics(index: Shape) -> list[Expr]:
        n, group, member = index
        found = merged(members, lambda c: (n, group * members + c, *[0] * len(axes)))
        centre, factor, rest = _normaliser(found, members * moments.count, op.epsilon, x.dtype)
        channel = (group * members + member,)
        return [centre, factor * weight(channel), rest * weight(channel) + bias(channel)]

    grouped = [view.reshape((batch, op.groups, members)) for view in (mean, scale, shift)]
    s.fill([view for view in grouped if view], statistics, "norm_scale")

    def element(index: Shape) -> Expr:
        centred = read(index) - load(mean, index[:2])
        return apply("mul_add", centred, load(scale, index[:2]), load(shift, index[:2]))

    s.define(node.output, element)


@lowers(ops.LayerNorm)
def layer_norm(s: Scheduler, op: ops.LayerNorm, node: Node) -> None:
    x: Value = node.inputs[0]
    read, weight, bias = map(s.read, node.inputs)
    first = x.rank - node.inputs[1].rank
    axes, view = range(first, x.rank), s.view(x)
    mean, scale, shift = (
        temporary(x.dtype, x.shape[:first] + (1,) * len(axes), view.order) for _ in range(3)
    )
    moments = Moments(s, read, x.shape, view.order, axes)
    found = moments.reader()

    def statistics(index: Shape) -> list[Expr]:
        return _normaliser(found(index), moments.count, op.epsilon, x.dtype)

    def element(index: Shape) -> Expr:
        centred = read(index) - load(mean, index)
        normal = apply("mul_add", centred, load(scale, index), load(shift, index))
        return apply("mul_add", normal, weight(index[first:]), bias(index[first:]))

    s.fill([mean, scale, shift], statistics, "norm_statistics")
    s.define(node.output, element)


def _normaliser(moments: Sequence[Expr], count: Size, epsilon: float, dtype: DType) -> list[Expr]:
    """The terms of `(x - mean) * scale + shift`. The shift makes up for rounding the mean."""
    mean, squares = moments
    variance = squares * apply("reciprocal", loops.number(count, mean.dtype))
    rounded, scale = loops.cast(mean, dtype), apply("rsqrt", variance + epsilon)
    shift = (loops.cast(rounded, mean.dtype) - mean) * scale
    return [rounded, loops.cast(scale, dtype), loops.cast(shift, dtype)]
