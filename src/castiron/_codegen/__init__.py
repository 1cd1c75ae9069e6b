"""Code generation: from a Plan to C files, and the weights that they read."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from castiron._codegen.bands import write_band
from castiron._codegen.binding import Slots, write_binding
from castiron._codegen.expressions import Writer
from castiron._codegen.spelling import block, memory_type
from castiron._codegen.steps import Function, write_function
from castiron._container.bundle import Blob, Layer, Routine
from castiron._schedule.arena import ALIGNMENT
from castiron._schedule.memory import Buffer, Memory, Space
from castiron._schedule.plan import Band, Kernel, Nest, Plan

# Files are cut by count, not by the number of cores, so that every machine gives the same bytes.
_FUNCTIONS_PER_FILE = 8

_BINDING = Layer("bind sizes", (), "", "", 0)


@dataclass(frozen=True)
class Code:
    sources: dict[str, str]  # by file name
    weights: Blob
    state: Blob
    routine: Routine


def generate(plan: Plan, lanes: int) -> Code:
    """No text of the user's goes into the C: names and messages stay in the file's description."""
    faults: list[str] = []
    slots = Slots(plan.graph)
    buffers = dict.fromkeys(m.buffer for step in plan.steps for m in step.work.memories())
    weights, weight_offsets = _lay_out(b for b in buffers if b.space == Space.weights)
    state, state_offsets = _lay_out(plan.state)
    offsets = {**plan.offsets, **weight_offsets, **state_offsets}

    def address(memory: Memory) -> str:
        buffer = memory.buffer
        if buffer.space == Space.port:
            base = f"context->ports[{buffer.port}]"
        else:
            base = f"(void *)(context->{buffer.space.name} + {offsets[buffer]})"
        shift = f" + ({slots.spell(memory.offset)})" if memory.offset != 0 else ""
        return f"({memory_type(buffer.dtype)} *){base}{shift}"

    functions: dict[str, tuple[str, Function]] = {}

    def call(work: Nest | Kernel, task: str, pointer: Callable[[Memory], str]) -> str:
        unnamed = write_function(work, "step", lanes, faults)
        if unnamed.text not in functions:
            name = f"{work.name if isinstance(work, Kernel) else 'loops'}_{len(functions)}"
            functions[unnamed.text] = name, write_function(work, name, lanes, faults)
        arguments = [*map(pointer, unnamed.memories), *map(slots.spell, unnamed.sizes)]
        return f"{functions[unnamed.text][0]}(context, {task}, {', '.join(arguments)})"

    def run(work: Nest | Kernel | Band) -> list[str]:
        if isinstance(work, Band):
            return write_band(work, call, address)
        return [f"return {call(work, 'task', address)};"]

    cases = [(["return 1;"], [*write_binding(slots, Writer(lanes, faults)), "return 0;"])]
    cases += (([f"return {slots.spell(s.work.tasks)};"], run(s.work)) for s in plan.steps)
    written = [function for _, function in functions.values()]
    sources = {"entry.c": _entry_file(written, cases, lanes)}
    for first in range(0, len(written), _FUNCTIONS_PER_FILE):
        some = written[first : first + _FUNCTIONS_PER_FILE]
        headers = sorted({function.header for function in some if function.header})
        sources[f"steps_{first}.c"] = _file(lanes, headers, (f.text for f in some))

    routine = Routine(
        first_step=0,
        layers=(_BINDING, *(step.layer for step in plan.steps)),
        faults=tuple(faults),
        size_slots=slots.private,
        arena_bytes=plan.arena_bytes,
        scratch_bytes=max((step.work.scratch_bytes for step in plan.steps), default=0),
        live_bytes=plan.live_bytes,
    )
    return Code(sources, weights, state, routine)


def _lay_out(buffers: Iterable[Buffer]) -> tuple[Blob, dict[Buffer, int]]:
    """One after another, so that weights lie in the order in which they are used."""
    offsets, pieces, size = {}, [], 0
    for buffer in buffers:
        assert buffer.data is not None
        offsets[buffer] = size
        pieces.append((size, np.ascontiguousarray(buffer.data)))
        size += -(-buffer.bytes // ALIGNMENT) * ALIGNMENT
    return Blob(size, tuple(pieces)), offsets


def _entry_file(
    functions: Sequence[Function], cases: Sequence[tuple[list[str], list[str]]], lanes: int
) -> str:
    def switch(bodies: Iterable[list[str]]) -> list[str]:
        lines = (line for step, body in enumerate(bodies) for line in block(f"case {step}:", body))
        return [*block("switch (step)", lines), "return 0;"]

    counts, runs = zip(*cases, strict=True)
    head = "int64_t entry(const castiron_context *context, int64_t step, int64_t task)"
    body = [*block("if (task == CASTIRON_COUNT_TASKS)", switch(counts)), *switch(runs)]
    prototypes = "\n".join(f"{function.prototype};" for function in functions)
    return _file(lanes, ["band.h"], [prototypes, "\n".join(block(head, body))])


def _file(lanes: int, headers: Sequence[str], parts: Iterable[str]) -> str:
    includes = (f'#include "{h}"' for h in ("call.h", "special_math.h", "vector_math.h", *headers))
    return "\n\n".join(["\n".join([f"#define LANES {lanes}", *includes]), *parts]) + "\n"
