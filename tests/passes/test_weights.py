"""The passes that reshape or share weights: what each rewrites, near misses, and equal results."""

import numpy as np
import pytest
import torch

from castiron._ir import ops
from castiron._ir.graph import constant
from castiron._passes.deduplicate_constants import deduplicate_constants
from castiron._passes.flatten_embeddings import flatten_embeddings
from castiron._passes.split_channel_multipliers import split_channel_multipliers
from castiron._support.dtypes import DType
from passes.graphs import answer, assert_unchanged, built, names, random, rewritten, window


@pytest.mark.parametrize("is_tied", [True, False])
def test_an_embedding_becomes_a_matrix_which_a_tied_layer_shares(is_tied):
    table = random(9, 1, 4)
    head = constant(table.data.reshape(9, 4).copy()) if is_tied else random(9, 4)

    def body(b, tokens):
        return b.add(ops.Linear(), b.add(ops.Gather((0,), False), table, tokens), head)

    after = rewritten(flatten_embeddings, built(body, (2, 3, 1), dtype=DType.int64))
    matrix = after.nodes[names(after).index("gather")].inputs[0]
    assert matrix.shape == (9, 4)
    assert (matrix is head) == is_tied


@pytest.mark.parametrize(
    ("axis", "table", "indices"),
    [(0, (9, 2, 4), (3, 1, 1)), (0, (9, 4), (3, 4)), (1, (4, 9), (4, 1))],
    ids=["not a matrix", "by element", "columns"],
)
def test_other_gathers_keep_their_form(axis, table, indices):
    def body(b, x):
        return b.add(ops.Gather((axis,), False), random(*table), x)

    assert_unchanged(flatten_embeddings, built(body, indices, dtype=DType.int64))


def grouped_conv(channels, outputs):
    def body(b, x):
        weight = random(outputs, channels // 3, 2, 2)
        return b.add(ops.Conv(window(2), groups=3), x, weight, random(outputs))

    return built(body, (2, channels, 4, 5))


def test_two_filters_for_each_channel_become_two_depthwise_convolutions():
    after = rewritten(split_channel_multipliers, grouped_conv(3, 6), tolerance=1e-5)
    assert [x.inputs[1].shape for x in after.nodes if x.op.name == "conv"] == [(3, 1, 2, 2)] * 2


@pytest.mark.parametrize(("channels", "outputs"), [(3, 3), (3, 15), (6, 6)])
def test_other_grouped_convolutions_stay_whole(channels, outputs):
    assert_unchanged(split_channel_multipliers, grouped_conv(channels, outputs))


def test_constants_are_shared_only_if_their_type_and_bits_are_equal():
    data = np.arange(4, dtype=np.float32)
    arrays = [data, data[::-1].copy()[::-1], data[None], np.copysign(data, data - 0.5), data + 1]
    graphs = [built(lambda b, x, c=c: b.apply("div", x, constant(c)), (4,)) for c in arrays]
    shared = deduplicate_constants(graphs)
    first, *others = (graph.nodes[0].inputs[1] for graph in shared)
    assert [other is first for other in others] == [True, False, False, False]
    for graph, array in zip(shared, arrays, strict=True):
        assert answer(graph, [torch.ones(4)]).equal(1 / torch.from_numpy(array.copy()))
