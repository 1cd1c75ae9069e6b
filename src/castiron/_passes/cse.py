"""Common subexpression elimination, as of the mask that each attention layer makes again."""

from collections.abc import Hashable

from castiron._ir.graph import Graph, Node, Value
from castiron._ir.rewrite import Rewriter, rewrite


def cse(graph: Graph) -> Graph:
    seen: dict[Hashable, Value] = {}

    def share(_: Rewriter, node: Node) -> Value | None:
        if len(node.outputs) != 1:
            return None
        # The text tells 0.0 from -0.0, which compare equal.
        key = (node.op, repr(node.op), node.output.type, *map(_identity, node.inputs))
        first = seen.setdefault(key, node.output)
        return None if first is node.output else first

    return rewrite(graph, share)


def _identity(value: Value) -> Hashable:
    is_number = value.data is not None and value.data.size == 1
    return (value.type, value.data.tobytes()) if is_number and value.data is not None else value
