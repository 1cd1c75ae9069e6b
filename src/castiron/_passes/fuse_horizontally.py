"""Makes one layer of those that read the same input, such as attention's Q, K and V.

The input is then read, and transformed for Winograd, only once. Each result is a slice.
"""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from castiron._ir import ops
from castiron._ir.graph import Graph, Node, Op, Value, constant
from castiron._ir.rewrite import Rewriter, rewrite
from castiron._ir.sizes import Size
from castiron._support.dtypes import DType


@dataclass(frozen=True)
class _Sibling:
    layer: Node
    activation: Op | None
    result: Value
    arrays: tuple[np.ndarray, ...]  # weight and bias


def fuse_horizontally(graph: Graph) -> Graph:
    families: dict[Hashable, list[_Sibling]] = defaultdict(list)
    for node in graph.nodes:
        if sibling := _sibling(graph, node):
            kind = (node.op, sibling.activation, *((x.dtype, x.shape[1:]) for x in node.inputs[1:]))
            families[node.inputs[0], kind].append(sibling)
    # Widths that are whole cache lines go first, so that every slice but the last is aligned.
    family_of = {
        sibling.result: sorted(family, key=lambda other: len(other.arrays[0]) % 16 != 0)
        for family in families.values()
        if len(family) > 1
        for sibling in family
    }
    slices: dict[Value, Value] = {}

    def merge(b: Rewriter, node: Node) -> Value | None:
        family = family_of.get(node.outputs[0])
        if family and node.output not in slices:
            layer = b.producers[node.inputs[0]] if family[0].activation else node
            b.origin = layer.origin
            joined = (np.concatenate(x) for x in zip(*(s.arrays for s in family), strict=True))
            parameters = map(constant, joined, (x.dtype for x in layer.inputs[1:]))
            whole = b.add(layer.op, layer.inputs[0], *parameters)
            whole = b.add(node.op, whole) if family[0].activation else whole
            axis = layer.op.channel_axis % whole.rank
            start: Size = 0
            for sibling in family:
                slices[sibling.result] = b.slice(whole, axis, start, sibling.result.shape[axis])
                start += sibling.result.shape[axis]
        return slices.get(node.outputs[0])

    return rewrite(graph, merge)


def _sibling(graph: Graph, node: Node) -> _Sibling | None:
    is_dense = node.op.is_matmul and node.op.has_weights and getattr(node.op, "groups", 1) == 1
    if not is_dense or node.output.dtype != DType.float32:
        return None
    arrays = tuple(value.data for value in node.inputs[1:] if value.data is not None)
    # Weights that another layer shares would be stored twice.
    if len(arrays) < len(node.inputs) - 1 or len(graph.users[node.inputs[1]]) > 1:
        return None
    result, activation = node.output, None
    if node.op.rounds_input:  # once for all of them, and in decoding its step is short
        return _Sibling(node, activation, result, arrays)
    match graph.users[result]:
        case [Node(op=ops.Pointwise(), inputs=[_]) as user]:
            result, activation = user.output, user.op
    return _Sibling(node, activation, result, arrays) if _only_kernels_read(graph, result) else None


def _only_kernels_read(graph: Graph, value: Value, views: int = 4) -> bool:
    """Anything else would have been the layer's epilogue, or have given it a place to write."""
    for user in graph.users[value]:
        if user and user.op.is_view and views:
            if not _only_kernels_read(graph, user.output, views - 1):
                return False
        elif not (user and user.op.is_matmul):
            return False
    return True
