"""Operators that read or write at places that a tensor gives."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from castiron._frontends.onnx.context import Context
from castiron._frontends.onnx.converters.registry import along, axis_of, flat, moves
from castiron._frontends.onnx.converters.views import from_start
from castiron._frontends.torch.converters import indexing as aten
from castiron._ir import ops
from castiron._ir.conditions import always, at_most
from castiron._ir.graph import Value, without_repeats
from castiron._ir.sizes import (
    Shape,
    Size,
    Symbol,
    dot,
    lower,
    product,
    slope,
    substitute,
    symbols,
    upper,
)
from castiron._support.dtypes import FLOATS, DType

_COMBINED_BY = {"add": "add", "mul": "mul", "max": "maximum", "min": "minimum"}


@moves("Gather")
def gather(c: Context, x: Value, indices: Value, axis: int) -> Value:
    axis = axis_of(x.rank, axis)
    if product(indices.shape) == 1 and c.elements(indices) is not None:
        one = c.slice(x, axis, from_start(c.size(indices), x.shape[axis]), 1)
        return c.reshape(one, x.shape[:axis] + indices.shape + x.shape[axis + 1 :])
    if indices.rank == 2 and (view := _windows(x, indices, axis)):
        return c.add(view, flat(c, x))
    wraps = indices.data is None or bool((indices.data < 0).any())
    return aten.index(c, x, [*[None] * axis, indices], wraps)


def _windows(x: Value, indices: Value, axis: int) -> ops.AsStrided | None:
    """Exporters write `unfold` as a gather of evenly spaced runs, which strides can say."""
    if (
        indices.data is None
        or min(indices.data.shape) < 2
        or indices.data.max() >= lower(x.shape[axis])
    ):
        return None
    count, length = indices.data.shape
    step = int(indices.data[1, 0])
    if step < 1 or (indices.data != np.add.outer(step * np.arange(count), np.arange(length))).any():
        return None
    strides = [product(x.shape[later + 1 :]) for later in range(x.rank)]
    shape = x.shape[:axis] + indices.shape + x.shape[axis + 1 :]
    return ops.AsStrided(0, shape, (*strides[:axis], step * strides[axis], *strides[axis:]))


@moves("GatherElements")
def gather_elements(c: Context, x: Value, indices: Value, axis: int) -> Value:
    axis = axis_of(x.rank, axis)
    for other, size in zip(range(x.rank), indices.shape, strict=True):
        x = x if other == axis else c.slice(x, other, 0, size)
    return c.add(ops.Gather((axis,), True), x, c.cast(indices, DType.int64))


def _columns(c: Context, indices: Value) -> list[Value]:
    """The index along each axis. Exporters stack them, and here they need not be."""
    last = indices.rank - 1
    stack = c.source(indices, ops.Concat)
    if stack and stack.op == ops.Concat(last) and all(x.shape[-1] == 1 for x in stack.inputs):
        columns: Sequence[Value] = stack.inputs
    else:
        columns = [c.slice(indices, last, i, 1) for i in range(indices.shape[-1])]  # type: ignore[arg-type]
    return [c.reshape(column, indices.shape[:-1]) for column in columns]


@moves("GatherND")
def gather_nd(c: Context, x: Value, indices: Value, batch_dims: int = 0) -> Value:
    batch = [along(c, c.counting(x.shape[i]), i, indices.rank - 1) for i in range(batch_dims)]
    return aten.index(c, x, [*batch, *_columns(c, indices)])


@moves("ScatterND")
def scatter_nd(
    c: Context, x: Value, indices: Value, updates: Value, reduction: str = "none"
) -> Value:
    columns = _columns(c, indices)
    if reduction == "none" and (lines := _grid(c, columns)):
        region = (*(line.length for line in lines), *x.shape[len(lines) :])
        return _written(c, x, c.reshape(updates, region), lines)

    def put(base: Value, new: Value, combine: Any) -> Value:
        return aten.put(c, base, columns, new, combine, wraps=True)

    return _scattered(c, put, x, updates, reduction)


def _written(c: Context, x: Value, new: Value, lines: Sequence[ops.Slice]) -> Value:
    """`x[lines] = new`, which is how the model said it before it was exported."""
    if not lines:
        return new
    first, *others = lines
    if first.keeps_order(x.type):
        return _written(c, x, new, others)
    part = _written(c, c.add(first, x), new, others)
    return c.add(ops.SliceScatter(first.axis, first.start, first.step), x, part)


def _grid(c: Context, columns: Sequence[Value]) -> list[ops.Slice]:
    """The slices whose every combination the indices list, in order, if there are such."""
    shape = columns[0].shape
    if 0 in shape:
        return []
    place = tuple(Symbol("i", 0, upper(size) - 1) if size != 1 else 0 for size in shape)
    moving = {at: size for at, size in zip(place, shape, strict=True) if isinstance(at, Symbol)}
    pending, lines = list(moving), []
    for axis, column in enumerate(columns):
        if (index := _index_at(c, column, place)) is None:
            return []
        own = pending.pop(0) if pending and pending[0] in symbols(index) else None
        step = slope(index, own) if own else 1
        start = substitute(index, {own: 0}) if own else index
        is_line = isinstance(step, int) and step > 0 and symbols(start).isdisjoint(moving)
        if not is_line or not always(at_most(0, start)):
            return []
        lines.append(ops.Slice(axis, start, moving[own] if own else 1, step))  # type: ignore[arg-type]
    return [] if pending else lines


def _index_at(c: Context, x: Value, place: Shape) -> Size | None:
    """The element at a symbolic place, if it is affine in that."""
    if x.data is not None:
        data = without_repeats(x.data)
        first = int(data.flat[0])
        steps = [
            int(np.diff(data, axis=i).flat[0]) if n > 1 else 0 for i, n in enumerate(data.shape)
        ]
        is_affine = (
            data == first + sum(map(np.multiply, steps, np.indices(data.shape, sparse=True)))
        ).all()
        return first + dot(steps, place) if is_affine else None
    if not (node := c.producer(x)):
        return None
    if isinstance(node.op, ops.Arange):
        return node.op.start + place[0] * node.op.step
    inner = node.op.source_index(place, *node.types)
    return None if inner is None else _index_at(c, node.inputs[0], inner)


def _scattered(
    c: Context, put: Callable[..., Value], x: Value, updates: Value, reduction: str
) -> Value:
    if reduction == "none":
        return put(x, updates, None)
    if reduction != "mean":
        return c.cast(put(c.widened(x), c.widened(updates), _COMBINED_BY[reduction]), x.dtype)
    dtype, divide = (DType.float64, "div") if x.dtype in FLOATS else (DType.int64, "floor_divide")
    ones = (c.expand(c.scalar(1, dtype), each.shape) for each in (x, updates))
    totals = put(c.cast(x, dtype), c.cast(updates, dtype), "add")
    return c.cast(c.apply(divide, totals, put(*ones, "add")), x.dtype)


@moves("ScatterElements Scatter")
def scatter_elements(
    c: Context, x: Value, indices: Value, updates: Value, axis: int, reduction: str = "none"
) -> Value:
    axes, places = (axis_of(x.rank, axis),), c.cast(indices, DType.int64)

    def put(base: Value, new: Value, combine: Any) -> Value:
        return c.add(ops.Scatter(axes, True, combine), base, new, places)

    return _scattered(c, put, x, updates, reduction)


@moves("TensorScatter")
def tensor_scatter(
    c: Context, cache: Value, new: Value, starts: Value | None = None, *, axis: int, mode: str
) -> Value:
    axis = axis_of(cache.rank, axis)
    places = along(c, c.counting(new.shape[axis]), axis, cache.rank)
    places = c.apply("add", places, along(c, starts, 0, cache.rank)) if starts else places
    places = c.apply("remainder", places, cache.shape[axis]) if mode == "circular" else places
    return c.add(ops.Scatter((axis,), False), cache, new, c.with_rank(places, cache.rank))


@moves("OneHot")
def one_hot(c: Context, indices: Value, depth: Value, values: Value, axis: int) -> Value:
    axis, count = axis_of(indices.rank + 1, axis), c.size(depth)
    shape = (*indices.shape[:axis], 1, *indices.shape[axis:])
    places = c.reshape(c.cast(indices, DType.int64), shape)
    places = c.apply("where", c.apply("lt", places, 0), c.apply("add", places, count), places)
    is_hot = c.apply("eq", places, along(c, c.counting(count), axis, len(shape)))
    return c.apply("where", is_hot, *(c.slice(values, 0, place, 1) for place in (1, 0)))


@moves("MaxUnpool")
def max_unpool(
    c: Context,
    x: Value,
    indices: Value,
    output_shape: Value | None = None,
    *,
    kernel_shape: Sequence[int],
    strides: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
) -> Value:
    rank = len(kernel_shape)
    strides, pads = strides or [1] * rank, pads or [0] * 2 * rank
    space = (
        (size - 1) * strides[axis] + kernel_shape[axis] - pads[axis] - pads[axis + rank]
        for axis, size in enumerate(x.shape[2:])
    )
    shape = c.sizes(output_shape) if output_shape else [*x.shape[:2], *space]
    zeros = c.expand(c.scalar(0, x.dtype), (product(shape),))
    return c.reshape(aten.put(c, zeros, [flat(c, indices)], flat(c, x)), shape)


@moves("ai.onnx.ml.ArrayFeatureExtractor")
def array_feature_extractor(c: Context, x: Value, indices: Value) -> Value:
    x = c.with_rank(x, max(x.rank, 2))
    return aten.pick(c, x, x.rank - 1, flat(c, indices))
