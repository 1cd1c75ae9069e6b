"""Under bfloat16, attention's two products take that type too. Its softmax stays in float32."""

from collections.abc import Callable

from castiron._ir.attention import Attention, Bfloat16Attention
from castiron._ir.graph import Graph, Node, Value
from castiron._ir.rewrite import Rewriter, rewrite
from castiron._ir.sizes import upper

_FEWEST = 16  # queries and channels; with fewer, rounding costs more than the products gain


def attend_in_bfloat16(graph: Graph, keeps_float: Callable[[str], bool]) -> Graph:
    def swap(b: Rewriter, node: Node) -> Value | None:
        if not isinstance(node.op, Attention) or keeps_float(node.origin.module):
            return None
        if min(map(upper, (*node.inputs[0].shape[-2:], node.output.shape[-1]))) < _FEWEST:
            return None
        return b.add(Bfloat16Attention(**node.op.attributes), *node.inputs)

    return rewrite(graph, swap)
