"""`torch.cond`, `torch.while_loop`, `scan` and `map`, as nodes that hold graphs."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from castiron._frontends.torch.frame import Frame
from castiron._frontends.torch.scalars import as_tensor
from castiron._frontends.torch.symbolic import Sizes
from castiron._ir import dynamic
from castiron._ir.graph import Graph, TensorType, Value
from castiron._ir.rewrite import drop_dead_code
from castiron._ir.sizes import Size, Symbolic, lower, symbols, upper
from castiron._reference.tensors import Unsupported
from castiron._support.dtypes import DType

# Converts a module into the frame of these sizes, and gives its results for these operands.
Inline = Callable[[Sizes, fx.GraphModule, Sequence[Any]], Sequence[Any]]


def _is_variable(operand: Any) -> bool:
    return isinstance(operand, Value) and operand.data is None


def _as_value(c: Frame, result: Any) -> Value:
    if isinstance(result, Value):
        return result
    if not isinstance(result, int | Symbolic):
        raise Unsupported(f"a branch or a loop can give tensors and integers, not {result}")
    return as_tensor(c, result, DType.int64)


class _Nested:
    """A graph in the making. Constants stay constants in it, so that kernels can pack them."""

    def __init__(self, outer: Sizes, operands: Sequence[Any], carried: int = 0) -> None:
        self.frame = Frame(outer.frame)
        self.sizes = Sizes(self.frame, outer.ranges, outer.known)
        passed = [place < carried or _is_variable(x) for place, x in enumerate(operands)]
        if not all(isinstance(x, Value | int | float | Symbolic) for x in operands):
            raise Unsupported("a float from data must enter a branch or a loop as a tensor")
        pairs = list(zip(operands, passed, strict=True))
        self.arguments = [x for x, is_passed in pairs if is_passed]
        self.operands = [Value(x.type) if is_passed else x for x, is_passed in pairs]
        self.inputs = tuple(x for x, p in zip(self.operands, passed, strict=True) if p)

    def graph(self, outputs: Sequence[Value]) -> Graph:
        return drop_dead_code(Graph(self.inputs, tuple(self.frame.nodes), tuple(outputs)))


def _cond(
    sizes: Sizes, inline: Inline, test: Any, if_true: Any, if_false: Any, operands: Sequence[Any]
) -> Sequence[Any]:
    c = sizes.frame
    test = c.reshape(c.tensor(test, DType.bool), ())
    if test.data is not None:
        return inline(sizes, if_true if test.data else if_false, operands)
    graphs = []
    for module in (if_true, if_false):
        branch = _Nested(sizes, operands)
        results = inline(branch.sizes, module, branch.operands)
        graphs.append(branch.graph([_as_value(branch.frame, x) for x in results]))
    made = add_branch(c, test, graphs, branch.arguments)
    return [x if isinstance(r, Value) else c.bind(x) for x, r in zip(made, results, strict=True)]


def add_branch(
    c: Frame, test: Value, graphs: Sequence[Graph], arguments: Sequence[Value]
) -> tuple[Value, ...]:
    """The graph for true comes first. A size in which their results differ becomes a symbol."""
    inner = {symbol for graph in graphs for symbol in dynamic.bound_symbols(graph)}
    new: list[Size] = []

    def merged(left: Size, right: Size) -> Size:
        if left == right and inner.isdisjoint(symbols(left)):
            return left
        lowest = max(min(lower(left), lower(right)), 0)
        new.append(c.symbol("size", lowest, max(upper(left), upper(right))))
        return new[-1]

    types = tuple(
        TensorType(left.dtype, tuple(map(merged, left.shape, right.shape)))
        for left, right in zip(graphs[0].outputs, graphs[1].outputs, strict=True)
    )
    return c.add_many(dynamic.Branch(graphs[0], graphs[1], types, tuple(new)), test, *arguments)


def _while_loop(
    sizes: Sizes, inline: Inline, test: Any, step: Any, carried: Sequence[Any], fixed: Sequence[Any]
) -> Sequence[Any]:
    c = sizes.frame
    initial = [_as_value(c, x) for x in carried]

    def like_carried(frame: Frame, values: Sequence[Value]) -> list[Any]:
        pairs = zip(values, carried, strict=False)
        return [x if isinstance(like, Value) else frame.bind(x) for x, like in pairs]

    def run(module: fx.GraphModule) -> tuple[_Nested, Sequence[Any]]:
        part = _Nested(sizes, [*initial, *fixed], len(initial))
        operands = [*like_carried(part.frame, part.operands), *part.operands[len(initial) :]]
        return part, inline(part.sizes, module, operands)

    head, (holds,) = run(test)
    condition = head.graph([head.frame.reshape(head.frame.tensor(holds, DType.bool), ())])
    body, results = run(step)
    following = []
    for result, first in zip(results, initial, strict=True):
        value = _as_value(body.frame, result)
        following.append(body.sizes.conformed(value, first.type))
    loop = dynamic.While(condition, body.graph(following))
    return like_carried(c, c.add_many(loop, *body.arguments))


def _scan(
    sizes: Sizes, inline: Inline, step: Any, carried: Any, inputs: Sequence[Value], fixed: Any
) -> Sequence[Any]:
    c = sizes.frame
    initial = [_as_value(c, x) for x in carried]
    rows = [Value(dynamic.row_of(x.type)) for x in inputs]
    body = _Nested(sizes, [*initial, *rows, *fixed], len(initial) + len(rows))
    results = [_as_value(body.frame, x) for x in inline(body.sizes, step, body.operands)]
    results[: len(initial)] = map(body.sizes.conformed, results, (x.type for x in initial))
    graph = body.graph(results)
    inner = set(dynamic.bound_symbols(graph))
    if any(inner & symbols(size) for x in results for size in x.shape):
        raise Unsupported("each turn must give the same shapes, but data decides one of them")
    loop = dynamic.For(graph, len(initial), len(rows))
    return c.add_many(loop, *initial, *inputs, *loop.split(body.arguments)[2])


def _map(sizes: Sizes, inline: Inline, step: Any, inputs: Any, fixed: Any) -> Sequence[Any]:
    return _scan(sizes, inline, step, (), inputs, fixed)


def _associative_scan(
    sizes: Sizes, inline: Inline, combine: Any, inputs: Sequence[Value], fixed: Any
) -> Sequence[Any]:
    """One entry after another, which is one of the orders that it allows."""

    def twice(*arguments: Any) -> Sequence[Any]:
        return [*inline(*arguments)] * 2

    c = sizes.frame
    heads = [c.slice(x, 0, 0, 1) for x in inputs]
    first = [c.reshape(x, x.shape[1:]) for x in heads]
    rest = [c.slice(x, 0, 1, x.shape[0] - 1) for x in inputs]
    tails = _scan(sizes, twice, combine, first, rest, fixed)[len(inputs) :]
    return [c.concat(pieces, 0) for pieces in zip(heads, tails, strict=True)]


# Each takes the sizes, an Inline and the node's arguments.
CONTROL_FLOW: Mapping[Any, Callable[..., Sequence[Any]]] = {
    torch.ops.higher_order.cond: _cond,
    torch.ops.higher_order.while_loop: _while_loop,
    torch.ops.higher_order.scan: _scan,
    torch.ops.higher_order.map_impl: _map,
    torch.ops.higher_order.associative_scan: _associative_scan,
}
