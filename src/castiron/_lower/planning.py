"""From Graphs to Plans: lowers each method for a back end, and lays out its arena."""

from collections.abc import Mapping, Sequence

from castiron._ir.graph import Graph, Value
from castiron._ir.sizes import Size, product, symbols, upper
from castiron._lower import arena
from castiron._lower.control import Jump, Label
from castiron._lower.lowering.registry import lower_graph
from castiron._lower.memory import Buffer, Space, View, dense, temporary
from castiron._lower.plan import Plan, Step
from castiron._lower.scheduler import Packings, Scheduler
from castiron._lower.updates import update_in_place
from castiron._support.errors import CompileError
from castiron._support.spill import release

_MOST_ARENA_BYTES = 1 << 44  # an eighth of a process's addresses on x86-64


def plan_methods(backend: type[Scheduler], options: object, graphs: Sequence[Graph]) -> list[Plan]:
    """The method with the most arithmetic goes first, and so chooses how weights are packed."""
    release()  # all that the stages before have read
    packings = Packings(graphs)
    order = sorted(range(len(graphs)), key=lambda i: -sum(node.flops for node in graphs[i].nodes))
    plans = {i: _plan(backend, options, graphs[i], packings) for i in order}
    return [plans[i] for i in range(len(graphs))]


def _plan(backend: type[Scheduler], options: object, graph: Graph, packings: Packings) -> Plan:
    graph = update_in_place(graph)
    ports = [_port(value, number) for number, value in enumerate(graph.inputs + graph.outputs)]
    outputs = ports[len(graph.inputs) :]
    s = backend(graph, outputs, options, packings)
    s.views.update(zip(graph.inputs, ports, strict=False))
    for state in graph.state:
        buffer = Buffer(Space.state, state.value.dtype, state.initial.size, state.initial)
        s.views[state.value] = dense(buffer, state.value.shape)

    lower_graph(s, outputs)
    _write_back(s, graph)

    steps = s.fuse_steps(s.steps)
    lifetimes = _lifetimes(steps)
    offsets, size = arena.place(list(lifetimes.values()))
    if size > _MOST_ARENA_BYTES:
        raise _too_large(size, steps)
    placed = dict(zip(lifetimes, offsets, strict=True))
    kept = tuple(s.views[state.value].memory.buffer for state in graph.state)
    _, live_bytes = arena.peak(list(lifetimes.values()))
    working_bytes = _working_bytes(graph, steps, lifetimes)
    return Plan(graph, tuple(steps), kept, placed, size, live_bytes, working_bytes, s.views)


def _too_large(size: int, steps: Sequence[Step]) -> CompileError:
    uses = ((m.buffer, step.layer) for step in steps for m in step.work.memories())
    buffer, layer = max(uses, key=lambda use: (use[0].space == Space.arena, use[0].bytes))
    bounds = sorted(f"{symbol} can be {symbol.upper}" for symbol in symbols(buffer.used))
    place = (layer.module or "forward") + (f" ({layer.source})" if layer.source else "")
    return CompileError(
        f"{place}: the model needs {size >> 40} TiB of working memory, which no process can map"
        + (f", because {' and '.join(bounds)}. Lower the upper bound." if bounds else ".")
    )


def _working_bytes(
    graph: Graph, steps: Sequence[Step], lifetimes: Mapping[Buffer, arena.Lifetime]
) -> Size:
    """The outputs, and what is alive at the fullest step. Nothing counts that data may spare."""
    given = {symbol for value in graph.inputs for size in value.shape for symbol in symbols(size)}
    turns = [n for n, step in enumerate(steps) if isinstance(step.work, Jump | Label)]
    branches = range(turns[0], turns[-1]) if turns else ()
    certain = {
        buffer: life
        for buffer, life in lifetimes.items()
        if symbols(buffer.used) <= given and life.first not in branches
    }
    fullest, _ = arena.peak(list(certain.values()))
    alive = (b.used * b.dtype.itemsize for b, x in certain.items() if x.first <= fullest <= x.last)
    outputs = (product(value.shape) * value.dtype.itemsize for value in graph.outputs)
    return sum(size for size in (*alive, *outputs) if symbols(size) <= given)


def _port(value: Value, number: int) -> View:
    buffer = Buffer(Space.port, value.dtype, upper(product(value.shape)), port=number)
    return dense(buffer, value.shape)


def _write_back(s: Scheduler, graph: Graph) -> None:
    """A new value that is a view of something about to be overwritten is set aside first."""
    overwritten = {s.views[write.target].memory.buffer for write in graph.writes}
    pending = []
    for write in graph.writes:
        source, target = s.view(write.value), s.views[write.target]
        if source.memory.buffer in overwritten and not source.coincides(target):
            s.copy(source, source := temporary(source.dtype, source.shape))
        pending.append((source, target))
    for source, target in pending:
        s.copy(source, target)


def _lifetimes(steps: Sequence[Step]) -> Mapping[Buffer, arena.Lifetime]:
    spans: dict[Buffer, tuple[int, int]] = {}
    ends = list(range(len(steps)))  # the last step that may run beside each
    for number in reversed(range(1, len(steps))):
        if steps[number].is_concurrent:
            ends[number - 1] = ends[number]
    for number, step in enumerate(steps):
        for buffer in (memory.buffer for memory in step.work.memories()):
            if buffer.space == Space.arena:
                spans[buffer] = (spans.get(buffer, (number,))[0], ends[number])
    # What a loop reads from before its start, its next turn needs again, and what it leaves behind
    # may come from every turn. Inner loops end first.
    labels = {step.work: n for n, step in enumerate(steps) if isinstance(step.work, Label)}
    for end, step in enumerate(steps):
        if isinstance(step.work, Jump) and (start := labels[step.work.target]) < end:
            spans |= {
                b: (first, end) for b, (first, last) in spans.items() if first < start < last < end
            }
            spans |= {
                b: (start, last) for b, (first, last) in spans.items() if start < first < end < last
            }
    return {
        buffer: arena.Lifetime(arena.aligned(buffer.bytes), *span) for buffer, span in spans.items()
    }
