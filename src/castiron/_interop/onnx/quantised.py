"""Quantised graphs, as QuantizeLinear and DequantizeLinear around float operators."""

from dataclasses import replace

import numpy as np

from castiron._interop.onnx.writer import Nibbles, Writer, translates
from castiron._ir import ops, quantised
from castiron._ir.graph import TensorType, Value, constant
from castiron._ir.quantised import GROUP, Dequantize, Quantize, Rotate
from castiron._reference.tensors import Unsupported
from castiron._support.dtypes import DType

_INT16 = Quantize(DType.int16, -32768, 32767)


def _parameters(
    w: Writer, x: Value, dtype: DType, scale: Value, zero: Value
) -> tuple[Value, Value, dict[str, int]]:
    """The scale and the zero point as ONNX takes them: one, one for each slice, or for each row."""
    shape = ops.broadcast((1,) * x.rank, scale.shape, zero.shape)
    varying = [axis for axis, size in enumerate(shape) if size != 1]
    scale, zero = w.expand(scale, shape), w.expand(w.cast(zero, dtype), shape)
    if len(varying) <= 1:
        flat = [shape[axis] for axis in varying]
        return w.reshape(scale, flat), w.reshape(zero, flat), {"axis": varying[0]} if flat else {}
    if shape != (*x.shape[:-1], 1) or not isinstance(x.shape[-1], int):
        raise Unsupported("its scales vary along several axes")
    return scale, zero, {"axis": x.rank - 1, "block_size": x.shape[-1]}


@translates(Quantize)
def _quantize(w: Writer, op: Quantize, x: Value, scale: Value, zero: Value) -> Value:
    if same := _rounded_already(w, op, x, scale, zero):
        return same
    if op.dtype.itemsize > 2:  # PT2E holds 16 unsigned bits in int32
        shift = _INT16.low - op.low
        if op.high + shift > _INT16.high:
            raise Unsupported("its range needs more than 16 bits")
        q = w.add(replace(_INT16, high=op.high + shift), x, scale, w.apply("add", zero, shift))
        return w.apply("sub", w.cast(q, op.dtype), shift)
    limits = np.iinfo(op.dtype.numpy)
    for function, end, most in (("min", op.low, limits.min), ("max", op.high, limits.max)):
        if end != most:
            x = w.apply(f"clamp_{function}", x, w.apply("mul", w.apply("sub", end, zero), scale))
    scale, zero, options = _parameters(w, x, op.dtype, scale, zero)
    return w.onnx("QuantizeLinear", x, scale, zero, like=w.result, **options)


def _rounded_already(w: Writer, op: Quantize, x: Value, *parameters: Value) -> Value | None:
    dequantize = w.source(x, Dequantize)
    rounding = dequantize and w.producers.get(dequantize.inputs[0])
    if not dequantize or not rounding or rounding.op != op:
        return None
    pairs = zip(dequantize.inputs[1:], parameters, strict=True)
    is_same = all(
        a.data is not None and np.array_equal(a.data, np.asarray(b.data)) for a, b in pairs
    )
    return rounding.output if is_same else None


@translates(Dequantize)
def _dequantize(w: Writer, op: Dequantize, q: Value, scale: Value, zero: Value) -> Value:
    if int16s := _before_widening(w, q):
        return w.add(op, int16s[0], scale, w.apply("add", zero, w.cast(int16s[1], zero.dtype)))
    if q.dtype.itemsize > 2 and (zero.data is None or zero.data.any()):
        return w.apply("mul", w.apply("sub", w.cast(q, zero.dtype), zero), scale)
    scale, zero, options = _parameters(w, q, q.dtype, scale, zero)
    q, zero = _smallest(q, zero)
    return w.onnx("DequantizeLinear", q, scale, zero, like=w.result, **options)


def _before_widening(w: Writer, q: Value) -> tuple[Value, Value] | None:
    """The int16 values that `q` was made from, and what was subtracted from them."""
    shifting = w.producers.get(q)
    if q.dtype != DType.int32 or not shifting or shifting.op != ops.Pointwise("sub"):
        return None
    cast, shift = w.source(shifting.inputs[0], ops.Cast), shifting.inputs[1]
    return (cast.inputs[0], shift) if cast and w.source(cast.inputs[0], Quantize) else None


def _smallest(*weights: Value) -> tuple[Value, ...]:
    arrays = [x.data for x in weights if x.data is not None and x.dtype == DType.int8]
    if all(map(quantised.fits_nibbles, arrays)) and len(arrays) == len(weights):
        return tuple(Nibbles(x.type, x.data) for x in weights)
    return weights


@translates(Rotate)
def _rotate(w: Writer, op: Rotate, x: Value) -> Value:
    parts = w.reshape(x, (*x.shape[:-1], op.parts, x.shape[-1] // op.parts))
    matrix = w.with_rank(constant(op.matrix), parts.rank)
    return w.reshape(w.onnx("MatMul", matrix, parts, like=parts.type), x.shape)


def _block_dequantised(w: Writer, q: Value, scales: Value, axis: int) -> Value:
    like, scales = TensorType(DType.float32, q.shape), w.cast(scales, DType.float32)
    return w.onnx("DequantizeLinear", q, scales, like=like, axis=axis, block_size=GROUP)


@translates(quantised.BlockQuantisedLinear)
def _block_quantised_linear(
    w: Writer,
    _: quantised.BlockQuantisedLinear,
    x: Value,
    weight: Value,
    bias: Value,
    scales: Value,
) -> Value:
    """Whether to round `x` too is left to the runtime."""
    (columns,) = _smallest(w.transpose(weight, 0, 1))
    y = w.add(ops.Matmul(), x, _block_dequantised(w, columns, w.transpose(scales, 0, 1), 0))
    return w.apply("add", y, bias) if bias.data is None or bias.data.any() else y


@translates(quantised.BlockQuantisedGather)
def _block_quantised_gather(
    w: Writer, op: quantised.BlockQuantisedGather, table: Value, places: Value, scales: Value
) -> Value:
    parts = (table, w.cast(scales, DType.float32))
    rows, scales = (w.add(ops.Gather(op.axes, op.wraps), part, places) for part in parts)
    return _block_dequantised(w, rows, scales, 1)


@translates(quantised.WeightOnlyLinear)
def _weight_only_linear(w: Writer, op: quantised.WeightOnlyLinear, x: Value, *rest: Value) -> Value:
    weight, bias, scales, shifts = (w.permute(each, reversed(range(each.rank))) for each in rest)
    (inputs, outputs), groups = weight.shape, scales.shape[0]
    like, block = TensorType(DType.float32, weight.shape), inputs // groups
    whole, *zero = _smallest(weight, *[shifts] * (shifts.dtype == DType.int8))
    columns = w.onnx("DequantizeLinear", whole, scales, *zero, like=like, axis=0, block_size=block)
    if not zero:
        by_group = w.reshape(columns, (groups, block, outputs))
        by_group = w.apply("add", by_group, w.reshape(shifts, (groups, 1, outputs)))
        columns = w.reshape(by_group, weight.shape)
    columns = w.cast(w.cast(columns, op.rounding), DType.float32)
    return w.apply("add", w.add(ops.Matmul(), x, columns), bias)
