"""Operators that make a tensor from numbers, or read only their input's shape."""

from typing import Any

from castiron._frontends.torch.converters.registry import Context, converts, moves
from castiron._ir import ops
from castiron._ir.graph import Value
from castiron._ir.sizes import Size, maximum
from castiron._support.dtypes import FLOATS, DType


def filled(c: Context, number: Value | float | Size) -> Value:
    return c.expand(c.tensor(number, c.result.dtype), c.result.shape)


# Zeros keep the contents of an empty tensor reproducible.
moves("zeros zeros_like new_zeros zero empty.memory_format empty_like new_empty empty_strided")(
    lambda c, *_, **__: filled(c, 0)
)
moves("ones ones_like new_ones")(lambda c, *_, **__: filled(c, 1))
moves("full full_like new_full fill.Scalar fill.Tensor scalar_tensor")(
    lambda c, *args, **_: filled(c, args[-1])
)


@converts("arange arange.start arange.start_step")
def arange(c: Context, *args: Any, **_: Any) -> Value:
    start, step = args[0] if len(args) > 1 else 0, args[2] if len(args) > 2 else 1
    (length,) = c.result.shape
    if c.dtype not in FLOATS and not any(isinstance(x, float | Value) for x in (start, step)):
        return c.add(ops.Arange(start, length, step))
    counts = c.cast(c.add(ops.Arange(0, length, 1)), DType.float64)
    start, step = (c.tensor(number, DType.float64) for number in (start, step))
    return c.apply("add", c.apply("mul", counts, step), start)


def spaced(c: Context, start: Any, end: Any, steps: Size) -> Value:
    """PyTorch casts the ends first, and then counts from the nearer one."""
    start, end = (c.cast(c.tensor(x, c.result.dtype), DType.float64) for x in (start, end))
    step = c.apply("div", c.apply("sub", end, start), maximum(steps - 1, 1))
    counts = c.cast(c.add(ops.Arange(0, steps, 1)), DType.float64)
    rising = c.apply("add", start, c.apply("mul", step, counts))
    falling = c.apply("sub", end, c.apply("mul", step, c.apply("sub", steps - 1, counts)))
    return c.apply("where", c.apply("lt", counts, maximum(steps // 2, 1)), rising, falling)


@moves("linspace linspace.Tensor_Tensor linspace.Tensor_Scalar linspace.Scalar_Tensor")
def linspace(c: Context, start: Any, end: Any, steps: Size, **_: Any) -> Value:
    return spaced(c, start, end, steps)


@moves("logspace logspace.Tensor_Tensor logspace.Tensor_Scalar logspace.Scalar_Tensor")
def logspace(c: Context, start: Any, end: Any, steps: Size, base: float, **_: Any) -> Value:
    only = c.reshape(c.tensor(start, DType.float64), (1,))
    return c.apply("pow", base, only if steps == 1 else spaced(c, start, end, steps))
