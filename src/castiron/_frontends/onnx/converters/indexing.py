"""Operators that read or write at places that a tensor gives."""

from collections.abc import Sequence
from typing import Any

from castiron._frontends.onnx.context import Context
from castiron._frontends.onnx.converters.registry import along, axis_of, flat, moves
from castiron._frontends.onnx.converters.views import from_start
from castiron._frontends.torch.converters import indexing as aten
from castiron._frontends.torch.converters.registry import widened
from castiron._ir import ops
from castiron._ir.graph import Value
from castiron._ir.sizes import product
from castiron._support.dtypes import DType

_COMBINED_BY: dict[str, Any] = {
    "none": None,
    "add": "add",
    "mul": "mul",
    "max": "maximum",
    "min": "minimum",
}


@moves("Gather")
def gather(c: Context, x: Value, indices: Value, axis: int) -> Value:
    axis = axis_of(x.rank, axis)
    if product(indices.shape) == 1 and c.elements(indices) is not None:
        one = c.slice(x, axis, from_start(c.size(indices), x.shape[axis]), 1)
        return c.reshape(one, x.shape[:axis] + indices.shape + x.shape[axis + 1 :])
    wraps = indices.data is None or bool((indices.data < 0).any())
    return aten.index(c, x, [*[None] * axis, indices], wraps)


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
    y = aten.put(c, x, _columns(c, indices), updates, _COMBINED_BY[reduction], wraps=True)
    return c.cast(y, x.dtype)


@moves("ScatterElements Scatter")
def scatter_elements(
    c: Context, x: Value, indices: Value, updates: Value, axis: int, reduction: str = "none"
) -> Value:
    op = ops.Scatter((axis_of(x.rank, axis),), True, _COMBINED_BY[reduction])
    base, new = (c.cast(each, widened(x.dtype)) for each in (x, updates))
    return c.cast(c.add(op, base, new, c.cast(indices, DType.int64)), x.dtype)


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
