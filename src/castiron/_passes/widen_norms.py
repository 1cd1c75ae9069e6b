"""Takes a Euclidean norm's squares in float64.

The square of a value below 1e-19 is denormal in float32 and would flush to zero, though the norm
itself is an ordinary number that a model may divide by.
"""

import math

import numpy as np

from castiron._ir import ops
from castiron._ir.graph import Node, Value
from castiron._ir.rewrite import Rewriter, rewrite_pass
from castiron._support.dtypes import DType

_LARGEST = float(np.finfo(np.float32).max)


@rewrite_pass
def widen_norms(b: Rewriter, node: Node) -> Value | None:
    if node.op.name != "sqrt" or node.output.dtype != DType.float32:
        return None
    reshape = b.source(node.inputs[0], ops.Reshape)
    total = b.source((reshape or node).inputs[0], ops.Reduce)
    square = b.producers.get(total.inputs[0]) if total and total.op.name == "sum" else None
    if not (total and square and square.op.name == "mul" and len(set(square.inputs)) == 1):
        return None
    x = b.cast(square.inputs[0], DType.float64)
    wide = b.add(total.op, b.apply("mul", x, x))
    wide = b.apply("where", b.apply("gt", wide, _LARGEST), math.inf, wide)  # as in PyTorch
    return b.reshape(b.cast(b.apply("sqrt", wide), DType.float32), node.output.shape)
