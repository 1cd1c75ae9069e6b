"""Reductions, scans, softmax and normalisation."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from castiron._frontends.onnx.context import Context, Numbers
from castiron._frontends.onnx.converters.registry import (
    along,
    axes_of,
    axis_of,
    converts,
    expecting,
    fixed,
)
from castiron._frontends.onnx.converters.views import flatten
from castiron._frontends.onnx.shape_arithmetic import decided
from castiron._frontends.torch.converters.pointwise import power
from castiron._frontends.torch.converters.reductions import reduced
from castiron._ir import ops
from castiron._ir.conditions import equal
from castiron._ir.graph import Value
from castiron._ir.sizes import Shape, product
from castiron._reference.tensors import Unsupported
from castiron._support.dtypes import FLOATS, DType

Axes = tuple[int, ...]
Reduction = Callable[[Context, Value, Axes], Value]  # the axes stay, with size 1


def _sum(c: Context, x: Value, axes: Axes) -> Value:
    return reduced(c, "sum", x, axes)


def _mean(c: Context, x: Value, axes: Axes) -> Value:
    """That of no elements is 0, as in ONNX Runtime."""
    y, is_empty = reduced(c, "mean", x, axes), decided(equal(product(x.shape[i] for i in axes), 0))
    return y if is_empty == 0 else c.apply("where", c.scalar(is_empty, DType.bool), 0, y)


def extreme(kind: str, c: Context, x: Value, axes: Axes) -> Value:
    """That of no elements is the dtype's limit."""
    if x.dtype in FLOATS:
        limit: float = -math.inf if kind == "amax" else math.inf
    elif x.dtype == DType.bool:
        limit = kind == "amin"
    else:
        limit = getattr(np.iinfo(x.dtype.numpy), "min" if kind == "amax" else "max")
    missing = tuple(decided(equal(n, 0)) if axis in axes else 0 for axis, n in enumerate(x.shape))
    if any(missing):
        x = c.add(ops.Pad((0,) * x.rank, missing, "constant", limit), x)
    return reduced(c, kind, x, axes)


def _log_sum_exp(c: Context, x: Value, axes: Axes) -> Value:
    peak = extreme("amax", c, x, axes)
    peak = c.apply("where", c.apply("lt", c.apply("abs", peak), math.inf), peak, 0)
    total = _sum(c, c.apply("exp", c.apply("sub", x, peak)), axes)
    return c.apply("add", c.apply("log", total), peak)


def lp_norm(c: Context, x: Value, axes: Axes, p: float) -> Value:
    expecting(c, x, x.shape)
    return power(c, _sum(c, power(c, x if p == 2 else c.apply("abs", x), p), axes), 1 / p)


_REDUCTIONS: dict[str, Reduction] = {
    "Sum": _sum,
    "Prod": lambda c, x, axes: reduced(c, "prod", x, axes),
    "Max": functools.partial(extreme, "amax"),
    "Min": functools.partial(extreme, "amin"),
    "L1": lambda c, x, axes: _sum(c, c.apply("abs", x), axes),
    "SumSquare": lambda c, x, axes: _sum(c, c.apply("mul", x, x), axes),
}
_OF_FLOATS: dict[str, Reduction] = {
    "Mean": _mean,
    "L2": functools.partial(lp_norm, p=2),
    "LogSum": lambda c, x, axes: c.apply("log", _sum(c, x, axes)),
    "LogSumExp": _log_sum_exp,
}


def _without(c: Context, y: Value, axes: Axes, keepdims: int) -> Value:
    return c.reshape(y, (n for axis, n in enumerate(y.shape) if keepdims or axis not in axes))


def reduce(
    name: str,
    c: Context,
    x: Value,
    axes: Numbers | None = None,
    *,
    keepdims: int,
    noop_with_empty_axes: int = 0,
) -> Value:
    is_empty = axes is None or (isinstance(axes, Value) and 0 in axes.shape) or axes == []
    if is_empty:
        axes = [] if noop_with_empty_axes else None
    chosen = tuple(sorted(set(axes_of(c, x.rank, axes))))
    wide = c.cast(x, DType.float64) if name in _OF_FLOATS and x.dtype not in FLOATS else x
    y = (_REDUCTIONS | _OF_FLOATS)[name](c, wide, chosen)
    return _without(c, c.cast(y, x.dtype), chosen, keepdims)


def _flipped(c: Context, x: Value, axis: int) -> Value:
    return c.slice(x, axis, x.shape[axis] - 1, x.shape[axis], -1)


def arg_reduce(
    kind: str, c: Context, x: Value, axis: int, keepdims: int, select_last_index: int = 0
) -> Value:
    axis = axis_of(x.rank, axis)
    if select_last_index:
        place = c.apply("sub", x.shape[axis] - 1, reduced(c, kind, _flipped(c, x, axis), (axis,)))
    else:
        place = reduced(c, kind, x, (axis,))
    return _without(c, place, (axis,), keepdims)


def scan(function: Any, c: Context, x: Value, axis: Value, exclusive: int, reverse: int) -> Value:
    (chosen,) = axes_of(c, x.rank, axis)
    x = _flipped(c, x, chosen) if reverse else x
    if exclusive:
        before, after = (ops.with_axis((0,) * x.rank, chosen, cells) for cells in (1, -1))
        x = c.add(ops.Pad(before, after, "constant", int(function == "mul")), x)
    y = c.add(ops.Scan(function, chosen), x)
    return _flipped(c, y, chosen) if reverse else y


def over_rows(name: str, c: Context, x: Value, axis: int) -> Value:
    """Before opset 13, a row is all of the axes from `axis` on."""
    rows, axis = x, axis_of(x.rank, axis)
    if c.version < 13 and product(x.shape[axis + 1 :]) != 1:
        rows, axis = flatten(c, x, axis), 1
    if name != "Hardmax":
        return c.reshape(c.add(ops.Softmax(axis, name == "LogSoftmax"), rows), x.shape)
    places = along(c, c.counting(rows.shape[axis]), axis, rows.rank)
    is_first = c.apply("eq", places, reduced(c, "argmax", rows, (axis,)))
    return c.reshape(c.cast(is_first, x.dtype), x.shape)


for _name in _REDUCTIONS | _OF_FLOATS:
    converts(f"Reduce{_name}")(functools.partial(reduce, _name))
for _name in ("Softmax", "LogSoftmax", "Hardmax"):
    converts(_name)(functools.partial(over_rows, _name))
converts("ArgMax")(functools.partial(arg_reduce, "argmax"))
converts("ArgMin")(functools.partial(arg_reduce, "argmin"))
converts("CumSum")(functools.partial(scan, "add"))
converts("CumProd")(functools.partial(scan, "mul"))
converts("GlobalAveragePool")(lambda c, x: reduced(c, "mean", x, tuple(range(2, x.rank))))
converts("GlobalMaxPool")(lambda c, x: reduced(c, "amax", x, tuple(range(2, x.rank))))
converts("GlobalLpPool")(lambda c, x, p: lp_norm(c, x, tuple(range(2, x.rank)), p))


@converts("LpNormalization")
def lp_normalization(c: Context, x: Value, axis: int, p: int) -> Value:
    norm = lp_norm(c, x, (axis_of(x.rank, axis),), p)
    return c.apply("where", c.apply("eq", norm, 0), 0, c.apply("div", x, norm))


def _parameters(c: Context, x: Value, shape: Shape, *parameters: Value) -> list[Value]:
    return [c.expand(c.cast(each, x.dtype), shape) for each in parameters]


@converts("BatchNormalization")
def batch_normalization(
    c: Context,
    x: Value,
    *parameters: Value,
    epsilon: float,
    momentum: float,
    training_mode: int = 0,
    spatial: int = 1,
) -> list[Value]:
    """Exporters write weight standardisation with `training_mode`, which takes the batch's own."""
    rows = x if x.rank > 1 else c.reshape(x, (*x.shape, 1))
    scale, bias, mean, variance = _parameters(c, x, rows.shape[1:2], *parameters)
    running = []
    if training_mode or c.output_count > 1:
        axes, before = (0, *range(2, rows.rank)), (mean, variance)
        statistics = (ops.Reduce("mean", axes), ops.Variance("var", axes, 0))
        mean, variance = (c.reshape(c.add(op, rows), scale.shape) for op in statistics)
        running = [
            c.apply("add", c.apply("mul", old, momentum), c.apply("mul", new, 1 - momentum))
            for old, new in zip(before, (mean, variance), strict=True)
        ]
    y = c.add(ops.BatchNorm(epsilon), rows, mean, variance, scale, bias)
    return [c.reshape(y, x.shape), *running]


@converts("InstanceNormalization")
def instance_normalization(
    c: Context, x: Value, scale: Value, bias: Value, epsilon: float
) -> Value:
    (groups,) = fixed(scale.shape, "number of channels")
    x = c.conformed(x, 1, groups)
    return c.add(ops.GroupNorm(groups, epsilon), x, *_parameters(c, x, (groups,), scale, bias))


@converts("GroupNormalization")
def group_normalization(
    c: Context, x: Value, *parameters: Value, epsilon: float, num_groups: int, stash_type: int = 1
) -> Value:
    (channels,) = fixed(x.shape[1:2], "number of channels")
    if channels % num_groups:
        raise Unsupported(f"{num_groups} groups do not divide {channels} channels")
    if c.version < 21:  # one for each group
        shape = (num_groups, channels // num_groups)
        columns = _parameters(c, x, shape, *(along(c, each, 0, 2) for each in parameters))
        parameters = tuple(c.reshape(each, (channels,)) for each in columns)
    return c.add(
        ops.GroupNorm(num_groups, epsilon), x, *_parameters(c, x, (channels,), *parameters)
    )


@converts("LayerNormalization")
def layer_normalization(
    c: Context,
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Any:
    shape, bias = x.shape[axis_of(x.rank, axis) :], bias or c.scalar(0, x.dtype)
    if c.output_count > 1 and c.version >= 17:
        return NotImplemented
    if max(scale.rank, bias.rank) <= len(shape):
        return c.add(ops.LayerNorm(epsilon), x, *_parameters(c, x, shape, scale, bias))
    plain = layer_normalization(c, x, c.scalar(1, x.dtype), axis=axis, epsilon=epsilon)
    return c.apply("add", c.apply("mul", plain, scale), bias)


@converts("RMSNormalization SimplifiedLayerNormalization")
def rms_normalization(
    c: Context, x: Value, scale: Value, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    axes = tuple(range(axis_of(x.rank, axis), x.rank))
    mean = reduced(c, "mean", c.apply("mul", x, x), axes)
    normalised = c.apply("mul", x, c.apply("rsqrt", c.apply("add", mean, epsilon)))
    return c.apply("mul", c.cast(normalised, scale.dtype), scale)


@converts("LRN")
def local_response_normalization(
    c: Context, x: Value, alpha: float, beta: float, bias: float, size: int
) -> Value:
    sides = (ops.with_axis((0,) * x.rank, 1, cells) for cells in ((size - 1) // 2, size // 2))
    squares = c.add(ops.Pad(next(sides), next(sides), "constant"), c.apply("mul", x, x))
    total = c.combine("add", [c.slice(squares, 1, start, x.shape[1]) for start in range(size)])
    base = c.apply("add", c.apply("mul", total, alpha / size), bias)
    return c.apply("mul", x, c.apply("pow", base, -beta))
