"""Convolution and pooling."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from castiron._interop.onnx.moves import counting, take
from castiron._interop.onnx.writer import Writer, translates
from castiron._ir import ops
from castiron._ir.graph import Value
from castiron._ir.sizes import Shape, Size, ceil_div, product
from castiron._reference.tensors import Unsupported
from castiron._support.dtypes import FLOATS, DType


def _attributes(window: ops.Window) -> dict[str, Any]:
    dilated = {"dilations": window.dilation} if set(window.dilation) != {1} else {}
    pads = window.before + window.after
    return {"kernel_shape": window.kernel, "strides": window.stride, "pads": pads, **dilated}


def _has_plain_pads(window: ops.Window, pools: bool) -> bool:
    """Runtimes let a pool pad by less than its kernel."""
    pairs = zip(window.before + window.after, window.kernel * 2, strict=True)
    return all(isinstance(n, int) and n >= 0 and (n < most or not pools) for n, most in pairs)


def _padded(w: Writer, x: Value, before: Shape, after: Shape, fill: float) -> Value:
    return w.add(ops.Pad((0, 0, *before), (0, 0, *after), "constant", fill), x)


def _unpadded(window: ops.Window) -> ops.Window:
    zeros = (0,) * len(window.kernel)
    return replace(window, before=zeros, after=zeros)


@translates(ops.Conv)
def _conv(w: Writer, op: ops.Conv, x: Value, *parameters: Value) -> Value:
    window = op.window
    if not _has_plain_pads(window, pools=False):
        x, window = _padded(w, x, window.before, window.after, 0), _unpadded(window)
    return w.onnx("Conv", x, *parameters, group=op.groups, **_attributes(window))


@translates(ops.ConvTranspose)
def _conv_transpose(w: Writer, op: Any, x: Value, *parameters: Value) -> Value:
    window = replace(op.window, after=tuple(max(crop, 0) for crop in op.window.after))
    options = {"output_padding": [max(-crop, 0) for crop in op.window.after], "group": op.groups}
    return w.onnx("ConvTranspose", x, *parameters, **options, **_attributes(window))


@translates(ops.MaxPool)
def _max_pool(w: Writer, op: ops.MaxPool, x: Value) -> Value:
    if x.dtype not in FLOATS:
        exact = DType.float32 if x.dtype.itemsize <= 2 else DType.float64
        return w.cast(w.add(op, w.cast(x, exact)), x.dtype)
    window = op.window
    if not _has_plain_pads(window, pools=True):
        x, window = _padded(w, x, window.before, window.after, -math.inf), _unpadded(window)
    return w.onnx("MaxPool", x, **_attributes(window))


@translates(ops.ArgmaxPool)
def _argmax_pool(w: Writer, op: ops.ArgmaxPool, x: Value) -> Value:
    if not _has_plain_pads(op.window, pools=True):
        raise Unsupported("its padding is dynamic, or as wide as its kernel")
    results = [replace(w.result, dtype=x.dtype), w.result]
    _, places = w.onnx_many("MaxPool", [x], results, **_attributes(op.window))
    return w.apply("remainder", places, product(x.shape[2:]))  # ONNX counts through the batch


@translates(ops.AvgPool)
def _avg_pool(w: Writer, op: ops.AvgPool, x: Value) -> Value:
    window = op.window
    counts_all = bool(op.divisor) or op.counted == window.before == window.after

    def means(cells: Value, before: Shape, after: Shape) -> Value:
        like = ops.Pool(window).result(replace(x.type, shape=cells.shape[:2] + x.shape[2:]))
        cells = _padded(w, cells, before, after, 0)
        return w.onnx("AveragePool", cells, like=like, **_attributes(_unpadded(window)))

    if _has_plain_pads(window, pools=True) and (counts_all or not any(op.counted)):
        y = w.onnx("AveragePool", x, count_include_pad=int(counts_all), **_attributes(window))
    else:
        y = means(x, window.before, window.after)
        if not counts_all:
            space = (size + 2 * n for size, n in zip(x.shape[2:], op.counted, strict=True))
            sides = (
                tuple(a - b for a, b in zip(side, op.counted, strict=True))
                for side in (window.before, window.after)
            )
            ones = w.expand(w.scalar(1, x.dtype), (1, 1, *space))
            return w.apply("div", y, means(ones, *sides))
    return w.apply("mul", y, math.prod(window.kernel) / op.divisor) if op.divisor else y


@translates(ops.AdaptiveAvgPool, ops.AdaptiveMaxPool)
def _adaptive_pool(w: Writer, op: ops.Resample, x: Value) -> Value:
    averages = isinstance(op, ops.AdaptiveAvgPool)
    if set(op.space) == {1}:
        return w.add(ops.Reduce("mean" if averages else "amax", tuple(range(2, x.rank))), x)
    sizes = np.array([x.shape[2:], op.space])
    if sizes.dtype.kind == "i" and sizes.all() and not np.any(sizes[0] % sizes[1]):
        kernel, zeros = tuple((sizes[0] // sizes[1]).tolist()), (0,) * len(op.space)
        window = ops.Window(kernel, kernel, (1,) * len(kernel), zeros, zeros)
        return w.add(ops.AvgPool(window, zeros, None) if averages else ops.MaxPool(window), x)
    for axis, count in enumerate(op.space, 2):
        x = _pooled_along(w, x, axis, count, averages)
    return x


def _pooled_along(w: Writer, x: Value, axis: int, count: Size, averages: bool) -> Value:
    """Windows differ in length, so each is gathered at the greatest, its last cell repeating."""
    size, rest = x.shape[axis], (1,) * (x.rank - axis - 1)
    starts = w.apply("mul", counting(w, count, 1), size)
    first = w.apply("trunc_divide", starts, count)
    last = w.apply("trunc_divide", w.apply("add", starts, size - 1), count)
    cells = w.apply("add", first, counting(w, ceil_div(size, count) + 1))
    taps = take(w, x, axis, w.apply("minimum", cells, last))
    if averages:
        inside = w.reshape(w.apply("le", cells, last), cells.shape + rest)
        lengths = w.cast(w.add(ops.Reduce("sum", (1,)), w.cast(inside, DType.int64)), x.dtype)
        taps = w.apply("div", w.apply("where", inside, taps, 0), lengths)
    pooled = w.add(ops.Reduce("sum" if averages else "amax", (axis + 1,)), taps)
    return w.reshape(pooled, ops.with_axis(x.shape, axis, count))
