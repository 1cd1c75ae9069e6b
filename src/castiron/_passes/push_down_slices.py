"""Computes only the rows that are read, where layers treat each row alone.

A classifier that reads one token then runs its last block's queries and MLP for that token only.
"""

from dataclasses import dataclass, replace

from castiron._ir import ops
from castiron._ir.attention import Attention
from castiron._ir.graph import Graph, Node, Value
from castiron._ir.rewrite import Rewriter, rewrite
from castiron._ir.sizes import Size, product, upper


@dataclass(frozen=True)
class _Rows:
    axis: int
    start: Size
    length: Size


def push_down_slices(graph: Graph) -> Graph:
    wanted: dict[Value, _Rows] = {}
    # A slice must stay behind the nodes that bind and check its sizes.
    reachable: set[Node | None] = set()
    for node in reversed(graph.nodes):
        if node.op.has_effect:
            reachable.clear()
            continue
        reachable.add(node)
        value = node.outputs[0]
        users = (user if user in reachable else None for user in graph.users[value])
        asked = {user and _asked(user, value, wanted) for user in users}
        if len(asked) == 1 and (rows := asked.pop()) and _input_axes(node, rows.axis):
            wanted[value] = rows
    sliced: dict[Value, Value] = {}

    def push(b: Rewriter, node: Node) -> Value | None:
        if isinstance(node.op, ops.Slice):
            return sliced.get(node.inputs[0])
        if rows := wanted.get(node.outputs[0]):
            inputs = [
                x if axis is None else sliced.get(x) or b.slice(x, axis, rows.start, rows.length)
                for x, axis in zip(node.inputs, _input_axes(node, rows.axis), strict=True)
            ]
            shape = ops.with_axis(node.output.shape, rows.axis, rows.length)
            op = ops.Reshape(shape) if isinstance(node.op, ops.Reshape) else node.op
            sliced[node.output] = b.add(op, *inputs)
        return None

    return rewrite(graph, push)


def _asked(user: Node, value: Value, wanted: dict[Value, _Rows]) -> _Rows | None:
    """The rows of `value` that `user` needs, if not all."""
    if isinstance(op := user.op, ops.Slice):
        is_small = op.step == 1 and 0 < 2 * upper(op.length) <= upper(value.shape[op.axis])
        return _Rows(op.axis, op.start, op.length) if is_small else None
    if rows := wanted.get(user.outputs[0]):
        given = zip(user.inputs, _input_axes(user, rows.axis), strict=True)
        match list({axis for x, axis in given if x is value}):
            case [int(axis)]:
                return replace(rows, axis=axis)
    return None


def _input_axes(node: Node, axis: int) -> list[int | None]:
    """For each input, the axis that becomes the result's `axis`; empty if rows are mixed."""
    op, result = node.op, node.outputs[0]

    def aligned(x: Value) -> int | None:
        own = axis - result.rank + x.rank
        return own if own >= 0 and x.shape[own] != 1 else None

    if op.is_elementwise and not op.is_qdq:
        return list(map(aligned, node.inputs))
    if op.is_rowwise and op.keeps_axis(axis, *node.types):
        return [axis, *[None] * (len(node.inputs) - 1)]
    if isinstance(op, Attention) and not op.causal and axis == result.rank - 2:
        return [axis, None, None, *map(aligned, node.inputs[3:])]
    if isinstance(op, ops.Permute):
        return [op.order[axis]]
    if isinstance(op, ops.Reshape):
        shape, place = node.inputs[0].shape, (product(result.shape[:axis]), result.shape[axis])
        for own, size in enumerate(shape):
            if (product(shape[:own]), size) == place:
                return [own]
    return []
