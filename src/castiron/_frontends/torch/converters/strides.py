"""Views that only strides can describe, and writes through them."""

from collections.abc import Sequence
from typing import Any

from castiron._frontends.torch.converters.indexing import put
from castiron._frontends.torch.converters.registry import Context, axis_of, moves
from castiron._ir import ops
from castiron._ir.graph import Value
from castiron._ir.sizes import Shape, Size, dot, lower, maximum, product, upper
from castiron._reference.tensors import Unsupported


def _row_major(shape: Shape) -> list[Size]:
    return [product(shape[axis + 1 :]) for axis in range(len(shape))]


def _read(c: Context, x: Value, view: ops.AsStrided) -> Value:
    return c.add(view, c.reshape(x, (product(x.shape),)))


def _write(c: Context, x: Value, view: ops.AsStrided, new: Value, combine: Any = None) -> Value:
    count = product(x.shape)
    places = c.add(view, c.add(ops.Arange(0, count, 1)))
    return c.reshape(put(c, c.reshape(x, (count,)), [places], new, combine), x.shape)


def _diagonal(x: Value, shape: Shape, offset: int, first: int, second: int) -> ops.AsStrided:
    strides, axes = _row_major(x.shape), (axis_of(x, first), axis_of(x, second))
    down, across = (strides[axis] for axis in axes)
    kept = (stride for axis, stride in enumerate(strides) if axis not in axes)
    start = maximum(offset, 0) * across + maximum(-offset, 0) * down
    return ops.AsStrided(start, shape, (*kept, down + across))


def _windows(x: Value, shape: Shape, dim: int, step: Size) -> ops.AsStrided:
    if not x.rank:
        return ops.AsStrided(0, shape, (1,))
    strides, axis = _row_major(x.shape), axis_of(x, dim)
    return ops.AsStrided(
        0, shape, (*ops.with_axis(strides, axis, strides[axis] * step), strides[axis])
    )


def _strided(x: Value, shape: Shape, strides: Shape, start: Size | None) -> ops.AsStrided:
    """`anchor_strided_views` has made `start` count from the first element of a row-major `x`."""
    if start is not None:
        room = product(x.shape) - start - dot((size - 1 for size in shape), strides)
        if 0 in shape or (lower(start) >= 0 and lower(room) > 0):
            return ops.AsStrided(start, tuple(shape), tuple(strides))
    raise Unsupported("it may reach memory that is not part of its input")


moves("diagonal diagonal_copy")(
    lambda c, x, *where: _read(c, x, _diagonal(x, c.result.shape, *where))
)
moves("diagonal_scatter")(
    lambda c, x, new, *where: _write(c, x, _diagonal(x, new.shape, *where), new)
)
moves("unfold unfold_copy")(
    lambda c, x, dim, _, step: _read(c, x, _windows(x, c.result.shape, dim, step))
)
moves("as_strided as_strided_copy")(lambda c, x, *where: _read(c, x, _strided(x, *where)))
moves("as_strided_scatter")(lambda c, x, new, *where: _write(c, x, _strided(x, *where), new))


@moves("resize resize_as")
def resize(c: Context, x: Value, *_: Any, **options: Any) -> Value:
    shape: Sequence[Size] = c.result.shape
    if upper(product(shape) - product(x.shape)) > 0 or options["memory_format"]:
        raise Unsupported("it may only shrink a row-major tensor")
    return c.reshape(c.slice(c.reshape(x, (product(x.shape),)), 0, 0, product(shape)), shape)
