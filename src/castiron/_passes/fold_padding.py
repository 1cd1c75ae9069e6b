"""Folds explicit padding into a convolution or max pool that would pad with the same value."""

import operator
from dataclasses import replace

from castiron._ir import ops
from castiron._ir.graph import Node, Value
from castiron._ir.rewrite import Rewriter, rewrite_pass
from castiron._ir.sizes import lower


@rewrite_pass
def fold_padding(b: Rewriter, node: Node) -> Value | None:
    if not isinstance(node.op, ops.WindowOp):
        return None
    source = b.producers.get(node.inputs[0])
    if source is None or not isinstance(pad := source.op, ops.Pad):
        return None
    if pad.mode != "constant" or pad.fill != node.op.pad_value:
        return None
    if any(pad.before[:2] + pad.after[:2]) or min(map(lower, pad.before + pad.after)) < 0:
        return None
    window = replace(
        node.op.window,
        before=tuple(map(operator.add, node.op.window.before, pad.before[2:])),
        after=tuple(map(operator.add, node.op.window.after, pad.after[2:])),
    )
    return b.add(replace(node.op, window=window), source.inputs[0], *node.inputs[1:])
