"""Stores weights in float16 where that loses nothing, as for a model that was trained in it.

The arithmetic stays float32. A layer with few rows waits for its weights, so it runs up to twice
as fast. One with many would only pay for widening them.
"""

import functools

import torch

from castiron._ir import ops
from castiron._ir.graph import Graph, Node, Value
from castiron._ir.rewrite import Rewriter, rewrite
from castiron._ir.sizes import product, upper
from castiron._quantise.schemes import Schemes, is_layer, weight_of
from castiron._reference.tensors import to_tensor
from castiron._support.dtypes import DType

FEW_ROWS = 64


def halve_exact_weights(graph: Graph) -> Graph:
    schemes, layers = Schemes(needs_headroom=False), list(filter(is_layer, graph.nodes))

    @functools.cache
    def is_exact(weight: Value) -> bool:
        assert weight.data is not None
        rows = to_tensor(weight.data, weight.dtype).split(1024)
        return all(torch.equal(each.half().float(), each) for each in rows)

    def gains(layer: Node) -> bool:
        has_few_rows = upper(product(layer.inputs[0].shape[:-1])) <= FEW_ROWS
        return isinstance(layer.op, ops.Linear) and has_few_rows and is_exact(weight_of(layer))

    linears = {x for x in layers if gains(x) and schemes.suits("float16", x)}
    weights = set(map(weight_of, linears))
    tied = {x for x in layers if isinstance(x.op, ops.Gather) and weight_of(x) in weights}

    def swap(b: Rewriter, node: Node) -> Value | None:
        is_chosen = graph.producers[node.outputs[0]] in chosen
        return schemes.halved(b, node, DType.float16, is_exact=True) if is_chosen else None

    return rewrite(graph, swap) if (chosen := linears | tied) else graph
