"""Writes out each turn of a counted loop, for what cannot look inside one."""

from collections.abc import Callable
from dataclasses import replace

from castiron._ir.dynamic import For, bound_symbols
from castiron._ir.graph import Graph, Node, Value
from castiron._ir.rewrite import Rewriter, rewrite


def unroll_loops(graph: Graph, wanted: Callable[[Node], bool] = lambda _: True) -> Graph:
    """A loop stays if its count is not fixed, or if data gives a size inside it."""

    def unroll(b: Rewriter, node: Node) -> tuple[Value, ...] | None:
        if not isinstance(op := node.op, For) or not wanted(node):
            return None
        carried, sequences, fixed = op.split(node.inputs)
        count, body = sequences[0].shape[0], unroll_loops(op.body, wanted)
        if not (isinstance(count, int) and count) or bound_symbols(body):
            return None
        turns = []
        for turn in range(count):
            rows = (b.reshape(b.slice(x, 0, turn, 1), x.shape[1:]) for x in sequences)
            results = _inline(b, body, (*carried, *rows, *fixed))
            carried = results[: op.carried]
            turns.append([b.reshape(x, (1, *x.shape)) for x in results[op.carried :]])
        return *carried, *(b.concat(pieces, 0) for pieces in zip(*turns, strict=True))

    return rewrite(graph, unroll)


def _inline(b: Rewriter, graph: Graph, inputs: tuple[Value, ...]) -> list[Value]:
    values = dict(zip(graph.inputs, inputs, strict=True))
    for node in graph.nodes:
        operands = tuple(values.get(x, x) for x in node.inputs)
        copy = replace(node, inputs=operands, outputs=tuple(Value(x.type) for x in node.outputs))
        values.update(zip(node.outputs, b.append(copy), strict=True))
    return [values.get(x, x) for x in graph.outputs]
