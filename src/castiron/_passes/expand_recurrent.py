"""Restates a recurrent layer as loops of plain operators, for wherever no kernel takes it."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from castiron._ir import dynamic, ops
from castiron._ir.builder import Builder
from castiron._ir.graph import Graph, Node, Value, constant
from castiron._ir.recurrent import Kind, Operands, Recurrent
from castiron._ir.rewrite import Rewriter, rewrite
from castiron._ir.sizes import Size, upper


def expand_recurrent(graph: Graph) -> Graph:
    def expand(b: Rewriter, node: Node) -> tuple[Value, ...] | None:
        if not isinstance(op := node.op, Recurrent):
            return None
        return as_loops(b, op.kind, op.reverse, op.operands(node.inputs))

    return rewrite(graph, expand)


def as_loops(
    b: Builder, kind: Kind, reverse: Sequence[bool], x: Operands[Value]
) -> tuple[Value, ...]:
    """One loop for each direction."""
    time, batch, _ = x.gates.shape
    masks = []
    if x.lengths:
        times = b.reshape(b.add(ops.Arange(0, time, 1)), (time, 1, 1))
        masks.append(b.apply("lt", times, b.reshape(x.lengths, (batch, 1))))

    weight = x.weight
    if weight.data is not None and weight.dtype != x.gates.dtype:
        scale: Any = x.scale.data if x.scale else 1
        weight = constant(weight.data.astype(np.float32) * scale)

    def run(direction: int, gates: Value) -> tuple[Value, ...]:
        def in_order(sequence: Value) -> Value:
            return b.slice(sequence, 0, time - 1, time, -1) if reverse[direction] else sequence

        state = [_entry(b, each, direction) for each in (x.hidden, x.cell) if each]
        own = [each and _entry(b, each, direction) for each in (weight, x.bias, x.projection)]
        *last, y = _loop(b, kind, state, list(map(in_order, (gates, *masks))), own)
        return in_order(y), *(b.with_rank(each, 3) for each in last)

    found = (run(*pair) for pair in enumerate(_chunks(b, x.gates, len(reverse), 2)))
    outputs, *states = zip(*found, strict=True)
    return b.concat(outputs, 2), *(b.concat(each, 0) for each in states)


def _loop(
    b: Builder,
    kind: Kind,
    state: Sequence[Value],
    sequences: Sequence[Value],
    parameters: Sequence[Value | None],
) -> tuple[Value, ...]:
    body = Builder()
    body.origin = b.origin
    old = [Value(each.type) for each in state]
    gates, *masks = (Value(dynamic.row_of(each.type)) for each in sequences)
    passed = {each: Value(each.type) for each in parameters if each and each.data is None}
    weight, bias, projection = (each and passed.get(each, each) for each in parameters)
    assert weight
    new = _step(body, kind, gates, weight, bias, *old)
    y = new[0] = body.add(ops.Linear(), new[0], projection) if projection else new[0]
    for is_active in masks:
        y = body.apply("where", is_active, y, 0)
        new = [body.apply("where", is_active, *pair) for pair in zip(new, old, strict=True)]
    graph = Graph((*old, gates, *masks, *passed.values()), tuple(body.nodes), (*new, y))
    return b.add_many(dynamic.For(graph, len(state), len(sequences)), *state, *sequences, *passed)


def _step(
    b: Builder,
    kind: Kind,
    gates: Value,
    weight: Value,
    bias: Value | None,
    hidden: Value,
    *cell: Value,
) -> list[Value]:
    add, mul, sigmoid, tanh, linear = (
        *(functools.partial(b.apply, name) for name in ("add", "mul", "sigmoid", "tanh")),
        functools.partial(b.add, ops.Linear()),
    )
    if kind.startswith("gru"):
        units = hidden.shape[1]
        first = weight if kind == "gru" else _part(b, weight, 0, 2 * units)
        products = _chunks(b, linear(hidden, first), 3 if kind == "gru" else 2, 1)
        *others, new = _chunks(b, gates, 3, 1)
        reset, update = (sigmoid(add(*pair)) for pair in zip(others, products, strict=False))
        if kind == "gru":
            recalled = mul(reset, add(products[2], bias) if bias else products[2])
        else:
            recalled = linear(mul(reset, hidden), _part(b, weight, 2 * units, units))
        new = tanh(add(new, recalled))
        return [add(new, mul(update, b.apply("sub", hidden, new)))]
    gates = add(gates, linear(hidden, weight))
    if kind != "lstm":
        return [b.apply(kind.removeprefix("rnn_"), gates)]
    admit, forget, new, output = _chunks(b, gates, 4, 1)
    new = add(mul(sigmoid(forget), cell[0]), mul(sigmoid(admit), tanh(new)))
    return [mul(sigmoid(output), tanh(new)), new]


def _part(b: Builder, x: Value, start: Size, length: Size) -> Value:
    """Weights must still be constants inside a loop, so that kernels can pack them."""
    if x.data is None:
        return b.slice(x, 0, start, length)
    return constant(x.data[upper(start) : upper(start + length)], x.dtype)


def _entry(b: Builder, x: Value, place: int) -> Value:
    part = _part(b, x, place, 1)
    return b.reshape(part, x.shape[1:]) if part.data is None else constant(part.data[0], x.dtype)


def _chunks(b: Builder, x: Value, count: int, axis: int) -> list[Value]:
    size = x.shape[axis] // count
    return [b.slice(x, axis, place * size, size) for place in range(count)]
