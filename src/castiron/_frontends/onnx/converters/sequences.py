"""Sequences of tensors, and optionals. A sequence is a tuple, unless a call decides its length."""

from dataclasses import dataclass
from typing import Any

from castiron._frontends.onnx.context import Context
from castiron._frontends.onnx.converters.indexing import gather
from castiron._frontends.onnx.converters.registry import axis_of, fixed, moves
from castiron._frontends.onnx.converters.views import concat, pieces_of, squeeze, unsqueeze
from castiron._ir.graph import Value
from castiron._reference.tensors import Unsupported
from castiron._support.dtypes import DType

Tensors = tuple[Value, ...]


@dataclass(frozen=True)
class Stacked:
    """A sequence whose length a call decides. Its tensors are the rows of one."""

    rows: Value


@dataclass(frozen=True)
class Appended:
    """What one turn of a loop has added so far to the sequence that it carries at `place`."""

    place: int
    tensors: Tensors = ()


def known(xs: Any) -> Tensors:
    if not isinstance(xs, tuple):
        raise Unsupported("it needs a sequence whose length constants decide")
    return xs


moves("SequenceConstruct")(lambda c, *xs: xs)
moves("SequenceEmpty")(lambda c, dtype=1: ())
moves("Optional OptionalGetElement")(lambda c, x=None, type=None: x)
moves("OptionalHasElement")(lambda c, x=None: c.scalar(x is not None, DType.bool))


def _position(c: Context, position: Value | None, default: int) -> int:
    return int(c.numbers(position, "position")[0]) if position else default


@moves("SequenceLength")
def sequence_length(c: Context, xs: Any) -> Value:
    return c.scalar(xs.rows.shape[0] if isinstance(xs, Stacked) else len(known(xs)), DType.int64)


@moves("SequenceAt")
def sequence_at(c: Context, xs: Any, position: Value) -> Value:
    if isinstance(xs, Stacked) or (position.data is None and len({x.type for x in known(xs)}) == 1):
        stack = concat_from_sequence(c, xs, 0, 1)
        return gather(c, stack, c.reshape(position, ()), 0)
    return known(xs)[_position(c, position, 0)]


@moves("SequenceInsert")
def sequence_insert(c: Context, xs: Any, x: Value, position: Value | None = None) -> Any:
    if isinstance(xs, Appended) and not position:
        return Appended(xs.place, (*xs.tensors, x))
    if isinstance(xs, Stacked) and not position:
        return Stacked(c.concat([xs.rows, unsqueeze(c, x, [0])], 0))
    place = _position(c, position, len(known(xs)))
    return (*xs[:place], x, *xs[place:])


@moves("SequenceErase")
def sequence_erase(c: Context, xs: Tensors, position: Value | None = None) -> Tensors:
    place = range(len(known(xs)))[_position(c, position, -1)]
    return xs[:place] + xs[place + 1 :]


@moves("SequenceMap")
def sequence_map(c: Context, xs: Tensors, *others: Any, body: Any) -> list[Tensors]:
    turns = (
        body(c, [x, *(y[place] if isinstance(y, tuple) else y for y in others)])
        for place, x in enumerate(known(xs))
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
def concat_from_sequence(c: Context, xs: Any, axis: int, new_axis: int) -> Value:
    if not isinstance(xs, Stacked):
        pieces = (unsqueeze(c, x, [axis]) if new_axis else x for x in known(xs))
        return concat(c, *pieces, axis=axis)
    rank = xs.rows.rank
    axis = axis_of(rank if new_axis else rank - 1, axis)
    y = c.permute(xs.rows, (*range(1, axis + 1), 0, *range(axis + 1, rank)))
    if new_axis:
        return y
    return c.reshape(y, (*y.shape[:axis], y.shape[axis] * y.shape[axis + 1], *y.shape[axis + 2 :]))
