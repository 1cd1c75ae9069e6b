"""Scans, sorting, and what follows from them."""

import functools
from collections.abc import Callable
from typing import Any

from castiron._frontends.torch.converters.indexing import index_reduce, pick
from castiron._frontends.torch.converters.registry import Context, axis_of, converts, moves
from castiron._ir import ops
from castiron._ir.graph import Value
from castiron._ir.sizes import Size, product, upper
from castiron._reference.tensors import Unsupported
from castiron._support.dtypes import FLOATS, DType

Found = tuple[Value, Value]  # values, and their places along an axis


def scan(function: Any, c: Context, x: Value, dim: int, **_: Any) -> Value:
    # PyTorch carries a float32 total in float64, and a long one drifts without that.
    dtype = c.result.dtype
    rows = c.cast(c.cast(c.with_rank(x, 1), dtype), DType.float64 if dtype in FLOATS else dtype)
    return c.reshape(c.add(ops.Scan(function, axis_of(x, dim)), rows), x.shape)


converts("cumsum")(functools.partial(scan, "add"))
converts("cumprod")(functools.partial(scan, "mul"))
converts("logcumsumexp _logcumsumexp")(functools.partial(scan, "logaddexp"))


def _counting(c: Context, x: Value, axis: int) -> Value:
    """Each element's place along `axis`."""
    shape = ops.with_axis((1,) * x.rank, axis, x.shape[axis])
    return c.reshape(c.add(ops.Arange(0, x.shape[axis], 1)), shape)


def _along(find: Callable[..., Found], c: Context, x: Value, dim: int, *options: Any) -> Found:
    values, places = find(c, c.with_rank(x, 1), axis_of(x, dim), *options)
    return c.reshape(values, c.result.shape), c.reshape(places, c.result.shape)


def _at(c: Context, x: Value, axis: int, places: Value) -> Found:
    return c.add(ops.Gather((axis,), False), x, places), places


def _running_extreme(c: Context, x: Value, axis: int, function: Any) -> Found:
    values = c.add(ops.Scan(function, axis), x)
    leads = c.apply("bitwise_or", c.apply("eq", x, values), c.apply("ne", x, x))
    places = c.apply("where", leads, _counting(c, x, axis), 0)
    return values, c.add(ops.Scan("maximum", axis), places)


def _first(c: Context, x: Value, axis: int, count: Size | None, descending: bool) -> Found:
    count = x.shape[axis] if count is None else count
    return _at(c, x, axis, c.add(ops.Argsort(axis, count, descending), x))


def _kth(c: Context, x: Value, axis: int, k: Size) -> Found:
    return _at(c, x, axis, c.slice(_first(c, x, axis, k, False)[1], axis, k - 1, 1))


def _median(c: Context, x: Value, axis: int, skips_nan: bool) -> Found:
    numbers = c.add(ops.Reduce("sum", (axis,)), c.cast(c.apply("eq", x, x), DType.int64))
    rank = c.apply("bitwise_right_shift", c.apply("clamp_min", c.apply("sub", numbers, 1), 0), 1)
    if not skips_nan:  # the first NaN sorts just after the numbers
        rank = c.apply("where", c.apply("lt", numbers, x.shape[axis]), numbers, rank)
    return _at(c, x, axis, _at(c, _first(c, x, axis, None, False)[1], axis, rank)[0])


def _mode(c: Context, x: Value, axis: int) -> Found:
    values, places = _first(c, x, axis, None, False)
    ranks = _counting(c, x, axis)
    earlier, _ = _at(c, values, axis, c.apply("clamp_min", c.apply("sub", ranks, 1), 0))
    starts = c.apply("where", c.apply("ne", values, earlier), ranks, 0)
    run = c.apply("sub", ranks, c.add(ops.Scan("maximum", axis), starts))
    return _at(c, x, axis, _at(c, places, axis, c.add(ops.Reduce("argmax", (axis,)), run))[0])


def median_of_all(skips_nan: bool, c: Context, x: Value) -> Value:
    if 0 in x.shape:
        return c.scalar(float("nan"), x.dtype)
    return _along(_median, c, c.reshape(x, (product(x.shape),)), 0, skips_nan)[0]


@converts("sort sort.stable")
def sort(c: Context, x: Value, dim: int, descending: bool, **_: Any) -> Found:
    return _along(_first, c, x, dim, None, descending)


@converts("topk")
def topk(c: Context, x: Value, k: Size, dim: int, largest: bool, _: bool) -> Found:
    return _along(_first, c, x, dim, k if x.rank else 1, largest)


converts("cummax")(lambda c, x, dim: _along(_running_extreme, c, x, dim, "maximum"))
converts("cummin")(lambda c, x, dim: _along(_running_extreme, c, x, dim, "minimum"))
converts("kthvalue")(lambda c, x, k, dim, _: _along(_kth, c, x, dim, k))
converts("median.dim")(lambda c, x, dim, _: _along(_median, c, x, dim, False))
converts("nanmedian.dim")(lambda c, x, dim, _: _along(_median, c, x, dim, True))
converts("median")(functools.partial(median_of_all, False))
converts("nanmedian")(functools.partial(median_of_all, True))
converts("mode")(lambda c, x, dim, _: _along(_mode, c, x, dim))


def bisect(c: Context, rows: Value, wanted: Value, right: bool) -> Value:
    """Where each of `wanted` would go in its sorted row. Both have one rank and one dtype."""
    axis, length = rows.rank - 1, rows.shape[-1]
    low, high = (c.expand(c.scalar(end, DType.int64), wanted.shape) for end in (0, length))
    for _ in range(upper(length).bit_length()):
        middle = c.apply("bitwise_right_shift", c.apply("add", low, high), 1)
        probe, _ = _at(c, rows, axis, c.apply("clamp_max", middle, length - 1))
        before = c.apply("gt" if right else "ge", probe, wanted)
        low = c.apply("where", before, low, c.apply("minimum", c.apply("add", middle, 1), high))
        high = c.apply("where", before, middle, high)
    return low


@moves("searchsorted.Tensor searchsorted.Scalar")
def searchsorted(c: Context, rows: Value, wanted: Any, right: bool, **options: Any) -> Value:
    dtype = c.common_dtype(rows, wanted)
    rows, wanted = c.cast(rows, dtype), c.tensor(wanted, dtype)
    if order := options.get("sorter"):
        rows, _ = _at(c, rows, rows.rank - 1, order)
    wanted = c.with_rank(wanted, 1)
    found = bisect(
        c, c.with_rank(rows, wanted.rank), wanted, right or options.get("side") == "right"
    )
    return c.reshape(found, c.result.shape)


moves("bucketize.Tensor bucketize.Scalar")(
    lambda c, wanted, rows, **options: searchsorted(c, rows, wanted, **options)
)


@converts("_embedding_bag _embedding_bag_forward_only")
def embedding_bag(c: Context, table: Value, places: Value, starts: Value, *options: Any) -> Any:
    _, mode, _, weights, _, padding = options
    bags, width = c.result.shape
    if places.rank != 1:
        raise Unsupported("its indices must be a vector")
    rows = pick(c, table, 0, places)
    rows = c.apply("mul", rows, c.reshape(weights, (*weights.shape, 1))) if weights else rows
    bag = bisect(c, c.cast(starts, DType.int64), _counting(c, places, 0), right=True)
    # Bags count from 1 here. Bag 0 takes the padding, and one more what follows the last offset.
    bag = c.apply("where", c.apply("eq", places, padding), 0, bag)
    zeros = c.expand(c.scalar(0, table.dtype), (bags + 2, width))
    reduced = index_reduce(c, zeros, 0, bag, rows, ("sum", "mean", "amax")[mode], False)
    return c.slice(reduced, 0, 1, bags), None, None, None
