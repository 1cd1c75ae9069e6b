"""The loop that every pass shares: offer each node to a rule, then drop what nothing reads."""

import functools
from collections.abc import Callable
from dataclasses import replace

from castiron._ir.builder import Builder
from castiron._ir.graph import Graph, Node, Value, Write


class Rewriter(Builder):
    """Holds the new graph so far. The nodes that a rule sees have their inputs in it."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.uses = {value: len(users) for value, users in graph.users.items()}

    def private_source(self, value: Value) -> Node | None:
        """The node that makes `value`, if nothing else reads that value."""
        return self.producers.get(value) if self.uses.get(value) == 1 else None


Pass = Callable[[Graph], Graph]
Rule = Callable[[Rewriter, Node], Value | tuple[Value, ...] | None]


def rewrite_pass(rule: Rule) -> Pass:
    """Makes a pass of one rule."""
    return functools.wraps(rule)(lambda graph: rewrite(graph, rule))


def rewrite(graph: Graph, rule: Rule) -> Graph:
    """Replace the results of each node for which `rule` returns a value, or one for each."""
    rewriter = Rewriter(graph)
    replaced: dict[Value, Value] = {}

    def current(value: Value) -> Value:
        return replaced.get(value, value)

    for old in graph.nodes:
        node = replace(old, inputs=tuple(map(current, old.inputs)))
        rewriter.origin = node.origin
        better = rule(rewriter, node)
        if better is None:
            rewriter.append(node)
            continue
        results = better if isinstance(better, tuple) else (better,)
        for value, new in zip(node.outputs, results, strict=True):
            assert new.type == value.type, f"{node.op.name} changed its type in {node.origin}"
            replaced[value] = new
            rewriter.uses[new] = rewriter.uses.get(new, 0) + rewriter.uses.get(value, 0)
    ends = map_values(replace(graph, nodes=()), current)
    return drop_dead_code(replace(ends, nodes=tuple(rewriter.nodes)))


def map_values(graph: Graph, swap: Callable[[Value], Value]) -> Graph:
    """Swaps each value wherever it stands, except in the list of state and in nested graphs."""

    def each(*values: Value) -> tuple[Value, ...]:
        return tuple(map(swap, values))

    nodes = tuple(Node(x.op, each(*x.inputs), each(*x.outputs), x.origin) for x in graph.nodes)
    writes = tuple(Write(*each(write.target, write.value)) for write in graph.writes)
    inputs, outputs = each(*graph.inputs), each(*graph.outputs)
    return replace(graph, inputs=inputs, nodes=nodes, outputs=outputs, writes=writes)


def drop_dead_code(graph: Graph) -> Graph:
    needed = set(graph.results)
    kept = []
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.outputs):
            needed.update(node.inputs)
            kept.append(node)
    return replace(graph, nodes=tuple(reversed(kept)))
