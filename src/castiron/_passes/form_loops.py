"""Turns the marked nodes of one turn into counted loops, with as little in them as can be.

Only a recurrence has to go turn by turn. The linear layers around it, and other work on tensors no
larger than theirs, are done for all turns at once. This is loop fission by strongly connected
components, and then vectorisation.
"""

from collections.abc import Sequence
from dataclasses import replace

import networkx

from castiron._ir import ops
from castiron._ir.builder import Builder
from castiron._ir.dynamic import For
from castiron._ir.graph import Graph, Node, Value
from castiron._ir.rewrite import Rewriter, drop_dead_code, map_values, rewrite
from castiron._ir.sizes import Size, product, upper
from castiron._ir.turns import Carried, Final, Stacked, Turn


def form_loops(graph: Graph) -> Graph:
    count = next((x.op.count for x in graph.nodes if isinstance(x.op, Stacked)), 1)
    if count == 1:
        return rewrite(graph, _one_turn)
    graph, varying = drop_dead_code(graph), set[Value]()
    for node in graph.nodes:
        is_inside = not isinstance(node.op, Stacked | Final) and not varying.isdisjoint(node.inputs)
        if is_inside or isinstance(node.op, Turn | Carried):
            varying.update(node.outputs)
    loops = _Loops(graph, varying, count)
    for nodes in _components(graph, varying):
        loops.add_component(nodes)
    ends = map_values(replace(graph, nodes=()), loops.whole)
    return drop_dead_code(replace(ends, nodes=tuple(loops.nodes)))


def _one_turn(b: Rewriter, node: Node) -> Value | None:
    is_mark = isinstance(node.op, Turn | Carried | Stacked | Final)
    return b.reshape(node.inputs[0], node.output.shape) if is_mark else None


def _components(graph: Graph, varying: set[Value]) -> list[list[Node]]:
    """The nodes that must share a loop, in an order that is as near the graph's as can be."""

    def size(value: Value) -> int:
        return upper(product(value.shape))

    places = {node: place for place, node in enumerate(graph.nodes)}
    stacked = (x.output for x in graph.nodes if isinstance(x.op, Turn | ops.Linear))
    largest = max(size(value) for value in stacked if value in varying)
    needs: networkx.DiGraph[int] = networkx.DiGraph()
    needs.add_nodes_from(places.values())
    for node, place in places.items():
        for value in node.inputs:
            if source := graph.producers.get(value):
                needs.add_edge(places[source], place)
                is_large = value in varying and size(value) > largest
                if not isinstance(node.op, Stacked) and (
                    is_large or isinstance(source.op, Carried)
                ):
                    needs.add_edge(place, places[source])
    parts = networkx.condensation(needs)
    members = {part: sorted(found) for part, found in parts.nodes(data="members")}
    order = networkx.lexicographical_topological_sort(parts, lambda part: members[part][0])
    return [[graph.nodes[place] for place in members[part]] for part in order]


class _Loops(Builder):
    def __init__(self, graph: Graph, varying: set[Value], count: Size) -> None:
        super().__init__()
        self._users, self._varying, self._count = graph.users, varying, count
        self._wholes: dict[Value, Value] = {}

    def whole(self, value: Value) -> Value:
        """It in the new graph. One that varies has a first axis for the turns."""
        return self._wholes.get(value, value)

    def add_component(self, nodes: Sequence[Node]) -> None:
        node, self.origin = nodes[0], nodes[-1].origin
        if len(nodes) > 1:
            self._add_loop(nodes)
        elif isinstance(node.op, Turn | Stacked):
            self._wholes[node.output] = self.whole(node.inputs[0])
        elif self._varying.isdisjoint(node.outputs):
            self.append(replace(node, inputs=tuple(map(self.whole, node.inputs))))
        elif at_once := self._vectorised(node):
            self._wholes[node.output] = at_once
        else:
            self._add_loop(nodes)

    def _add_loop(self, nodes: Sequence[Node]) -> None:
        finals = [x for x in nodes if isinstance(x.op, Final)]
        passed_on = {x.inputs[1]: x.inputs[0] for x in finals}
        initial = {x.output: x.inputs[0] for x in nodes if isinstance(x.op, Carried)}
        work = [x for x in nodes if not isinstance(x.op, Carried | Final)]
        made = [*initial, *(value for node in work for value in node.outputs)]
        used = dict.fromkeys([*(x for node in work for x in node.inputs), *passed_on.values()])
        given = [x for x in used if x not in made and x.data is None]
        rows, fixed = ([x for x in given if (x in self._varying) == side] for side in (True, False))
        kept = [x for x in made if not set(nodes).issuperset(self._users[x])]
        carried = [x.inputs[1] for x in finals]
        sequences = list(map(self.whole, rows))
        if not rows:  # a loop counts the entries of one
            sequences = [self.add(ops.Arange(0, self._count, 1))]
            rows = [Value(replace(sequences[0].type, shape=()))]
        fixed += (x for x in initial if x not in passed_on)
        body = Graph((*carried, *rows, *fixed), tuple(work), (*passed_on.values(), *kept))
        own = {x: Value(x.type) for x in fixed}
        loop = For(map_values(body, lambda x: own.get(x, x)), len(carried), len(rows))
        first, others = ([self.whole(initial.get(x, x)) for x in xs] for xs in (carried, fixed))
        results = self.add_many(loop, *first, *sequences, *others)
        self._wholes.update(zip([*(x.output for x in finals), *kept], results, strict=True))

    def _stack(self, x: Value, like: Value) -> Value:
        """`x` in each turn, so that it broadcasts with a stack of `like`."""
        if x not in self._varying:
            return self.whole(x)
        return self.reshape(self.whole(x), (self._count, *[1] * (like.rank - x.rank), *x.shape))

    def _vectorised(self, node: Node) -> Value | None:
        op, varies = node.op, [x in self._varying for x in node.inputs]
        match op:
            case ops.Reshape() | ops.Expand():
                op = replace(op, shape=(self._count, *op.shape))
            case ops.Permute():
                op = ops.Permute((0, *(axis + 1 for axis in op.order)))
            case ops.Reduce():
                op = replace(op, axes=tuple(axis + 1 for axis in op.axes))
            case ops.AlongAxis() if all(varies):
                op = replace(op, axis=op.axis + 1)
            case ops.Linear() | ops.LayerNorm() if not any(varies[1:]):
                pass
            case _ if op.is_elementwise:
                return self.add(op, *(self._stack(x, node.output) for x in node.inputs))
            case _:
                return None
        return self.add(op, *map(self.whole, node.inputs))
