"""A delegate's region is one step, on dense row-major operands."""

from castiron._format.bundle import Layer
from castiron._ir.delegated import Delegated
from castiron._ir.graph import Node, Value
from castiron._lower.control import DelegateCall
from castiron._lower.lowering.registry import lowers
from castiron._lower.memory import View, temporary
from castiron._lower.plan import Step
from castiron._lower.scheduler import Scheduler


@lowers(Delegated)
def delegated(s: Scheduler, op: Delegated, node: Node) -> None:
    def result(value: Value) -> View:
        to = s.destinations.get(value)
        return to if to and to.is_dense() else temporary(value.dtype, value.shape)

    inputs, outputs = tuple(map(s.dense_view, node.inputs)), tuple(map(result, node.outputs))
    s.views.update(zip(node.outputs, outputs, strict=True))
    origin = node.origin
    layer = Layer(f"delegate {op.delegate}", op.operators, origin.module, origin.source, op.flops)
    call = DelegateCall((op.delegate, op.payload), inputs, outputs)
    s.steps.append(Step(call, layer, node.outputs))
