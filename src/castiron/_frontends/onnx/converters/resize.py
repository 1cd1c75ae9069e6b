"""Resizing, and sampling on a grid.

The forms that PyTorch has too are one `Resize`. The others go an axis at a time, as a weighted sum
of gathered cells. Where sizes are static, the cells and weights fold into constants.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from castiron._frontends.onnx.context import Context, Numbers
from castiron._frontends.onnx.converters.registry import along, axes_of, converts, fixed
from castiron._frontends.onnx.shape_arithmetic import decided
from castiron._frontends.torch.converters import sampling as aten
from castiron._frontends.torch.converters.indexing import pick
from castiron._ir import ops
from castiron._ir.conditions import always, either, equal, less
from castiron._ir.graph import Value, constant
from castiron._ir.sizes import Size, ceil_div, maximum, product
from castiron._reference.tensors import Unsupported
from castiron._support.dtypes import FLOATS, DType

_RADIUS = {"linear": 1, "cubic": 2}
_CENTRED = ("half_pixel", "pytorch_half_pixel", "half_pixel_symmetric")
_NEAR_TIE = 1e-6  # ONNX Runtime takes a place that is so near the middle of two cells for a tie
_GRID_MODES = {"linear": 0, "bilinear": 0, "nearest": 1, "cubic": 2, "bicubic": 2}
_GRID_PADDINGS = ("zeros", "border", "reflection")


@dataclass(frozen=True)
class _Axis:
    axis: int
    size: Size
    resized: Size
    scale: Value  # float32, as ONNX Runtime has it: its rounding decides the nearest cell
    factor: float | None  # if the scale is a constant, and is not just the ratio of the sizes
    crop: Sequence[Value] = ()

    @property
    def is_doubled(self) -> bool:
        """Up to three times. Every place and weight is then exact in floats."""
        return not self.factor and self.resized in [self.size * n for n in (2, 4, 8)]


@converts("Upsample")
def upsample(c: Context, x: Value, scales: Numbers, mode: str) -> Value:
    scales = scales if isinstance(scales, Value) else constant(np.array(scales, np.float32))
    return _resized(c, x, _by_scales(c, x, range(x.rank), scales), mode, "asymmetric", "floor")


@converts("Resize")
def resize(
    c: Context,
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
    *,
    mode: str,
    axes: Numbers | None = None,
    keep_aspect_ratio_policy: str = "stretch",
    **options: Any,
) -> Value:
    if c.version < 11:
        return upsample(c, x, roi, mode)  # type: ignore[arg-type]
    chosen = axes_of(c, x.rank, axes)
    if scales and 0 not in scales.shape:
        plan = _by_scales(c, x, chosen, scales)
    elif sizes:
        plan = _by_sizes(c, x, chosen, c.sizes(sizes), keep_aspect_ratio_policy)
    else:
        raise Unsupported("it needs scales or sizes")
    if roi and options["coordinate_transformation_mode"] == "tf_crop_and_resize":
        ends = _each(c, c.cast(roi, DType.float32))
        plan = [replace(a, crop=ends[place :: len(plan)]) for place, a in enumerate(plan)]
    return _resized(c, x, plan, mode, **options)


def _each(c: Context, vector: Value) -> list[Value]:
    (count,) = fixed(vector.shape, "number of scales")
    return [c.reshape(c.slice(vector, 0, place, 1), ()) for place in range(count)]


def _by_scales(c: Context, x: Value, axes: Sequence[int], scales: Value) -> list[_Axis]:
    plan = []
    if c.elements(scales) is None:
        c.numbers(scales, "scales")
    for axis, scale in zip(axes, _each(c, scales), strict=True):
        size, factor = x.shape[axis], scale.number
        if factor is not None and factor.is_integer():
            plan.append(_Axis(axis, size, size * int(factor), scale, None))
        else:
            resized = c.size(c.apply("mul", scale, size))
            plan.append(_Axis(axis, size, resized, scale, factor or math.nan))
    return plan


def _by_sizes(
    c: Context, x: Value, axes: Sequence[int], sizes: Sequence[Size], policy: str
) -> list[_Axis]:
    pairs = [(axis, x.shape[axis], new) for axis, new in zip(axes, sizes, strict=True)]
    ratios = [c.apply("div", c.scalar(new, DType.float32), old) for _, old, new in pairs]
    if policy == "stretch":
        return [_Axis(*pair, ratio, None) for pair, ratio in zip(pairs, ratios, strict=True)]
    scale = c.combine({"not_larger": "minimum", "not_smaller": "maximum"}[policy], ratios)
    return [
        _Axis(axis, old, c.size(c.apply("add", c.apply("mul", scale, old), 0.5)), scale, math.nan)
        for axis, old, _ in pairs
    ]


def _resized(
    c: Context,
    x: Value,
    plan: Sequence[_Axis],
    mode: str,
    coordinate_transformation_mode: str,
    nearest_mode: str,
    antialias: int = 0,
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
) -> Value:
    how = coordinate_transformation_mode
    plan = [a for a in plan if a.resized != a.size or a.factor or a.crop]
    if mode != "nearest" and x.dtype not in FLOATS:
        is_exact = how in (*_CENTRED, "asymmetric") and all(a.is_doubled for a in plan)
        if not is_exact or mode != "linear" or antialias or x.dtype.itemsize > 1:
            raise Unsupported(
                f"on {x.dtype} it takes nearest mode, or linear mode on bytes at a scale of 2, 4 "
                "or 8. Resize floats instead, as a file quantised in the QDQ format does"
            )
        return c.cast(_resized(c, c.cast(x, DType.float32), plan, mode, how, nearest_mode), x.dtype)
    if plan and not antialias and (op := _whole(x, plan, mode, how, nearest_mode)):
        return c.add(op, x)
    # If no size changes, ONNX Runtime and PyTorch copy the input, whatever the scales.
    is_copy = product(0 if a.crop else decided(equal(a.resized, a.size)) for a in plan)
    outside = []
    for a in reversed(plan):
        place = _source_places(c, a, how)
        if is_copy != 0:
            own = c.cast(c.counting(a.resized), place.dtype)
            place = c.apply("where", c.scalar(is_copy, DType.bool), own, place)
        if a.crop:
            beyond = (c.apply("lt", place, 0), c.apply("gt", place, a.size - 1))
            outside.append(along(c, c.apply("bitwise_or", *beyond), a.axis, x.rank))
        if mode == "nearest":
            rounds_up = c.version < 11 and (a.scale.number or 1) < 1  # when it shrinks
            cells = _nearest(c, place, "ceil" if rounds_up else nearest_mode)
            x = pick(c, x, a.axis, aten.inside(c, cells, a.size))
            continue
        cells, weights = _taps(c, a, c.cast(place, x.dtype), mode, antialias, cubic_coeff_a)
        if exclude_outside:
            is_inside = c.apply("eq", cells, c.cast(aten.inside(c, cells, a.size), cells.dtype))
            weights = c.apply("where", is_inside, weights, 0)
        if exclude_outside or antialias:
            weights = c.apply("div", weights, c.add(ops.Reduce("sum", (1,)), weights))
        x = aten.weighted_sum(c, x, a.axis, aten.inside(c, cells, a.size), weights, None)
    if outside:
        return c.apply("where", c.combine("bitwise_or", outside), extrapolation_value, x)
    return x


def _whole(
    x: Value, plan: Sequence[_Axis], mode: str, how: str, rounding: str
) -> ops.Resize | None:
    by_axis = {a.axis: a for a in plan}
    if not 3 <= x.rank <= 5 or min(by_axis) < 2 or x.dtype == DType.float64:
        return None
    space = tuple(by_axis[i].resized if i in by_axis else x.shape[i] for i in range(2, x.rank))
    if mode == "nearest":
        repeats = (how, rounding) == ("asymmetric", "floor") or (
            how in _CENTRED and rounding.startswith("round")
        )
        is_whole = all(a.is_doubled for a in plan)
        return ops.Resize(space, "nearest", False, None) if repeats and is_whole else None
    if mode != "linear" or any(a.factor for a in plan):
        return None
    may_collapse = not all(always(either(less(1, a.resized), less(a.size, 2))) for a in plan)
    if how == "pytorch_half_pixel" and may_collapse:  # one cell reads the first, not the middle
        return None
    is_aligned = how == "align_corners"
    return ops.Resize(space, "linear", is_aligned, None) if is_aligned or how in _CENTRED else None


def _source_places(c: Context, a: _Axis, how: str) -> Value:
    """Where each cell of the result lies in the input."""
    cell, steps = c.cast(c.counting(a.resized), DType.float32), maximum(a.resized - 1, 1)
    has_several = c.scalar(less(1, a.resized), DType.bool)
    if how == "asymmetric":
        return c.apply("div", cell, a.scale)
    if how == "align_corners":
        return c.apply("div", c.apply("mul", cell, a.size - 1), steps)
    if how == "tf_crop_and_resize":
        start, end = (c.apply("mul", side, a.size - 1) for side in a.crop)
        share = c.apply("where", has_several, c.apply("div", cell, steps), 0.5)
        return c.apply("add", start, c.apply("mul", share, c.apply("sub", end, start)))
    place = c.apply("div", c.apply("add", cell, 0.5), a.scale)
    if how == "tf_half_pixel_for_nn":
        return place
    place = c.apply("sub", place, 0.5)
    if how == "half_pixel_symmetric":
        lost = c.apply("sub", a.size, c.apply("div", a.resized, a.scale))
        return c.apply("add", place, c.apply("mul", lost, 0.5))
    if how not in _CENTRED:
        raise Unsupported(f"there is no coordinate_transformation_mode {how!r}")
    return c.apply("where", has_several, place, 0) if how == "pytorch_half_pixel" else place


def _nearest(c: Context, place: Value, rounding: str) -> Value:
    if rounding in ("floor", "ceil"):
        return c.apply(rounding, place)
    middle = 0.5 + {"round_prefer_floor": _NEAR_TIE, "round_prefer_ceil": -_NEAR_TIE}[rounding]
    below = c.apply("floor", place)
    is_above = c.apply("ge", c.apply("sub", place, below), middle)
    return c.apply("add", below, c.cast(is_above, place.dtype))


def _taps(
    c: Context, a: _Axis, place: Value, mode: str, antialias: int, cubic: float
) -> tuple[Value, Value]:
    """The cells around each place, and their weights. Antialiasing widens a shrinking filter."""
    radius = _RADIUS[mode]
    reach = radius * (ceil_div(a.size, maximum(a.resized, 1)) if antialias else 1)
    place = c.reshape(place, (a.resized, 1))
    offsets = c.cast(c.add(ops.Arange(1 - reach, 2 * reach, 1)), place.dtype)
    cells = c.apply("add", c.apply("floor", place), offsets)
    distance = c.apply("abs", c.apply("sub", cells, place))
    if antialias:
        width = c.cast(c.apply("clamp_max", a.scale, 1), place.dtype)
        distance = c.apply("clamp_max", c.apply("mul", distance, width), radius)
    return cells, aten.cubic(c, distance, cubic) if mode == "cubic" else c.apply("sub", 1, distance)


@converts("GridSample com.microsoft.GridSample")
def grid_sample(
    c: Context,
    x: Value,
    grid: Value,
    mode: str = "linear",
    padding_mode: str = "zeros",
    align_corners: int = 0,
) -> Value:
    options = _GRID_MODES[mode], _GRID_PADDINGS.index(padding_mode), bool(align_corners)
    return aten.grid_sample(c, x, c.cast(grid, x.dtype), *options)
