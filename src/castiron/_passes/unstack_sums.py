"""Turns `stack(terms).sum(axis)` into additions, which fuse and need no stack in memory.

Rounding changes slightly.
"""

from castiron._ir import ops
from castiron._ir.graph import Graph, Node, Value
from castiron._ir.rewrite import Rewriter, rewrite
from castiron._support.dtypes import DType

_MOST_TERMS = 16


def unstack_sums(graph: Graph) -> Graph:
    return rewrite(rewrite(graph, _unstack), _cancel_reshapes)


def _unstack(b: Rewriter, node: Node) -> Value | None:
    # Half-precision additions would each round, where a sum rounds once.
    if node.op.name != "sum" or node.output.dtype != DType.float32:
        return None
    stack = b.producers.get(node.inputs[0])
    if stack is None or not isinstance(stack.op, ops.Concat) or len(stack.inputs) > _MOST_TERMS:
        return None
    axis, shape = stack.op.axis, node.output.shape
    if node.op != ops.Reduce("sum", (axis,)) or any(x.shape[axis] != 1 for x in stack.inputs):
        return None
    terms = [b.reshape(x, shape[:axis] + shape[axis + 1 :]) for x in stack.inputs]
    return b.reshape(b.combine("add", terms), shape)


def _cancel_reshapes(b: Rewriter, node: Node) -> Value | None:
    """The sum's axis comes back only to be dropped again, which would part it from its reader."""
    if isinstance(node.op, ops.Reshape) and b.source(node.inputs[0], ops.Reshape):
        return b.reshape(node.inputs[0], node.op.shape)
    return None
