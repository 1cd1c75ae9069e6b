"""Scans and scatters, whose iterations along some axes must run one after another."""

from castiron._ir import ops
from castiron._ir.graph import Node
from castiron._ir.sizes import Shape, maximum
from castiron._lower import loops
from castiron._lower.loops import Store, apply
from castiron._lower.lowering.indexing import Places
from castiron._lower.lowering.registry import lowers
from castiron._lower.scheduler import Scheduler


@lowers(ops.Scan)
def scan(s: Scheduler, op: ops.Scan, node: Node) -> None:
    read = s.read(node.inputs[0])
    to = s.views[node.output] = s.destination(node.output)

    def store(index: Shape) -> Store:
        place, x = index[op.axis], read(index)
        before = loops.reload(to, ops.with_axis(index, op.axis, maximum(place - 1, 0)), [place])
        running = apply(op.function, before, x)
        return loops.store(to, index, loops.if_within(place - 1, place, running, x))

    s.loop_over(to.shape, to.order, lambda index: [store(index)], serial=[op.axis])


@lowers(ops.Scatter)
def scatter(s: Scheduler, op: ops.Scatter, node: Node) -> None:
    base, updates, *indices = node.inputs
    to = s.views[node.output] = s.destination(node.output)
    s.copy(s.view(base, to.order), to)
    read, places = s.read(updates), Places(s, op, base, indices, updates)
    # Along any other axis, two updates cannot meet.
    serial = [axis for axis, size in enumerate(base.shape) if axis in op.axes or size == 1]

    def store(index: Shape) -> Store:
        place, checked = places.at(index)
        old = loops.reload(to, place, (index[axis] for axis in serial))
        value = apply(op.combine, old, read(index)) if op.combine else read(index)
        return loops.store(to, place, checked(value, old))

    s.loop_over(updates.shape, to.order, lambda index: [store(index)], serial=serial)
