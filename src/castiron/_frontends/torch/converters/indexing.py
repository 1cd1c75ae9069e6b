"""Operators that read or write at places that a tensor gives."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from castiron._frontends.torch.converters.registry import Context, axis_of, converts, moves, widened
from castiron._ir import ops
from castiron._ir.graph import Value
from castiron._ir.sizes import Shape, product
from castiron._reference.tensors import Unsupported
from castiron._support.dtypes import FLOATS, DType

Indices = Sequence[Value | None]

_MASKS = (DType.bool, DType.uint8)
_COMBINED_BY: dict[str | None, Any] = {
    None: None,
    **dict.fromkeys(("add", "sum", "mean"), "add"),
    **dict.fromkeys(("multiply", "prod"), "mul"),
    "amax": "maximum",
    "amin": "minimum",
}


@dataclass(frozen=True)
class _Aligned:
    """A source and its indices, brought to one rank that has room for the indices' own axes."""

    source: Value
    axes: tuple[int, ...]
    indices: list[Value]
    order: list[int]  # of the original axes in `source`
    picked: Shape  # as PyTorch gives it


def _align(c: Context, x: Value, indices: Indices) -> _Aligned:
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    if any(index.dtype in _MASKS for index in given.values()):
        raise Unsupported("a boolean mask gives a size that depends on data")
    axes, order = list(given), list(range(x.rank))
    first, count = axes[0], len(axes)
    if axes[-1] - first >= count:  # indexed axes that lie apart move to the front
        order, first = axes + [axis for axis in order if axis not in given], 0
    x = c.permute(x, order)

    own = ops.broadcast(*(index.shape for index in given.values()))
    before, rest = x.shape[:first], x.shape[first + count :]
    x = c.reshape(x, x.shape[: first + count] + (1,) * max(len(own) - count, 0) + rest)
    aligned = [
        c.with_rank(c.reshape(c.cast(index, DType.int64), index.shape + (1,) * len(rest)), x.rank)
        for index in given.values()
    ]
    return _Aligned(x, tuple(range(first, first + count)), aligned, order, before + own + rest)


@moves("index.Tensor _unsafe_index.Tensor")
def index(c: Context, x: Value, indices: Indices, wraps: bool = True) -> Value:
    a = _align(c, x, indices)
    return c.reshape(c.add(ops.Gather(a.axes, wraps), a.source, *a.indices), a.picked)


def pick(c: Context, x: Value, axis: int, places: Value) -> Value:
    """`x` with the axes of `places` in place of `axis`."""
    return index(c, x, [*[None] * axis, places], wraps=False)


@moves("index_select")
def index_select(c: Context, x: Value, dim: int, places: Value) -> Value:
    return c.reshape(pick(c, c.with_rank(x, 1), axis_of(x, dim), places), c.result.shape)


moves("embedding")(lambda c, table, places, *_: pick(c, table, 0, places))


@moves("take")
def take(c: Context, x: Value, places: Value) -> Value:
    return index(c, c.reshape(x, (product(x.shape),)), [places])


@moves("gather")
def gather(c: Context, x: Value, dim: int, places: Value, **_: Any) -> Value:
    x, places = c.with_rank(x, 1), c.with_rank(c.cast(places, DType.int64), 1)
    axis = axis_of(x, dim)
    if 0 in places.shape:
        return c.expand(c.scalar(0, x.dtype), c.result.shape)
    for other in range(x.rank):
        x = x if other == axis else c.slice(x, other, 0, places.shape[other])
    return c.reshape(c.add(ops.Gather((axis,), False), x, places), c.result.shape)


def _fitted(c: Context, values: Value, shape: Shape) -> Value:
    """Broadcast as assignment does, which also drops leading axes of size 1."""
    return c.expand(c.reshape(values, values.shape[max(values.rank - len(shape), 0) :]), shape)


def put(
    c: Context, x: Value, indices: Indices, values: Value, combine: Any = None, wraps: bool = False
) -> Value:
    x = c.cast(x, widened(x.dtype)) if combine else x
    a = _align(c, x, indices)
    gathered = ops.Gather(a.axes, True).result_shape(a.source.type, *(i.type for i in a.indices))
    updates = c.reshape(_fitted(c, c.cast(values, x.dtype), a.picked), gathered)
    y = c.add(ops.Scatter(a.axes, wraps, combine), a.source, updates, *a.indices)
    y = c.reshape(y, (x.shape[axis] for axis in a.order))
    return c.permute(y, map(a.order.index, range(x.rank)))


@moves("index_put _unsafe_index_put")
def index_put(c: Context, x: Value, indices: Indices, values: Value, accumulate: bool) -> Value:
    match [(axis, index) for axis, index in enumerate(indices) if index is not None]:
        case [(axis, mask)] if mask.dtype in _MASKS:
            return _put_where(c, x, axis, c.cast(mask, DType.bool), values, accumulate)
    return put(c, x, indices, values, "add" if accumulate else None, wraps=True)


def _put_where(
    c: Context, x: Value, axis: int, mask: Value, values: Value, accumulate: bool
) -> Value:
    before, after = x.shape[:axis], x.shape[axis + mask.rank :]
    count = (1, *values.shape)[-len(after) - 1] if values.rank > len(after) else 1
    values = _fitted(c, c.cast(values, x.dtype), (*before, count, *after))
    if count == 1:
        new = c.reshape(values, before + (1,) * mask.rank + after)
    else:
        new = _dealt_out(c, values, axis, mask)
    if accumulate:
        new = c.cast(c.apply("add", *(c.cast(v, widened(x.dtype)) for v in (x, new))), x.dtype)
    return c.apply("where", c.reshape(mask, mask.shape + (1,) * len(after)), new, x)


def _dealt_out(c: Context, values: Value, axis: int, mask: Value) -> Value:
    """The n-th of `values` along `axis`, where the mask is true for the n-th time."""
    flat = c.reshape(mask, (product(mask.shape),))
    turn = c.add(ops.Scan("add", 0), c.cast(flat, DType.int64))
    if values.shape[axis] == 0:  # one to read where the mask is false; any other is out of range
        values = c.expand(c.scalar(0, values.dtype), ops.with_axis(values.shape, axis, 1))
    else:
        turn = c.apply("sub", turn, 1)
    return pick(c, values, axis, c.reshape(c.apply("where", flat, turn, 0), mask.shape))


@moves("masked_scatter")
def masked_scatter(c: Context, x: Value, mask: Value, source: Value) -> Value:
    mask = c.expand(mask, c.result.shape)
    new = _dealt_out(c, c.reshape(source, (product(source.shape),)), 0, mask)
    return c.apply("where", mask, new, x)


@moves("put")
def put_flat(c: Context, x: Value, places: Value, values: Value, accumulate: bool) -> Value:
    flat, places, values = (c.reshape(v, (product(v.shape),)) for v in (x, places, values))
    return c.reshape(index_put(c, flat, [places], values, accumulate), x.shape)


def _reduce_into(
    c: Context, x: Value, axis: int, places: Value, updates: Value, kind: Any, include_self: bool
) -> Value:
    """`x`, `places` and `updates` have one rank."""

    def scattered(base: Value, new: Value | float, combine: Any) -> Value:
        new = c.expand(c.tensor(new, base.dtype), updates.shape)
        return c.add(ops.Scatter((axis,), False, combine), base, new, c.cast(places, DType.int64))

    if combine := _COMBINED_BY[kind]:
        x = c.cast(x, widened(x.dtype))
    if not include_self:
        # Any of the updates themselves is as good a start for an extreme as the dtype's limit.
        x = scattered(x, {"add": 0, "mul": 1}.get(combine, updates), None)
    y = scattered(x, updates, combine)
    if kind != "mean":
        return y
    counts = scattered(c.expand(c.scalar(int(include_self), DType.int64), x.shape), 1, "add")
    counts = c.apply("clamp_min", counts, 1)
    if x.dtype in FLOATS:
        return c.apply("div", y, c.cast(counts, x.dtype))
    return c.apply("floor_divide", c.cast(y, DType.int64), counts)


@moves("scatter.src scatter.value scatter.reduce scatter.value_reduce scatter_reduce.two")
def scatter(
    c: Context,
    x: Value,
    dim: int,
    places: Value,
    source: Any,
    reduce: str | None = None,
    include_self: bool = True,
) -> Value:
    if 0 in places.shape:
        return x
    places, updates = c.with_rank(places, 1), c.tensor(source, x.dtype)
    for axis in range(updates.rank):
        updates = c.slice(updates, axis, 0, places.shape[axis])
    updates = c.expand(updates, places.shape)
    y = _reduce_into(c, c.with_rank(x, 1), axis_of(x, dim), places, updates, reduce, include_self)
    return c.reshape(y, x.shape)


moves("scatter_add")(functools.partial(scatter, reduce="add"))


@moves("index_copy index_reduce")
def index_reduce(
    c: Context,
    x: Value,
    dim: int,
    places: Value,
    source: Value,
    reduce: str | None = None,
    include_self: bool = True,
) -> Value:
    base, axis = c.with_rank(x, 1), axis_of(x, dim)
    count = product(places.shape)
    places = c.reshape(places, ops.with_axis((1,) * base.rank, axis, count))
    updates = c.reshape(source, ops.with_axis(base.shape, axis, count))
    return c.reshape(_reduce_into(c, base, axis, places, updates, reduce, include_self), x.shape)


@converts("index_add")
def index_add(c: Context, x: Value, dim: int, places: Value, source: Value, alpha: Any) -> Value:
    source = source if alpha == 1 else c.apply("mul", source, alpha)
    return index_reduce(c, x, dim, places, source, "add")
