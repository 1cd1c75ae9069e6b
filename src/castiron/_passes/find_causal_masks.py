"""Reads the arithmetic that makes an attention mask, and drops the mask where it can prove that it
is causal or hides nothing. Hidden keys are then not read, so a NaN among them reaches fewer rows.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from castiron._ir import ops
from castiron._ir.attention import Attention
from castiron._ir.dynamic import Check
from castiron._ir.graph import Graph, Node, Value
from castiron._ir.rewrite import Rewriter, rewrite
from castiron._ir.sizes import (
    Operation,
    Shape,
    Size,
    Symbol,
    lower,
    slope,
    substitute,
    symbols,
    upper,
)
from castiron._support.dtypes import DType

# A condition holds where none of its margins is negative. None stands for one that cannot be read.
Margins = list[Size] | None

_HIDES = -1e30  # models use the lowest float32 in place of minus infinity
_DEEPEST = 24


def find_causal_masks(graph: Graph) -> Graph:
    return rewrite(graph, functools.partial(_unmask, [0, *_checked_margins(graph)]))


def _unmask(known: Sequence[Size], b: Rewriter, node: Node) -> Value | None:
    if not isinstance(op := node.op, Attention) or len(node.inputs) < 4:
        return None
    q, k, v, mask = node.inputs
    if op.result(q.type, k.type, v.type) != node.output.type:
        return None
    shape = (*node.output.shape[:-1], k.shape[-2])
    index = tuple(0 if size == 1 else Symbol("index", 0, upper(size) - 1) for size in shape)
    if (margins := _Element(b, mask, ops.broadcast_index(index, mask.shape)).visible()) is None:
        return None
    lasts = {at: size - 1 for at, size in zip(index, shape, strict=True) if isinstance(at, Symbol)}
    match list({margin for margin in margins if not _never_negative(margin, lasts, known)}):
        case []:
            return b.add(op, q, k, v)
        case [margin] if not op.causal:
            past = margin - index[-2] + index[-1]
            if symbols(past).isdisjoint(lasts) and lower(past) >= 0:
                return b.add(replace(op, causal=True, past=past), q, k, v)
    return None


def _checked_margins(graph: Graph) -> Iterator[Size]:
    """Sizes that are not negative in any call that succeeds."""
    checks = (node.op.holds for node in graph.nodes if isinstance(node.op, Check))
    for holds in (*checks, *(guard.holds for guard in graph.guards)):
        match holds:
            case Operation("min", Operation("max", positive, 0), 1):
                yield positive - 1


def _never_negative(margin: Size, lasts: dict[Symbol, Size], known: Sequence[Size]) -> bool:
    for at, last in lasts.items():
        if not isinstance(step := slope(margin, at), int):
            return False
        margin = substitute(margin, {at: last if step < 0 else 0})
    return any(lower(margin - other) >= 0 for other in known)


class _Element:
    """The element of a tensor at a symbolic index, traced back through views."""

    def __init__(self, b: Rewriter, value: Value, index: Shape, depth: int = 0) -> None:
        while node := b.producers.get(value):
            if (earlier := node.op.source_index(index, *node.types)) is None:
                break
            value, index = node.inputs[0], earlier
        self._b, self._value, self._index, self._depth = b, value, index, depth
        self._node = node if depth < _DEEPEST else None

    def visible(self) -> Margins:
        """Where an additive mask is zero, provided that it hides all else."""
        if (data := self._value.data) is not None:
            is_plain = np.all((data == 0) | (data <= _HIDES))
            return _triangle(data == 0, self._index) if is_plain else None
        match self._call():
            case ["where", condition, first, second]:
                match first.visible(), second.visible():
                    case [[], [-1]]:
                        return condition.true()
                    case [[-1], []]:
                        return _negated(condition.true())
        return None

    def true(self) -> Margins:
        if (data := self._value.data) is not None:
            return _triangle(data, self._index)
        match self._call():
            case ["bitwise_and", left, right]:
                first, second = left.true(), right.true()
                return None if first is None or second is None else first + second
            case [("le" | "lt" | "ge" | "gt") as name, left, right]:
                small, large = (x.integer() for x in (left, right)[:: 1 if "l" in name else -1])
                if small is not None and large is not None:
                    return [large - small - int("t" in name)]
        return None

    def integer(self) -> Size | None:
        if self._value.dtype != DType.int64:
            return None
        if (data := self._value.data) is not None:
            return _progression(data, self._index)
        if self._node and isinstance(op := self._node.op, ops.Arange):
            return op.start + self._index[0] * op.step
        match self._call():
            case [("add" | "sub") as name, left, right]:
                first, second = left.integer(), right.integer()
                if first is not None and second is not None:
                    return first + second if name == "add" else first - second
        return None

    def _call(self) -> tuple[str, *tuple["_Element", ...]]:
        """The pointwise function that makes it, and its operands."""
        if not self._node or not isinstance(self._node.op, ops.Pointwise):
            return ("",)
        operands = (
            _Element(self._b, x, ops.broadcast_index(self._index, x.shape), self._depth + 1)
            for x in self._node.inputs
        )
        return (self._node.op.name, *operands)


def _negated(margins: Margins) -> Margins:
    return [-margins[0] - 1] if margins and len(margins) == 1 else None


def _triangle(data: np.ndarray, index: Shape) -> Margins:
    """Reads constant booleans that are all alike, or true on one side of a diagonal."""
    if data.all() or not data.any():
        return [] if data.all() else [-1]
    if data.ndim < 2:
        return None
    for lower_side, sign in ((data, lambda margins: margins), (~data, _negated)):
        diagonal = int(lower_side[(0,) * (data.ndim - 1)].sum()) - 1
        if np.all(lower_side == np.tri(data.shape[-2], data.shape[-1], diagonal, bool)):
            return sign([diagonal + index[-2] - index[-1]])
    return None


def _progression(data: np.ndarray, index: Shape) -> Size | None:
    """Reads constant integers that grow steadily along each axis."""
    if not data.size:
        return None
    found: Size = int(data.flat[0])
    for axis, at in enumerate(index):
        steps = np.unique(np.diff(data, axis=axis))
        if len(steps) > 1:
            return None
        found += at * int(steps.sum())
    return found
