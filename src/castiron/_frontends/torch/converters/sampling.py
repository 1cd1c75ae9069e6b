"""Resizing, and sampling on a grid.

Cubic, antialiased and uint8 resizing go one axis at a time, as a weighted sum of gathered cells.
Where sizes are static, the cells and weights fold into constants.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

from castiron._frontends.torch.converters.indexing import pick
from castiron._frontends.torch.converters.nearest import may_act_as, nearest, step_between
from castiron._frontends.torch.converters.registry import Context, converts
from castiron._ir import ops
from castiron._ir.conditions import equal
from castiron._ir.graph import Value
from castiron._ir.sizes import Size, ceil_div, maximum, minimum
from castiron._reference.tensors import Unsupported
from castiron._support.dtypes import FLOATS, DType

_BILINEAR, _NEAREST = 0, 1
_ZEROS, _REFLECTION = 0, 2
_RADIUS = {"linear": 1, "cubic": 2}
_MOST_FRACTION_BITS = 22


def resize(mode: str, antialias: bool, c: Context, x: Value, _: Any, *options: Any) -> Value:
    is_nearest = mode.startswith("nearest")
    align_corners, given = (False, options) if is_nearest else (options[0], options[1:])
    # The `vec` overloads take a list of factors, and the others one argument for each.
    factors = given[0] if isinstance(given[0], Sequence) else given
    in_bytes = x.dtype == DType.uint8 and x.rank == 4 and not is_nearest
    if not (is_nearest or in_bytes or x.dtype in FLOATS):
        raise Unsupported(f"its input is {x.dtype}; convert it to float32 first")
    if not all(isinstance(factor, int | float | None) for factor in factors):
        raise Unsupported("the scale factor must not depend on a dynamic size")
    if any(factors) and not all(factors):
        raise Unsupported("it needs a scale factor for every axis or for none")
    scales, space = tuple(factors) if all(factors) else None, c.result.shape[2:]
    if is_nearest:
        return nearest(c, x, mode, scales)
    if mode != "cubic" and not antialias and not in_bytes:
        return c.add(ops.Resize(space, mode, align_corners, scales), x)  # type: ignore[arg-type]
    # Where a factor such as 1.1 keeps a size, other runtimes copy in other cases than PyTorch does.
    may_keep = scales and any(map(functools.partial(may_act_as, 1), x.shape[2:], scales))
    if c.whole_resizes and not (in_bytes or may_keep or (antialias and align_corners)):
        filtered = ops.FilteredResize(space, mode, align_corners, scales, antialias)  # type: ignore[arg-type]
        return c.add(filtered, x)
    for axis, resized in reversed(list(enumerate(space, 2))):
        size, factor = x.shape[axis], scales[axis - 2] if scales else None
        if (antialias or in_bytes) and size == resized:
            continue
        dtype = DType.float64 if in_bytes else c.dtype
        step = _step(c, dtype, size, resized, align_corners, factor)
        if antialias or in_bytes:  # PyTorch skips an axis that keeps its size, whatever the factor
            step = c.apply("where", c.scalar(equal(size, resized), DType.bool), 1, step)
        if antialias:
            cells, weights, used = _filter_taps(c, mode, size, resized, step)
        else:
            (cells, weights), used = _plain_taps(c, mode, resized, step, align_corners), None
        cells = inside(c, cells, size)
        if in_bytes:
            x = _fixed_point_sum(c, x, axis, cells, weights)
        else:
            x = weighted_sum(c, x, axis, cells, weights, used)
    return x


for _rank, _linear in enumerate(("linear", "bilinear", "trilinear"), 1):
    for _name, _mode in {
        f"upsample_nearest{_rank}d": "nearest",
        f"_upsample_nearest_exact{_rank}d": "nearest-exact",
        f"upsample_{_linear}{_rank}d": "linear",
    }.items():
        converts(f"{_name} {_name}.vec")(functools.partial(resize, _mode, False))
converts("upsample_bicubic2d upsample_bicubic2d.vec")(functools.partial(resize, "cubic", False))
for _mode in ("linear", "cubic"):
    _name = f"_upsample_bi{_mode}2d_aa"
    converts(f"{_name} {_name}.vec")(functools.partial(resize, _mode, True))


def _step(
    c: Context, dtype: DType, size: Size, resized: Size, align_corners: bool, factor: Any
) -> Value:
    if align_corners:
        span = c.scalar((size - 1) * minimum(resized - 1, 1), dtype)
        return c.apply("div", span, maximum(resized - 1, 1))
    return step_between(c, dtype, size, resized, factor)


def _counts(c: Context, like: Value, count: Size, *unit_axes: int) -> Value:
    return c.reshape(c.cast(c.add(ops.Arange(0, count, 1)), like.dtype), (count, *unit_axes))


def cubic(c: Context, distance: Value, a: float) -> Value:
    """Keys's kernel, for a distance up to 2."""

    def polynomial(*coefficients: float) -> Value:
        total = c.scalar(coefficients[0], distance.dtype)
        for coefficient in coefficients[1:]:
            total = c.apply("add", c.apply("mul", total, distance), coefficient)
        return total

    near, far = polynomial(a + 2, -a - 3, 0, 1), polynomial(a, -5 * a, 8 * a, -4 * a)
    return c.apply("where", c.apply("le", distance, 1), near, far)


def _plain_taps(
    c: Context, mode: str, resized: Size, step: Value, align_corners: bool
) -> tuple[Value, Value]:
    half, radius = 0 if align_corners else 0.5, _RADIUS[mode]
    centre = c.apply("mul", c.apply("add", _counts(c, step, resized, 1), half), step)
    place = c.apply("sub", centre, half)
    first = c.apply("sub", c.apply("floor", place), radius - 1)
    cells = c.apply("add", first, _counts(c, step, 2 * radius))
    distance = c.apply("abs", c.apply("sub", cells, place))
    return cells, cubic(c, distance, -0.75) if mode == "cubic" else c.apply("sub", 1, distance)


def _filter_taps(
    c: Context, mode: str, size: Size, resized: Size, step: Value
) -> tuple[Value, Value, Value]:
    """A filter that widens with the step, normalised over the cells inside the image.

    Gives the cells, their weights, and which of them PyTorch reads, if only to multiply by zero.
    """
    radius = _RADIUS[mode]
    width = c.apply("clamp_min", step, 1)
    centre = c.apply("mul", c.apply("add", _counts(c, step, resized, 1), 0.5), step)
    support = c.apply("mul", width, radius)
    first, end = (
        c.apply("floor", c.apply("add", c.apply(way, centre, support), 0.5))
        for way in ("sub", "add")
    )
    first = c.apply("relu", first)
    count = minimum(ceil_div(2 * radius * size, maximum(resized - 1, 1)) + 1, size)
    cells = c.apply("add", first, _counts(c, step, maximum(count, 2 * radius + 1)))
    offset = c.apply("add", c.apply("sub", cells, centre), 0.5)
    distance = c.apply("clamp_max", c.apply("abs", c.apply("div", offset, width)), radius)
    weights = cubic(c, distance, -0.5) if mode == "cubic" else c.apply("sub", 1, distance)
    weights = c.apply("where", c.apply("lt", cells, size), weights, 0)
    total = c.add(ops.Reduce("sum", (1,)), weights)
    weights = c.apply("div", weights, c.apply("where", c.apply("eq", total, 0), 1, total))
    used = c.apply("lt", cells, c.apply("clamp_max", end, size))
    if (kept := equal(size, resized)) != 0:
        used = c.apply("where", c.scalar(kept, DType.bool), c.apply("ne", weights, 0), used)
    return cells, weights, used


def inside(c: Context, cells: Value, size: Size) -> Value:
    """Whole floats as indices. Any beyond the edge, or NaN, reads the edge."""
    whole = c.cast(c.apply("clamp_max", cells, size), DType.int64)
    return c.apply("clamp_min", c.apply("clamp_max", whole, size - 1), 0)


def weighted_sum(
    c: Context, x: Value, axis: int, cells: Value, weights: Value, used: Value | None
) -> Value:
    taps = c.cast(pick(c, x, axis, cells), weights.dtype)
    weights = c.reshape(weights, weights.shape + (1,) * (x.rank - axis - 1))
    terms = c.apply("mul", taps, weights)
    if used:  # spare taps must not bring in a NaN
        terms = c.apply("where", c.reshape(used, weights.shape), terms, 0)
    total = c.add(ops.Reduce("sum", (axis + 1,)), terms)
    return c.reshape(total, ops.with_axis(x.shape, axis, cells.shape[0]))


def _fixed_point_sum(c: Context, x: Value, axis: int, cells: Value, weights: Value) -> Value:
    """For bytes, PyTorch rounds the weights to int16, with as many fraction bits as they all allow.

    Taps past the edge are first merged into the one on it. All of this is exact in float64.
    """
    rows, taps = cells.shape
    column, row = (rows, taps, 1), (rows, 1, taps)
    alike = c.apply("eq", c.reshape(cells, column), c.reshape(cells, row))
    merged = c.add(ops.Reduce("sum", (2,)), c.apply("where", alike, c.reshape(weights, row), 0))
    previous = c.slice(c.add(ops.Pad((0, 1), (0, 0), "constant", -1), cells), 1, 0, taps)
    weights = c.apply("where", c.apply("eq", cells, previous), 0, c.reshape(merged, cells.shape))

    def scaled(weight: Value, unit: Value) -> Value:
        size = c.apply("floor", c.apply("add", c.apply("abs", c.apply("mul", weight, unit)), 0.5))
        return c.apply("copysign", size, weight)

    largest = c.reshape(c.add(ops.Reduce("amax", (0, 1)), weights), ())
    units = c.apply("pow", 2, _counts(c, weights, _MOST_FRACTION_BITS + 1))
    fits = c.apply("lt", scaled(largest, units), 2**15)
    unit = c.reshape(c.add(ops.Reduce("amax", (0,)), c.apply("where", fits, units, 1)), ())
    total = weighted_sum(c, x, axis, cells, scaled(weights, unit), None)
    rounded = c.apply("floor", c.apply("add", c.apply("div", total, unit), 0.5))
    return c.cast(c.apply("clamp_max", c.apply("relu", rounded), 255), DType.uint8)


@converts("grid_sampler grid_sampler_2d grid_sampler_3d")
def grid_sample(
    c: Context, x: Value, grid: Value, mode: int, padding: int, align_corners: bool
) -> Value:
    rank = x.rank - 2
    shape = (grid.shape[0], 1, *grid.shape[1:-1])

    def padded(place: Value, size: Size) -> Value:
        if padding == _REFLECTION:
            half, span = (0, maximum(size - 1, 1)) if align_corners else (0.5, size)
            lap = c.apply("fmod", c.apply("abs", c.apply("add", place, half)), 2 * span)
            place = c.apply("sub", c.apply("minimum", lap, c.apply("sub", 2 * span, lap)), half)
        if padding == _ZEROS:
            return place
        return c.apply("where", c.apply("gt", place, 0), c.apply("clamp_max", place, size - 1), 0)

    def taps(axis: int, size: Size) -> list[tuple[Value, Value, Value]]:
        """Along one axis: each cell's index, whether it is inside, and its weight."""
        share = c.apply("add", c.reshape(c.slice(grid, rank + 1, rank - 1 - axis, 1), shape), 1)
        place = c.apply("mul", c.apply("mul", share, 0.5), size - 1 if align_corners else size)
        place = place if align_corners else c.apply("sub", place, 0.5)
        if mode == _NEAREST:
            pairs = [(c.apply("round", padded(place, size)), c.scalar(1, x.dtype))]
        elif mode == _BILINEAR:
            first = c.apply("floor", place := padded(place, size))
            far = c.apply("sub", place, first)
            pairs = [(first, c.apply("sub", 1, far)), (c.apply("add", first, 1), far)]
        else:
            cells = (c.apply("add", c.apply("floor", place), k) for k in range(-1, 3))
            pairs = [
                (padded(cell, size), cubic(c, c.apply("abs", c.apply("sub", cell, place)), -0.75))
                for cell in cells
            ]
        indices = [inside(c, cell, size) for cell, _ in pairs]
        return [
            (index, c.apply("eq", c.cast(index, x.dtype), cell), weight)
            for index, (cell, weight) in zip(indices, pairs, strict=True)
        ]

    def term(corner: Sequence[tuple[Value, Value, Value]]) -> Value:
        indices, insides, weights = zip(*corner, strict=True)
        cell = c.add(ops.Gather(tuple(range(2, x.rank)), False), x, *indices)
        cell = c.apply("where", c.combine("bitwise_and", insides), cell, 0)
        return c.apply("mul", cell, c.combine("mul", weights))

    corners = itertools.product(*itertools.starmap(taps, enumerate(x.shape[2:])))
    return c.combine("add", [term(corner) for corner in corners])
