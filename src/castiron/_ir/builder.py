"""Appends nodes to a graph in the making, leaving out those that would change nothing."""

import functools
from collections.abc import Iterable, Sequence

import numpy as np

from castiron._ir import ops
from castiron._ir.graph import Node, Op, Origin, Value, constant
from castiron._ir.sizes import Size
from castiron._support.dtypes import DType


class Builder:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.producers: dict[Value, Node] = {}
        self.origin = Origin()

    def append(self, node: Node) -> tuple[Value, ...]:
        self.nodes.append(node)
        self.producers.update(dict.fromkeys(node.outputs, node))
        return node.outputs

    def add_many(self, op: Op, *inputs: Value) -> tuple[Value, ...]:
        types = op.results(*(value.type for value in inputs))
        return self.append(Node(op, inputs, tuple(map(Value, types)), self.origin))

    def add(self, op: Op, *inputs: Value) -> Value:
        (output,) = self.add_many(op, *inputs)
        return output

    def source(self, value: Value, kind: type[Op]) -> Node | None:
        """The node that makes `value`, if it is of this kind."""
        node = self.producers.get(value)
        return node if node and isinstance(node.op, kind) else None

    def scalar(self, number: float | Size, dtype: DType) -> Value:
        if isinstance(number, int | float):
            return self.cast(constant(np.array(number)), dtype)
        return self.cast(self.reshape(self.add(ops.Arange(number, 1, 1)), ()), dtype)

    def apply(self, function: str, *operands: Value | float | Size) -> Value:
        """A pointwise function. Numbers take the dtype of the last tensor."""
        dtype = [operand for operand in operands if isinstance(operand, Value)][-1].dtype
        values = (x if isinstance(x, Value) else self.scalar(x, dtype) for x in operands)
        return self.add(ops.Pointwise(function), *values)

    def combine(self, function: str, operands: Iterable[Value]) -> Value:
        return functools.reduce(functools.partial(self.apply, function), operands)

    def cast(self, x: Value, dtype: DType) -> Value:
        return x if x.dtype == dtype else self.add(ops.Cast(dtype), x)

    def reshape(self, x: Value, shape: Iterable[Size]) -> Value:
        shape = tuple(shape)
        if earlier := self.source(x, ops.Reshape):
            x = earlier.inputs[0]
        return x if x.shape == shape else self.add(ops.Reshape(shape), x)

    def with_rank(self, x: Value, rank: int) -> Value:
        return self.reshape(x, (1,) * (rank - x.rank) + x.shape)

    def expand(self, x: Value, shape: Iterable[Size]) -> Value:
        shape = tuple(shape)
        x = self.with_rank(x, len(shape))
        return x if x.shape == shape else self.add(ops.Expand(shape), x)

    def permute(self, x: Value, order: Iterable[int]) -> Value:
        order = tuple(order)
        if (earlier := self.producers.get(x)) and isinstance(earlier.op, ops.Permute):
            x, order = earlier.inputs[0], tuple(earlier.op.order[axis] for axis in order)
        return x if order == tuple(range(x.rank)) else self.add(ops.Permute(order), x)

    def transpose(self, x: Value, first: int, second: int) -> Value:
        order = list(range(x.rank))
        order[first], order[second] = order[second], order[first]
        return self.permute(x, order)

    def slice(self, x: Value, axis: int, start: Size, length: Size, step: int = 1) -> Value:
        if (start, length, step) == (0, x.shape[axis], 1):
            return x
        return self.add(ops.Slice(axis, start, length, step), x)

    def concat(self, pieces: Sequence[Value], axis: int) -> Value:
        pieces = [piece for piece in pieces if piece.shape[axis] != 0] or pieces[:1]
        return pieces[0] if len(pieces) == 1 else self.add(ops.Concat(axis), *pieces)
