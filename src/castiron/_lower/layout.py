"""Chooses the order of each value's axes in memory, and destinations that spare a copy.

A destination is a wish: the place, inside an output or a concat, where a value is wanted. A
producer that cannot write there writes elsewhere, and the concat or output then copies.
"""

from collections.abc import Sequence

from castiron._ir import ops, sampling
from castiron._ir.experts import IndexedLinear
from castiron._ir.fft import FFT
from castiron._ir.graph import Graph, Node, Value
from castiron._ir.sizes import Size, product, upper
from castiron._lower.memory import Order, View, inverse, row_major, temporary, with_innermost


def channels_last(rank: int) -> Order:
    return with_innermost(row_major(rank), 1)


def choose_orders(graph: Graph, few_channels: int) -> dict[Value, Order]:
    """Kernels want channels innermost. Everything else follows its inputs."""
    orders = {value: row_major(value.rank) for value in graph.users}
    for node in graph.nodes:
        for value in node.outputs:
            orders[value] = _order(node, value, orders)
            if not node.op.is_view:
                for user in filter(None, graph.users[value]):
                    if (axis := _axis_wanted_innermost(user, value, few_channels)) is not None:
                        orders[value] = with_innermost(orders[value], axis)
    return orders


def choose_destinations(
    graph: Graph, orders: dict[Value, Order], ports: Sequence[View]
) -> dict[Value, View]:
    destinations: dict[Value, View] = {}

    def wish(value: Value, to: View | None) -> None:
        if to is None or value in destinations or value not in graph.producers:
            return
        suits_other_readers = _innermost(value, to.order) == _innermost(value, orders[value])
        if len(graph.users[value]) == 1 or suits_other_readers:
            destinations[value] = to

    for value, port in zip(graph.outputs, ports, strict=True):
        wish(value, port)
    for node in reversed(graph.nodes):
        op, value = node.op, node.outputs[0]
        copies = isinstance(op, ops.Concat) or (
            isinstance(op, ops.Reshape) and not _laid_out(node.inputs[0], orders).reshape(op.shape)
        )
        if copies and value not in destinations:
            destinations[value] = _laid_out(value, orders)
        if value not in destinations:
            continue
        if isinstance(op, ops.Concat):
            start: Size = 0
            for piece in node.inputs:
                wish(piece, destinations[value].slice(op.axis, start, piece.shape[op.axis]))
                start += piece.shape[op.axis]
        elif isinstance(op, ops.Permute):
            wish(node.inputs[0], destinations[value].permute(inverse(op.order)))
        elif isinstance(op, ops.Reshape):
            wish(node.inputs[0], destinations[value].reshape(node.inputs[0].shape))
    return destinations


def _laid_out(value: Value, orders: dict[Value, Order]) -> View:
    return temporary(value.dtype, value.shape, orders[value])


def _moving(value: Value, order: Order) -> list[int]:
    return [axis for axis in order if value.shape[axis] != 1]


def _innermost(value: Value, order: Order) -> list[int]:
    return _moving(value, order)[-1:]


def _axis_wanted_innermost(user: Node, value: Value, few_channels: int) -> int | None:
    if isinstance(user.op, ops.Conv) and value is user.inputs[0]:
        return 1 if user.op.is_quantised or upper(value.shape[1]) > few_channels else None
    if isinstance(user.op, ops.Linear | IndexedLinear) and value is user.inputs[0]:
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
    if isinstance(op, sampling.RoiOp):
        return channels_last(value.rank)
    if isinstance(op, sampling.BilinearSample):
        return (0, *range(3, value.rank), 1, 2)
    if op.is_matmul or isinstance(op, IndexedLinear):
        return row_major(value.rank)
    if isinstance(op, FFT):  # the two parts lie apart, so that vectors can run along each
        return (value.rank - 1,) * op.gives_pairs + orders[node.inputs[0]]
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
