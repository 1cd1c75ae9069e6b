"""Operators that make tensors from shapes, or move elements about."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from castiron._frontends.onnx.context import Context, Numbers
from castiron._frontends.onnx.converters.pointwise import plain
from castiron._frontends.onnx.converters.registry import (
    along,
    axes_of,
    axis_of,
    converts,
    expecting,
    fixed,
    moves,
)
from castiron._frontends.onnx.files import dtype_of
from castiron._frontends.onnx.intervals import interval
from castiron._frontends.onnx.shape_arithmetic import decided
from castiron._frontends.torch.converters import views as aten
from castiron._frontends.torch.converters.indexing import pick
from castiron._ir import ops
from castiron._ir.conditions import always, at_most, choose, equal, less
from castiron._ir.graph import Value, constant
from castiron._ir.requirements import same
from castiron._ir.sizes import Size, ceil_div, product, upper
from castiron._reference.tensors import Unsupported
from castiron._support.dtypes import FLOATS, DType

_PAD_MODES: dict[str, Any] = {"reflect": "reflect", "edge": "replicate", "wrap": "circular"}

converts("Identity", computes=False, takes_widened=True)(lambda c, x: x)
moves("Shape")(lambda c, x, start=0, end=None: c.vector(x.shape[start:end]))
moves("Size")(lambda c, x: c.scalar(product(x.shape), DType.int64))


@moves("Constant")
def constant_(c: Context, **attributes: Any) -> Any:
    ((kind, given),) = attributes.items()
    if "string" in kind:
        raise Unsupported("strings are not supported")
    if kind in ("value", "sparse_value"):
        return given
    return constant(np.array(given, np.float32 if "float" in kind else np.int64))


@moves("ConstantOfShape")
def constant_of_shape(c: Context, shape: Value, value: Value | None = None) -> Value:
    return c.expand(c.reshape(value, ()) if value else c.scalar(0, DType.float32), c.sizes(shape))


@converts("Range")
def range_(c: Context, start: Value, limit: Value, delta: Value, stash_type: int = 1) -> Value:
    start, limit, delta = (c.reshape(x, ()) for x in (start, limit, delta))
    if start.dtype not in FLOATS and (step := int(delta.number or 0)):
        low, high = (start, limit) if step > 0 else (limit, start)
        count = ceil_div(_count(c, plain("sub", c, high, low)), abs(step))
        if c.elements(start) is not None:
            return c.cast(c.add(ops.Arange(c.size(start), count, step)), start.dtype)
    else:
        first, last, stride = (c.cast(x, DType.float64) for x in (start, limit, delta))
        exact = c.apply("div", c.apply("sub", last, first), stride)
        count = _count(c, c.apply("ceil", exact))
    return c.apply("add", c.apply("mul", c.cast(c.counting(count), start.dtype), delta), start)


def _count(c: Context, x: Value) -> Size:
    """No less than 0."""
    if c.elements(x) is None:
        return c.size(x if interval(x, c.producer)[0] >= 0 else c.apply("clamp_min", x, 0))
    return c.greatest(c.size(x), 0)


@moves("EyeLike")
def eye_like(c: Context, x: Value, k: int, dtype: int | None = None) -> Value:
    rows, columns = x.shape
    is_on = c.apply("eq", c.apply("add", c.counting(rows, 1), k), c.counting(columns))
    return c.cast(is_on, x.dtype if dtype is None else dtype_of(dtype))


@moves("Trilu com.microsoft.Trilu")
def trilu(c: Context, x: Value, k: Value | None = None, upper: int = 1) -> Value:
    offsets = c.apply("sub", c.counting(x.shape[-1]), c.counting(x.shape[-2], 1))
    return c.apply("where", c.apply("ge" if upper else "le", offsets, k or 0), x, 0)


@moves("Reshape")
def reshape(c: Context, x: Value, shape: Value, allowzero: int = 0) -> Value:
    sizes = c.sizes(shape)
    if not allowzero:
        sizes = [x.shape[axis] if size == 0 else size for axis, size in enumerate(sizes)]
    if -1 in sizes:
        known = product(size for size in sizes if size != -1)
        sizes[sizes.index(-1)] = _quotient(product(x.shape), known)
    return c.reshape(x, sizes)


def _quotient(total: Size, known: Size) -> Size:
    """As a number, if it is the same at every size."""
    found, at_bounds = total // known, upper(total) // max(upper(known), 1)
    return at_bounds if always(equal(found, at_bounds)) else found


@moves("Flatten")
def flatten(c: Context, x: Value, axis: int) -> Value:
    return c.reshape(x, (product(x.shape[:axis]), product(x.shape[axis:])))


@moves("Squeeze")
def squeeze(c: Context, x: Value, axes: Numbers | None = None) -> Value:
    if axes is None:
        dropped = [axis for axis, size in enumerate(x.shape) if size == 1]
        for size in (size for size in x.shape if size != 1):
            c.require(1 - equal(size, 1), f"Squeeze needs {size} != 1 to keep its rank")
    else:
        dropped = axes_of(c, x.rank, axes)
    return c.reshape(x, (size for axis, size in enumerate(x.shape) if axis not in dropped))


@moves("Unsqueeze")
def unsqueeze(c: Context, x: Value, axes: Numbers) -> Value:
    shape = list(x.shape)
    for axis in sorted(axes_of(c, x.rank + len(c.numbers(axes, "axes")), axes)):
        shape.insert(axis, 1)
    return c.reshape(x, shape)


@moves("Transpose")
def transpose(c: Context, x: Value, perm: Sequence[int] | None = None) -> Value:
    order = range(x.rank)[::-1] if perm is None else axes_of(c, x.rank, perm)
    if sorted(order) != list(range(x.rank)):
        raise Unsupported(f"{perm} is no order of {x.rank} axes")
    return c.permute(x, order)


@moves("Expand")
def expand(c: Context, x: Value, shape: Value) -> Value:
    sizes = tuple(c.sizes(shape))
    result = ops.broadcast(x.shape, sizes)
    for size, wanted in zip(reversed(sizes), reversed(result), strict=False):
        if size != 1:
            c.need(same(size, wanted))
    return c.expand(x, result)


@moves("Tile")
def tile(c: Context, x: Value, repeats: Value) -> Value:
    counts = c.sizes(repeats)
    shape = tuple(size * count for size, count in zip(x.shape, counts, strict=True))
    return aten.repeat(expecting(c, x, shape), x, counts)


@moves("DepthToSpace")
def depth_to_space(c: Context, x: Value, blocksize: int, mode: str = "DCR") -> Value:
    (batch, depth, height, width), block = x.shape, (blocksize, blocksize)
    channels = depth // blocksize**2
    parts, order = {
        "DCR": ((*block, channels), (0, 3, 4, 1, 5, 2)),
        "CRD": ((channels, *block), (0, 1, 4, 2, 5, 3)),
    }[mode]
    y = c.permute(c.reshape(x, (batch, *parts, height, width)), order)
    return c.reshape(y, (batch, channels, height * blocksize, width * blocksize))


@moves("SpaceToDepth")
def space_to_depth(c: Context, x: Value, blocksize: int, mode: str = "DCR") -> Value:
    batch, channels, height, width = x.shape
    rows, columns = height // blocksize, width // blocksize
    blocks = c.reshape(x, (batch, channels, rows, blocksize, columns, blocksize))
    y = c.permute(blocks, {"DCR": (0, 3, 5, 1, 2, 4), "CRD": (0, 1, 3, 5, 2, 4)}[mode])
    return c.reshape(y, (batch, channels * blocksize**2, rows, columns))


@moves("Concat")
def concat(c: Context, *pieces: Value, axis: int) -> Value:
    rank = max(piece.rank for piece in pieces)
    return c.concat([x for x in pieces if x.rank == rank or 0 not in x.shape], axis_of(rank, axis))


def pieces_of(c: Context, x: Value, axis: int, lengths: Sequence[Size]) -> list[Value]:
    starts = itertools.accumulate(lengths, initial=0)
    return [c.slice(x, axis, start, length) for length, start in zip(lengths, starts, strict=False)]


@moves("Split")
def split(
    c: Context, x: Value, split: Numbers | None = None, *, axis: int, num_outputs: int = 0
) -> list[Value]:
    axis = axis_of(x.rank, axis)
    size, count = x.shape[axis], num_outputs or c.output_count
    if split is None:
        each = ceil_div(size, count)
        return pieces_of(c, x, axis, [each] * (count - 1) + [size - each * (count - 1)])
    return pieces_of(c, x, axis, c.sizes(split))


def from_start(index: Size, size: Size) -> Size:
    """Counts a negative index from the end."""
    return choose(decided(less(index, 0)), index + size, index)


@moves("Slice")
def slice_(
    c: Context,
    x: Value,
    starts: Numbers,
    ends: Numbers,
    axes: Numbers | None = None,
    steps: Numbers | None = None,
) -> Value:
    strides = itertools.repeat(1) if steps is None else c.numbers(steps, "steps")
    chosen, limit = axes_of(c, x.rank, axes), max(map(upper, x.shape)) + 1

    def place(index: Size, size: Size, low: Size, high: Size) -> Size:
        index = max(min(index, limit), -limit) if isinstance(index, int) else index
        return c.least(c.greatest(from_start(index, size), low), high)

    ranges = zip(c.sizes(starts, limit), c.sizes(ends, limit), strict=True)
    for (start, end), axis, step in zip(ranges, chosen, strides, strict=False):
        size, step = x.shape[axis], max(min(step, limit), -limit)
        if step > 0:
            first = place(start, size, 0, size)
            span = place(end, size, 0, size) - first
        else:
            first = place(start, size, 0, size - 1)
            span = first - place(end, size, -1, size - 1)
        x = c.slice(x, axis, first, ceil_div(c.greatest(span, 0), abs(step)), step)
    return x


@moves("Pad")
def pad(
    c: Context,
    x: Value,
    pads: Numbers,
    value: Value | float | None = None,
    axes: Value | None = None,
    *,
    mode: str,
) -> Value:
    chosen, amounts = axes_of(c, x.rank, axes), c.sizes(pads)
    before, after = (
        tuple(dict(zip(chosen, side, strict=True)).get(axis, 0) for axis in range(x.rank))
        for side in (amounts[: len(chosen)], amounts[len(chosen) :])
    )
    if not any(amounts):
        return x
    if mode != "constant":
        return _pad_from_itself(c, x, before, after, mode)
    if isinstance(value, Value) and value.data is None:
        everywhere = c.expand(c.scalar(True, DType.bool), x.shape)
        inside = c.add(ops.Pad(before, after, "constant"), everywhere)
        padded = c.add(ops.Pad(before, after, "constant"), x)
        return c.apply("where", inside, padded, c.reshape(value, ()))
    (fill,) = (c.numbers(value, "value") if isinstance(value, Value) else [value]) or [0]
    return c.add(ops.Pad(before, after, "constant", fill or 0), x)


def _pad_from_itself(
    c: Context, x: Value, before: Sequence[Size], after: Sequence[Size], mode: str
) -> Value:
    """ONNX crops first, and may reflect or wrap more than once."""
    for axis, size in enumerate(x.shape):
        first, last = (c.greatest(-side[axis], 0) for side in (before, after))
        x = c.slice(x, axis, first, size - first - last)
    before, after = ([c.greatest(cells, 0) for cells in side] for side in (before, after))
    for axis, size in enumerate(x.shape):
        widest = c.greatest(before[axis], after[axis])
        if mode != "edge" and widest != 0 and at_most(size, widest) == 1:
            *amounts, cells = fixed([before[axis], after[axis], size], "padding")
            x = pick(c, x, axis, constant(np.pad(np.arange(cells), amounts, mode)))  # type: ignore[call-overload]
            before[axis] = after[axis] = 0
    return c.add(ops.Pad(tuple(before), tuple(after), _PAD_MODES[mode]), x)


@moves("ReverseSequence")
def reverse_sequence(
    c: Context, x: Value, lengths: Value, batch_axis: int, time_axis: int
) -> Value:
    times = c.with_rank(along(c, c.counting(x.shape[time_axis]), time_axis, x.rank), x.rank)
    last = c.apply("sub", along(c, c.cast(lengths, DType.int64), batch_axis, x.rank), 1)
    places = c.apply("where", c.apply("le", times, last), c.apply("sub", last, times), times)
    return c.add(ops.Gather((time_axis,), False), x, places)
