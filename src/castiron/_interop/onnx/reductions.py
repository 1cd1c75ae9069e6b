"""Reductions, sorting and normalisation."""

from dataclasses import replace

from castiron._interop.onnx.pointwise import SMALL_INTEGERS
from castiron._interop.onnx.writer import Writer, integers, translates
from castiron._ir import ops
from castiron._ir.graph import Value
from castiron._ir.sizes import product
from castiron._reference.tensors import Unsupported
from castiron._support.dtypes import DType

translates(ops.Softmax)(
    lambda w, op, x: w.onnx("LogSoftmax" if op.log else "Softmax", x, axis=op.axis)
)
translates(ops.BatchNorm)(
    lambda w, op, x, mean, variance, weight, bias: w.onnx(
        "BatchNormalization", x, weight, bias, mean, variance, epsilon=float(op.epsilon)
    )
)
translates(ops.LayerNorm)(
    lambda w, op, x, weight, bias: w.onnx(
        "LayerNormalization", x, weight, bias, axis=-weight.rank, epsilon=float(op.epsilon)
    )
)


@translates(ops.GroupNorm)
def _group_norm(w: Writer, op: ops.GroupNorm, x: Value, *affine: Value) -> Value:
    epsilon = float(op.epsilon)
    if op.groups == x.shape[1] and x.rank > 2:
        return w.onnx("InstanceNormalization", x, *affine, epsilon=epsilon)
    return w.onnx("GroupNormalization", x, *affine, num_groups=op.groups, epsilon=epsilon)


def _widened(w: Writer, x: Value) -> Value:
    return w.cast(x, DType.int32) if x.dtype in SMALL_INTEGERS else x


@translates(ops.Reduce)
def _reduce(w: Writer, op: ops.Reduce, x: Value) -> Value:
    if x.dtype in SMALL_INTEGERS:
        y = w.add(op, _widened(w, x))
        if x.dtype == DType.bool and op.kind == "amax":  # of no elements, it is the least int32
            return w.apply("gt", y, 0)
        return w.cast(y, w.result.dtype)
    if op.kind in ("argmax", "argmin"):
        return w.onnx(f"Arg{op.kind[3:].capitalize()}", x, axis=op.axes[0])
    return w.onnx(f"Reduce{op.kind.removeprefix('a').capitalize()}", x, integers(*op.axes))


@translates(ops.Variance)
def _variance(w: Writer, op: ops.Variance, x: Value) -> Value:
    deviation = w.apply("sub", x, w.add(ops.Reduce("mean", op.axes), x))
    squares = w.add(ops.Reduce("sum", op.axes), w.apply("mul", deviation, deviation))
    count = w.scalar(product(x.shape[axis] for axis in op.axes), x.dtype)
    variance = w.apply("div", squares, w.apply("relu", w.apply("sub", count, op.correction)))
    return w.apply("sqrt", variance) if op.kind == "std" else variance


@translates(ops.Scan)
def _scan(w: Writer, op: ops.Scan, x: Value) -> Value:
    if op.function != "add":
        raise Unsupported(f"ONNX has running sums, but no running {op.function}")
    wide = _widened(w, x)
    return w.cast(w.onnx("CumSum", wide, w.scalar(op.axis, DType.int64), like=wide), x.dtype)


@translates(ops.Argsort)
def _argsort(w: Writer, op: ops.Argsort, x: Value) -> Value:
    x = _widened(w, x)
    results = [replace(w.result, dtype=x.dtype), w.result]
    options = {"axis": op.axis, "largest": int(op.descending)}
    return w.onnx_many("TopK", [x, w.size(op.count)], results, **options)[1]
