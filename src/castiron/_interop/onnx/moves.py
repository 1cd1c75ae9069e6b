"""Operators that put the same elements in other places."""

from collections.abc import Sequence

import numpy as np

from castiron._interop.onnx.writer import Writer, integers, translates
from castiron._ir import ops
from castiron._ir.graph import Value
from castiron._ir.sizes import Size, lower, maximum, product
from castiron._reference.tensors import Unsupported
from castiron._support.dtypes import DType

_PAD_MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}

translates(ops.Expand)(lambda w, op, x: w.onnx("Expand", x, w.sizes(op.shape)))
translates(ops.Permute)(lambda w, op, x: w.onnx("Transpose", x, perm=op.order))


@translates(ops.Arange)
def _arange(w: Writer, op: ops.Arange) -> Value:
    if op.length == 1:
        return w.size(op.start)
    if op.step != 1:
        return w.apply("add", w.apply("mul", counting(w, op.length), op.step), op.start)
    return w.onnx("Range", *(w.scalar(x, DType.int64) for x in (op.start, op.start + op.length, 1)))


def counting(w: Writer, length: Size, trailing_axes: int = 0) -> Value:
    return w.reshape(w.add(ops.Arange(0, length, 1)), (length, *[1] * trailing_axes))


@translates(ops.Reshape)
def _reshape(w: Writer, op: ops.Reshape, x: Value) -> Value:
    if sum(not isinstance(size, int) for size in op.shape) == 1 and 0 not in op.shape:
        return w.onnx("Reshape", x, integers(*(n if isinstance(n, int) else -1 for n in op.shape)))
    # A zero would otherwise stand for the input's own size.
    options = {"allowzero": 1} if any(lower(size) <= 0 for size in op.shape) else {}
    return w.onnx("Reshape", x, w.sizes(op.shape), like=w.result, **options)


@translates(ops.Slice)
def _slice(w: Writer, op: ops.Slice, x: Value) -> Value:
    start, stop = op.start, op.start + op.length * op.step
    if op.step < 0:  # counted from the end, since stopping before the first element needs that
        start, stop = start - x.shape[op.axis], stop - x.shape[op.axis]
    return w.onnx("Slice", x, *map(w.size, (start, stop, op.axis, op.step)))


@translates(ops.Pad)
def _pad(w: Writer, op: ops.Pad, x: Value) -> Value:
    before, after = (tuple(maximum(n, 0) for n in side) for side in (op.before, op.after))
    result = w.result
    if any(before + after):
        fill = [w.scalar(op.fill, x.dtype)] if op.mode == "constant" else []
        padded = ops.Pad(before, after, op.mode).result(x.type)
        x = w.onnx("Pad", x, w.sizes(before + after), *fill, like=padded, mode=_PAD_MODES[op.mode])
    for axis, length in enumerate(result.shape):
        x = w.slice(x, axis, before[axis] - op.before[axis], length)
    return x


def take(w: Writer, x: Value, axis: int, places: Value) -> Value:
    """`x` with the axes of `places` in place of `axis`."""
    shape = x.shape[:axis] + places.shape + x.shape[axis + 1 :]
    return w.onnx("Gather", x, places, like=ops.Reshape(shape).result(x.type), axis=axis)


@translates(ops.SliceScatter)
def _slice_scatter(w: Writer, op: ops.SliceScatter, x: Value, new: Value) -> Value:
    axis, length, count = op.axis, x.shape[op.axis], new.shape[op.axis]
    if op.step == 1:
        stop = op.start + count
        pieces = [w.slice(x, axis, 0, op.start), new, w.slice(x, axis, stop, length - stop)]
        return w.concat(pieces, axis)
    sources, places = w.add(ops.Arange(length, count, 1)), ops.Arange(op.start, count, op.step)
    order = w.add(ops.Scatter((0,), False), counting(w, length), sources, w.add(places))
    return take(w, w.concat([x, new], axis), axis, order)


@translates(ops.AsStrided)
def _as_strided(w: Writer, op: ops.AsStrided, x: Value) -> Value:
    steps = (
        w.apply("mul", counting(w, size, len(op.shape) - 1 - axis), stride)
        for axis, (size, stride) in enumerate(zip(op.shape, op.strides, strict=True))
    )
    return take(w, x, 0, w.combine("add", [w.scalar(op.start, DType.int64), *steps]))


def _one_index(w: Writer, op: ops.Indexing, x: Value, indices: Sequence[Value]) -> Value:
    """The places along all the indexed axes, taken as one."""
    if np.any(np.diff(op.axes) != 1):
        raise Unsupported("the axes that it indexes lie apart")
    if len(indices) == 1:
        return indices[0]
    total = None
    for axis, index in zip(op.axes, indices, strict=True):
        size = x.shape[axis]
        if op.wraps:
            index = w.apply("where", w.apply("lt", index, 0), w.apply("add", index, size), index)
        total = w.apply("add", w.apply("mul", total, size), index) if total else index
    assert total
    return total


def _merged(w: Writer, x: Value, first: int, last: int) -> Value:
    return w.reshape(
        x, (*x.shape[:first], product(x.shape[first : last + 1]), *x.shape[last + 1 :])
    )


def _last_axis_of_indices(op: ops.Indexing, x: Value, result: Sequence[Size]) -> int:
    """Indices that have more axes than they replace spread into the 1s which follow those."""
    last = op.axes[-1]
    while last + 1 < x.rank and x.shape[last + 1] == 1:
        last += 1
    return max(axis for axis in range(last + 1) if axis in op.axes or result[axis] != 1)


@translates(ops.Gather)
def _gather(w: Writer, op: ops.Gather, x: Value, *indices: Value) -> Value:
    shape, index = w.result.shape, _one_index(w, op, x, indices)
    first, last = op.axes[0], _last_axis_of_indices(op, x, shape)
    x = _merged(w, x, first, last)
    if set(index.shape[:first] + index.shape[last + 1 :]) <= {1}:
        return take(w, x, first, w.reshape(index, index.shape[first : last + 1]))
    index = _merged(w, w.expand(index, shape), first, last)
    x = w.expand(x, ops.with_axis(index.shape, first, x.shape[first]))
    like = ops.Reshape(index.shape).result(x.type)
    return w.reshape(w.onnx("GatherElements", x, index, like=like, axis=first), shape)


@translates(ops.Scatter)
def _scatter(w: Writer, op: ops.Scatter, base: Value, updates: Value, *indices: Value) -> Value:
    first, last = op.axes[0], _last_axis_of_indices(op, base, updates.shape)
    index = w.expand(_one_index(w, op, base, indices), updates.shape)
    operands = [_merged(w, x, first, last) for x in (base, index, updates)]
    reduction = op.combine[:3] if op.combine else "none"
    y = w.onnx("ScatterElements", *operands, like=operands[0], axis=first, reduction=reduction)
    return w.reshape(y, base.shape)
