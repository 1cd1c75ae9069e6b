"""Makes a layer whose input and weight are both dequantised multiply the integers themselves.

Its sums become exact, which changes rounding. A layer that no kernel suits stays in float32.
"""

from dataclasses import replace

import numpy as np

from castiron._ir import ops
from castiron._ir.graph import Graph, Node, Value, constant
from castiron._ir.quantised import Dequantize, has_low_precision_kernel, in_low_precision, sums_fit
from castiron._ir.rewrite import Rewriter, rewrite
from castiron._reference.interpreter import fold


def fuse_qdq(graph: Graph) -> Graph:
    if not any(node.op.is_qdq for node in graph.nodes):
        return graph
    return rewrite(rewrite(graph, _swap), _fold)


def _swap(b: Rewriter, node: Node) -> Value | None:
    if not node.op.is_quantisable:
        return None
    x, weight = (b.source(operand, Dequantize) for operand in node.inputs[:2])
    if not x or not weight or not has_low_precision_kernel(node, x.inputs[0].dtype):
        return None
    q, scale, zero = x.inputs
    whole, weight_scale, weight_zero = (value.data for value in weight.inputs)
    if whole is None or weight_scale is None or weight_zero is None or weight_zero.any():
        return None
    by_output = np.broadcast_to(weight_scale, whole.shape).reshape(len(whole), -1)
    bias = _known(b, node.inputs[2]) if node.inputs[2:] else np.zeros(len(whole), np.float32)
    if bias is None or (by_output != by_output[:, :1]).any() or not sums_fit(q.dtype, whole):
        return None
    whole, factors = whole.astype(np.int8, copy=False), by_output[:, 0]

    if scale.number is not None and zero.number is not None:
        operands = map(constant, (whole, bias, factors * np.float32(scale.number)))
        return b.add(in_low_precision(node.op, int(zero.number)), q, *operands)
    # The scale and the zero point are known only during the call. Each row may have its own.
    op, mixed = node.op, slice(1 if isinstance(node.op, ops.Conv) else -1, None)
    if any(set(((1,) * (q.rank - each.rank) + each.shape)[mixed]) - {1} for each in (scale, zero)):
        return None
    if isinstance(op, ops.Conv):
        op, q = _padded_with_zero_point(b, op, q, zero)
    operands = map(constant, (whole, np.zeros_like(bias), factors.copy()))
    sums, shape = b.add(in_low_precision(op), q, *operands), (-1, *[1] * (whole.ndim - 2))
    totals = whole.reshape(len(whole), -1).sum(axis=1, dtype=np.float64) * factors
    offsets = b.apply("mul", zero, constant(totals.astype(np.float32).reshape(shape)))
    scaled = b.apply("mul", b.apply("sub", sums, offsets), scale)
    return b.apply("add", scaled, constant(bias.reshape(shape)))


def _padded_with_zero_point(
    b: Rewriter, op: ops.Conv, q: Value, zero: Value
) -> tuple[ops.Conv, Value]:
    w = op.window
    if not any(w.before + w.after):
        return op, q
    pad, none = ops.Pad((0, 0, *w.before), (0, 0, *w.after), "constant"), (0,) * len(w.kernel)
    inside = b.add(pad, b.expand(constant(np.array(True)), (1, 1, *q.shape[2:])))
    padded = b.apply("where", inside, b.add(pad, q), b.cast(zero, q.dtype))
    return replace(op, window=replace(w, before=none, after=none)), padded


def _known(b: Rewriter, value: Value) -> np.ndarray | None:
    source = b.source(value, Dequantize)
    folded = source and _fold(b, source)
    return (folded or value).data


def _fold(_: Rewriter, node: Node) -> Value | None:
    folded = fold(node, always=True) if isinstance(node.op, Dequantize) else None
    return folded[0] if folded else None
