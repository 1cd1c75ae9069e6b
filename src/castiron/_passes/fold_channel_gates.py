"""Scales a 1x1 convolution's weights by a gate for each channel, rather than its large input.

That is the end of squeeze-and-excite, and spares a pass over the image. It changes rounding.
"""

from castiron._ir import ops
from castiron._ir.graph import Node, Value
from castiron._ir.rewrite import Rewriter, rewrite_pass
from castiron._ir.sizes import lower, product, upper

_FEWEST_PIXELS_PER_OUTPUT = 12  # weights that are made in each call are slower to multiply by


@rewrite_pass
def fold_channel_gates(b: Rewriter, node: Node) -> Value | None:
    if not isinstance(node.op, ops.Conv) or node.op.is_quantised or not node.op.is_pointwise:
        return None
    gated, weight, *bias = node.inputs
    source = b.private_source(gated)
    if not source or source.op != ops.Pointwise("mul"):
        return None
    if lower(product(gated.shape[2:])) < _FEWEST_PIXELS_PER_OUTPUT * upper(weight.shape[0]):
        return None
    for x, gate in (source.inputs, source.inputs[::-1]):
        if x.shape == gated.shape and gate.shape == (1, *weight.shape[1:]) and gate.data is None:
            return b.add(node.op, x, b.apply("mul", weight, gate), *bias)
    return None
