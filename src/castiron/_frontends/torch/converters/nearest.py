"""Resizing to the nearest cell, for which PyTorch has two kernels that do not always agree.

One copies whole pixels. It takes small 2-d results, and images whose four or more channels lie
innermost. The other takes all the rest. They differ in three ways:

- In plain `nearest` mode, the first ignores a factor, such as 2.03, that keeps or doubles the size.
- The first finds cells in float32 even for a float64 image.
- In `nearest-exact` mode, the second subtracts a half before it rounds, and then adds it again.
"""

from typing import Any

import torch
from torch import fx

from castiron._frontends.torch.converters.indexing import pick
from castiron._frontends.torch.converters.registry import Context
from castiron._ir import ops
from castiron._ir.conditions import always, at_most, either, equal, less
from castiron._ir.graph import Value
from castiron._ir.sizes import Size, lower, upper
from castiron._reference.tensors import Unsupported
from castiron._reference.torch_private import hint_of
from castiron._support.dtypes import DType

_SMALL_IMAGE = 128  # the result's height plus width
_FEWEST_CHANNELS = 4
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_LEAST_SENSITIVE_RATIO = 20.5  # found by trying 1.5, 2.5 and so on in float32


def nearest(c: Context, x: Value, mode: Any, scales: tuple[float, ...] | None) -> Value:
    """A `Resize` where the kernels agree. Elsewhere, it gathers what the traced call would read."""
    space, exact = c.result.shape[2:], mode == "nearest-exact"
    axes = list(zip(x.shape[2:], space, scales or [None] * len(space), strict=True))
    may_differ = _may_round_apart if exact else _may_ignore_factor
    if x.dtype != DType.float64 and not any(may_differ(*axis) for axis in axes):
        return c.add(ops.Resize(space, mode, False, scales), x)
    by_pixels = c.scalar(_copies_pixels(c, x), DType.bool)
    precision = DType.float64 if x.dtype == DType.float64 else DType.float32
    for axis, along in enumerate(axes, 2):
        choices = _pixel_places(c, exact, *along), _other_places(c, exact, precision, *along)
        cells = c.cast(c.apply("where", by_pixels, *choices), DType.int64)
        x = pick(c, x, axis, c.apply("clamp_max", cells, x.shape[axis] - 1))
    return x


def may_act_as(whole: int, size: Size, factor: float | None) -> bool:
    """Whether another factor gives the size that `whole` does, for more than a single cell.

    If it does for any size, it does for the least.
    """
    least = max(lower(size), 2)
    if not factor or factor == whole or upper(size) < least:
        return False
    return int(least * factor) == least * whole


def _may_ignore_factor(size: Size, _: Size, factor: float | None) -> bool:
    return may_act_as(1, size, factor) or may_act_as(2, size, factor)


def _may_round_apart(size: Size, resized: Size, factor: float | None) -> bool:
    """The half matters only to a centre that falls between the first two cells."""
    if factor:
        return round(2 * factor) % 2 == 1 and factor > _LEAST_SENSITIVE_RATIO - 1
    is_mild = less(2 * resized, int(2 * _LEAST_SENSITIVE_RATIO) * size)
    return not always(either(is_mild, 1 - equal(2 * resized % (2 * size), size)))


def _copies_pixels(c: Context, x: Value) -> Size:
    """Whether PyTorch takes the first kernel, for an image that lies as the traced one does."""
    is_small = at_most(sum(c.result.shape[2:]), _SMALL_IMAGE) if x.rank == 4 else 0
    if_channels_last = either(is_small, at_most(_FEWEST_CHANNELS, x.shape[1]))
    if x.rank not in _CHANNELS_LAST or if_channels_last == is_small:
        return is_small
    if _is_channels_last(c.traced.all_input_nodes[0]):
        return if_channels_last
    if any(map(_loses_layout, _sources(c.traced))):
        raise Unsupported(
            "PyTorch picks its cells by the image's layout, which the tracer loses at a group norm "
            "of a channels-last image; call .contiguous() before that norm"
        )
    return is_small


def _is_channels_last(node: fx.Node) -> bool:
    x = node.meta["val"]
    shape, strides = ([hint_of(n, 2) for n in sizes] for sizes in (x.shape, x.stride()))
    like = torch.empty_strided(shape, strides, device="meta")
    return x.ndim in _CHANNELS_LAST and like.is_contiguous(memory_format=_CHANNELS_LAST[x.ndim])


def _loses_layout(node: fx.Node) -> bool:
    is_norm = node.target is torch.ops.aten.group_norm.default
    return is_norm and _is_channels_last(node.all_input_nodes[0]) and not _is_channels_last(node)


def _sources(last: fx.Node) -> set[fx.Node]:
    found = {last}
    for node in reversed(last.graph.nodes):
        if node in found:
            found.update(node.all_input_nodes)
    return found


def step_between(c: Context, dtype: DType, size: Size, resized: Size, factor: Any) -> Value:
    """The distance in the input between two outputs."""
    return c.scalar(1 / factor, dtype) if factor else c.apply("div", c.scalar(size, dtype), resized)


def _centres(c: Context, exact: bool, resized: Size, dtype: DType) -> Value:
    return c.apply("add", c.cast(c.add(ops.Arange(0, resized, 1)), dtype), 0.5 * exact)


def _pixel_places(c: Context, exact: bool, size: Size, resized: Size, factor: Any) -> Value:
    step = step_between(c, DType.float32, size, resized, factor)
    for whole in () if exact else (1, 2):
        step = c.apply("where", c.scalar(equal(resized, whole * size), DType.bool), 1 / whole, step)
    return c.apply("mul", _centres(c, exact, resized, DType.float32), step)


def _other_places(
    c: Context, exact: bool, precision: DType, size: Size, resized: Size, factor: Any
) -> Value:
    """PyTorch fuses the product with the subtraction, so here the product is not rounded."""
    step = c.cast(step_between(c, precision, size, resized, factor), DType.float64)
    product = c.apply("mul", _centres(c, exact, resized, DType.float64), step)
    place = c.cast(c.apply("sub", product, 0.5 * exact), precision)
    return c.cast(c.apply("add", place, 0.5 * exact), DType.float32)
