"""Code generation: from a Plan to C files, and the weights that they read."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

from castiron._backends.cpu.codegen import packing
from castiron._backends.cpu.codegen.binding import write_binding, write_output_sizes
from castiron._backends.cpu.codegen.control import write_control
from castiron._backends.cpu.codegen.frame import Frame
from castiron._backends.cpu.codegen.line_buffering import write_line_buffered
from castiron._backends.cpu.codegen.spelling import block
from castiron._backends.cpu.codegen.step_map import map_steps
from castiron._backends.cpu.codegen.steps import Function, write_function
from castiron._backends.cpu.codegen.weights import WeightStore, bytes_of
from castiron._backends.cpu.kernels.constants import SUPPLIED
from castiron._backends.cpu.work import Kernel, LineBuffered, TiledNest
from castiron._format.bundle import Blob, Layer, Packer, Routine
from castiron._format.step_map import StepMap
from castiron._ir.delegated import regions_of
from castiron._ir.draws import STREAM
from castiron._lower.arena import aligned
from castiron._lower.control import Control
from castiron._lower.memory import Buffer, Memory, Space
from castiron._lower.plan import Plan, Work

# Files are cut by count, not by the number of cores, so that every machine gives the same bytes.
FUNCTIONS_PER_FILE = 8

_BINDING = Layer("bind sizes", (), "", "", 0)
_MEASURING = Layer("report sizes", (), "", "", 0)

_Case = tuple[list[str], list[str]]  # a step's code: that which counts its tasks, and runs one


@dataclass(frozen=True)
class Code:
    sources: dict[str, str]  # by file name
    weights: Blob
    state: Blob
    routines: tuple[Routine, ...]
    step_maps: tuple[StepMap, ...]
    symbols: tuple[str, ...]  # the C functions that other files can see
    seed_offset: int | None = field(default=None, kw_only=True)  # in the state, if the model draws
    packer: Packer | None = field(default=None, kw_only=True)


class Image:
    """Gathers the functions and steps of all methods.

    No text of the user's goes into the C: names and messages stay in the file's description.
    """

    can_pack = True  # at load

    def __init__(self, plans: Sequence[Plan], lanes: int, store: WeightStore | None = None) -> None:
        self.plans, self.lanes = plans, lanes
        self.store = store or WeightStore(packs_at_load=False)
        self.regions = regions_of(plan.graph for plan in plans)
        self._functions: dict[str, tuple[str, Function]] = {}
        self._cases: list[_Case] = []

    def write(self) -> Code:
        plans, lanes = self.plans, self.lanes
        steps = (step for plan in plans for step in plan.steps)
        buffers = dict.fromkeys(m.buffer for step in steps for m in step.work.memories())
        placed = self.store.place([b for b in buffers if b.space == Space.weights], self.can_pack)
        # Every method has the same state, in the same order. Zeros go last, where none is stored.
        is_zero = [not bytes_of(buffer).any() for buffer in plans[0].state]
        order, methods = sorted(range(len(is_zero)), key=is_zero.__getitem__), []
        for plan in plans:
            state, state_offsets = _lay_out(plan.state[i] for i in order)
            offsets = {**plan.offsets, **placed.offsets, **state_offsets}
            methods.append(self._add(Frame(plan, offsets, placed.made)))

        written = [function for _, function in self._functions.values()]
        packer, packs = (
            packing.write_packer(placed, len(self._cases)) if placed.made else (None, [])
        )
        sources = {"entry.c": _entry_file(written, self._cases, packs, lanes)}
        if packer:
            sources["reorder.c"] = packing.SOURCE
        for first in range(0, len(written), FUNCTIONS_PER_FILE):
            some = written[first : first + FUNCTIONS_PER_FILE]
            headers = sorted({function.header for function in some if function.header})
            sources[f"steps_{first}.c"] = _file(lanes, headers, (f.text for f in some))

        symbols = ("entry", *(name for name, _ in self._functions.values()))
        routines, step_maps = zip(*methods, strict=True)
        named = zip(plan.graph.state, plan.state, strict=True)
        seed = next((state_offsets[buffer] for x, buffer in named if x.value.name == STREAM), None)
        parts = sources, self.store.blob, state, routines, step_maps, symbols
        return Code(*parts, seed_offset=seed, packer=packer)

    def write_steps(self, frame: Frame) -> Iterable[list[str]]:
        """For each step of a method, the code that runs one task."""
        return (self.write_step(frame, step.work, frame.address) for step in frame.plan.steps)

    def write_step(self, frame: Frame, work: Work, address: Callable[[Memory], str]) -> list[str]:
        if isinstance(work, Control):
            return [*write_control(work, frame, address, self.regions), "return 0;"]
        if isinstance(work, LineBuffered):
            return write_line_buffered(work, functools.partial(self.call, frame), address)
        assert isinstance(work, TiledNest | Kernel)
        return [f"return {self.call(frame, work, 'task', address)};"]

    def call(
        self, frame: Frame, work: TiledNest | Kernel, task: str, address: Callable[[Memory], str]
    ) -> str:
        unnamed, functions = (
            write_function(work, "${name}", self.lanes, frame.faults),
            self._functions,
        )
        if unnamed.text not in functions:
            name = f"{work.name if isinstance(work, Kernel) else 'loops'}_{len(functions)}"
            functions[unnamed.text] = name, _named(unnamed, name)
        arguments = [*map(address, unnamed.memories), *map(frame.slots.spell, unnamed.sizes)]
        return f"{functions[unnamed.text][0]}(context, {task}, {', '.join(arguments)})"

    def _add(self, frame: Frame) -> tuple[Routine, StepMap]:
        plan, slots, cases = frame.plan, frame.slots, self._cases
        first_step, layers = len(cases), [_BINDING, *(step.layer for step in plan.steps)]
        binding = write_binding(slots, frame.writer, plan.working_bytes)
        cases.append((["return 1;"], [*binding, "return 0;"]))
        counts = ([f"return {slots.spell(step.work.tasks)};"] for step in plan.steps)
        cases += zip(counts, self.write_steps(frame), strict=True)
        if measuring := write_output_sizes(slots, from_data=True):
            cases.append((["return 1;"], [*measuring, "return 0;"]))
            layers.append(_MEASURING)
        routine = Routine(
            first_step=first_step,
            layers=tuple(layers),
            faults=tuple(frame.faults),
            size_slots=slots.private,
            arena_bytes=plan.arena_bytes,
            scratch_bytes=max((step.work.scratch_bytes for step in plan.steps), default=0),
            live_bytes=plan.live_bytes,
        )
        return routine, map_steps(plan, frame.offsets, slots.numbers, len(layers))


def _named(function: Function, name: str) -> Function:
    prototype, text = (x.replace("${name}", name) for x in (function.prototype, function.text))
    return replace(function, prototype=prototype, text=text)


def _lay_out(buffers: Iterable[Buffer]) -> tuple[Blob, dict[Buffer, int]]:
    offsets, pieces, size = {}, [], 0
    for buffer in buffers:
        offsets[buffer] = size
        pieces.append((size, bytes_of(buffer)))
        size += aligned(buffer.bytes)
    return Blob(size, tuple(pieces)), offsets


def _entry_file(
    functions: Sequence[Function], cases: Sequence[_Case], packs: list[str], lanes: int
) -> str:
    """`packs` runs the steps that come after `cases`."""

    def switch(bodies: Iterable[list[str]]) -> list[str]:
        lines = (line for step, body in enumerate(bodies) for line in block(f"case {step}:", body))
        return [*block("switch (step)", lines), "return 0;"]

    counts, runs = zip(*cases, strict=True)
    head = (
        "CASTIRON_CALL int64_t entry(const castiron_context *context, int64_t step, int64_t task)"
    )
    body = [*block("if (task == CASTIRON_COUNT_TASKS)", switch(counts)), *switch(runs)]
    headers = ["line_buffer.h"]
    if packs:
        body[:0] = block(f"if (step >= {len(cases)})", packs)
        headers.append("reorder.h")
    prototypes = "\n".join(f"{function.prototype};" for function in functions)
    return _file(lanes, headers, [prototypes, "\n".join(block(head, body))])


def _file(lanes: int, headers: Sequence[str], parts: Iterable[str]) -> str:
    includes = (f'#include "{h}"' for h in ("call.h", "special_math.h", "vector_math.h", *headers))
    constants = (f"#define {name} {n}" for name, n in {"LANES": lanes, **SUPPLIED}.items())
    return "\n\n".join(["\n".join([*constants, *includes]), *parts]) + "\n"
