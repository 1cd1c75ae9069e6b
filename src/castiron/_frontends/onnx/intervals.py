"""Bounds the elements of a tensor by the way that it was computed, as a sum of a mask is."""

import math
from collections.abc import Callable

from castiron._ir import dynamic, ops
from castiron._ir.graph import Node, Value, without_repeats
from castiron._ir.sizes import bounds, product, upper
from castiron._support.dtypes import DType

Interval = tuple[float, float]

_ANY = (-math.inf, math.inf)
_FURTHEST = 12  # nodes


def interval(
    x: Value, producer: Callable[[Value], Node | None], reach: int = _FURTHEST
) -> Interval:
    """It may be too wide, and its ends are yet to be rounded outwards.

    A call checks each size against it, so it need not allow for overflow.
    """
    if x.dtype == DType.bool:
        return 0, 1
    if x.data is not None and x.data.size and x.dtype != DType.bfloat16:
        data = without_repeats(x.data)
        return data.min().item(), data.max().item()
    if not reach or not (node := producer(x)):
        return (0, 255) if x.dtype == DType.uint8 else _ANY

    def of(value: Value) -> Interval:
        return interval(value, producer, reach - 1)

    match node.op:
        case ops.Arange(start=start, length=length, step=step):
            ends = (*bounds(start), *bounds(start + (length - 1) * step))
            return min(ends), max(ends)
        case dynamic.Selection() | ops.Argsort() | ops.Reduce(kind="argmax" | "argmin"):
            return 0, upper(product(node.inputs[0].shape))
        case ops.Reduce(kind="sum", axes=axes):
            count = upper(product(node.inputs[0].shape[axis] for axis in axes))
            low, high = of(node.inputs[0])
            return min(low * count, 0), max(high * count, 0)
        case ops.Cast() | ops.ViewOp() | ops.Gather() | ops.Reduce(kind="amax" | "amin" | "mean"):
            return of(node.inputs[0])
        case ops.Concat() | ops.Pointwise(function="where"):
            lows, highs = zip(*(of(v) for v in node.inputs if v.dtype == x.dtype), strict=True)
            return min(lows), max(highs)
        case ops.Pointwise(function=function):
            return _pointwise(function, *map(of, node.inputs))
    return _ANY


def _pointwise(function: str, left: Interval, right: Interval = _ANY) -> Interval:
    (a, b), (c, d) = left, right
    if function == "mul" and all(map(math.isfinite, (a, b, c, d))):
        return min(corners := (a * c, a * d, b * c, b * d)), max(corners)
    return {
        "add": (a + c, b + d),
        "sub": (a - d, b - c),
        **dict.fromkeys(("minimum", "clamp_max"), (min(a, c), min(b, d))),
        **dict.fromkeys(("maximum", "clamp_min"), (max(a, c), max(b, d))),
        **dict.fromkeys(("floor", "ceil", "round"), (a - 1, b + 1)),
        "trunc_divide": (min(a, 0), max(b, 0) / c) if c >= 1 else _ANY,
        "sigmoid": (0, 1),
    }.get(function, _ANY)
