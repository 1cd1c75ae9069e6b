"""Where one method's code finds its tensors, sizes, labels and faults."""

from collections.abc import Collection, Mapping

from castiron._backends.cpu.codegen.binding import Slots
from castiron._backends.cpu.codegen.expressions import Writer
from castiron._backends.cpu.codegen.spelling import memory_type
from castiron._lower.control import Assign, Label
from castiron._lower.memory import Buffer, Memory, Space
from castiron._lower.plan import Plan


class Frame:
    def __init__(self, plan: Plan, offsets: Mapping[Buffer, int], made: Collection[Buffer]) -> None:
        """`made` are the weights that are packed at load."""
        works = [step.work for step in plan.steps]
        self.plan, self.offsets, self.made = plan, offsets, made
        self.slots = Slots(plan.graph, (x.symbol for x in works if isinstance(x, Assign)))
        self.labels = {x: number for number, x in enumerate(works, 1) if isinstance(x, Label)}
        self.faults: list[str] = []
        self.writer = Writer(0, self.faults)

    def address(self, memory: Memory) -> str:
        buffer = memory.buffer
        if buffer.space == Space.port:
            base = f"context->ports[{buffer.port}]"
        else:
            space = "packed" if buffer in self.made else buffer.space.name
            base = f"(void *)(context->{space} + {self.offsets[buffer]})"
        shift = f" + ({self.slots.spell(memory.offset)})" if memory.offset != 0 else ""
        return f"({memory_type(buffer.dtype)} *){base}{shift}"
