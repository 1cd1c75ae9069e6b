"""Matrix products and attention."""

import math

from castiron._interop.onnx.moves import counting
from castiron._interop.onnx.writer import Writer, translates
from castiron._ir import ops
from castiron._ir.attention import Attention, softmax_of
from castiron._ir.graph import Value
from castiron._ir.quantised import Dequantize
from castiron._ir.sizes import product
from castiron._support.dtypes import FLOATS, DType


@translates(ops.Linear)
def _linear(w: Writer, op: ops.Linear, x: Value, weight: Value, *bias: Value) -> Value:
    if x.rank == 2 and x.dtype in FLOATS:
        return w.onnx("Gemm", x, weight, *bias, transB=1)
    *rows, channels = x.shape
    scaled = w.source(x, Dequantize)
    if scaled and scaled.inputs[1].data is None and not isinstance(product(rows), int):
        # ONNX Runtime would fuse a MatMul into an operator that refuses a zero point for each row.
        flat = w.add(op, w.reshape(x, (product(rows), channels)), weight, *bias)
        return w.reshape(flat, (*rows, weight.shape[0]))
    return w.combine("add", [w.add(ops.Matmul(), x, _transposed(w, weight)), *bias])


def _transposed(w: Writer, weight: Value) -> Value:
    """A quantised weight must come straight from its DequantizeLinear."""
    source = w.source(weight, Dequantize)
    if not source or source.inputs[0].data is None:
        return w.transpose(weight, 0, 1)
    return w.add(source.op, *(w.transpose(w.with_rank(x, 2), 0, 1) for x in source.inputs))


@translates(Attention)
def _attention(
    w: Writer, op: Attention, q: Value, k: Value, v: Value, mask: Value | None = None
) -> Value:
    last, batch = q.rank - 1, w.result.shape[:-2]
    may_mask_rows = mask is not None and op.zero_masked_rows
    if op.causal:
        latest = w.apply("add", counting(w, q.shape[-2], 1), op.past)
        visible = w.apply("le", counting(w, k.shape[-2]), latest)
        mask = w.apply("where", visible, mask or w.scalar(0, DType.float32), -math.inf)
    q = w.apply("mul", w.expand(q, batch + q.shape[-2:]), op.scale)
    scores = w.add(ops.Matmul(), q, w.transpose(k, last - 1, last))
    if mask and (mask.data is None or mask.data.any()):
        scores = w.apply("add", scores, mask)
    y = w.add(ops.Matmul(), softmax_of(w, op, scores), v)
    if mask and may_mask_rows:
        is_masked = w.apply("eq", w.add(ops.Reduce("amax", (last,)), mask), -math.inf)
        if is_masked.data is None or is_masked.data.any():
            return w.apply("where", is_masked, 0, y)
    return y
