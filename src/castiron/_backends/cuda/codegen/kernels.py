"""Writes a launch as one kernel. Launches that differ only in where their tensors are share it."""

from collections.abc import Sequence
from dataclasses import dataclass

from castiron._backends.cpu.codegen.expressions import Scope
from castiron._backends.cpu.codegen.spelling import block
from castiron._backends.cpu.codegen.steps import declarations, initialiser
from castiron._backends.cuda.codegen.expressions import ThreadWriter, index_type
from castiron._backends.cuda.grids import widest
from castiron._backends.cuda.kernels.common import CHUNK
from castiron._backends.cuda.work import Grid, Kernel, Pointer, SplitK
from castiron._ir.sizes import Symbol, lower, product
from castiron._lower.loops import Loops
from castiron._lower.memory import Memory

NAME = "${name}"


@dataclass(frozen=True)
class Function:
    """It takes a pointer for each of `memories`, and `sizes`.

    Then come the device's flags and the step's number if it may fault, and any counters.
    """

    text: str  # with NAME for its name
    memories: tuple[Memory, ...]
    sizes: tuple[Symbol, ...]
    may_fault: bool


def write_function(work: Grid | Kernel, faults: list[str]) -> Function:
    extras = []
    if isinstance(work, Grid):
        pitch = work.threads // work.team if work.is_interleaved else 1
        writer = ThreadWriter(work.stores, faults, work.team, pitch)
        preamble, body = list[str](), _write_grid(work, writer)
        extras += ["castiron_device_flags *flags", "int64_t step"] * writer.may_fault
    else:
        writer = ThreadWriter(work.stores, faults)
        preamble, body = _write_kernel(work, writer)
        extras += ["uint32_t *counters"] * _is_split(work)
    # Other blocks write split-K's partial sums too.
    parameters = [*declarations(writer, "" if _is_split(work) else "restrict "), *extras]
    alignments = [
        f"{x} = ASSUME_ALIGNED({x}, {_alignment(m)});" for m, x in writer.memories.items()
    ]
    arguments = (f"{'(void *)' * ('*' in x)}a[{n}]" for n, x in enumerate(parameters))
    lines = [
        *preamble,
        *block(f"KERNEL void {NAME}({', '.join(parameters)})", alignments + body),
        f"EMULATOR_ENTRY({NAME}, {len(parameters)}, {', '.join(arguments)})",
    ]
    return Function("\n".join(lines), tuple(writer.memories), tuple(writer.sizes), writer.may_fault)


def _is_split(work: Grid | Kernel) -> bool:
    return isinstance(work, Kernel) and work.counters > 0


def _alignment(memory: Memory) -> int:
    size = memory.buffer.dtype.itemsize
    return size * widest([memory.offset], CHUNK // size)


def _write_grid(grid: Grid, writer: ThreadWriter) -> list[str]:
    scope, teams, kind = Scope(), grid.threads // grid.team, index_type(grid.points)
    points, lines = writer.size(grid.points, scope), scope.lines
    first = f"({kind})block_index() * {teams}"
    if grid.team == 1:
        lines += [f"{kind} point = {first} + thread_index();", f"if (point >= {points}) return;"]
    else:
        divisor = teams if grid.is_interleaved else grid.team
        parts = [f"{x}32(thread_index(), {divisor})" for x in ("quotient", "remainder")]
        team, member = parts[::-1] if grid.is_interleaved else parts
        lines += [
            *([f"if ({points} <= 0) return;"] if lower(grid.points) <= 0 else []),
            f"const int member = {member};",
            "// A team past the end repeats the last point, since it must reach every exchange.",
            f"const bool stores = {first} + {team} < {points};",
            *([f"{kind} point = stores ? {first} + {team} : {points} - 1;"] if grid.outer else []),
        ]
    _bind(grid.outer, "point", writer, scope)

    if not grid.inner:
        stores = writer.stores(grid.stores, scope)
        return lines + (block("if (stores && member == 0)", stores) if grid.team > 1 else stores)
    body, count = Scope(scope), product(n for _, n in grid.inner)
    kind, stop = index_type(count), writer.size(count, scope)
    body.lines.append(f"{kind} place = k;")
    _bind(grid.inner, "place", writer, body)
    stores = writer.stores(grid.stores, body)
    start = f"stores ? member : {stop}" if grid.team > 1 else "0"
    head = f"BY_FOURS for ({kind} k = {start}; k < {stop}; k += {grid.team})"
    return lines + block(head, body.lines + stores)


def _bind(loops: Loops, flat: str, writer: ThreadWriter, scope: Scope) -> None:
    """Takes the loops' indices from the variable `flat`, as its digits."""
    bits = "32" if index_type(product(count for _, count in loops)) == "int32_t" else ""
    for depth, (index, count) in reversed(list(enumerate(loops))):
        name, base = writer.fresh("i"), writer.size(count, scope)
        rest = f"quotient{bits}({flat}, {base})"
        digit = f"{flat} - {rest} * ({base})" if depth else flat
        scope.lines.append(f"MAYBE_UNUSED const {index_type(count)} {name} = {digit};")
        scope.lines += [f"{flat} = {rest};"] if depth else []
        scope.indices[index] = name


def _write_kernel(kernel: Kernel, writer: ThreadWriter) -> tuple[list[str], list[str]]:
    epilogue, writer.prefix = kernel.epilogue, "o->"
    inside = Scope(
        indices={epilogue.matrix: "o->matrix", epilogue.row: "row", epilogue.strip: "strip"}
    )
    inside.known.update((x, f"sums[{i}]") for i, x in enumerate(epilogue.accumulators))
    stores = writer.stores(epilogue.stores, inside)
    writer.prefix = ""
    members = ", ".join(["matrix", *writer.memories.values(), *writer.sizes.values()])
    fields = (f"{field};" for field in ("int matrix", *declarations(writer)))
    head = (
        f"INLINE void {NAME}_epilogue(const void *operands, const float sums[], int row, int strip)"
    )
    preamble = [
        *block(f"struct {NAME}_operands", fields)[:-1],
        "};",
        *block(head, [f"const struct {NAME}_operands *o = operands;", *inside.lines, *stores]),
    ]

    scope = Scope(indices={epilogue.matrix: "matrix"})
    each, blocks = (writer.size(x, scope) for x in (kernel.blocks_each, kernel.blocks))
    arguments = [
        "&shape",
        f"block_index() - matrix * ({each})",
        *_operands(kernel, writer, scope),
        f"{NAME}_epilogue",
        "&operands",
    ]
    matrix = "0" if kernel.matrices == 1 else f"quotient32(block_index(), {each})"
    return preamble, [
        *([f"if ({blocks} <= 0) return;"] if lower(kernel.blocks) <= 0 else []),
        f"const int matrix = {matrix};",
        f"const {kernel.name} shape = {initialiser(kernel.parameters, writer)};",
        f"const struct {NAME}_operands operands = {{{members}}};",
        f"{kernel.name}_block({', '.join(arguments)});",
    ]


def _operands(kernel: Kernel, writer: ThreadWriter, scope: Scope) -> Sequence[str]:
    def spell(x: Pointer) -> str:
        return f"{writer.pointer(x.memory)} + ({writer.size(x.offset, scope)})"

    found = []
    for x in kernel.operands:
        if isinstance(x, SplitK):
            writer.written.add(x.partials.memory)
            found += [spell(x.partials), f"counters + matrix * ({writer.size(x.tiles, scope)})"]
        else:
            found.append(spell(x) if x else "0")
    return found
