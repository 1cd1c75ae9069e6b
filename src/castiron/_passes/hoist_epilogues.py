"""Moves pointwise work in front of a permute or reshape that parts it from a kernel.

It can then be that kernel's epilogue, and the view costs nothing either way.
"""

from castiron._ir import ops
from castiron._ir.attention import Attention
from castiron._ir.graph import Graph, Node, Value
from castiron._ir.rewrite import Rewriter, rewrite
from castiron._ir.sizes import product


def hoist_epilogues(graph: Graph) -> Graph:
    fusable: set[Value] = set()  # the results of kernels, and of what can follow them in one step

    def hoist(b: Rewriter, node: Node) -> Value | None:
        is_pointwise = isinstance(node.op, ops.Pointwise)
        alike = [x for x in node.inputs if is_pointwise and x.shape == node.output.shape]
        is_gemm = node.op.is_matmul and not isinstance(node.op, Attention)
        if is_gemm or not fusable.isdisjoint(alike):
            fusable.add(node.output)
            return None
        for view in filter(None, map(b.producers.get, alike)):
            if isinstance(view.op, ops.Permute | ops.Reshape) and view.inputs[0] in fusable:
                operands = [x for x in (_before(b, view, x) for x in node.inputs) if x]
                if len(operands) == len(node.inputs):
                    fusable.add(result := b.add(node.op, *operands))
                    return b.add(view.op, result)
        return None

    return rewrite(graph, hoist)


def _before(b: Rewriter, view: Node, operand: Value) -> Value | None:
    """The operand as it would be before the view, unless it would have to be expanded."""
    source, seen = view.inputs[0], view.output
    if isinstance(view.op, ops.Permute):
        return b.permute(
            b.with_rank(operand, seen.rank), map(view.op.order.index, range(seen.rank))
        )
    if operand.shape == seen.shape:
        return b.reshape(operand, source.shape)
    count = product(operand.shape)
    if count == 1:
        return b.reshape(operand, ())
    is_row = (count,) == operand.shape[-1:] == source.shape[-1:]
    return b.reshape(operand, (count,)) if is_row else None
