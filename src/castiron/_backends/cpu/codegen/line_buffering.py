"""Writes one task of a line-buffered step: the calls that make one output row."""

from collections.abc import Callable

from castiron._backends.cpu.codegen.spelling import block, memory_type
from castiron._backends.cpu.work import Kernel, LineBuffered, TiledNest
from castiron._lower.memory import Memory

# Writes a call of some work for a task, with its pointers as the last argument spells them.
Call = Callable[[TiledNest | Kernel, str, Callable[[Memory], str]], str]


def write_line_buffered(
    step: LineBuffered, call: Call, address: Callable[[Memory], str]
) -> list[str]:
    def run(work: TiledNest | Kernel, row: str, shifts_rings: bool) -> str:
        def pointer(memory: Memory) -> str:
            if not (local := step.buffers.get(memory.buffer)):
                return address(memory)
            # A stage believes that the whole tensor is there, so it gets a pointer from which its
            # row lands in scratch. Only the window knows of the ring.
            shift = "0" if local.is_ring and not shifts_rings else f"{row} % {local.rows} - {row}"
            itemsize = memory.buffer.dtype.itemsize
            place = f"{local.offset} + (({shift}) * {local.length} + {memory.offset}) * {itemsize}"
            return f"({memory_type(memory.buffer.dtype)} *)in_scratch(context, {place})"

        return f"if ((fault = {call(work, row, pointer)})) return fault;"

    w = step.window
    lines = ["int64_t fault;"]
    if step.before:
        shape = f"{w.input_height}, {w.output_height}, {w.span}, {w.stride}, {w.padding}"
        lines.append(f"const row_range rows = missing_rows(context, task, {shape});")
        calls = (run(work, "row", True) for work in step.before)
        lines += block("for (int64_t row = rows.first; row < rows.end; row++)", calls)
    return [*lines, *(run(work, "task", False) for work in step.after), "return 0;"]
