"""Operators that count values, or repeat elements by counts."""

import math
from typing import Any

from castiron._frontends.torch.converters.creation import spaced
from castiron._frontends.torch.converters.indexing import put
from castiron._frontends.torch.converters.ordering import bisect
from castiron._frontends.torch.converters.registry import converts, moves
from castiron._frontends.torch.frame import Frame
from castiron._frontends.torch.selections import flattened
from castiron._frontends.torch.symbolic import Sizes
from castiron._ir import ops
from castiron._ir.conditions import equal
from castiron._ir.graph import Value
from castiron._ir.requirements import same
from castiron._ir.sizes import Size
from castiron._reference.tensors import Unsupported
from castiron._support.dtypes import DType


def measure_repeats(sizes: Sizes, example: Any, counts: Value) -> list[Any]:
    c, (size,) = sizes.frame, example.shape
    counts = c.cast(counts, DType.int64)
    _refuse_any(c, c.apply("lt", counts, 0), "repeat_interleave takes no negative count")
    total = c.add(ops.Reduce("sum", (0,)), counts)
    if sizes.is_new(size):
        sizes.learn(size, c.bind(total, *sizes.range_of(size)))
    else:
        stated = sizes.size(size)
        c.require(equal(c.bind(total), stated), f"the counts must add up to {stated}")
    return [counts]


def measure_bins(sizes: Sizes, example: Any, x: Value, weights: Any, least: Size) -> list[Any]:
    c, (size,) = sizes.frame, example.shape
    if sizes.is_new(size):
        lowest, highest = sizes.range_of(size)
        if x.dtype.itemsize <= 2 and isinstance(least, int):
            highest = min(highest, max(256**x.dtype.itemsize, least))
        ends = [c.apply("add", c.cast(x, DType.int64), 1), c.add(ops.Arange(least, 1, 1))]
        sizes.learn(
            size, c.bind(c.add(ops.Reduce("amax", (0,)), c.concat(ends, 0)), lowest, highest)
        )
    return [x, weights, least]


def _refuse_any(c: Frame, is_wrong: Value, message: str) -> None:
    wrong = c.add(ops.Reduce("sum", (0,)), c.cast(flattened(c, is_wrong), DType.int64))
    c.require(c.bind(c.apply("eq", wrong, 0), 0, 1), message)


def _totals(c: Frame, count: Size, bins: Value, weights: Value | None = None) -> Value:
    weights = weights or c.scalar(1, DType.int64)
    return put(c, c.expand(c.scalar(0, weights.dtype), (count,)), [bins], weights, "add")


@moves("repeat_interleave.Tensor")
def repeat_interleave(c: Frame, counts: Value, **_: Any) -> Value:
    """Each place comes from the element that follows all of those that have stopped by then."""
    (total,) = c.result.shape
    stopping = _totals(c, total + 1, c.add(ops.Scan("add", 0), counts))
    return c.add(ops.Scan("add", 0), c.slice(stopping, 0, 0, total))


@moves("bincount")
def bincount(c: Frame, x: Value, weights: Value | None, _: Size) -> Value:
    if x.rank != 1 or x.dtype.numpy.kind not in "iu":
        raise Unsupported("it takes a vector of integers")
    if weights:
        c.need(same(x.shape[0], weights.shape[0]))
    bins = c.cast(x, DType.int64)
    return _totals(c, c.result.shape[0], bins, weights and c.cast(weights, c.result.dtype))


def _outer_edges(c: Frame, x: Value, given: Any) -> tuple[Value, Value]:
    """The data's own, unless they are given. Equal ones are left for the caller to part."""
    if given:
        if not all(isinstance(end, int | float) and math.isfinite(end) for end in given):
            raise Unsupported("its range must be fixed and finite")
        return c.scalar(given[0], DType.float64), c.scalar(given[1], DType.float64)
    if x.shape == (0,):
        return (c.scalar(0, DType.float64),) * 2
    _refuse_any(c, c.apply("ne", c.apply("mul", x, 0), 0), "a histogram's range must be finite")
    low, high = (c.reshape(c.add(ops.Reduce(kind, (0,)), x), ()) for kind in ("amin", "amax"))
    return c.cast(low, DType.float64), c.cast(high, DType.float64)


def _parted(c: Frame, low: Value, high: Value, margin: float) -> tuple[Value, Value]:
    room = c.apply("mul", c.cast(c.apply("eq", low, high), low.dtype), margin)
    return c.apply("sub", low, room), c.apply("add", high, room)


def _histogram(
    c: Frame, x: Value, low: Value, high: Value, bins: Value, weights: Value | None = None
) -> Value:
    """The last bin includes its right edge. One more takes what lies outside, and NaN."""
    (count,) = c.result.shape
    is_inside = c.apply("bitwise_and", c.apply("ge", x, low), c.apply("le", x, high))
    bins = c.apply("where", is_inside, c.apply("clamp_max", bins, count - 1), count)
    return c.cast(c.slice(_totals(c, count + 1, bins, weights), 0, 0, count), x.dtype)


@moves("histc")
def histc(c: Frame, x: Value, count: Size, first: Any, last: Any) -> Value:
    x = flattened(c, x)
    ends = _parted(c, *_outer_edges(c, x, None if first == last else (first, last)), 1)
    low, high = (c.cast(end, x.dtype) for end in ends)
    place = c.apply("div", c.apply("mul", c.apply("sub", x, low), count), c.apply("sub", high, low))
    return _histogram(c, x, low, high, c.cast(place, DType.int64))


@converts("histogram.bin_ct histogram.bins_tensor")
def histogram(
    c: Frame, x: Value, edges: Any, weight: Value | None, density: bool, range: Any = None
) -> tuple[Value, Value]:
    x, (count,) = flattened(c, x), c.result.shape
    if not isinstance(edges, Value):
        ends = (0, 1) if x.shape == (0,) and not range else range
        edges = c.cast(spaced(c, *_parted(c, *_outer_edges(c, x, ends), 0.5), count + 1), x.dtype)
    bins = c.apply("sub", bisect(c, edges, x, right=True), 1)
    low, high = (c.slice(edges, 0, place, 1) for place in (0, count))
    totals = _histogram(c, x, low, high, bins, weight and flattened(c, weight))
    if density:
        widths = c.apply("sub", c.slice(edges, 0, 1, count), c.slice(edges, 0, 0, count))
        shares = c.apply("div", totals, c.add(ops.Reduce("sum", (0,)), totals))
        totals = c.apply("div", shares, widths)
    return totals, edges
