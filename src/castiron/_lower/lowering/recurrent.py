"""A recurrent layer is all one kernel's work."""

from castiron._ir.graph import Node
from castiron._ir.recurrent import Recurrent
from castiron._lower.lowering.registry import lowers
from castiron._lower.requests import Recurrence
from castiron._lower.scheduler import Scheduler


@lowers(Recurrent)
def recurrent(s: Scheduler, op: Recurrent, node: Node) -> None:
    request = Recurrence(op, op.operands(node.inputs), s.destination(node.outputs[0]))
    s.views.update(zip(node.outputs, s.add_recurrence(request), strict=True))
