"""Two graphs, each right for some sizes, become one that is right for both."""

from dataclasses import replace

import pytest
import torch

from castiron._ir.check import check_graph
from castiron._ir.conditions import at_most, holds_at, less, points_of
from castiron._ir.dynamic import all_nodes
from castiron._ir.graph import Guard, Origin
from castiron._ir.sizes import Symbol
from castiron._passes.merge_graphs import merge_graphs
from castiron._passes.strip import stripped
from passes.graphs import answer, built, names

SIZE = Symbol("size", 1, 8)
ORIGIN = Origin("block", "model.py:7")


def guarded(function, holds):
    def body(b, x):
        b.origin = ORIGIN
        return b.apply("tanh", b.apply(function, b.apply("exp", x)))

    return replace(built(body, (SIZE,)), guards=(Guard(holds, "", ORIGIN),))


def merged(function, least=5):
    small, large = guarded("sin", at_most(SIZE, 4)), guarded(function, less(least - 1, SIZE))
    graph = merge_graphs(small, large, points_of([SIZE], []), ORIGIN)
    check_graph(graph)
    return graph


@pytest.mark.parametrize(
    ("function", "want"),
    [
        ("sin", ["exp", "sin", "tanh"]),
        ("cos", ["exp", "arange", "reshape", "cast", "branch", "tanh"]),
    ],
)
def test_a_branch_holds_only_what_differs(function, want):
    graph = merged(function)
    assert names(graph) == want and not graph.guards
    for size, name in ((4, "sin"), (5, function)):
        x = torch.randn(size)
        assert answer(graph, [x]).equal(getattr(x.exp(), name)().tanh())


def test_sizes_that_neither_graph_takes_stay_guarded():
    (guard,) = merged("cos", least=7).guards
    assert list(holds_at(guard.holds, points_of([SIZE], []))) == [1, 1, 1, 1, 0, 0, 1, 1]


def test_stripping_reaches_guards_and_nested_graphs_and_changes_nothing_else():
    graph, x = merged("cos", least=7), torch.randn(8)
    bare = stripped(graph)
    assert {item.origin for item in (*all_nodes(bare), *bare.guards)} == {Origin()}
    assert str(bare) == str(graph).replace(f"  # {ORIGIN}", "") != str(graph)
    assert answer(bare, [x]).equal(answer(graph, [x]))
