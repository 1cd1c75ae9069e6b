"""Scans and scatters, whose iterations along some axes must run one after another."""

from collections.abc import Callable, Collection

from castiron._ir import ops
from castiron._ir.graph import Node
from castiron._ir.sizes import Shape, maximum, product, upper
from castiron._lower import loops
from castiron._lower.loops import Store, apply
from castiron._lower.lowering.indexing import Places
from castiron._lower.lowering.registry import lowers
from castiron._lower.memory import Order
from castiron._lower.plan import Loop, Nest
from castiron._lower.scheduler import Scheduler
from castiron._lower.vectors import can_vectorise

_TASK_ELEMENTS = 8192


@lowers(ops.Scan)
def scan(s: Scheduler, op: ops.Scan, node: Node) -> None:
    read = s.read(node.inputs[0])
    home = s.views[node.output] = s.home(node.output)

    def store(index: Shape) -> Store:
        place, x = index[op.axis], read(index)
        before = loops.reload(home, ops.with_axis(index, op.axis, maximum(place - 1, 0)), [place])
        running = apply(op.function, before, x)
        return loops.store(home, index, loops.if_within(place - 1, place, running, x))

    _in_order(s, home.shape, home.order, [op.axis], store)


@lowers(ops.Scatter)
def scatter(s: Scheduler, op: ops.Scatter, node: Node) -> None:
    base, updates, *indices = node.inputs
    home = s.views[node.output] = s.home(node.output)
    s.copy(s.view(base, home.order), home)
    read, places = s.read(updates), Places(s, op, base, indices, updates)
    # Along any other axis, two updates cannot meet.
    serial = [axis for axis, size in enumerate(base.shape) if axis in op.axes or size == 1]

    def store(index: Shape) -> Store:
        place, checked = places.at(index)
        old = loops.reload(home, place, (index[axis] for axis in serial))
        value = apply(op.combine, old, read(index)) if op.combine else read(index)
        return loops.store(home, place, checked(value, old))

    _in_order(s, updates.shape, home.order, serial, store)


def _in_order(
    s: Scheduler,
    shape: Shape,
    order: Order,
    serial: Collection[int],
    store_at: Callable[[Shape], Store],
) -> None:
    """Add a nest in which every task walks the `serial` axes whole, in row-major order."""
    if any(upper(size) <= 0 for size in shape):
        return
    moving = [axis for axis in order if shape[axis] != 1]
    indices = {axis: loops.loop_index(shape[axis]) for axis in moving}
    store = store_at(tuple(indices.get(axis, 0) for axis in range(len(shape))))
    inner = [axis for axis in moving[-1:] if axis not in serial]
    outer = [axis for axis in moving if axis not in (*serial, *inner)]
    vectorised = any(can_vectorise([store], indices[axis]) for axis in inner)

    chunks = {axis: upper(shape[axis]) for axis in moving}
    room = _TASK_ELEMENTS // upper(product(shape[axis] for axis in serial))
    for axis in reversed(outer + inner):
        unit = 4 * s.target.lanes if axis in inner else 1
        chunks[axis] = -(-max(min(room, chunks[axis]), 1) // unit) * unit
        room //= chunks[axis]
    axes = [*outer, *sorted(set(serial) & set(moving)), *inner]
    nest = tuple(Loop(indices[axis], shape[axis], chunks[axis]) for axis in axes)
    s.add_step(Nest(nest, (store,), vectorised, transposing=False, ordered=True), "ordered loops")
