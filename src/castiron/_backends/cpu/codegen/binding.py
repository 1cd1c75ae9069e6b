"""Writes a method's first step, which finds its symbols' values and checks them."""

from collections.abc import Iterable, Iterator

from castiron._backends.cpu.codegen.expressions import Scope, Writer
from castiron._ir.graph import Graph
from castiron._ir.sizes import Size, Symbol, slope, substitute, symbols, upper
from castiron._ir.symbols import bind_symbols

_FITS_ANY_MACHINE = 64 << 20


class Slots:
    """The layout of `context->sizes`: the ports' dimensions, and then the symbols.

    The inputs' dimensions give some of the symbols, and later steps give those in `found`.
    """

    def __init__(self, graph: Graph, found: Iterable[Size] = ()) -> None:
        self.graph = graph
        self.given = [
            [Symbol("size", 0, upper(size)) for size in value.shape] for value in graph.inputs
        ]
        self.solutions = bind_symbols([value.shape for value in graph.inputs], self.given)
        flat = [symbol for shape in self.given for symbol in shape]
        first_output = len(flat)
        private = dict.fromkeys([*self.solutions, *(s for size in found for s in symbols(size))])
        self.private = len(private)
        outputs = [size for value in graph.outputs for size in value.shape]
        self.outputs = dict(enumerate(outputs, first_output))
        places = [*enumerate(flat), *enumerate(private, first_output + len(outputs))]
        self.numbers = {symbol: slot for slot, symbol in places}
        self.names = {symbol: f"context->sizes[{slot}]" for slot, symbol in places}

    def spell(self, size: Size) -> str:
        return Writer(0, []).size(size, Scope(indices=self.names))

    def comes_from_data(self, size: Size) -> bool:
        return not symbols(size) <= self.solutions.keys()


def write_binding(slots: Slots, writer: Writer, working_bytes: Size) -> list[str]:
    graph, spell = slots.graph, slots.spell
    lines = [f"{spell(symbol)} = {spell(value)};" for symbol, value in slots.solutions.items()]
    for actual, size, message in _agreements(slots):
        lines.append(f"if ({spell(actual)} != {spell(size)}) return {writer.fault(message)};")
    lines += (f"if (!({spell(g.holds)})) return {writer.fault(g.message)};" for g in graph.guards)
    if symbols(working_bytes) and upper(working_bytes) > _FITS_ANY_MACHINE:
        lines.append(f"castiron_report_working_bytes(context, {spell(working_bytes)});")
    # The runtime has set each output's dimensions to their upper bounds.
    return lines + write_output_sizes(slots, from_data=False)


def write_output_sizes(slots: Slots, from_data: bool) -> list[str]:
    return [
        f"context->sizes[{slot}] = {slots.spell(size)};"
        for slot, size in slots.outputs.items()
        if not isinstance(size, int) and slots.comes_from_data(size) == from_data
    ]


def _agreements(slots: Slots) -> Iterator[tuple[Symbol, Size, str]]:
    """Each given dimension that could differ from its stated size, and what to say if it does."""
    givers: dict[Symbol, str] = {}
    for value, given in zip(slots.graph.inputs, slots.given, strict=True):
        for axis, (size, actual) in enumerate(zip(value.shape, given, strict=True)):
            place = f"dimension {axis} of input '{value.name}'"
            gives = [s for s in symbols(size) if actual in symbols(slots.solutions[s])]
            if gives:
                givers[gives[0]] = place if size is gives[0] else f"{place}, which is {size}"
                step, rest = slope(size, gives[0]), substitute(size, {gives[0]: 0})
                if isinstance(step, int) and step != 1:
                    more = f"{rest % step} more than " if rest % step else ""
                    yield actual, size, f"{place} must be {more}a multiple of {step}"
            elif not isinstance(size, int):
                known = sorted(f"{s} comes from {givers[s]}" for s in symbols(size) if s in givers)
                known = [text for text in known if ".shape[" not in text]
                where = f", where {' and '.join(known)}" if known else ""
                yield actual, size, f"{place} must be {size}{where}"
