"""Takes the images of a batch one after another through layers whose tensors are large.

One image's tensors may stay in the last cache, where a whole batch's would not. Layers after the
last large tensor keep the batch, and so read their weights once for all of it.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from castiron._ir import ops
from castiron._ir.attention import Attention
from castiron._ir.builder import Builder
from castiron._ir.graph import Graph, Node, Op, Value
from castiron._ir.quantised import Dequantize, Quantize
from castiron._ir.rotation import Rotate
from castiron._ir.sizes import upper

_LARGE_BYTES = 4 << 20  # of a whole batch's tensor
_MOST_PARTS = 16  # each adds its own steps

_BROADCASTING = ops.Pointwise | ops.Cast | Quantize | Dequantize
_BY_IMAGE = ops.Conv | ops.Pool | ops.Resample | ops.BatchNorm | ops.GroupNorm


def split_batches(graph: Graph) -> Graph:
    batch = graph.inputs[0].shape[0] if graph.inputs and graph.inputs[0].rank else 1
    sizes = (size for value in graph.users for size in value.shape)
    if upper(batch) < 2 or graph.state or not all(isinstance(size, int) for size in sizes):
        return graph
    b, batch = Builder(), upper(batch)
    for run in _runs(graph.nodes, batch):
        large = run[: _end_of_large(run)]
        if (parts := _parts(large, batch)) > 1:
            _repeat(b, graph, large, batch, parts)
        for node in run[len(large) :] if parts > 1 else run:
            b.append(node)
    return replace(graph, nodes=tuple(b.nodes))


def _end_of_large(run: Sequence[Node]) -> int:
    """The place after the last node that touches a large tensor, and after its epilogue."""
    places = (i for i, node in enumerate(run, 1) if max(_sizes([node])) >= _LARGE_BYTES)
    end = max(places, default=0)
    while 0 < end < len(run) and isinstance(run[end].op, _BROADCASTING):
        end += 1
    return end


def _runs(nodes: Sequence[Node], batch: int) -> Iterator[list[Node]]:
    """Nodes that can be repeated for each part of the batch. Any other is a run by itself."""
    run: dict[Value, Node] = {}
    for node in nodes:
        batched = _batched(node, batch)
        whole = (x for place, x in enumerate(node.inputs) if place not in batched)
        if batched and _keeps_apart(node, batch) and run.keys().isdisjoint(whole):
            run[node.output] = node
        else:
            yield from (list(run.values()), [node])
            run = {}
    yield list(run.values())


def _parts(nodes: Sequence[Node], batch: int) -> int:
    """Each part fetches the weights again, which must cost less than it spares."""
    layers = [node for node in nodes if isinstance(node.op, ops.Conv | ops.Linear)]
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


def _keeps_apart(node: Node, batch: int) -> bool:
    """Whether each entry along the result's first axis comes from that entry of the operands."""
    op, x = node.op, node.outputs[0]
    if len(node.outputs) > 1 or x.rank < 2 or x.shape[0] != batch:
        return False
    if isinstance(op, _BROADCASTING):
        return True
    if node.inputs[0].shape[:1] != (batch,):
        return False
    match op:
        case ops.Permute():
            return op.order[0] == 0
        case ops.Slice() | ops.Concat() | ops.Softmax() | ops.SliceScatter():
            return op.axis != 0
        case ops.Reduce():
            return 0 not in op.axes
        case ops.Pad():
            return op.before[0] == op.after[0] == 0
        case ops.LayerNorm():
            return node.inputs[1].rank < x.rank
        case ops.Matmul() | Attention():
            return x.rank > 2
    return isinstance(op, _BY_IMAGE | ops.Linear | Rotate | ops.Reshape)


def _batched(node: Node, batch: int) -> list[int]:
    """The places of the operands that have an entry for each image."""
    if isinstance(node.op, _BY_IMAGE | ops.Linear | ops.LayerNorm | ops.Reshape):
        return [0]
    rank = node.outputs[0].rank
    return [i for i, x in enumerate(node.inputs) if x.rank == rank and x.shape[:1] == (batch,)]


def _repeat(b: Builder, graph: Graph, nodes: Sequence[Node], batch: int, parts: int) -> None:
    """Add the nodes once for each part, and join the results that others read."""
    members: set[Node | None] = set(nodes)
    size = batch // parts
    leaving: dict[Node, list[Value]] = {
        node: [] for node in nodes if not members.issuperset(graph.users[node.output])
    }
    for first in range(0, batch, size):
        part: dict[Value, Value] = {}
        for node in nodes:
            b.origin, inputs = node.origin, list(node.inputs)
            for place in _batched(node, batch):
                whole = inputs[place]
                inputs[place] = part.get(whole) or b.slice(whole, 0, first, size)
            part[node.output] = b.add(_resized(node.op, size), *inputs)
        for node, pieces in leaving.items():
            pieces.append(part[node.output])
    for node, pieces in leaving.items():
        b.append(Node(ops.Concat(0), tuple(pieces), node.outputs, node.origin))


def _resized(op: Op, size: int) -> Op:
    if isinstance(op, ops.Reshape):
        return replace(op, shape=(size, *op.shape[1:]))
    return op
