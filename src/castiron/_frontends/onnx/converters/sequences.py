"""Sequences of tensors and optionals, whose length and presence are known when compiling."""

from typing import Any

from castiron._frontends.onnx.context import Context
from castiron._frontends.onnx.converters.indexing import gather
from castiron._frontends.onnx.converters.registry import axis_of, fixed, moves
from castiron._frontends.onnx.converters.views import concat, pieces_of, squeeze, unsqueeze
from castiron._ir.graph import Value
from castiron._support.dtypes import DType

Tensors = tuple[Value, ...]

moves("SequenceConstruct")(lambda c, *xs: xs)
moves("SequenceEmpty")(lambda c, dtype=1: ())
moves("SequenceLength")(lambda c, xs: c.scalar(len(xs), DType.int64))
moves("Optional OptionalGetElement")(lambda c, x=None, type=None: x)
moves("OptionalHasElement")(lambda c, x=None: c.scalar(x is not None, DType.bool))


def _position(c: Context, position: Value | None, default: int) -> int:
    return int(c.numbers(position, "position")[0]) if position else default


@moves("SequenceAt")
def sequence_at(c: Context, xs: Tensors, position: Value) -> Value:
    if position.data is None and len({x.type for x in xs}) == 1:
        stack = concat_from_sequence(c, xs, 0, 1)
        return gather(c, stack, c.reshape(position, ()), 0)
    return xs[_position(c, position, 0)]


@moves("SequenceInsert")
def sequence_insert(c: Context, xs: Tensors, x: Value, position: Value | None = None) -> Tensors:
    place = _position(c, position, len(xs))
    return (*xs[:place], x, *xs[place:])


@moves("SequenceErase")
def sequence_erase(c: Context, xs: Tensors, position: Value | None = None) -> Tensors:
    place = range(len(xs))[_position(c, position, -1)]
    return xs[:place] + xs[place + 1 :]


@moves("SequenceMap")
def sequence_map(c: Context, xs: Tensors, *others: Any, body: Any) -> list[Tensors]:
    turns = (
        body(c, [x, *(y[place] if isinstance(y, tuple) else y for y in others)])
        for place, x in enumerate(xs)
    )
    return list(zip(*turns, strict=True))


@moves("SplitToSequence")
def split_to_sequence(
    c: Context, x: Value, split: Value | None = None, *, axis: int, keepdims: int
) -> Tensors:
    axis = axis_of(x.rank, axis)
    if split and split.rank:
        return tuple(pieces_of(c, x, axis, c.sizes(split)))
    size, each = fixed([x.shape[axis], c.size(split) if split else 1], "number of pieces")
    pieces = pieces_of(c, x, axis, [min(each, size - start) for start in range(0, size, each)])
    return tuple(piece if split or keepdims else squeeze(c, piece, [axis]) for piece in pieces)


@moves("ConcatFromSequence")
def concat_from_sequence(c: Context, xs: Tensors, axis: int, new_axis: int) -> Value:
    return concat(c, *(unsqueeze(c, x, [axis]) if new_axis else x for x in xs), axis=axis)
