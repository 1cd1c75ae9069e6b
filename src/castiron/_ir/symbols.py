"""Gives a graph's symbols their values."""

from collections.abc import Mapping, Sequence
from dataclasses import fields, is_dataclass, replace
from typing import Any, TypeVar

from castiron._ir.dynamic import Bind
from castiron._ir.graph import Graph, Node
from castiron._ir.sizes import Shape, Size, Symbol, Symbolic, slope, substitute, symbols

T = TypeVar("T")


def bind_symbols(shapes: Sequence[Shape], actual: Sequence[Sequence[Size]]) -> dict[Symbol, Size]:
    """Solve for each symbol at the first size that holds it alone, as `32 * k` or `n + 1`."""
    values: dict[Symbol, Size] = {}
    for shape, sizes in zip(shapes, actual, strict=True):
        for stated, size in zip(shape, sizes, strict=True):
            match list(symbols(stated)):
                case [symbol] if symbol not in values and (step := slope(stated, symbol)):
                    values[symbol] = (size - substitute(stated, {symbol: 0})) // step
    return values


def sizes_found(node: Node, results: Sequence[Any]) -> dict[Any, Size]:
    """The values of the symbols that `node` binds, from the arrays or tensors that it gave."""
    if isinstance(node.op, Bind):
        return {node.op.symbol: int(results[0])}
    return {
        stated: size
        for value, result in zip(node.outputs, results, strict=True)
        for stated, size in zip(value.shape, result.shape, strict=False)
        if stated in node.op.binds
    }


def specialise(item: T, values: Mapping[Symbol, Size]) -> T:
    """Substitute `values` in every size of an operator or a type."""
    if isinstance(item, Symbolic):
        return substitute(item, values)  # type: ignore[return-value]
    if isinstance(item, tuple):
        return tuple(specialise(part, values) for part in item)  # type: ignore[return-value]
    if isinstance(item, Graph):
        nodes = tuple(replace(node, op=specialise(node.op, values)) for node in item.nodes)
        return replace(item, nodes=nodes)
    if is_dataclass(item) and not isinstance(item, type):
        parts = {f.name: specialise(getattr(item, f.name), values) for f in fields(item)}
        return replace(item, **parts)
    return item


def is_static(item: Any) -> bool:
    """Whether an operator or a type is all known now. What has an effect must wait for a call."""
    if isinstance(item, Symbolic) or getattr(item, "has_effect", False):
        return False
    if is_dataclass(item):
        return all(is_static(getattr(item, f.name)) for f in fields(item))
    return not isinstance(item, tuple) or all(map(is_static, item))
