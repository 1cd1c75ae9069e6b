"""Makes a layer whose input and weight are both dequantised multiply the integers themselves.

Its sums become exact, which changes rounding. A layer that no kernel suits stays in float32.
"""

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
    if isinstance(node.op, ops.Conv) or {*scale.shape[-1:], *zero.shape[-1:]} - {1}:
        return None
    # Each row has a scale and a zero point of its own, known only during the call.
    operands = map(constant, (whole, np.zeros_like(bias), factors.copy()))
    sums = b.add(in_low_precision(node.op), q, *operands)
    totals = constant((whole.sum(axis=1, dtype=np.float64) * factors).astype(np.float32))
    centred = b.apply("sub", sums, b.apply("mul", zero, totals))
    return b.apply("add", b.apply("mul", centred, scale), constant(bias))


def _known(b: Rewriter, value: Value) -> np.ndarray | None:
    source = b.source(value, Dequantize)
    folded = source and _fold(b, source)
    return (folded or value).data


def _fold(_: Rewriter, node: Node) -> Value | None:
    folded = fold(node, always=True) if isinstance(node.op, Dequantize) else None
    return folded[0] if folded else None
