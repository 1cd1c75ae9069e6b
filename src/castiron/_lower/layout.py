"""Chooses the order of each value's axes in memory, and homes that spare a copy.

A home is a wish: the place, inside an output or a concat, where a value is wanted. A producer that
cannot write there writes elsewhere, and the concat or output then copies.
"""

from collections.abc import Sequence

from castiron._ir import ops
from castiron._ir.graph import Graph, Node, Value
from castiron._ir.quantised import LowPrecisionConv
from castiron._ir.sizes import Size, product, upper
from castiron._lower.memory import Order, View, inverse, row_major, temporary, with_innermost

# A convolution reads this many channels well from any layout.
FEW_CHANNELS = 4


def channels_last(rank: int) -> Order:
    return with_innermost(row_major(rank), 1)


def choose_orders(graph: Graph) -> dict[Value, Order]:
    """Kernels want channels innermost. Everything else follows its inputs."""
    orders = {value: row_major(value.rank) for value in graph.users}
    for node in graph.nodes:
        for value in node.outputs:
            orders[value] = _order(node, value, orders)
            if not node.op.is_view:
                for user in graph.users[value]:
                    if user and (axis := _axis_wanted_innermost(user, value)) is not None:
                        orders[value] = with_innermost(orders[value], axis)
    return orders


def choose_homes(
    graph: Graph, orders: dict[Value, Order], ports: Sequence[View]
) -> dict[Value, View]:
    homes: dict[Value, View] = {}

    def wish(value: Value, home: View | None) -> None:
        if home is None or value in homes or value not in graph.producers:
            return
        suits_other_readers = _innermost(value, home.order) == _innermost(value, orders[value])
        if len(graph.users[value]) == 1 or suits_other_readers:
            homes[value] = home

    for value, port in zip(graph.outputs, ports, strict=True):
        wish(value, port)
    for node in reversed(graph.nodes):
        op, value = node.op, node.outputs[0]
        copies = isinstance(op, ops.Concat) or (
            isinstance(op, ops.Reshape) and not _laid_out(node.inputs[0], orders).reshape(op.shape)
        )
        if copies and value not in homes:
            homes[value] = _laid_out(value, orders)
        if value not in homes:
            continue
        if isinstance(op, ops.Concat):
            start: Size = 0
            for piece in node.inputs:
                wish(piece, homes[value].slice(op.axis, start, piece.shape[op.axis]))
                start += piece.shape[op.axis]
        elif isinstance(op, ops.Permute):
            wish(node.inputs[0], homes[value].permute(inverse(op.order)))
        elif isinstance(op, ops.Reshape):
            wish(node.inputs[0], homes[value].reshape(node.inputs[0].shape))
    return homes


def own_home(graph: Graph, value: Value, order: Order) -> View:
    if not (axes := [axis for axis in order if _padding(graph, value, order, axis)]):
        return temporary(value.dtype, value.shape, order)
    axis, length = axes[0], value.shape[axes[0]]
    padded = ops.with_axis(value.shape, axis, length + _padding(graph, value, order, axis))
    return temporary(value.dtype, padded, order).slice(axis, 0, length)


def _padding(graph: Graph, value: Value, order: Order, axis: int) -> Size:
    """A narrow convolution reads its pixels by whole words. And rows that are a multiple of 1 KB
    apart fight over a few cache sets."""
    users = [user.op for user in graph.users[value] if user]
    length, size, moving = value.shape[axis], value.dtype.itemsize, _moving(value, order)
    is_convolved = axis == order[-1] == 1 and any(isinstance(op, LowPrecisionConv) for op in users)
    if is_convolved and isinstance(length, int) and length * size % 4:
        return -length % (4 // size)
    may_flatten = any(isinstance(op, ops.Reshape) for op in users)
    collides = len(moving) > 1 and axis == moving[-1] and length * size % 1024 == 0
    return 64 // size if collides and not may_flatten else 0


def _laid_out(value: Value, orders: dict[Value, Order]) -> View:
    return temporary(value.dtype, value.shape, orders[value])


def _moving(value: Value, order: Order) -> list[int]:
    return [axis for axis in order if value.shape[axis] != 1]


def _innermost(value: Value, order: Order) -> list[int]:
    return _moving(value, order)[-1:]


def _axis_wanted_innermost(user: Node, value: Value) -> int | None:
    if isinstance(user.op, ops.Conv) and value is user.inputs[0]:
        return 1 if user.op.is_quantised or upper(value.shape[1]) > FEW_CHANNELS else None
    if isinstance(user.op, ops.Linear) and value is user.inputs[0]:
        return value.rank - 1
    if isinstance(user.op, ops.Conv) and value is user.inputs[1]:
        return 0  # vectors run along the outputs
    if isinstance(user.op, ops.SliceScatter) and user.op.step > 1 and value is user.inputs[0]:
        # No vector can run along the axis that it steps through.
        others = (axis for axis in reversed(range(value.rank)) if axis != user.op.axis)
        return max(others, key=lambda axis: upper(value.shape[axis]), default=None)
    return None


def _order(node: Node, value: Value, orders: dict[Value, Order]) -> Order:
    op = node.op
    if isinstance(op, ops.Conv):
        if op.is_pointwise:
            return with_innermost(orders[node.inputs[0]], 1)
        return channels_last(value.rank)
    if op.is_matmul:
        return row_major(value.rank)
    if isinstance(op, ops.Permute):
        return tuple(op.order.index(axis) for axis in orders[node.inputs[0]])
    if isinstance(op, ops.Reshape):
        reshaped = _laid_out(node.inputs[0], orders).reshape(op.shape)
        return reshaped.order if reshaped else row_major(value.rank)

    def weight(operand: Value) -> tuple[int, bool]:
        # Among equals, an order that differs from row-major was chosen for a reason.
        moving = _moving(operand, orders[operand])
        return upper(product(operand.shape)), moving != sorted(moving)

    peers = [x for x in node.inputs if x.rank == value.rank and x.data is None]
    return orders[max(peers, key=weight)] if peers else row_major(value.rank)
