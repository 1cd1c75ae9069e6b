"""The passes for attention: each does its work, leaves near misses alone, and keeps the answers."""

import pytest
import torch
import torch.nn.functional as F
from checking import Function, assert_same, eager
from torch.export import Dim

from castiron._frontends.torch.capture import capture
from castiron._frontends.torch.sources import open_source, quiet_torch
from castiron._ir import ops
from castiron._ir.attention import Attention
from castiron._ir.sizes import symbols
from castiron._passes.find_causal_masks import find_causal_masks
from castiron._passes.fuse_attention import fuse_attention
from castiron._passes.fuse_gqa import fuse_gqa
from castiron._passes.specialise_sizes import specialise_sizes
from castiron._reference.interpreter import interpret

LOWEST = torch.finfo(torch.float32).min
TRIANGLE = torch.ones(16, 16).tril().bool()


def graph_of(function, args, dims=None):
    with quiet_torch():
        source = open_source(Function(function), args, None, dims and (dims,))
        return capture([source], None)[0].graph


def attentions(graph, function, *args):
    """The nodes, having checked the graph's answers."""
    values = interpret(graph, args)
    assert_same(tuple(values[each] for each in graph.outputs), eager(Function(function), *args))
    return [node for node in graph.nodes if isinstance(node.op, Attention)]


def kind(node):
    return "masked" if len(node.inputs) == 4 else "causal" if node.op.causal else "plain"


# From the queries' and keys' positions. There are at most 6 queries, after at most 8 other keys.
MASKS = [
    ("causal", lambda i, j: j <= i),
    ("causal", lambda i, j: i + 1 > j),
    ("causal", lambda i, j: j - i < 3),
    ("causal", lambda i, j: torch.where(j > i, LOWEST, 0.0)),
    ("causal", lambda i, j: (j <= i) & (j > i - 14)),
    ("causal", lambda i, j: (j.T <= i.T).T),
    ("causal", lambda i, j: TRIANGLE[j.numel() - i.numel() : j.numel(), : j.numel()]),
    ("plain", lambda i, j: j <= i + 5),
    ("masked", lambda i, j: (j <= i) & (j > i - 13)),
    ("masked", lambda i, j: j < i),
    ("masked", lambda i, j: j >= i),
    ("masked", lambda i, j: j + j <= i),
    ("masked", lambda i, j: (j <= i) | (j > 6)),
    ("masked", lambda i, j: torch.where(j > i, -2.0, 0.0)),
    ("masked", lambda i, j: torch.where(j > i, LOWEST, j.float())),
    ("masked", lambda i, j: j <= i + torch.arange(2)[:, None, None]),
    ("masked", lambda i, j: (j * 50).to(torch.int8) <= (i * 50).to(torch.int8)),
]


def masked(q, past):
    k = torch.cat([past, q], 2)
    i, j = torch.arange(past.shape[2], k.shape[2])[:, None], torch.arange(k.shape[2])[None]
    return tuple(F.scaled_dot_product_attention(q, k, k, mask(i, j)) for _, mask in MASKS)


def inputs(queries, past):
    return torch.randn(1, 2, queries, 4), torch.randn(1, 2, past, 4)


@pytest.fixture(scope="module")
def dynamic():
    return graph_of(masked, inputs(3, 4), ({2: Dim("n", min=1, max=6)}, {2: Dim("p", max=8)}))


@pytest.mark.parametrize("sizes", [(6, 8), (2, 3), (1, 0)])
def test_a_mask_goes_only_if_that_is_right_at_every_size(dynamic, sizes):
    nodes = attentions(find_causal_masks(dynamic), masked, *inputs(*sizes))
    assert list(map(kind, nodes)) == [want for want, _ in MASKS]


def test_one_query_needs_no_causal_mask(dynamic):
    (count,) = symbols(dynamic.inputs[0].shape[2])
    graph = specialise_sizes(dynamic, {count: 1})
    assert graph.inputs[0].shape == (1, 2, 1, 4)
    nodes = attentions(find_causal_masks(graph), masked, *inputs(1, 5))
    assert [kind(node) for node in nodes[:8]] == ["plain"] * 8


def test_constant_masks_are_read_too():
    causal = torch.ones(3, 7).tril(4).bool()
    holed = causal.clone()
    holed[2, 1] = False
    additive = torch.zeros(3, 7).masked_fill(~causal, LOWEST)

    def model(q, k):
        masks = [causal, holed, torch.stack([causal, holed]), torch.zeros(3, 7), additive + 1]
        fused = (F.scaled_dot_product_attention(q, k, k, mask) for mask in masks)
        return (*fused, (q @ k.mT + additive).softmax(-1) @ k)

    args = inputs(3, 7)
    nodes = attentions(find_causal_masks(fuse_attention(graph_of(model, args))), model, *args)
    assert list(map(kind, nodes)) == ["causal", "masked", "masked", "plain", "masked", "causal"]
    assert nodes[0].op.past == 4


def test_repeated_heads_become_broadcasting_and_tiled_ones_do_not():
    def model(q, cache, mask):
        k = cache.float()
        repeated = k[:, :, None].expand(2, 2, 3, 5, 4).reshape(2, 6, 5, 4)
        tiled = k[:, None].expand(2, 3, 2, 5, 4).reshape(2, 6, 5, 4)
        pairs = [(repeated, repeated), (tiled, tiled), (repeated, tiled)]
        return tuple(F.scaled_dot_product_attention(q, *pair, mask) for pair in pairs)

    args = torch.randn(2, 6, 3, 4), torch.randn(2, 2, 5, 4).half(), torch.randn(6, 3, 5)
    graph = fuse_gqa(graph_of(model, args))
    grouped, *others = attentions(graph, model, *args)
    assert [x.shape[:3] for x in grouped.inputs] == [(2, 2, 3), (2, 2, 1), (2, 2, 1), (1, 2, 3)]
    assert all(isinstance(graph.producers[x].op, ops.Cast) for x in grouped.inputs[1:3])
    assert [node.inputs[1].shape for node in others] == [(2, 6, 5, 4)] * 2
