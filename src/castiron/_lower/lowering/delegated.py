"""A delegate's region is one step, on dense row-major operands."""

from castiron._format.bundle import Layer
from castiron._ir.delegated import Delegated
from castiron._ir.graph import Node, Value
from castiron._lower.control import DelegateCall
from castiron._lower.lowering.dynamic import dense_memory
from castiron._lower.lowering.registry import lowers
from castiron._lower.memory import View, dense, temporary
from castiron._lower.plan import Step
from castiron._lower.scheduler import Scheduler


@lowers(Delegated)
def delegated(s: Scheduler, op: Delegated, node: Node) -> None:
    def result(value: Value) -> View:
        own, to = temporary(value.dtype, value.shape), s.destinations.get(value)
        fits = to and to.coincides(View(to.memory, value.shape, own.strides))
        return to if to and fits else own

    def operand(value: Value) -> View:
        memory = dense_memory(s, value)
        return View(memory, value.shape, dense(memory.buffer, value.shape).strides)

    inputs, outputs = tuple(map(operand, node.inputs)), tuple(map(result, node.outputs))
    s.views.update(zip(node.outputs, outputs, strict=True))
    origin = node.origin
    layer = Layer(f"delegate {op.delegate}", op.operators, origin.module, origin.source, op.flops)
    call = DelegateCall((op.delegate, op.payload), inputs, outputs)
    s.steps.append(Step(call, layer, node.outputs))
