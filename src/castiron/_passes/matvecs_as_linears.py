"""Reads `weight @ column` as a linear layer, whose weights can be packed and quantised."""

from castiron._ir import ops
from castiron._ir.graph import Node, Value, constant
from castiron._ir.rewrite import Rewriter, rewrite_pass
from castiron._ir.sizes import product


@rewrite_pass
def matvecs_as_linears(b: Rewriter, node: Node) -> Value | None:
    if not isinstance(node.op, ops.Matmul):
        return None
    weight, x = node.inputs
    if weight.data is None or product(x.shape[:-2]) != 1 or x.shape[-1] != 1:
        return None
    matrix = constant(weight.data.reshape(weight.data.shape[-2:]), weight.dtype)
    return b.reshape(b.add(ops.Linear(), b.reshape(x, (1, x.shape[-2])), matrix), node.output.shape)
