"""Gives an embedding the form of a linear layer's weight: a matrix, and the same one if it is tied.

The two can then be quantised alike, and stored once.
"""

from castiron._ir import ops
from castiron._ir.graph import Graph, Node, Value, are_equal_constants, constant
from castiron._ir.rewrite import Rewriter, rewrite
from castiron._ir.sizes import product


def flatten_embeddings(graph: Graph) -> Graph:
    weights = [node.inputs[1] for node in graph.nodes if isinstance(node.op, ops.Linear)]

    def flatten(b: Rewriter, node: Node) -> Value | None:
        if not isinstance(node.op, ops.Gather) or node.op.axes != (0,):
            return None
        table, places = node.inputs
        is_matrix = table.rank >= 2 and set(table.shape[1:-1]) <= {1} and 0 not in table.shape
        if table.data is None or not is_matrix or places.shape[-1] != 1:
            return None
        data = table.data.reshape(len(table.data), -1)
        matrix = constant(data, table.dtype)
        matrix = next((x for x in weights if are_equal_constants(x, matrix)), matrix)
        weights.append(matrix)
        rows = b.add(node.op, matrix, b.reshape(places, (product(places.shape), 1)))
        return b.reshape(rows, node.output.shape)

    return rewrite(graph, flatten)
