"""Counts the plain algorithm's multiplications and additions, at the upper bound of each size."""

from castiron._ir import ops
from castiron._ir.attention import Attention
from castiron._ir.graph import Node
from castiron._ir.sizes import product, upper


def flops(node: Node) -> int:
    result, inputs = node.outputs[0].shape, [value.shape for value in node.inputs]
    match node.op:
        case ops.Conv() | ops.Linear():
            terms = (*result, *inputs[1][1:])
        case ops.Matmul():
            terms = (*result, inputs[0][-1])
        case Attention():
            keys, channels = inputs[1][-2:]
            terms = (*result[:-1], keys, channels + result[-1])
        case _:
            return 0
    return 2 * upper(product(terms))
