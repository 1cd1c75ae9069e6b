"""Drops the guards of a language model's trace, where the graph is right without them.

Most come from an operator's choice of strides, or from code that skips work which would change
nothing, such as padding by no rows. Kept, they would stop a text at some length.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from castiron._frontends.hub.lengths import same, seeded_cache
from castiron._frontends.hub.stepper import Step
from castiron._frontends.torch.guards import TRACED_FOR
from castiron._ir.conditions import at_most, both, holds_at, points_of, select
from castiron._ir.dynamic import Bind, Check
from castiron._ir.graph import Graph, Guard, Node
from castiron._ir.sizes import Symbol, symbols
from castiron._passes.form_loops import form_loops
from castiron._passes.specialise_sizes import specialise_sizes
from castiron._reference.interpreter import interpret
from castiron._reference.tensors import torch_dtype


class OtherPath(Exception):
    """For some texts of more than `longest` tokens, the model does what its trace does not."""

    def __init__(self, longest: int, condition: str) -> None:
        super().__init__(f"past {longest} tokens, its code takes another path than if {condition}")
        self.longest = longest


@torch.no_grad()
def without_decisions(graph: Graph, step: Step, prompt: Tensor, context: int) -> Graph:
    """`graph` has the Step's own inputs and results."""
    graph = _from_one_token(_at_any_position(graph, context))
    decisions = [x for x in graph.guards if x.is_traced]
    decisions += filter(None, map(_decision, graph.nodes))
    nodes = tuple(node for node in graph.nodes if not _decision(node))
    graph = replace(graph, nodes=nodes, guards=tuple(x for x in graph.guards if not x.is_traced))

    (count,), (position,) = symbols(graph.inputs[0].shape[0]), symbols(nodes[0].op.binds[0])
    points = points_of((count, position), [x.holds for x in decisions], least=0)
    points = select(points, holds_at(at_most(position + count, context), points))
    trials: dict[tuple[int, int], Guard] = {}
    for decision in decisions:
        broken = select(points, ~holds_at(decision.holds, points))
        # The fewest tokens cost least, but one alone would hide a wrong mask.
        for fewest in np.unique(broken[count])[:2]:
            starts = broken[position][broken[count] == fewest]
            trials |= {(int(fewest), int(x)): decision for x in (starts.min(), starts.max())}

    if not trials:
        return graph
    runnable, seeded = form_loops(graph), seeded_cache(step, context)
    cache = [x.to(torch_dtype(y.dtype)) for x, y in zip(seeded, graph.inputs[2:], strict=True)]
    for (length, start), decision in trials.items():
        tokens = prompt[torch.arange(length) % len(prompt)]
        try:
            found = interpret(runnable, [tokens, torch.tensor(start), *cache], keep=())
            is_right = same(found[runnable.outputs[0]], step(tokens, start, cache)[0])
        except (RuntimeError, IndexError):
            is_right = False
        if not is_right:
            ends = (points[position] + points[count])[~holds_at(decision.holds, points)]
            raise OtherPath(int(ends.min()) - 1, decision.text.removeprefix(TRACED_FOR))
    return graph


def _at_any_position(graph: Graph, context: int) -> Graph:
    """A question about the position alone narrows its range, and leaves no guard."""
    (traced,), message = symbols(graph.nodes[0].op.binds[0]), "the model needs 0 <= {} <= {}"
    if (traced.lower, traced.upper) == (0, context - 1):
        return graph
    position = Symbol(traced.name, 0, context - 1)
    graph = specialise_sizes(graph, {traced: position})
    bind, *rest = graph.nodes
    bind = replace(bind, op=Bind(position, message.format(position, context - 1)))
    holds = both(at_most(traced.lower, position), at_most(position, traced.upper))
    guard = Guard(holds, f"{traced.lower} <= {position} <= {traced.upper}", is_traced=True)
    return replace(graph, nodes=(bind, *rest), guards=(*graph.guards, guard))


def _from_one_token(graph: Graph) -> Graph:
    """The same holds for the count of tokens."""
    (traced,) = symbols(graph.inputs[0].shape[0])
    if traced.lower == 1:
        return graph
    count = Symbol(traced.name, 1, traced.upper)
    graph = specialise_sizes(graph, {traced: count})
    guard = Guard(at_most(traced.lower, count), f"{traced.lower} <= {count}", is_traced=True)
    return replace(graph, guards=(*graph.guards, guard))


def _decision(node: Node) -> Guard | None:
    """A guard that names the position is checked only once that is known."""
    op = node.op
    is_traced = isinstance(op, Check) and op.message.startswith(TRACED_FOR)
    return Guard(op.holds, op.message) if isinstance(op, Check) and is_traced else None
