"""Finds `weights[experts]` in a batched product, so that no row gets a copy of its expert."""

from castiron._ir import ops
from castiron._ir.experts import IndexedLinear
from castiron._ir.graph import Node, Value, constant
from castiron._ir.rewrite import Rewriter, rewrite_pass
from castiron._ir.sizes import product
from castiron._support.dtypes import DType


@rewrite_pass
def index_experts(b: Rewriter, node: Node) -> Value | None:
    if not isinstance(node.op, ops.Matmul) or node.output.dtype != DType.float32:
        return None
    if any(0 in x.shape for x in node.inputs):
        return None
    left, right = node.inputs
    if right.shape[-1] == 1 and (y := _indexed(b, right, left, is_transposed=False)):
        return b.reshape(y, node.output.shape)
    if left.shape[-2] == 1 and (y := _indexed(b, left, right, is_transposed=True)):
        return b.reshape(y, node.output.shape)
    return None


def _indexed(b: Rewriter, x: Value, matrices: Value, is_transposed: bool) -> Value | None:
    """Each vector of `x` times its matrix, if those are gathered from a constant."""
    last = matrices.rank - 1
    turn = b.producers.get(matrices)
    if turn and turn.op == ops.Permute((*range(last - 1), last, last - 1)):
        return _indexed(b, x, turn.inputs[0], not is_transposed)
    shape, gather = matrices.shape, b.source(matrices, ops.Gather)
    if regrouped := b.source(matrices, ops.Reshape):
        gather = b.source(regrouped.inputs[0], ops.Gather)
    if not gather or type(op := gather.op) is not ops.Gather or len(op.axes) != 1:
        return None
    (table, experts), rows = gather.inputs, product(shape[:-2])
    count = table.shape[op.axes[0]]
    picks_matrices = op.axes[0] < table.rank - 2 and experts.shape[-2:] == (1, 1)
    if table.data is None or not picks_matrices or table.shape[-2:] != shape[-2:]:
        return None
    if product(table.shape[:-2]) != count or product(experts.shape) != rows:
        return None
    weights = table.data.reshape(-1, *table.data.shape[-2:])
    weight = constant(weights.swapaxes(1, 2) if is_transposed else weights)
    x = b.reshape(x, (rows, weight.shape[2]))
    return b.add(IndexedLinear(op.wraps), x, weight, b.reshape(experts, (rows,)))
