"""Sorting, and operators for which data decides how many elements there are."""

from castiron._frontends.onnx.context import Context
from castiron._frontends.onnx.converters.registry import axis_of, converts, flat, moves
from castiron._frontends.torch.converters.indexing import index, pick, put
from castiron._frontends.torch.selections import true_indices
from castiron._ir import dynamic, ops
from castiron._ir.graph import Value
from castiron._ir.sizes import Size, maximum, product, upper
from castiron._support.dtypes import DType


def _order(c: Context, keys: Value, descending: bool = False) -> Value:
    return c.add(ops.Argsort(0, keys.shape[0], descending), keys)


def _starts_run(c: Context, rows: Value) -> Value:
    """Whether each row of a matrix differs from the one before it."""
    places = c.counting(rows.shape[0])
    before = pick(c, rows, 0, c.apply("clamp_min", c.apply("sub", places, 1), 0))
    differs = flat(c, c.add(ops.Reduce("amax", (1,)), c.apply("ne", rows, before)))
    return c.apply("bitwise_or", c.apply("eq", places, 0), differs)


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
    others = [other for other in range(x.rank) if other != axis]
    length, width = x.shape[axis], product(x.shape[other] for other in others)
    rows, order = c.reshape(c.permute(x, (axis, *others)), (length, width)), c.counting(length)
    for column in reversed(range(width)):  # type: ignore[arg-type]
        keys = pick(c, flat(c, c.slice(rows, 1, column, 1)), 0, order)
        order = pick(c, order, 0, _order(c, keys))
    is_first = _starts_run(c, pick(c, rows, 0, order))
    firsts = pick(c, order, 0, true_indices(c, is_first)[0])
    runs = c.apply("sub", c.add(ops.Scan("add", 0), c.cast(is_first, DType.int64)), 1)
    if not sorted:
        by_place = _order(c, firsts)
        firsts, runs = pick(c, firsts, 0, by_place), pick(c, _order(c, by_place), 0, runs)
    zeros = c.expand(c.scalar(0, DType.int64), firsts.shape)
    counts = put(c, zeros, [runs], c.scalar(1, DType.int64), "add")
    return [pick(c, x, axis, firsts), firsts, put(c, runs, [order], runs), counts]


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

    turns = c.counting(places.shape[0])
    is_first = _starts_run(c, c.reshape(split(places, count)[0], (*places.shape, 1)))
    ranks = c.apply(
        "sub", turns, c.add(ops.Scan("maximum", 0), c.apply("where", is_first, turns, 0))
    )
    is_wanted = c.apply("lt", ranks, c.reshape(most, ()) if most else 0)
    groups, box = split(pick(c, places, 0, true_indices(c, is_wanted)[0]), count)
    return c.concat([c.reshape(x, (*x.shape, 1)) for x in (*split(groups, classes), box)], 1)
