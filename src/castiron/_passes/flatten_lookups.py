"""Gives an embedding the form of a linear layer's weight: a matrix, and the same one if it is tied.

The two can then be quantised alike, and stored once.
"""

from collections.abc import Hashable

import numpy as np

from castiron._graph import ops
from castiron._graph.graph import Graph, Node, Value, constant
from castiron._graph.sizes import product
from castiron._passes.rewrite import Rewriter, rewrite


def flatten_lookups(graph: Graph) -> Graph:
    weights = (node.inputs[1] for node in graph.nodes if isinstance(node.op, ops.Linear))
    known = {_identity(x.data): x for x in weights if x.data is not None}

    def flatten(b: Rewriter, node: Node) -> Value | None:
        if not isinstance(node.op, ops.Gather) or node.op.axes != (0,):
            return None
        table, places = node.inputs
        is_matrix = table.rank >= 2 and set(table.shape[1:-1]) <= {1} and 0 not in table.shape
        if table.data is None or not is_matrix or places.shape[-1] != 1:
            return None
        data = table.data.reshape(len(table.data), -1)
        matrix = known.setdefault(_identity(data), constant(data, table.dtype))
        rows = b.add(node.op, matrix, b.reshape(places, (product(places.shape), 1)))
        return b.reshape(rows, node.output.shape)

    return rewrite(graph, flatten)


def _identity(data: np.ndarray) -> Hashable:
    return data.ctypes.data, data.dtype, data.shape, data.strides
