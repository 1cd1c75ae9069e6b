"""Writes the steps that bind, check, jump or call a delegate. They go straight into the entry."""

from collections.abc import Callable, Sequence

from castiron._backends.cpu.codegen.frame import Frame
from castiron._backends.cpu.codegen.spelling import literal, or_return
from castiron._ir.sizes import Size, bounds
from castiron._lower.control import Assert, Assign, Control, DelegateCall, Jump, Label, Next
from castiron._lower.memory import Memory, View
from castiron._support.dtypes import DType


def write_control(
    control: Control,
    frame: Frame,
    address: Callable[[Memory], str],
    regions: Sequence[tuple[str, bytes]],
) -> list[str]:
    slots = frame.slots

    def refusal(failure: str, message: str, blames_inputs: bool = True) -> str:
        kind = "CASTIRON_INPUT_FAULT + " * blames_inputs
        return f"if ({failure}) return {kind}{frame.writer.fault(message)};"

    def read(source: Memory | Size) -> str:
        return f"*({address(source)})" if isinstance(source, Memory) else slots.spell(source)

    def jump(target: Label) -> str:
        return f"*context->next_step = {frame.labels[target]};"

    def operand(view: View) -> str:
        shape = f"(const int64_t[]){{{', '.join(map(slots.spell, view.shape)) or 0}}}"
        return f"{{{address(view.memory)}, {shape}, {len(view.shape)}, {view.dtype.value}}}"

    lines = []
    match control:
        case Assign(symbol=symbol, source=source, message=message):
            slot = slots.spell(symbol)
            lines.append(f"{slot} = {read(source)};")
            if message:
                lowest, highest = (literal(bound, DType.int64) for bound in bounds(symbol))
                failure = f"{slot} < {lowest} || {slot} > {highest}"
                lines.append(refusal(failure, message, control.blames_inputs))
        case Assert(holds, message, blames_inputs):
            lines.append(refusal(f"!({slots.spell(holds)})", message, blames_inputs))
        case DelegateCall(region, inputs, outputs):
            arguments = f"{regions.index(region)}, operands, {len(inputs)}, {len(outputs)}"
            lines += [
                "const castiron_call_operand operands[] = {",
                *(f"    {operand(view)}," for view in inputs + outputs),
                "};",
                or_return(f"context->run_region(context->runtime, {arguments})"),
            ]
        case Next(target, index=index, count=count):
            lines.append(f"if (++{slots.spell(index)} < {slots.spell(count)}) {jump(target)}")
        case Jump(target, unless):
            lines.append(f"if (!({read(unless)})) {jump(target)}" if unless != 0 else jump(target))
    return lines
