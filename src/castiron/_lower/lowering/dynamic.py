"""Sizes that come from data, branches and loops."""

from collections.abc import Sequence

from castiron._ir import dynamic
from castiron._ir.graph import Graph, Node
from castiron._ir.sizes import Shape, Size
from castiron._lower import loops
from castiron._lower.control import Assert, Assign, Jump, Label
from castiron._lower.lowering.reductions import reduction
from castiron._lower.lowering.registry import lower_graph, lowers
from castiron._lower.memory import View, dense, temporary
from castiron._lower.requests import Select
from castiron._lower.scheduler import Scheduler
from castiron._support.dtypes import DType


@lowers(dynamic.Bind)
def bind(s: Scheduler, op: dynamic.Bind, node: Node) -> None:
    number = s.views[node.output] = s.view(node.inputs[0])
    s.add_step(
        Assign(op.symbol, number.memory, op.message, not op.has_default_bound), "bind a size"
    )


@lowers(dynamic.Check)
def check(s: Scheduler, op: dynamic.Check, _: Node) -> None:
    s.add_step(Assert(op.holds, op.message, op.blames_inputs), "check sizes")


@lowers(dynamic.CheckFinite)
def check_finite(s: Scheduler, op: dynamic.CheckFinite, node: Node) -> None:
    (x,) = node.inputs
    view = s.view(x)
    if not x.rank:
        view = View(view.memory, (1,), (0,))
    axes = range(len(view.shape))
    # Times zero, a finite number adds nothing, and any other adds NaN.
    total = reduction(s, "add", lambda i: loops.load(view, i) * 0, view.shape, view.order, axes)

    def checked(index: Shape) -> list[loops.Expr]:
        found = total(index)
        return [loops.require(found, loops.apply("eq", found, 0), op.message)]

    s.fill([temporary(x.dtype, (1,) * len(axes))], checked, "check_finite")


@lowers(dynamic.Nonzero, dynamic.NMS)
def select(s: Scheduler, op: dynamic.Selection, node: Node) -> None:
    result = s.add_index_kernel(Select(op, tuple(map(s.dense_view, node.inputs))))
    s.add_step(Assign(op.count, result.memory), "bind a size", "count")
    s.views[node.output] = result.slice(0, 1, op.count)


@lowers(dynamic.Branch)
def branch(s: Scheduler, op: dynamic.Branch, node: Node) -> None:
    test, *operands = map(s.view, node.inputs)
    results = [temporary(value.dtype, value.shape) for value in node.outputs]
    s.views.update(zip(node.outputs, results, strict=True))

    def arm(graph: Graph) -> None:
        pairs = list(zip(results, graph.outputs, strict=True))
        _inline(s, graph, operands, [dense(to.memory.buffer, x.shape) for to, x in pairs])
        sizes: list[tuple[Size, Size]] = [
            pair for to, x in pairs for pair in zip(to.shape, x.shape, strict=True)
        ]
        for merged, size in sizes:
            if merged in op.binds:
                s.add_step(Assign(merged, size), "bind a size")

    otherwise, end = Label(), Label()
    s.add_step(Jump(otherwise, unless=test.memory), "branch")
    arm(op.if_true)
    s.add_step(Jump(end), "jump")
    s.add_step(otherwise, "label")
    arm(op.if_false)
    s.add_step(end, "label")


@lowers(dynamic.While)
def while_loop(s: Scheduler, op: dynamic.While, node: Node) -> None:
    operands = list(map(s.view, node.inputs))
    carried, following = (
        [temporary(value.dtype, value.shape) for value in node.outputs] for _ in range(2)
    )
    s.views.update(zip(node.outputs, carried, strict=True))
    for first, destination in zip(operands, carried, strict=False):
        s.copy(first, destination)
    operands[: len(carried)] = carried

    start, end, holds = Label(), Label(), temporary(DType.bool, ())
    s.add_step(start, "label")
    _inline(s, op.condition, operands, [holds])
    s.add_step(Jump(end, unless=holds.memory), "branch")
    _inline(s, op.body, operands, following)
    for new, destination in zip(following, carried, strict=True):
        s.copy(new, destination)
    s.add_step(Jump(start), "jump")
    s.add_step(end, "label")


@lowers(dynamic.For)
def for_loop(s: Scheduler, op: dynamic.For, node: Node) -> None:
    """Each turn writes its entries where they stay. What is carried alternates in two places."""
    initial, sequences, fixed = op.split(list(map(s.view, node.inputs)))
    count = sequences[0].shape[0]
    pairs = [temporary(x.dtype, (2, *x.shape)) for x in initial]
    stacks = list(map(s.destination, node.outputs[op.carried :]))
    s.views.update(zip(node.outputs, [*_entries(pairs, 0), *stacks], strict=True))
    for first, place in zip(initial, _entries(pairs, count % 2), strict=True):
        s.copy(first, place)
    with s.repeated(count) as turn:
        old, new = (_entries(pairs, (count - turn + n) % 2) for n in range(2))
        inputs = [*old, *_entries(sequences, turn), *fixed]
        _inline(s, op.body, inputs, [*new, *_entries(stacks, turn)])


def _entries(views: Sequence[View], index: Size) -> list[View]:
    return [View(x.slice(0, index, 1).memory, x.shape[1:], x.strides[1:]) for x in views]


def _inline(s: Scheduler, graph: Graph, inputs: Sequence[View], outputs: Sequence[View]) -> None:
    inner = type(s)(graph, outputs, s.options, s.packings)
    inner.views.update(zip(graph.inputs, inputs, strict=True))
    lower_graph(inner, outputs)
    s.steps += inner.steps
