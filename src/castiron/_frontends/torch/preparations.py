"""Readies the arguments of ordinary operators where a call decides the size of their result."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from castiron._frontends.torch.counting import measure_bins, measure_repeats
from castiron._frontends.torch.frame import UNBOUNDED, Frame
from castiron._frontends.torch.selections import true_indices
from castiron._frontends.torch.symbolic import Sizes
from castiron._ir.conditions import choose, equal, less
from castiron._ir.graph import Value
from castiron._ir.requirements import fits, same
from castiron._ir.sizes import Size, ceil_div, clamp, minimum, product, symbols, upper
from castiron._reference.tensors import Unsupported
from castiron._support.dtypes import DType

aten = torch.ops.aten


def _without_masks(c: Frame, x: Value, indices: Sequence[Value | None]) -> list[Value | None]:
    plain: list[Value | None] = []
    for index in indices:
        if index is None or index.dtype not in (DType.bool, DType.uint8):
            plain.append(index)
            continue
        if not index.rank:
            raise Unsupported("a mask must have at least one dimension")
        for ours, theirs in zip(index.shape, x.shape[len(plain) :], strict=False):
            c.need(same(ours, theirs))
        plain += true_indices(c, index)
    return plain


def _index(sizes: Sizes, example: Any, x: Value, indices: Sequence[Value | None]) -> list[Any]:
    plain = _without_masks(sizes.frame, x, indices)
    counts = [new.shape[0] for new in plain if new and all(new is not old for old in indices)]
    for size in filter(sizes.is_new, example.shape):
        sizes.learn(size, counts[0])
    return [x, plain]


def _index_put(sizes: Sizes, _: Any, x: Value, indices: Any, new: Value, *rest: Any) -> list[Any]:
    """One value for the whole of a mask needs no count."""
    if product(new.shape) != 1 or sum(index is not None for index in indices) > 1:
        indices = _without_masks(sizes.frame, x, indices)
    return [x, indices, new, *rest]


def _slice(
    sizes: Sizes, example: Any, x: Value, dim: int, start: Any, stop: Any, step: Size
) -> list[Any]:
    size = x.shape[dim]

    def place(index: Size) -> Size:
        return clamp(choose(less(index, 0), index + size, index), 0, size)

    first, last = place(start or 0), size if stop in (None, UNBOUNDED) else place(stop)
    length = ceil_div(clamp(last - first, 0, size), step)
    if sizes.is_new(example.shape[dim]):
        sizes.learn(example.shape[dim], minimum(length, upper(size)))
        return [x, dim, first, last, step]
    if symbols(length) <= sizes.frame.guarded:  # the tracer saw only one way for it to clamp
        traced = sizes.size(example.shape[dim])
        sizes.frame.require(equal(length, traced), f"a slice of {size} must have {traced} elements")
    return [x, dim, start, stop, step]


def _narrow(sizes: Sizes, example: Any, x: Value, dim: int, start: Size, length: Size) -> list[Any]:
    """Unlike a slice, it must lie inside."""
    size = x.shape[dim]
    first = choose(less(start, 0), start + size, start)
    for requirement in (fits(0, first), fits(first + length, size)):
        sizes.frame.need(requirement)
    if sizes.is_new(example.shape[dim]):
        sizes.frame.need(fits(0, length))
        sizes.learn(example.shape[dim], clamp(length, 0, upper(size)))
    return [x, dim, start, length]


def _squeeze(sizes: Sizes, _: Any, x: Value, *dims: Any) -> list[Any]:
    """The tracer keeps a dynamic axis, where PyTorch would drop one whose size is 1."""
    for axis in np.ravel(dims[0]) if dims and x.rank else range(x.rank):
        if not isinstance(size := x.shape[axis], int):
            sizes.frame.require(1 - equal(size, 1), f"squeeze needs {size} != 1 to keep its rank")
    return [x, *dims]


# Each takes the sizes, the result's fake and the arguments. It returns those for the converter.
PREPARATIONS: Mapping[Any, Callable[..., list[Any]]] = {
    aten.bincount.default: measure_bins,
    aten.repeat_interleave.Tensor: measure_repeats,
    aten.index.Tensor: _index,
    aten.index_put.default: _index_put,
    **dict.fromkeys([aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims], _squeeze),
    **dict.fromkeys([aten.slice.Tensor, aten.slice_copy.Tensor], _slice),
    **dict.fromkeys([aten.narrow.default, aten.narrow_copy.default], _narrow),
}
