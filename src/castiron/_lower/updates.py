"""Lets a write to part of a state or an input happen where that tensor lives.

The Graph says that such a write makes a new tensor, which then replaces the old. Done so, one new
row of a KV cache would copy the whole cache twice.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from castiron._ir import ops
from castiron._ir.graph import Graph, Node, Op, Value, Write
from castiron._lower.fusion import find_roots
from castiron._lower.memory import View, temporary


class InPlace(Op):
    """`update`, done in the memory of its first input."""

    update: Op

    @property
    def name(self) -> str:
        return self.update.name


class Snapshot(Op):
    """A copy, of what is still needed after an update has overwritten it."""


def update_in_place(graph: Graph) -> Graph:
    chosen = {node for write in graph.writes for node in _updates(graph, write)}
    if not chosen:
        return graph
    nodes = (replace(n, op=InPlace(n.op)) if n in chosen else n for n in graph.nodes)
    graph = replace(graph, nodes=tuple(nodes))
    # A copy changes what is fused, and so when other values are read.
    while stale := _first_stale_use(graph):
        graph = _insert_snapshot(graph, stale)
    return graph


def region(op: ops.SliceScatter, new: Value) -> ops.Slice:
    return ops.Slice(op.axis, op.start, new.shape[op.axis], op.step)


def _updates(graph: Graph, write: Write) -> list[Node]:
    """The updates that lead from the target to its new value, if all can be done in its memory."""
    places = _places(graph, write.target, lambda op: op.updates_input)
    if write.value not in places or not places[write.value].coincides(places[write.target]):
        return []

    def between(value: Value, base: Value, part: ops.Slice | None) -> list[Node] | None:
        """Those that make `value` from `base`, or from that `part` of it."""
        found = []
        while value is not base or part:
            if (node := graph.producers.get(value)) is None:
                return None
            value = node.inputs[0]
            if value is base and node.op == part:
                break
            if not node.op.is_view:
                found += [node, *inside(node)]
        return found

    def inside(node: Node) -> list[Node]:
        """`x[0, 1:3] = y` overwrites part of `x[0]`, and then puts the whole of that back."""
        if not isinstance(node.op, ops.SliceScatter) or not _puts_back(node, places):
            return []
        old, new = node.inputs
        return between(new, old, region(node.op, new)) or []

    return between(write.value, write.target, None) or []


def _places(graph: Graph, target: Value, updates: Callable[[Op], bool]) -> dict[Value, View]:
    """Where each value would be, if such `updates` stayed in the target's memory."""
    places = {target: temporary(target.dtype, target.shape)}
    for node in graph.nodes:
        if node.inputs and (place := places.get(node.inputs[0])):
            if updates(node.op):
                places[node.output] = place
            elif node.op.is_view and (seen := place.through(node.op)):
                places[node.output] = seen
    return places


@dataclass(frozen=True)
class _StaleUse:
    value: Value
    user: Node | None
    copied_at: int


def _first_stale_use(graph: Graph) -> _StaleUse | None:
    roots = find_roots(graph)
    return next((x for w in graph.writes for x in _stale_uses(graph, w.target, roots)), None)


def _stale_uses(graph: Graph, target: Value, roots: dict[Value, Value]) -> Iterator[_StaleUse]:
    """Reads that would come after an update has overwritten what they want. Earliest first."""
    places = _places(graph, target, lambda op: isinstance(op, InPlace))
    position = {node.outputs[0]: number for number, node in enumerate(graph.nodes)}
    made = [graph.producers[value] for value in places if value is not target]
    updates = [node for node in made if isinstance(node.op, InPlace)]
    seen = {target: 0}  # how many of the updates each value includes
    for node in made:
        is_update = isinstance(node.op, InPlace)
        seen[node.output] = updates.index(node) + 1 if is_update else seen[node.inputs[0]]

    def is_carried_on(value: Value, user: Node) -> bool:
        """Whether `user` updates `value`, or only puts it back where it already is."""
        if user not in updates or value not in user.inputs[1:]:
            return user in updates
        is_latest = seen[value] == updates.index(user)
        return is_latest and _puts_back(user, places)

    def read_at(user: Node | None) -> int:
        if user is None or isinstance(user.op, ops.AsStrided):  # a view that `places` cannot follow
            return len(graph.nodes)
        result = user.outputs[0]
        return position[result if result in places else roots.get(result, result)]

    for value, count in seen.items():
        if count < len(updates):
            deadline = position[updates[count].output]
            for user in graph.users[value]:
                if read_at(user) >= deadline and not (user and is_carried_on(value, user)):
                    first = min(deadline, position[user.outputs[0]]) if user else deadline
                    yield _StaleUse(value, user, first)


def _puts_back(node: Node, places: dict[Value, View]) -> bool:
    op, (old, new, *_) = getattr(node.op, "update", node.op), node.inputs
    if not isinstance(op, ops.SliceScatter) or new not in places:
        return False
    part = places[old].through(region(op, new))
    return part is not None and part.coincides(places[new])


def _insert_snapshot(graph: Graph, use: _StaleUse) -> Graph:
    copy, nodes = Value(use.value.type), list(graph.nodes)

    def swapped(values: tuple[Value, ...]) -> tuple[Value, ...]:
        return tuple(copy if value is use.value else value for value in values)

    if user := use.user:
        kept = int(isinstance(user.op, InPlace))
        inputs = user.inputs[:kept] + swapped(user.inputs[kept:])
        nodes[nodes.index(user)] = replace(user, inputs=inputs)
    else:
        writes = tuple(Write(w.target, *swapped((w.value,))) for w in graph.writes)
        graph = replace(graph, outputs=swapped(graph.outputs), writes=writes)
    nodes.insert(
        use.copied_at, Node(Snapshot(), (use.value,), (copy,), nodes[use.copied_at].origin)
    )
    return replace(graph, nodes=tuple(nodes))
