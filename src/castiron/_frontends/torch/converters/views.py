"""Operators that move elements about."""

import itertools
from collections.abc import Sequence
from typing import Any

from castiron._frontends.torch.converters.registry import Context, axis_of, moves
from castiron._ir import ops
from castiron._ir.graph import Value
from castiron._ir.sizes import Size, bounds, clamp, maximum
from castiron._reference.tensors import Unsupported


@moves("""view _unsafe_view reshape view_copy flatten.using_ints unflatten.int unsqueeze
    unsqueeze_copy squeeze squeeze.dim squeeze.dims squeeze_copy.dim squeeze_copy.dims view_as
    reshape_as clone contiguous alias alias_copy detach detach_copy lift_fresh_copy lift
    lift_fresh _to_copy to.dtype to.dtype_layout to.device to.other type_as""")
def same_elements(c: Context, x: Value, *_: Any, **__: Any) -> Value:
    return c.reshape(x, c.result.shape)


@moves("expand expand_copy expand_as broadcast_to")
def expand(c: Context, x: Value, *_: Any, **__: Any) -> Value:
    return c.expand(x, c.result.shape)


@moves("view.dtype view_copy.dtype")
def view_as_dtype(c: Context, x: Value, _: Any) -> Value:
    if x.dtype.itemsize != c.result.dtype.itemsize:
        raise Unsupported("the two dtypes must have the same size")
    return c.add(ops.Bitcast(c.result.dtype), x)


@moves("repeat")
def repeat(c: Context, x: Value, counts: Sequence[Size]) -> Value:
    pairs = list(zip(counts, c.with_rank(x, len(counts)).shape, strict=True))
    spaced = c.reshape(x, (size for _, own in pairs for size in (1, own)))
    return c.reshape(c.expand(spaced, itertools.chain(*pairs)), c.result.shape)


@moves("copy")
def copy(c: Context, _: Value, source: Value, *__: Any) -> Value:
    source = c.reshape(source, source.shape[max(source.rank - len(c.result.shape), 0) :])
    return c.expand(c.cast(source, c.result.dtype), c.result.shape)


@moves("meshgrid meshgrid.indexing")
def meshgrid(c: Context, lines: Sequence[Value], indexing: str = "ij") -> list[Value]:
    shape, axes = c.result.shape, list(range(len(lines)))
    if indexing == "xy":
        axes[:2] = reversed(axes[:2])
    shapes = (ops.with_axis((1,) * len(shape), axis, shape[axis]) for axis in axes)
    return [c.expand(line, shape) for line in map(c.reshape, lines, shapes)]


@moves("permute permute_copy")
def permute(c: Context, x: Value, dims: Sequence[int]) -> Value:
    return c.permute(x, (axis_of(x, dim) for dim in dims))


@moves("transpose.int transpose_copy.int t t_copy")
def transpose(c: Context, x: Value, first: int = 0, second: int = -1) -> Value:
    return c.transpose(x, axis_of(x, first), axis_of(x, second)) if x.rank else x


def _place(index: Size, length: Size) -> Size:
    """Count a negative index from the end."""
    low, high = bounds(index)
    if low < 0 <= high:
        return index + length * clamp(-index, 0, 1)
    return index + length if high < 0 else index


@moves("slice.Tensor slice_copy.Tensor")
def slice_(c: Context, x: Value, dim: int, start: Size | None, _: Any, step: Size) -> Value:
    if not isinstance(step, int):
        raise Unsupported("the step must not depend on a dynamic size")
    axis = axis_of(x, dim)
    first = maximum(_place(start or 0, x.shape[axis]), 0)
    return c.slice(x, axis, first, c.result.shape[axis], step)


moves("narrow narrow_copy")(lambda c, x, dim, start, _: slice_(c, x, dim, start, None, 1))


@moves("select.int select_copy.int")
def select(c: Context, x: Value, dim: int, index: Size) -> Value:
    axis = axis_of(x, dim)
    return c.reshape(c.slice(x, axis, _place(index, x.shape[axis]), 1), c.result.shape)


@moves("split.Tensor split_copy.Tensor split_with_sizes split_with_sizes_copy chunk")
def split(c: Context, x: Value, _: Any, dim: int) -> list[Value]:
    axis = axis_of(x, dim)
    lengths = [piece.shape[axis] for piece in c.expected if piece]
    starts = itertools.accumulate(lengths, initial=0)
    return [c.slice(x, axis, start, length) for length, start in zip(lengths, starts, strict=False)]


@moves("unbind.int unbind_copy.int")
def unbind(c: Context, x: Value, dim: int) -> list[Value]:
    axis = axis_of(x, dim)
    return [c.reshape(c.slice(x, axis, i, 1), c.result.shape) for i in range(len(c.expected))]


@moves("flip")
def flip(c: Context, x: Value, dims: Sequence[int]) -> Value:
    for axis in (axis_of(x, dim) for dim in dims if x.rank):
        x = c.slice(x, axis, x.shape[axis] - 1, x.shape[axis], -1)
    return x


@moves("cat concat")
def cat(c: Context, pieces: Sequence[Value], dim: int) -> Value:
    rank = len(c.result.shape)
    # PyTorch lets an empty vector join a concat of any rank.
    pieces = [c.cast(piece, c.result.dtype) for piece in pieces if piece.rank == rank]
    return c.concat(pieces, dim % rank)


@moves("stack")
def stack(c: Context, pieces: Sequence[Value], dim: int) -> Value:
    shape = ops.with_axis(c.result.shape, dim % len(c.result.shape), 1)
    return cat(c, [c.reshape(piece, shape) for piece in pieces], dim)


@moves("slice_scatter")
def slice_scatter(
    c: Context, x: Value, new: Value, dim: int, start: Size | None, _: Any, step: Size
) -> Value:
    if not isinstance(step, int):
        raise Unsupported("the step must not depend on a dynamic size")
    axis = axis_of(x, dim)
    if new.shape[axis] in (0, x.shape[axis]):
        return new if new.shape[axis] else x
    first = maximum(_place(start or 0, x.shape[axis]), 0)
    return c.add(ops.SliceScatter(axis, first, step), x, c.cast(new, x.dtype))


@moves("select_scatter")
def select_scatter(c: Context, x: Value, new: Value, dim: int, index: Size) -> Value:
    new = c.reshape(new, ops.with_axis(x.shape, axis_of(x, dim), 1))
    return slice_scatter(c, x, new, dim, index, None, 1)


@moves("pad")
def pad(c: Context, x: Value, amounts: Sequence[Size], mode: Any, fill: float | None) -> Value:
    if not any(amounts):
        return x
    if not isinstance(fill, int | float | None):
        raise Unsupported("the fill value must not depend on a dynamic size")
    amounts = (*amounts, *(0,) * (2 * x.rank - len(amounts)))
    before, after = amounts[-2::-2], amounts[::-2]
    if mode == "circular":  # it crops first, and wraps what is left
        for axis, size in enumerate(x.shape):
            first, last = maximum(-before[axis], 0), maximum(-after[axis], 0)
            x = c.slice(x, axis, first, size - first - last)
        before, after = (tuple(maximum(cells, 0) for cells in side) for side in (before, after))
    return c.add(ops.Pad(before, after, mode, fill or 0), x)


moves("constant_pad_nd")(lambda c, x, amounts, fill: pad(c, x, amounts, "constant", fill))
moves("reflection_pad1d reflection_pad2d reflection_pad3d")(
    lambda c, x, amounts: pad(c, x, amounts, "reflect", None)
)
moves("replication_pad1d replication_pad2d replication_pad3d")(
    lambda c, x, amounts: pad(c, x, amounts, "replicate", None)
)
