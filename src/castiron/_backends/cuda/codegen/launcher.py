"""Writes the CPU's part: steps that launch kernels, and steps that work on the host."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

from castiron._backends.cpu.codegen import FUNCTIONS_PER_FILE, Image
from castiron._backends.cpu.codegen.control import write_control
from castiron._backends.cpu.codegen.frame import Frame
from castiron._backends.cpu.codegen.spelling import block, memory_type, or_return
from castiron._backends.cpu.codegen.steps import initialiser
from castiron._backends.cpu.codegen.weights import WeightStore
from castiron._backends.cpu.work import Parameters
from castiron._backends.cuda.codegen.kernels import NAME, write_function
from castiron._backends.cuda.concurrency import Extent, dependencies
from castiron._backends.cuda.work import Grid, Kernel, OnHost, bytes_of
from castiron._ir.sizes import maximum
from castiron._lower.control import Control, DelegateCall
from castiron._lower.memory import Buffer, Memory, Space
from castiron._lower.plan import Plan, Work


class Launcher(Image):
    can_pack = False  # the stored weights go to the GPU as they are

    def __init__(self, plans: Sequence[Plan], lanes: int, store: WeightStore | None = None) -> None:
        super().__init__(plans, lanes, store)
        self.counter_count = 0
        self._kernels: dict[str, tuple[str, int]] = {}  # by text, each one's kind and number

    def modules(self) -> Iterator[str]:
        """The C of each PTX module, once the image is written."""
        for _, group in itertools.groupby(self._kernels.items(), lambda x: _module_of(x[1][1])):
            some = dict(group)
            headers = sorted({"maths", *(kind for kind, _ in some.values())} - {"loops"})
            includes = "".join(f'#include "{header}.h"\n' for header in headers)
            texts = (text.replace(NAME, f"{kind}_{n}") for text, (kind, n) in some.items())
            yield "\n".join([f"#define LANES 4\n{includes}", *(f"{text}\n" for text in texts)])

    def write_steps(self, frame: Frame) -> Iterable[list[str]]:
        """Each run of launches is one CUDA graph."""

        def extent(buffer: Buffer) -> Extent:
            if buffer.space != Space.arena:
                return buffer, 0, 1
            return Space.arena, frame.offsets[buffer], frame.offsets[buffer] + buffer.bytes

        works = enumerate((step.work for step in frame.plan.steps), 1)
        for _, group in itertools.groupby(works, lambda x: isinstance(x[1], Grid | Kernel)):
            run = dict(group)
            if launches := {n: x for n, x in run.items() if isinstance(x, Grid | Kernel)}:
                waits = dependencies(list(launches.values()), extent)
                for position, (step, launch) in enumerate(launches.items()):
                    yield self._launch(frame, launch, step, position, waits[position])
            else:
                yield from ([*self._on_host(frame, work), "return 0;"] for work in run.values())

    def _launch(
        self, frame: Frame, work: Grid | Kernel, step: int, position: int, after: Sequence[int]
    ) -> list[str]:
        function, spell = write_function(work, frame.faults), frame.slots.spell
        kind = work.name if isinstance(work, Kernel) else "loops"
        _, number = self._kernels.setdefault(function.text, (kind, len(self._kernels)))
        arguments = [f"(intptr_t)({frame.address(memory)})" for memory in function.memories]
        arguments += map(spell, function.sizes)
        arguments += ["(intptr_t)context->device_flags", str(step)] * function.may_fault
        if isinstance(work, Kernel) and work.counters:
            arguments.append(f"(intptr_t)(context->device_flags->counters + {self.counter_count})")
            self.counter_count += work.counters
        fields: Parameters = {
            "kernel": f'"{kind}_{number}"',
            "arguments": "arguments",
            "after": "after",
            "blocks": spell(maximum(work.blocks, 1)),
            "module": _module_of(number),
            "threads": work.threads,
            "shared_bytes": work.shared_bytes,
            "argument_count": len(arguments),
            "after_count": len(after),
            "position": position,
            "may_fault": int(function.may_fault),
        }
        return [
            f"const int64_t arguments[] = {{{', '.join(arguments)}}};",
            f"static const uint32_t after[] = {{{', '.join(map(str, after)) or 0}}};",
            f"const castiron_launch launch = {initialiser(fields, frame.writer)};",
            "return context->launch(context->runtime, &launch);",
        ]

    def _on_host(self, frame: Frame, work: Work) -> list[str]:
        def copy(where: str, to: str, source: str, size: object) -> str:
            return or_return(f"context->to_{where}(context->runtime, {to}, {source}, {size})")

        if isinstance(work, Control):  # it reads at most one number
            lines = []
            for memory in work.memories():
                lines.append(f"{memory_type(memory.buffer.dtype)} number;")
                lines.append(copy("host", "&number", frame.address(memory), "sizeof number"))
            return lines + write_control(work, frame, lambda _: "&number", self.regions)
        assert isinstance(work, OnHost)
        rooms, spell = work.rooms, frame.slots.spell
        starts = itertools.accumulate(rooms.values(), initial=work.first_room)
        offsets = dict(zip(rooms, starts, strict=False))

        def address(memory: Memory) -> str:
            place = f"(void *)(context->scratch + {offsets[memory]})"
            return f"({memory_type(memory.buffer.dtype)} *){place}"

        if isinstance(inner := work.work, DelegateCall):
            lines = write_control(inner, frame, address, self.regions)
        else:
            call = or_return(self.call(frame, inner, "n", address))
            lines = block(f"for (int64_t n = 0; n < {spell(inner.tasks)}; n++)", [call])
        return [
            *(
                copy("host", address(x.memory), frame.address(x.memory), spell(bytes_of(x)))
                for x in work.inputs
            ),
            *lines,
            *(
                copy("device", frame.address(x.memory), address(x.memory), spell(bytes_of(x)))
                for x in work.outputs
            ),
        ]


def _module_of(kernel: int) -> int:
    return kernel // FUNCTIONS_PER_FILE
