"""ONNX's quantised operators, as float layers between `Dequantize` and `Quantize`.

The passes then give each such layer to the int8 kernels.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import TensorProto

from castiron._frontends.onnx.context import Context
from castiron._frontends.onnx.converters.matmul import matmul
from castiron._frontends.onnx.converters.reductions import extreme
from castiron._frontends.onnx.converters.registry import (
    along,
    axis_of,
    converts,
    moves,
    with_absent,
)
from castiron._frontends.onnx.converters.windows import conv
from castiron._frontends.onnx.files import CODES, WIDENED, Widened, dtype_of
from castiron._frontends.torch.converters.indexing import pick
from castiron._ir.graph import Value, constant
from castiron._ir.quantised import Dequantize, Quantize
from castiron._ir.sizes import product
from castiron._support.dtypes import FLOATS, DType

Integers = Value | Widened


def _plain(x: Integers) -> Value:
    return x.value if isinstance(x, Widened) else x


def _spread(c: Context, x: Value, parameter: Integers | None, axis: int, block_size: int) -> Value:
    """A scale or a zero point in float32, shaped to broadcast with `x`."""
    found = _plain(parameter) if parameter else c.scalar(0, DType.float32)
    if found.data is not None and found.dtype not in FLOATS:  # a cast would pass for a weight's
        found = constant(found.data.astype(np.float32))
    found = c.cast(found, DType.float32)
    if product(found.shape) == 1:
        return c.reshape(found, ())
    if found.rank == 1 and not block_size:
        return along(c, found, axis_of(x.rank, axis), x.rank)
    if not block_size:
        return found
    blocks = c.apply("trunc_divide", c.counting(x.shape[axis]), block_size)
    return pick(c, found, axis_of(x.rank, axis), blocks)


@converts("QuantizeLinear com.microsoft.QuantizeLinear", computes=False, takes_widened=True)
def quantize(
    c: Context,
    x: Value,
    scale: Value,
    zero: Integers | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    saturate: int = 1,
    precision: int = 0,
) -> Any:
    code = output_dtype or TensorProto.UINT8
    if zero:
        code = zero.code if isinstance(zero, Widened) else CODES[zero.dtype]
    if code in WIDENED:
        op = Quantize(*WIDENED[code])
    else:
        limits = np.iinfo(dtype_of(code).numpy)
        op = Quantize(dtype_of(code), limits.min, limits.max)
    x = c.cast(x, DType.float32)
    step, offset = (_spread(c, x, each, axis, block_size) for each in (scale, zero))
    if step.data is None or x.data is not None:  # it costs nothing then to divide, as ONNX does
        x, step = c.apply("div", x, step), c.scalar(1, DType.float32)
    q = c.add(op, x, step, offset)
    return Widened(q, code) if code in WIDENED else q


@converts("DequantizeLinear com.microsoft.DequantizeLinear", computes=False, takes_widened=True)
def dequantize(
    c: Context,
    x: Integers,
    scale: Value,
    zero: Integers | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    q = _plain(x)
    step, offset = (_spread(c, q, each, axis, block_size) for each in (scale, zero))
    if q.dtype == DType.uint8 and q.data is not None:  # the kernels take signed weights
        q, offset = constant((q.data ^ 0x80).view(np.int8)), c.apply("sub", offset, 128)
    y = c.add(Dequantize(), q, step, offset)
    return c.cast(y, dtype_of(output_dtype) if output_dtype else scale.dtype)


@converts("DynamicQuantizeLinear")
def dynamic_quantize(c: Context, x: Value) -> list[Value]:
    axes = tuple(range(x.rank))
    least, most = (c.reshape(extreme(kind, c, x, axes), ()) for kind in ("amin", "amax"))
    least, most = c.apply("clamp_max", least, 0), c.apply("clamp_min", most, 0)
    scale = c.apply("div", c.apply("sub", most, least), 255)
    scale = c.apply("where", c.apply("eq", scale, 0), 1, scale)
    zero = c.apply("clamp_max", c.apply("round", c.apply("div", c.apply("neg", least), scale)), 255)
    zero = c.cast(zero, DType.uint8)
    return [quantize(c, x, scale, zero), scale, zero]


def real(c: Context, q: Value, scale: Value, zero: Value | None, axis: int = -1) -> Value:
    """Dequantised to float32."""
    return dequantize(c, q, c.cast(scale, DType.float32), zero, axis=axis)


def _integer_layer(
    c: Context, layer: Callable[[Value, Value], Value], *operands: tuple[Value, Value | None, int]
) -> Value:
    """Exact sums in int32. A cast to float32, which nearly always follows, gets the kernels'."""
    one = c.scalar(1, DType.float32)
    x, weight = (real(c, q, one, zero, axis) for q, zero, axis in operands)
    exact = c.cast(layer(c.cast(x, DType.float64), c.cast(weight, DType.float64)), DType.int32)
    c.made[exact, DType.float32] = layer(x, weight)
    return exact


@moves("MatMulInteger")
def matmul_integer(
    c: Context, a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None
) -> Value:
    return _integer_layer(c, functools.partial(matmul, c), (a, a_zero, -2), (b, b_zero, -1))


@moves("ConvInteger")
def conv_integer(
    c: Context,
    x: Value,
    weight: Value,
    x_zero: Value | None = None,
    weight_zero: Value | None = None,
    **attributes: Any,
) -> Value:
    layer = functools.partial(conv, c, **attributes)
    return _integer_layer(c, layer, (x, x_zero, 1), (weight, weight_zero, 0))


@moves("QLinearMatMul")
def qlinear_matmul(c: Context, *operands: Any) -> Any:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = operands
    y = matmul(c, real(c, a, a_scale, a_zero, -2), real(c, b, b_scale, b_zero))
    return quantize(c, y, scale, zero, axis=-2)


def real_bias(c: Context, bias: Value | None, x_scale: Value, weight_scale: Value) -> Value | None:
    scale = c.apply("mul", c.reshape(x_scale, ()), weight_scale)
    return bias and c.apply("mul", c.cast(bias, DType.float32), scale)


@moves("QLinearConv")
def qlinear_conv(c: Context, *operands: Any, **attributes: Any) -> Any:
    x, x_scale, x_zero, weight, weight_scale, weight_zero, scale, zero, bias = with_absent(
        operands, 9
    )
    x, weight = real(c, x, x_scale, x_zero), real(c, weight, weight_scale, weight_zero, 0)
    y = conv(c, x, weight, real_bias(c, bias, x_scale, weight_scale), **attributes)
    return quantize(c, y, scale, zero)
