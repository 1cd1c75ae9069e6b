"""Writes a step as one C function. Steps that differ only in where their tensors are share it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from castiron._backends.cpu.codegen.expressions import Scope, Writer
from castiron._backends.cpu.codegen.nests import write_nest
from castiron._backends.cpu.codegen.reductions import ReducingWriter
from castiron._backends.cpu.codegen.spelling import block, literal, memory_type
from castiron._backends.cpu.kernels.constants import BATCHED_ACTIVATIONS
from castiron._backends.cpu.work import Kernel, KernelEpilogue, Parameters, TiledNest
from castiron._ir.sizes import Size, Symbol, slope
from castiron._lower.loops import Accumulator, Apply, Expr, Literal, Load, walk
from castiron._lower.memory import Memory
from castiron._support.dtypes import DType


@dataclass(frozen=True)
class Function:
    """It takes the context, the task, a pointer for each of `memories`, and `sizes`."""

    prototype: str
    text: str
    header: str | None
    memories: tuple[Memory, ...]
    sizes: tuple[Symbol, ...]


def write_function(work: TiledNest | Kernel, name: str, lanes: int, faults: list[str]) -> Function:
    writer = ReducingWriter(lanes, faults)
    preamble: list[str]
    if isinstance(work, TiledNest):
        preamble, body, header = [], write_nest(work, writer), None
    else:
        preamble, body = _write_kernel(work, name, writer)
        header = f"{work.name}.h"
    parameters = [
        "const castiron_context *context",
        "int64_t task",
        *declarations(writer, "restrict "),
    ]
    prototype = f"int64_t {name}({', '.join(parameters)})"
    text = "\n".join([*preamble, *block(prototype, [*body, "return 0;"])])
    return Function(prototype, text, header, tuple(writer.memories), tuple(writer.sizes))


def declarations(writer: Writer, qualifier: str = "") -> list[str]:
    pointers = []
    for memory, name in writer.memories.items():
        constness = "" if memory in writer.written else "const "
        pointers.append(f"{constness}{memory_type(memory.buffer.dtype)} *{qualifier}{name}")
    return [*pointers, *(f"int64_t {name}" for name in writer.sizes.values())]


def _write_kernel(kernel: Kernel, name: str, writer: Writer) -> tuple[list[str], list[str]]:
    if kernel.epilogue is None:
        return [], _write_bare_call(kernel, writer)
    writer.prefix = "o->"
    body = _write_epilogue(kernel.epilogue, writer)
    writer.prefix = ""
    members = ", ".join([*writer.memories.values(), *writer.sizes.values()])
    fields = block(f"struct {name}_operands", (f"{field};" for field in declarations(writer)))
    head = (
        f"INLINE void {name}_epilogue(const void *operands, const vec sums[], int count, "
        "int64_t group, int64_t first_pixel, int64_t channel, int64_t lanes)"
    )
    preamble = [
        *fields[:-1],
        "};",
        *block(head, [f"const struct {name}_operands *o = operands;", *body]),
    ]

    shape = initialiser(kernel.parameters, writer)
    arguments = [
        "&shape",
        *map(writer.pointer, kernel.operands),
        *_scratch_arguments(kernel),
        "task",
        f"{name}_epilogue",
    ]
    return preamble, [
        f"{'' if writer.sizes else 'static '}const {kernel.name} shape = {shape};",
        f"const struct {name}_operands operands = {{{members}}};",
        f"{kernel.name}_task({', '.join(arguments)}, &operands);",
    ]


def _write_bare_call(kernel: Kernel, writer: Writer) -> list[str]:
    writer.written.update(kernel.operands[-kernel.written :])
    shape = initialiser(kernel.parameters, writer)
    arguments = [*map(writer.pointer, kernel.operands), *_scratch_arguments(kernel)]
    return [
        f"const {kernel.name} shape = {shape};",
        f"{kernel.name}_task(&shape, {', '.join(arguments)}, task);",
    ]


def _scratch_arguments(kernel: Kernel) -> list[str]:
    second = "context" if kernel.takes_context else "context->previous_task"
    return ["(float *)(void *)context->scratch", second] if kernel.scratch_bytes else []


def _write_epilogue(epilogue: KernelEpilogue, writer: Writer) -> list[str]:
    """An activation gets all the pixels at once, between a loop before it and one after. So does
    the rounding to bytes."""
    known: dict[Expr | str, str] = {}

    def for_each_pixel(fill: Callable[[Scope], None]) -> list[str]:
        scope = Scope(indices={epilogue.group: "group", epilogue.pixel: "(first_pixel + i)"})
        body = scope.inner(epilogue.channel, "channel", "lanes")
        body.known.update(known)
        fill(body)
        return block("UNROLL for (int i = 0; i < count; i++)", scope.lines + body.lines)

    def fetch(body: Scope) -> None:
        for x in _prefetched_loads(epilogue):
            place = f"{writer.pointer(x.memory)} + ({writer.size(x.index, body)})"
            body.lines.append(f"__builtin_prefetch({place});")

    lines = block("if (!sums)", [*for_each_pixel(fetch), "return;"])
    if call := next(filter(_is_activation, walk([epilogue.store.value])), None):
        assert isinstance(call, Apply)
        argument, is_rough = call.arguments[0], epilogue.is_rough and call.function == "silu"
        lines += [
            "vec active[MOST_EPILOGUE_ROWS];",
            *for_each_pixel(lambda x: x.lines.append(f"active[i] = {writer.vector(argument, x)};")),
            f"in_turns(each_{'rough_' * is_rough}{call.function}, active, count);",
        ]
        known[call] = "active[i]"
    if not (rounding := _rounding_to_bytes(epilogue)):
        return lines + for_each_pixel(lambda body: writer.store(epilogue.store, body))

    scaled, zero_point = rounding

    def write(body: Scope) -> None:
        writer.written.add(memory := epilogue.store.memory)
        place = f"{writer.pointer(memory)} + ({writer.size(epilogue.store.index, body)})"
        body.lines.append(f"write_uint8({place}, 1, bytes[i], lanes);")

    return [
        *lines,
        "vec scaled[MOST_EPILOGUE_ROWS];",
        "uint8_lanes bytes[MOST_EPILOGUE_ROWS];",
        *for_each_pixel(lambda x: x.lines.append(f"scaled[i] = {writer.vector(scaled, x)};")),
        f"quantize_to_bytes(bytes, scaled, count, {zero_point});",
        *for_each_pixel(write),
    ]


def _rounding_to_bytes(epilogue: KernelEpilogue) -> tuple[Expr, int] | None:
    """What is rounded, and the zero point, if the epilogue ends so."""
    if slope(epilogue.store.index, epilogue.channel) != 1:
        return None
    match epilogue.store.value:
        case Apply(DType.uint8, "exact_cast", (Apply(_, "quantize", (x, *numbers)),)):
            zero, *ends = (n.value if isinstance(n, Literal) else -1 for n in numbers)
            if ends == [0, 255] and zero in range(256):
                return x, int(zero)
    return None


def _prefetched_loads(epilogue: KernelEpilogue) -> list[Load]:
    loads = (x for x in walk([epilogue.store]) if isinstance(x, Load))
    return [
        x
        for x in loads
        if x.memory.buffer in epilogue.prefetched and epilogue.pixel in x.free
        if slope(x.index, epilogue.channel) == 1
    ]


def _is_activation(expr: Expr) -> bool:
    if not isinstance(expr, Apply) or expr.function not in BATCHED_ACTIVATIONS:
        return False
    return expr.dtype == DType.float32 and any(isinstance(x, Accumulator) for x in walk([expr]))


def initialiser(parameters: Parameters, writer: Writer) -> str:
    def spell(value: Size | float | str | Parameters) -> str:
        if isinstance(value, Mapping):
            return initialiser(value, writer)
        if isinstance(value, float):
            return literal(value, DType.float32)
        return value if isinstance(value, str) else writer.size(value + 0, Scope())

    return "{" + ", ".join(f".{name} = {spell(value)}" for name, value in parameters.items()) + "}"
