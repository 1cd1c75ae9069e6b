"""The shapes that each step of a Plan takes and gives, as a profile shows them."""

from collections.abc import Iterator

from castiron._format.step_map import Shapes
from castiron._ir.dynamic import all_nodes
from castiron._ir.graph import Value
from castiron._ir.sizes import Size, Symbol, symbols, upper
from castiron._lower.plan import Plan

_LONGEST_FORMULA = 16  # characters


def step_shapes(plan: Plan) -> Iterator[Shapes]:
    graph = plan.graph
    producers = {value: node for node in all_nodes(graph) for value in node.outputs}
    stored = {value for step in plan.steps for value in step.values}.union(plan.views)
    named = {symbol for value in graph.inputs for size in value.shape for symbol in symbols(size)}

    def operands(value: Value) -> list[Value]:
        return [x for x in producers[value].inputs if x.data is None] if value in producers else []

    for step in plan.steps:
        own = dict.fromkeys(step.values)
        # Back through the operators that are fused into it, to what lies in memory.
        inputs: list[Value] = []
        seen: set[Value] = set()
        pending = [x for value in own for x in operands(value)][::-1]
        while pending:
            if (value := pending.pop()) in seen:
                continue
            seen.add(value)
            if value in producers and (value in own or value not in stored):
                pending += reversed(operands(value))
            else:
                inputs.append(value)
        outputs = (value for value in own if value not in seen)
        yield Shapes(*([_text(x, named) for x in side] for side in (inputs, outputs)))


def _text(value: Value, named: set[Symbol]) -> str:
    def size_text(size: Size) -> str:
        is_plain = isinstance(size, int) or size in named
        is_short = symbols(size) <= named and len(str(size)) <= _LONGEST_FORMULA
        return str(size) if is_plain or is_short else f"≤{upper(size)}"

    return f"{value.dtype}[{', '.join(map(size_text, value.shape))}]"
