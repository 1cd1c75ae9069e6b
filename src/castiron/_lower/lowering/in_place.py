"""Updates that write into the memory of a state or an input."""

from castiron._ir import ops
from castiron._ir.graph import Node
from castiron._lower.lowering.registry import LOWERINGS, lowers
from castiron._lower.scheduler import Scheduler
from castiron._lower.updates import InPlace, Snapshot


@lowers(InPlace)
def in_place(s: Scheduler, op: InPlace, node: Node) -> None:
    old, new, *_ = node.inputs
    whole, update = s.view(old), op.update
    if isinstance(update, ops.SliceScatter):
        part = whole.slice(update.axis, update.start, new.shape[update.axis], update.step)
        s.copy(s.view(new), part)
        s.views[node.output] = whole
    else:
        s.destinations[node.output] = whole
        LOWERINGS[type(update)](s, update, node)


@lowers(Snapshot)
def snapshot(s: Scheduler, _: Snapshot, node: Node) -> None:
    s.views[node.output] = s.destination(node.output)
    s.copy(s.view(node.inputs[0]), s.views[node.output])
