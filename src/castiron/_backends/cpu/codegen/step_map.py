"""Writes down where the generated code leaves each value, and which steps feed which."""

from collections.abc import Iterator, Mapping

from castiron._format.step_map import ArenaBuffer, Formula, Result, Shapes, StepFacts, StepMap
from castiron._ir.graph import Graph, Value
from castiron._ir.sizes import Operation, Polynomial, Size, Symbol, symbols
from castiron._lower.memory import Buffer, Space
from castiron._lower.plan import Plan
from castiron._lower.shapes import step_shapes
from castiron._lower.updates import Snapshot


def map_steps(
    plan: Plan, offsets: Mapping[Buffer, int], slots: Mapping[Symbol, int], step_count: int
) -> StepMap:
    """`step_count` includes the steps that bind and report sizes, before and after the plan's."""
    graph = plan.graph
    finished_at = {value: n for n, step in enumerate(plan.steps, 1) for value in step.values}
    sources, from_inputs = _sources(graph, finished_at), _from_inputs(graph)
    own = (value for value, node in graph.producers.items() if not isinstance(node.op, Snapshot))
    numbers = {value: number for number, value in enumerate(own)}

    def result(value: Value) -> Iterator[Result]:
        # What sizes alone decide is a constant in a model that is traced at one size.
        if value not in from_inputs or value not in plan.views or not graph.users.get(value):
            return
        node, view = graph.producers[value], plan.views[value]
        buffer = view.memory.buffer
        if buffer.space != Space.port and buffer not in offsets:  # it lives only in a line buffer
            return
        offset = offsets.get(buffer, 0) + view.memory.offset * value.dtype.itemsize
        known = all(symbols(x) <= slots.keys() for x in (offset, *view.shape, *view.strides))
        if known and value in numbers and buffer.space != Space.weights:
            yield Result(
                node.origin.module,
                node.op.name,
                node.origin.source,
                view.dtype.name,
                buffer.port if buffer.space == Space.port else buffer.space.name,
                _formula(offset, slots),
                [_formula(size, slots) for size in view.shape],
                [_formula(size, slots) for size in view.strides],
                numbers[value],
            )

    facts = [StepFacts()] * step_count
    for number, step in enumerate(plan.steps, 1):
        nodes = [graph.producers[value] for value in step.values if value in graph.producers]
        reads = {n for node in nodes for x in node.inputs for n in sources.get(x, ())} - {number}
        if number > 1 and (not nodes or set(plan.steps[number - 2].values) & set(step.values)):
            reads.add(number - 1)  # a later part of the same operator, or of a branch or loop
        whole = (value for value in dict.fromkeys(step.values) if finished_at[value] == number)
        buffers = {memory.buffer for memory in step.work.memories()}
        weights = sum(buffer.bytes for buffer in buffers if _holds_weights(buffer))
        facts[number] = StepFacts(sorted(reads), weights, [x for v in whole for x in result(v)])
    shapes = [Shapes()] * step_count
    shapes[1 : len(plan.steps) + 1] = step_shapes(plan)
    return StepMap(facts, _arena(plan), shapes)


def _holds_weights(buffer: Buffer) -> bool:
    """Kernels share a row of zeros, which stands for padding."""
    return buffer.space == Space.weights and (buffer.data is None or bool(buffer.data.any()))


def _sources(graph: Graph, finished_at: Mapping[Value, int]) -> dict[Value, set[int]]:
    """The steps behind each value. A view, or a value that is fused, passes on its operands'."""
    sources = {value: {0} for value in graph.inputs}
    for node in graph.nodes:
        behind = {step for value in node.inputs for step in sources.get(value, ())}
        for value in node.outputs:
            sources[value] = {finished_at[value]} if value in finished_at else behind
    return sources


def _from_inputs(graph: Graph) -> set[Value]:
    found = set(graph.inputs)
    for node in graph.nodes:
        if not found.isdisjoint(node.inputs):
            found.update(node.outputs)
    return found.difference(graph.inputs)


def _arena(plan: Plan) -> list[ArenaBuffer]:
    users: dict[Buffer, list[int]] = {buffer: [] for buffer in plan.offsets}
    for number, step in enumerate(plan.steps, 1):
        for memory in step.work.memories():
            users.get(memory.buffer, []).append(number)
    return [ArenaBuffer(plan.offsets[b], b.bytes, used[0], used[-1]) for b, used in users.items()]


def _formula(size: Size, slots: Mapping[Symbol, int]) -> Formula:
    match size:
        case Symbol():
            return ["size", slots[size]]
        case Operation():
            return [size.function, _formula(size.left, slots), _formula(size.right, slots)]
        case Polynomial():
            terms = (["*", n, *(_formula(x, slots) for x in atoms)] for atoms, n in size.terms)
            return ["+", *terms]
    assert isinstance(size, int)
    return int(size)
