"""Makes a graph's layers compute in float16, for a runtime that follows the types in the file."""

from castiron._ir import ops
from castiron._ir.graph import Graph, Node, Value
from castiron._ir.rewrite import Rewriter, rewrite_pass
from castiron._passes.cse import cse
from castiron._passes.optimise import run_passes
from castiron._reference.interpreter import fold_constants
from castiron._support.dtypes import DType


def in_half_precision(graph: Graph) -> Graph:
    return run_passes(graph, (_halve, fold_constants, cse))


@rewrite_pass
def _halve(b: Rewriter, node: Node) -> Value | None:
    def before_widening(x: Value) -> Value | None:
        source = b.source(x, ops.Cast)
        return source.inputs[0] if source and source.inputs[0].dtype == DType.float16 else None

    if any(value.dtype != DType.float32 for value in node.inputs):
        return None
    are_halves = [bool(before_widening(x)) for x in node.inputs if x.data is None]
    if not node.op.has_weights and not (node.op.is_float16_safe and are_halves and all(are_halves)):
        return None
    operands = (before_widening(x) or b.cast(x, DType.float16) for x in node.inputs)
    return b.cast(b.add(node.op, *operands), DType.float32)
