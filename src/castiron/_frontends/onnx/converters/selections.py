"""Sorting, and operators for which data decides how many elements there are."""

from castiron._frontends.onnx.context import Context
from castiron._frontends.onnx.converters.registry import axis_of, converts, flat, moves
from castiron._frontends.torch.converters.indexing import index, pick
from castiron._frontends.torch.selections import distinct_slices, true_indices
from castiron._ir import dynamic, ops
from castiron._ir.graph import Value
from castiron._ir.sizes import Size, maximum, upper
from castiron._support.dtypes import DType


def _order(c: Context, keys: Value, descending: bool = False) -> Value:
    return c.add(ops.Argsort(0, keys.shape[0], descending), keys)


@converts("TopK")
def top_k(
    c: Context, x: Value, k: Value | int, axis: int, largest: int = 1, sorted: int = 1
) -> list[Value]:
    axis = axis_of(x.rank, axis)
    count = k if isinstance(k, int) else c.size(k, limit=upper(x.shape[axis]) + 1)
    places = c.add(ops.Argsort(axis, count, bool(largest)), x)
    return [c.add(ops.Gather((axis,), False), x, places), places]


@moves("NonZero")
def non_zero(c: Context, x: Value) -> Value:
    rows = [c.reshape(row, (1, *row.shape)) for row in true_indices(c, x)]
    return c.concat(rows, 0)


@moves("Compress")
def compress(c: Context, x: Value, condition: Value, axis: int | None = None) -> Value:
    x, axis = (flat(c, x), 0) if axis is None else (x, axis_of(x.rank, axis))
    condition = c.slice(condition, 0, 0, c.least(condition.shape[0], x.shape[axis]))
    return pick(c, x, axis, true_indices(c, condition)[0])


@converts("Unique")
def unique(c: Context, x: Value, sorted: int, axis: int | None = None) -> list[Value]:
    x, axis = (flat(c, x), 0) if axis is None else (x, axis_of(x.rank, axis))
    firsts, places, counts = distinct_slices(c, x, axis)
    if not sorted:
        order = _order(c, firsts)
        firsts, counts = (pick(c, each, 0, order) for each in (firsts, counts))
        places = pick(c, _order(c, order), 0, places)
    return [pick(c, x, axis, firsts), firsts, places, counts]


@converts("NonMaxSuppression")
def non_max_suppression(
    c: Context,
    boxes: Value,
    scores: Value,
    most: Value | None = None,
    overlap: Value | None = None,
    least_score: Value | None = None,
    *,
    center_point_box: int,
) -> Value:
    """All images and classes go through one NMS, each pair as a group of its own."""
    _, classes, count = scores.shape
    first, second = (c.slice(boxes, 2, start, 2) for start in (0, 2))
    if center_point_box:
        half = c.apply("mul", second, 0.5)
        first, second = c.apply("sub", first, half), c.apply("add", first, half)
    corners = c.concat([c.apply(end, first, second) for end in ("minimum", "maximum")], 2)

    def split(places: Value, size: Size) -> list[Value]:
        return [c.apply(part, places, maximum(size, 1)) for part in ("trunc_divide", "fmod")]

    scores = flat(c, scores)
    places = c.counting(scores.shape[0])
    if least_score:
        (places,) = true_indices(c, c.apply("gt", scores, c.reshape(least_score, ())))
    places = pick(c, places, 0, _order(c, pick(c, scores, 0, places), descending=True))
    groups, box = split(places, count)
    kept = c.add(
        dynamic.NMS(c.symbol("kept", 0, upper(places.shape[0]))),
        index(c, corners, [split(groups, classes)[0], box], wraps=False),
        groups,
        c.reshape(c.tensor(overlap or 0, DType.float64), ()),
    )
    places = pick(c, places, 0, pick(c, kept, 0, _order(c, pick(c, groups, 0, kept))))

    turns, (groups, _) = c.counting(places.shape[0]), split(places, count)
    before = pick(c, groups, 0, c.apply("clamp_min", c.apply("sub", turns, 1), 0))
    starts = c.apply("where", c.apply("ne", groups, before), turns, 0)
    ranks = c.apply("sub", turns, c.add(ops.Scan("maximum", 0), starts))  # within each group
    is_wanted = c.apply("lt", ranks, c.reshape(most, ()) if most else 0)
    groups, box = split(pick(c, places, 0, true_indices(c, is_wanted)[0]), count)
    return c.concat([c.reshape(x, (*x.shape, 1)) for x in (*split(groups, classes), box)], 1)
