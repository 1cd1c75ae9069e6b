"""Operators whose every element comes from one element of each input."""

import itertools
from collections.abc import Callable

from castiron._ir import ops
from castiron._ir.graph import Node, Op, Value
from castiron._ir.sizes import Shape, Size, clamp, lower, maximum, minimum, product, upper
from castiron._lower import loops
from castiron._lower.fusion import INTEGER_DIVISIONS
from castiron._lower.loops import Expr, Literal, Reader, apply
from castiron._lower.lowering.registry import lowers
from castiron._lower.memory import Space, View, row_major, temporary
from castiron._lower.scheduler import Scheduler
from castiron._support.dtypes import FLOATS

_LONG = 1024  # elements along a padded axis


def broadcast_reader(s: Scheduler, operand: Value, result: Value) -> Reader:
    """Reads `operand` at an index of `result`."""
    missing = result.rank - operand.rank
    read = s.read(operand, tuple(a - missing for a in s.order_of_step(result) if a >= missing))
    return lambda index: read(ops.broadcast_index(index, operand.shape))


@lowers(ops.Pointwise)
def pointwise(s: Scheduler, op: ops.Pointwise, node: Node) -> None:
    readers = [broadcast_reader(s, operand, node.output) for operand in node.inputs]

    def element(index: Shape) -> Expr:
        operands = [read(index) for read in readers]
        if op.function in INTEGER_DIVISIONS and node.output.dtype not in FLOATS:
            nonzero = apply("ne", operands[1], 0)
            operands[1] = loops.require(operands[1], nonzero, "integer division by zero")
        return apply(op.function, *operands)

    s.define(node.output, element)


@lowers(ops.Cast)
def cast(s: Scheduler, op: ops.Cast, node: Node) -> None:
    read = s.read(node.inputs[0])
    s.define(node.output, lambda index: loops.cast(read(index), op.dtype))


@lowers(ops.Bitcast)
def bitcast(s: Scheduler, op: ops.Bitcast, node: Node) -> None:
    read = s.read(node.inputs[0])
    s.define(node.output, lambda index: loops.bitcast(read(index), op.dtype))


@lowers(ops.Arange)
def arange(s: Scheduler, op: ops.Arange, node: Node) -> None:
    s.define(node.output, lambda index: loops.number(op.start + index[0] * op.step))


@lowers(ops.Reshape, ops.Permute, ops.Slice, ops.Expand)
def view(s: Scheduler, op: Op, node: Node) -> None:
    (source,), result = node.inputs, node.output
    if s.is_fused(source):
        read = s.read(source)
        return s.define(result, lambda index: read(op.source_index(index, source.type) or ()))
    seen = s.view(source).through(op)
    if seen is None:
        seen = s.destination(result)
        if not (target := seen.reshape(source.shape)):
            seen = temporary(result.dtype, result.shape, row_major(result.rank))
            target = seen.reshape(source.shape)
        assert target
        s.copy(s.view(source), target)
    s.views[result] = seen


@lowers(ops.AsStrided)
def as_strided(s: Scheduler, op: ops.AsStrided, node: Node) -> None:
    vector = s.view(node.inputs[0])
    strides = tuple(stride * vector.strides[0] for stride in op.strides)
    s.views[node.output] = View(vector.slice(0, op.start, 1).memory, op.shape, strides)


@lowers(ops.Concat)
def concat(s: Scheduler, op: ops.Concat, node: Node) -> None:
    lengths = [piece.shape[op.axis] for piece in node.inputs]
    starts = list(itertools.accumulate(lengths, initial=0))[:-1]

    def places(whole: View) -> list[View]:
        return [whole.slice(op.axis, *span) for span in zip(starts, lengths, strict=True)]

    # The pieces may already lie side by side, inside a longer concat that comes later.
    whole = s.destination(node.output)
    pieces = [s.view(piece, whole.order) for piece in node.inputs]
    spanning = pieces[0].slice(op.axis, 0, node.output.shape[op.axis])
    stays = spanning.memory.buffer.space == Space.arena  # state and inputs may be written later
    if stays and all(map(View.coincides, pieces, places(spanning))):
        whole = spanning
    s.views[node.output] = whole
    for piece, place in zip(pieces, places(whole), strict=True):
        s.copy(piece, place)


@lowers(ops.SliceScatter)
def slice_scatter(s: Scheduler, op: ops.SliceScatter, node: Node) -> None:
    old, new = (s.read(value) for value in node.inputs)
    count = node.inputs[1].shape[op.axis]

    def element(index: Shape) -> Expr:
        offset = index[op.axis] - op.start
        place, kept = offset // op.step, old(index)
        written = new(ops.with_axis(index, op.axis, clamp(place, 0, count - 1)))
        if op.step > 1:
            written = apply("where", apply("eq", loops.number(offset % op.step), 0), written, kept)
        return loops.if_within(place, count, written, kept)

    s.define(node.output, element)


@lowers(ops.Pad)
def pad(s: Scheduler, op: ops.Pad, node: Node) -> None:
    (source,) = node.inputs
    read, fill = s.read(source), Literal(source.dtype, op.fill)

    def inside(place: Size, size: Size) -> Size:
        if op.mode == "reflect":
            place = maximum(place, -place)
            return minimum(place, 2 * (size - 1) - place)
        return place % size if op.mode == "circular" else clamp(place, 0, size - 1)

    def element(index: Shape) -> Expr:
        if 0 in source.shape:
            return fill
        padded = [axis for axis in range(source.rank) if op.before[axis] or op.after[axis]]
        places = [i - before for i, before in zip(index, op.before, strict=True)]
        value = read(
            tuple(inside(p, source.shape[a]) if a in padded else p for a, p in enumerate(places))
        )
        for axis in padded if op.mode == "constant" else ():
            value = loops.if_within(places[axis], source.shape[axis], value, fill)
        return value

    crops = min(map(lower, op.before + op.after), default=0) < 0
    is_signal = (
        not any(op.before[:-1] + op.after[:-1]) and upper(product(source.shape[-1:])) >= _LONG
    )
    if crops or s.is_fused(node.output) or not (op.mode == "constant" or is_signal):
        return s.define(node.output, element)
    # A test on each element would keep vectors off a padded axis: fill all, then copy the middle.
    if op.mode == "constant":
        s.define(node.output, lambda _: fill)
    else:  # or for a long signal, just its two ends
        to = s.views[node.output] = s.destination(node.output)
        for start, length in ((0, op.before[-1]), (op.before[-1] + source.shape[-1], op.after[-1])):
            end = ops.Slice(source.rank - 1, start, length)
            s.fill([to.slice(end.axis, start, length)], _through(end, element))
    middle = s.view(node.output)
    for axis, (start, length) in enumerate(zip(op.before, source.shape, strict=True)):
        middle = middle.slice(axis, start, length)
    s.copy(s.view(source), middle)


def _through(cut: ops.Slice, read: Reader) -> Callable[[Shape], list[Expr]]:
    return lambda index: [read(cut.source_index(index))]
