"""Takes the images of a batch one after another through layers whose tensors are large.

One image's tensors may stay in the last cache, where a whole batch's would not. Layers after the
last large tensor keep the batch, and so read their weights once for all of it.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from castiron._ir import ops
from castiron._ir.builder import Builder
from castiron._ir.graph import Graph, Node, Value
from castiron._ir.sizes import upper
from castiron._ir.symbols import is_static

_LARGE_BYTES = 4 << 20  # of a whole batch's tensor
_MOST_PARTS = 16  # each adds its own steps


def split_batches(graph: Graph) -> Graph:
    batch = upper(graph.inputs[0].shape[0]) if graph.inputs and graph.inputs[0].rank else 1
    if batch < 2 or graph.state or not all(is_static(value.type) for value in graph.users):
        return graph
    b, batched = Builder(), {node: _batched(node, batch) for node in graph.nodes}
    for run in _runs(batched):
        large = run[: _end_of_large(run)]
        if (parts := _parts(large, batch)) > 1:
            _repeat(b, graph, {node: batched[node] for node in large}, batch, parts)
        for node in run[len(large) :] if parts > 1 else run:
            b.append(node)
    return replace(graph, nodes=tuple(b.nodes))


def _end_of_large(run: Sequence[Node]) -> int:
    """The place after the last node that touches a large tensor, and after its epilogue."""
    places = (i for i, node in enumerate(run, 1) if max(_sizes([node])) >= _LARGE_BYTES)
    end = max(places, default=0)
    while 0 < end < len(run) and run[end].op.is_elementwise:
        end += 1
    return end


def _runs(batched: Mapping[Node, list[int]]) -> Iterator[list[Node]]:
    """Nodes that can be repeated for each part of the batch. Any other is a run by itself."""
    run: dict[Value, Node] = {}
    for node, places in batched.items():
        whole = (x for place, x in enumerate(node.inputs) if place not in places)
        if places and run.keys().isdisjoint(whole):
            run[node.output] = node
        else:
            yield from (list(run.values()), [node])
            run = {}
    yield list(run.values())


def _parts(nodes: Sequence[Node], batch: int) -> int:
    """Each part fetches the weights again, which must cost less than it spares."""
    layers = [node for node in nodes if node.op.has_weights]
    if len(layers) < 2:
        return 1
    weights, sizes = sum(_bytes(node.inputs[1]) for node in layers), _sizes(layers)
    spared = 2 * sum(size for size in sizes if size >= _LARGE_BYTES)
    counts = [n for n in range(1, _MOST_PARTS + 1) if batch % n == 0]
    counts = [n for n in counts if (n - 1) * weights <= spared]
    return next((n for n in counts if max(sizes) < n * _LARGE_BYTES), counts[-1])


def _sizes(nodes: Sequence[Node]) -> list[int]:
    """Of the tensors that they read first, and of their results."""
    return [_bytes(x) for node in nodes for x in (*node.inputs[:1], *node.outputs)]


def _bytes(value: Value) -> int:
    return math.prod(map(upper, value.shape)) * value.dtype.itemsize


def _batched(node: Node, batch: int) -> list[int]:
    """The places of the operands that have an entry for each image; none if it mixes images."""
    op, result = node.op, node.outputs[0]
    if result.rank < 2 or result.shape[0] != batch or not op.keeps_axis(0, *node.types):
        return []
    if not op.is_elementwise and node.inputs[0].shape[:1] != (batch,):
        return []
    if op.has_parameters or len(node.inputs) == 1:
        return [0]
    return [i for i, x in enumerate(node.inputs) if x.rank == result.rank and x.shape[0] == batch]


def _repeat(
    b: Builder, graph: Graph, nodes: Mapping[Node, list[int]], batch: int, parts: int
) -> None:
    """Add the nodes once for each part, and join the results that others read."""
    members: set[Node | None] = set(nodes)
    size = batch // parts
    leaving: dict[Node, list[Value]] = {
        node: [] for node in nodes if not members.issuperset(graph.users[node.output])
    }
    for first in range(0, batch, size):
        part: dict[Value, Value] = {}
        for node, places in nodes.items():
            b.origin, inputs = node.origin, list(node.inputs)
            for place in places:
                whole = inputs[place]
                inputs[place] = part.get(whole) or b.slice(whole, 0, first, size)
            shape = (size, *node.output.shape[1:])
            op = ops.Reshape(shape) if isinstance(node.op, ops.Reshape) else node.op
            part[node.output] = b.add(op, *inputs)
        for node, pieces in leaving.items():
            pieces.append(part[node.output])
    for node, pieces in leaving.items():
        b.append(Node(ops.Concat(0), tuple(pieces), node.outputs, node.origin))
