"""Cuts a surveyed graph into regions, which are pure functions, and the nodes between them.

Nodes keep their order, and so do random draws and writes. A region gives only tensors of its own
making. Views of them, or of its inputs, are taken again after it, so that whatever shares memory in
eager PyTorch still does.
"""

import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

from torch import UntypedStorage, fx

from castiron._torch_compile.survey import facts_of


def partition(
    module: fx.GraphModule,
    runner_of: Callable[[fx.GraphModule], Callable[..., Any]],
    excluded: Collection[fx.Node] = (),
) -> fx.GraphModule:
    """The same function, in which each region is a call of `runner_of(region)`."""
    graph, values = fx.Graph(), dict[fx.Node, fx.Node]()

    def value_of(node: fx.Node) -> fx.Node:
        if node not in values:
            values[node] = graph.node_copy(node, value_of)
        return values[node]

    for members, is_region in _runs(module.graph, excluded):
        if not (is_region and (outputs := _outputs(members))):
            for node in members:
                value_of(node)
            continue
        region, inputs = _extracted(module, members, outputs)
        results = graph.call_function(runner_of(region), tuple(map(value_of, inputs)))
        for place, node in enumerate(outputs):
            values[node] = graph.call_function(operator.getitem, (results, place))
        # Now, since the mode of autograd may change before their readers run.
        for node in (node for node in members if _leaves(node, members)):
            value_of(node)
    return fx.GraphModule(module, graph)


def results_of(region: fx.Graph) -> list[fx.Node]:
    return region.output_node().all_input_nodes


def _runs(
    graph: fx.Graph, excluded: Collection[fx.Node]
) -> Iterator[tuple[Collection[fx.Node], bool]]:
    """All of the nodes, in runs, and whether each run can be a region."""
    members: dict[fx.Node, None] = {}
    own: set[UntypedStorage] = set()
    for node in graph.nodes:
        facts = facts_of(node)
        outer = (facts_of(x) for x in node.all_input_nodes if x not in members)
        if (
            facts.is_compilable
            and node not in excluded
            and facts.writes <= own
            and all(x.is_tensor or x.is_number for x in outer)
        ):
            members[node] = None
            own |= facts.creates
        else:
            yield from ((members, True), ([node], False))
            members, own = {}, set()


def _leaves(node: fx.Node, members: Collection[fx.Node]) -> bool:
    return any(user not in members for user in node.users)


def _outputs(members: Collection[fx.Node]) -> list[fx.Node]:
    """The new tensors that later nodes read, or read a view or a size of."""
    wanted, outputs = {node for node in members if _leaves(node, members)}, []
    for node in reversed(list(members)):
        if node in wanted and facts_of(node).creates and facts_of(node).is_tensor:
            outputs.append(node)
        elif node in wanted:
            wanted.update(node.all_input_nodes)
    return outputs[::-1]


def _extracted(
    module: fx.GraphModule, members: Collection[fx.Node], outputs: Sequence[fx.Node]
) -> tuple[fx.GraphModule, list[fx.Node]]:
    """The region by itself, and the nodes that give its inputs."""
    read = dict.fromkeys(x for node in members for x in node.all_input_nodes if x not in members)
    tensors = [node for node in read if facts_of(node).is_tensor]
    axes = {
        size.expression: (node, axis)
        for node in tensors
        for axis, size in enumerate(facts_of(node).sizes)
        if size
    }

    def axis_of(number: fx.Node) -> tuple[fx.Node, int] | None:
        return next((axes.get(size.expression) for size in facts_of(number).sizes if size), None)

    def follows_from_shapes(node: fx.Node) -> bool:
        operands, facts = node.all_input_nodes, facts_of(node)
        if not facts.is_number or axis_of(node):
            return facts.is_number
        return facts.is_compilable and all(map(follows_from_shapes, operands))

    inputs = [node for node in read if not follows_from_shapes(node)]
    graph, values = fx.Graph(), dict[fx.Node, fx.Node]()
    for place, node in enumerate(inputs):
        values[node] = graph.placeholder(f"input_{place}")
        values[node].meta["facts"] = replace(facts_of(node), is_compilable=False)

    def value_of(node: fx.Node) -> fx.Node:
        if node not in values and node not in members and (found := axis_of(node)):
            values[node] = graph.call_method("size", (values[found[0]], found[1]))
            values[node].meta["facts"] = replace(facts_of(node), is_compilable=True)
        elif node not in values:
            values[node] = graph.node_copy(node, value_of)
        return values[node]

    for node in members:
        value_of(node)
    end = graph.output(tuple(map(value_of, outputs)))
    end.meta["facts"] = facts_of(module.graph.output_node())
    return fx.GraphModule(module, graph), inputs
