"""Writes a method's first step, which finds its symbols' values and checks them."""

from castiron._codegen.expressions import Scope, Writer
from castiron._graph.graph import Graph
from castiron._graph.sizes import Size, Symbol, upper
from castiron._graph.symbols import bind_symbols


class Slots:
    """The layout of `context->sizes`: the ports' dimensions, and then the symbols."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.given = [
            [Symbol("size", 0, upper(size)) for size in value.shape] for value in graph.inputs
        ]
        self.solutions = bind_symbols([value.shape for value in graph.inputs], self.given)
        flat = [symbol for shape in self.given for symbol in shape]
        self.first_output = len(flat)
        self.private = len(self.solutions)
        first_private = len(flat) + sum(value.rank for value in graph.outputs)
        places = [*enumerate(flat), *enumerate(self.solutions, first_private)]
        self.names = {symbol: f"context->sizes[{slot}]" for slot, symbol in places}

    def spell(self, size: Size) -> str:
        return Writer(0, []).size(size, Scope(indices=self.names))


def write_binding(slots: Slots, writer: Writer) -> list[str]:
    graph, spell = slots.graph, slots.spell
    lines = [f"{spell(symbol)} = {spell(value)};" for symbol, value in slots.solutions.items()]
    for value, given in zip(graph.inputs, slots.given, strict=True):
        for axis, (size, actual) in enumerate(zip(value.shape, given, strict=True)):
            if not isinstance(size, int) and slots.solutions.get(size) is not actual:  # type: ignore[call-overload]
                fault = writer.fault(f"dimension {axis} of input '{value.name}' must be {size}")
                lines.append(f"if ({spell(actual)} != {spell(size)}) return {fault};")
    lines += (f"if (!({spell(g.holds)})) return {writer.fault(g.message)};" for g in graph.guards)
    outputs = (size for value in graph.outputs for size in value.shape)
    for slot, size in enumerate(outputs, slots.first_output):
        if not isinstance(size, int):
            lines.append(f"context->sizes[{slot}] = {spell(size)};")
    return lines
