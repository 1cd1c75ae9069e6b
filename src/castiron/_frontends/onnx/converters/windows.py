"""Convolution and pooling."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from castiron._frontends.onnx.context import Context
from castiron._frontends.onnx.converters.registry import along, converts, expecting, fixed, flat
from castiron._frontends.torch.converters.indexing import pick, put
from castiron._frontends.torch.converters.layers import reaching
from castiron._frontends.torch.converters.pointwise import power
from castiron._ir import ops
from castiron._ir.graph import Value
from castiron._ir.sizes import Shape, Size, ceil_div, product
from castiron._reference.tensors import Unsupported
from castiron._support.dtypes import FLOATS

Ints = Sequence[int] | None


def _halves(total: Size, auto_pad: str) -> tuple[Size, Size]:
    """The odd cell goes last for SAME_UPPER."""
    small = total // 2
    return (small, total - small) if auto_pad == "SAME_UPPER" else (total - small, small)


def window(
    c: Context,
    space: Shape,
    kernel_shape: Sequence[Size],
    strides: Ints = None,
    dilations: Ints = None,
    pads: Ints = None,
    auto_pad: str = "NOTSET",
) -> ops.Window:
    kernel, rank = fixed(kernel_shape, "kernel's size"), len(space)
    strides, dilations, pads = (
        strides or [1] * rank,
        dilations or [1] * rank,
        pads or [0] * 2 * rank,
    )
    if not 1 <= rank <= 3:
        raise Unsupported("it must have 1, 2 or 3 spatial axes")
    if {len(kernel), len(strides), len(dilations), len(pads) / 2} != {rank}:
        raise Unsupported(f"its attributes do not suit {rank} spatial axes")
    if min(*kernel, *strides, *dilations) < 1:
        raise Unsupported("its kernel, strides and dilations must be positive")
    w = ops.Window(kernel, tuple(strides), tuple(dilations), tuple(pads[:rank]), tuple(pads[rank:]))
    if not auto_pad.startswith("SAME"):
        return w
    missing = (
        (ceil_div(size, stride) - 1) * stride + w.span(axis) - size
        for axis, (size, stride) in enumerate(zip(space, strides, strict=True))
    )
    before, after = zip(*(_halves(c.greatest(n, 0), auto_pad) for n in missing), strict=True)
    return replace(w, before=before, after=after)


def _bias(c: Context, bias: Value | None, channels: Size) -> list[Value]:
    return [c.reshape(bias, (channels,))] if bias else []


@converts("Conv")
def conv(
    c: Context,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    group: int = 1,
    kernel_shape: Ints = None,
    **sliding: Any,
) -> Value:
    if weight.shape[0] % group != 0:
        raise Unsupported(f"{group} groups do not divide its {weight.shape[0]} filters")
    x = c.conformed(x, 1, weight.shape[1] * group)
    op = ops.Conv(window(c, x.shape[2:], weight.shape[2:], **sliding), group)
    return c.add(op, x, weight, *_bias(c, bias, weight.shape[0]))


@converts("ConvTranspose")
def conv_transpose(
    c: Context,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    group: int,
    auto_pad: str,
    kernel_shape: Ints = None,
    output_padding: Ints = None,
    output_shape: Ints = None,
    **sliding: Any,
) -> Value:
    x, space = c.conformed(x, 1, weight.shape[0]), x.shape[2:]
    w = window(c, space, weight.shape[2:], **sliding)
    before, after = list(w.before), list(w.after)
    for axis, (size, extra) in enumerate(
        zip(space, output_padding or [0] * len(space), strict=True)
    ):
        if output_shape or auto_pad.startswith("SAME"):
            wanted = output_shape[axis - len(space)] if output_shape else size * w.stride[axis]
            spare = (size - 1) * w.stride[axis] + w.span(axis) + extra - wanted
            before[axis], after[axis] = _halves(c.greatest(spare, 0), auto_pad)
            after[axis] += c.least(spare, 0) if output_shape else 0
        after[axis] -= extra
    op = ops.ConvTranspose(replace(w, before=tuple(before), after=tuple(after)), group)
    return c.add(op, x, weight, *_bias(c, bias, weight.shape[1] * group))


def _pool_windows(c: Context, x: Value, ceil_mode: int, sliding: Any) -> tuple[ops.Window, ...]:
    """As stated, and with the padding that `ceil_mode` adds. No window starts past the input."""
    w = window(c, space := x.shape[2:], **sliding)
    if not ceil_mode or sliding.get("auto_pad", "").startswith("SAME"):
        return w, w
    counts = tuple(
        c.least(
            ceil_div(w.before[axis] + size + w.after[axis] - w.span(axis), w.stride[axis]) + 1,
            ceil_div(w.before[axis] + size, w.stride[axis]),
        )
        for axis, size in enumerate(space)
    )
    return w, reaching(w, space, counts)


def _padded(c: Context, x: Value, w: ops.Window, fill: float) -> Value:
    if not any(w.before + w.after):
        return x
    return c.add(ops.Pad((0, 0, *w.before), (0, 0, *w.after), "constant", fill), x)


def _beyond(w: ops.Window, padded: ops.Window) -> ops.Window:
    """`w`, for an input that has the padding of `padded` already."""
    after = tuple(whole - done for whole, done in zip(w.after, padded.after, strict=True))
    return replace(w, before=(0,) * len(after), after=after)


def _window_sums(c: Context, x: Value, w: ops.Window) -> Value:
    (channels,) = fixed(x.shape[1:2], "number of channels")
    ones = c.expand(c.scalar(1, x.dtype), (channels, 1, *w.kernel))
    return c.add(ops.Conv(w, channels), x, ones)


@converts("MaxPool")
def max_pool(
    c: Context, x: Value, ceil_mode: int = 0, storage_order: int = 0, **sliding: Any
) -> list[Value]:
    _, w = _pool_windows(c, x, ceil_mode, sliding)
    y = c.add(ops.MaxPool(w), x)
    if c.output_count == 1:
        return [y]
    space, cells = x.shape[2:], product(x.shape[2:])
    numbers = c.reshape(c.counting(cells), space[::-1] if storage_order else space)
    numbers = c.permute(numbers, range(len(space))[:: -1 if storage_order else 1])
    lowest = -math.inf if x.dtype in FLOATS else np.iinfo(x.dtype.numpy).min
    places = c.add(ops.ArgmaxPool(_beyond(w, w)), _padded(c, x, w, lowest))
    places = pick(c, flat(c, _padded(c, c.with_rank(numbers, x.rank), w, 0)), 0, places)
    images = c.reshape(c.counting(product(x.shape[:2])), x.shape[:2] + (1,) * len(space))
    return [y, c.apply("add", places, c.apply("mul", images, cells))]


@converts("AveragePool")
def average_pool(
    c: Context, x: Value, ceil_mode: int = 0, count_include_pad: int = 0, **sliding: Any
) -> Value:
    stated, w = _pool_windows(c, x, ceil_mode, sliding)
    is_dense = set(w.dilation) == {1}
    if count_include_pad and not is_dense and stated != w:
        raise Unsupported(
            "ONNX and ONNX Runtime disagree on what to divide by, where ceil_mode lets a dilated "
            "window hang over the end and count_include_pad is set"
        )
    if count_include_pad and (stated.before != stated.after or not is_dense):
        x, w = _padded(c, x, stated, 0), _beyond(w, stated)
    if is_dense:
        counted = w.before if count_include_pad else (0,) * len(w.kernel)
        return c.add(ops.AvgPool(w, counted, None), x)
    ones = c.expand(c.scalar(1, x.dtype), (1, 1, *x.shape[2:]))
    return c.apply("div", _window_sums(c, x, w), _window_sums(c, ones, w))


@converts("LpPool")
def lp_pool(c: Context, x: Value, p: int, ceil_mode: int = 0, **sliding: Any) -> Value:
    _, w = _pool_windows(c, x, ceil_mode, sliding)
    powers = power(expecting(c, x, x.shape), c.apply("abs", x), p)
    return power(c, _window_sums(c, powers, w), 1 / p)


@converts("Col2Im")
def col2im(c: Context, x: Value, image_shape: Value, block_shape: Value, **sliding: Any) -> Value:
    space = tuple(c.sizes(image_shape))
    w = window(c, space, c.numbers(block_shape, "block_shape"), **sliding)
    rank, positions = len(space), w.positions(space)
    batch = (x.shape[0], x.shape[1] // math.prod(w.kernel))
    pairs = [size for pair in zip(w.kernel, positions, strict=True) for size in pair]
    order = [2 + axis + side * rank for axis in range(rank) for side in (0, 1)]
    blocks = c.permute(c.reshape(x, (*batch, *w.kernel, *positions)), (0, 1, *order))

    def cells(axis: int, step: int) -> Value:
        return along(c, c.add(ops.Arange(0, pairs[axis], step)), axis, 2 * rank)

    indices = [
        c.apply("add", cells(2 * axis, w.dilation[axis]), cells(2 * axis + 1, w.stride[axis]))
        for axis in range(rank)
    ]
    whole = [a + size + b for a, size, b in zip(w.before, space, w.after, strict=True)]
    zeros = c.expand(c.scalar(0, x.dtype), (*batch, *whole))
    y = put(c, zeros, [None, None, *indices], blocks, "add")
    for axis, size in enumerate(space):
        y = c.slice(y, 2 + axis, w.before[axis], size)
    return y
