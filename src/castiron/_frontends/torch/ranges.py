"""The inputs' shapes as `dynamic_shapes` declares them, whatever a trace makes of them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.export import Dim

from castiron._frontends.torch.dimensions import (
    Axis,
    Declared,
    declared_specs,
    dynamic_axes,
    is_dynamic,
)
from castiron._frontends.torch.frame import UNBOUNDED
from castiron._ir.conditions import evaluate
from castiron._ir.graph import Graph
from castiron._ir.sizes import Shape, Size, Symbol, substitute, symbols
from castiron._ir.symbols import bind_symbols
from castiron._reference.torch_private import IntWrapper, pytree


@dataclass(frozen=True)
class Ranges:
    example: Any
    shapes: Mapping[int, Shape]  # by each tensor's place among the flattened arguments
    numbers: Mapping[int, Any]  # the Dim of each dynamic integer
    are_wider: bool  # than those of the first export
    # Unnamed Dims that allow 1, and that the first export took to be equal: each one's own symbol.
    equated: Sequence[Mapping[Axis, Symbol]] = ()

    def parted(self, groups: Iterable[Mapping[Axis, Symbol]]) -> "Ranges":
        own = {axis: symbol for group in groups for axis, symbol in group.items()}
        shapes = {
            place: tuple(own.get((place, axis), size) for axis, size in enumerate(shape))
            for place, shape in self.shapes.items()
        }
        return replace(self, shapes=shapes)

    def unbounded(self, module: nn.Module, arguments: Any, fix_ones: bool) -> Any:
        """`dynamic_shapes` that let the tracer assume what it needs, and say so in guards."""
        leaves, nesting = pytree.tree_flatten(arguments)
        collection: Any = torch.export.ShapesCollection()
        for place, shape in self.shapes.items():
            leaves[place] = leaves[place].detach()  # a collection knows tensors by identity
            collection[leaves[place]] = [
                None if isinstance(size, int) or (fix_ones and actual <= 1) else Dim.AUTO
                for size, actual in zip(shape, leaves[place].shape, strict=True)
            ]
        for place, dim in self.numbers.items():
            leaves[place] = IntWrapper(leaves[place])
            collection[leaves[place]] = dim
        return collection.dynamic_shapes(module, *pytree.tree_unflatten(leaves, nesting))


def declared_ranges(
    module: nn.Module, args: Any, kwargs: Any, dynamic_shapes: Any, first: Graph | None
) -> Ranges | None:
    """None unless each size has a bound and the example lies within them.

    `first` is the graph of an export, which shows the sizes that must be equal.
    """
    try:
        if isinstance(
            dynamic_shapes, torch.export.ShapesCollection | torch.export.AdditionalInputs
        ):
            dynamic_shapes = dynamic_shapes.dynamic_shapes(module, tuple(args or ()), kwargs)  # type: ignore[no-untyped-call]
        example = pytree.tree_map_only(np.ndarray, torch.tensor, (tuple(args or ()), kwargs or {}))
        specs, paths = declared_specs(module, example, dynamic_shapes)
    except Exception:  # the export has said what is wrong with them
        return None
    leaves = dict(enumerate(pytree.tree_leaves(example)))
    numbers = {
        place: specs[place]
        for place in specs
        if type(leaves[place]) is int and is_dynamic(specs[place])
    }
    actual = {place: tuple(x.shape) for place, x in leaves.items() if torch.is_tensor(x)}
    dims = {(p, axis): dim for p in actual for axis, dim in dynamic_axes(leaves[p], specs.get(p))}
    if first:
        inputs = dict(zip(sorted({*actual, *numbers}), first.inputs, strict=False))
        found = {place: inputs[place].shape[: len(actual[place])] for place in actual}
        paths = {place: inputs[place].name for place in actual}
        wider = _widened(found, dims)
        shapes = {p: tuple(substitute(size, wider) for size in found[p]) for p in actual}
    elif any(dim.max is None or dim.max >= UNBOUNDED // 2 for dim in dims.values()):
        return None
    else:
        wider, shapes = {}, _declared(actual, dims, paths)
    point: Mapping[Symbol, Any] = bind_symbols(list(shapes.values()), list(actual.values()))
    fits = all(s.lower <= size <= s.upper for s, size in point.items()) and all(
        tuple(evaluate(size, point) for size in shapes[place]) == actual[place] for place in actual
    )
    if not (fits and point):
        return None
    return Ranges(example, shapes, numbers, bool(wider), _equated(shapes, dims, paths))


def _equated(
    shapes: Mapping[int, Shape], dims: Declared, paths: Mapping[int, str]
) -> list[dict[Axis, Symbol]]:
    sharing: dict[Symbol, list[Axis]] = {}
    for place, axis in dims:
        if isinstance(size := shapes[place][axis], Symbol):
            sharing.setdefault(size, []).append((place, axis))
    return [
        {
            (place, axis): Symbol(f"{paths[place]}.shape[{axis}]", *_bounds(dims[place, axis]))
            for place, axis in axes
            if not isinstance(dim := dims[place, axis], Dim)
            if dim.max is not None and dim.max < UNBOUNDED // 2 and dim.min in (0, 1)
        }
        for axes in sharing.values()
        if len(axes) > 1
    ]


def _bounds(dim: Any) -> tuple[int, int]:
    return 1 if dim.min is None else int(dim.min), int(min(dim.max, UNBOUNDED))


def _widened(found: Mapping[int, Shape], dims: Declared) -> dict[Symbol, Size]:
    stated: dict[Symbol, list[tuple[int, int]]] = {}
    for (place, axis), dim in dims.items():
        size = found[place][axis]
        if dim.max is not None and (isinstance(size, Symbol) or hasattr(dim, "root")):
            for symbol in symbols(size):
                stated.setdefault(symbol, []).append(_bounds(getattr(dim, "root", dim)))
    wider: dict[Symbol, Size] = {}
    for symbol, bounds in stated.items():
        lowest, highest = max(low for low, _ in bounds), min(high for _, high in bounds)
        highest = symbol.upper if highest >= UNBOUNDED // 2 else highest
        if max(lowest, 1) < symbol.lower or highest > symbol.upper:
            wider[symbol] = Symbol(symbol.name, lowest, highest)
    return wider


def _declared(
    actual: Mapping[int, Shape], dims: Declared, paths: Mapping[int, str]
) -> dict[int, Shape]:
    named: dict[str, Symbol] = {}

    def size(place: int, axis: int) -> Size:
        if (dim := dims.get((place, axis))) is None:
            return actual[place][axis]
        root = getattr(dim, "root", dim)
        name = getattr(root, "__name__", f"{paths[place]}.shape[{axis}]")
        symbol = named.setdefault(name, Symbol(name, *_bounds(root)))
        return symbol if root is dim else dim.fn(symbol)

    return {p: tuple(size(p, axis) for axis in range(len(shape))) for p, shape in actual.items()}
