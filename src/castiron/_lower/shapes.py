"""The shapes that each step of a Plan takes and gives, as a profile shows them."""

from collections.abc import Collection, Iterator

from castiron._format.step_map import Shapes
from castiron._ir.dynamic import all_nodes
from castiron._ir.graph import Value
from castiron._ir.sizes import Size, Symbol, symbols, upper
from castiron._lower.plan import Plan


def step_shapes(plan: Plan) -> Iterator[Shapes]:
    graph = plan.graph
    producers = {value: node for node in all_nodes(graph) for value in node.outputs}
    stored = {value for step in plan.steps for value in step.values}.union(plan.views)
    named = {symbol for value in graph.inputs for size in value.shape for symbol in symbols(size)}

    for step in plan.steps:
        own = dict.fromkeys(step.values)
        # Back through the operators that are fused into it, to what lies in memory.
        inputs: list[Value] = []
        seen, pending = (
            set[Value](),
            [x for v in own if v in producers for x in producers[v].inputs],
        )
        pending.reverse()
        while pending:
            if (value := pending.pop()) in seen or value.data is not None:
                continue
            seen.add(value)
            if value in producers and (value in own or value not in stored):
                pending += reversed(producers[value].inputs)
            else:
                inputs.append(value)
        outputs = (value for value in own if value not in seen)
        yield Shapes(*([_text(x, named) for x in side] for side in (inputs, outputs)))


def _text(value: Value, named: Collection[Symbol]) -> str:
    def size_text(size: Size) -> str:
        return str(size) if isinstance(size, int) or size in named else f"≤{upper(size)}"

    return f"{value.dtype}[{', '.join(map(size_text, value.shape))}]"
