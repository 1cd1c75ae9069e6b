"""Operators for which data decides how many elements there are: masks, `unique` and NMS."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from castiron._frontends.torch.converters.indexing import pick, put
from castiron._frontends.torch.converters.registry import (
    CONVERTERS,
    axis_of,
    converts,
    converts_optional,
)
from castiron._frontends.torch.frame import Frame
from castiron._ir import dynamic, ops
from castiron._ir.graph import Value, constant
from castiron._ir.requirements import same
from castiron._ir.sizes import maximum, product, upper
from castiron._reference.tensors import Unsupported
from castiron._support.dtypes import DType


def flattened(c: Frame, x: Value) -> Value:
    return c.reshape(x, (product(x.shape),))


def _nonzero_places(c: Frame, mask: Value) -> Value:
    """In the flattened mask. Tensors that one mask selects from get the very same size."""
    if mask.data is not None:
        return constant(np.flatnonzero(c.cast(mask, DType.bool).data))  # type: ignore[arg-type]
    if mask not in c.made:
        count = c.symbol("count", 0, upper(product(mask.shape)))
        c.made[mask] = c.add(dynamic.Nonzero(count), flattened(c, c.cast(mask, DType.bool)))
    places: Value = c.made[mask]
    return places


def true_indices(c: Frame, mask: Value) -> list[Value]:
    places, indices = _nonzero_places(c, mask), list[Value]()
    for size in reversed(mask.shape[1:]):
        indices.insert(0, c.apply("fmod", places, maximum(size, 1)))
        places = c.apply("trunc_divide", places, maximum(size, 1))
    return [places, *indices]


def _nonzero(c: Frame, x: Value) -> Value:
    columns = [c.reshape(index, (*index.shape, 1)) for index in true_indices(c, x)]
    return c.slice(c.concat(columns, 1), 1, 0, x.rank)


def _masked_select(c: Frame, x: Value, mask: Value) -> Value:
    shape = ops.broadcast(x.shape, mask.shape)
    places = _nonzero_places(c, c.expand(mask, shape))
    return _rows(c, flattened(c, c.expand(x, shape)), places)


def _nms(c: Frame, boxes: Value, scores: Value, threshold: Any, groups: Any = None) -> Value:
    if boxes.dtype != DType.float32 or scores.dtype != DType.float32:
        raise Unsupported(f"it takes float32 boxes and scores, not {boxes.dtype}")
    groups = c.expand(c.scalar(0, DType.int64), scores.shape) if groups is None else groups
    for other in (scores, groups):
        c.need(same(boxes.shape[0], other.shape[0]))
    order = c.add(ops.Argsort(0, scores.shape[0], descending=True), scores)
    kept = c.add(
        dynamic.NMS(c.symbol("kept", 0, upper(boxes.shape[0]))),
        _rows(c, boxes, order),
        _rows(c, c.cast(groups, DType.int64), order),
        c.reshape(c.tensor(threshold, DType.float64), ()),
    )
    return _rows(c, order, kept)


def _runs(c: Frame, rows: Value, order: Value | None) -> list[Value]:
    """Of equal rows, taken in `order`: where each run starts, each row's run, and their lengths."""
    is_first = _starts_run(c, rows if order is None else _rows(c, rows, order))
    is_first = c.add(ops.Reduce("sum", (1,)), c.cast(is_first, DType.int64))
    numbers = c.add(ops.Arange(0, rows.shape[0], 1))
    is_first = c.apply(
        "bitwise_or", c.cast(flattened(c, is_first), DType.bool), c.apply("eq", numbers, 0)
    )
    starts = _nonzero_places(c, is_first)
    runs = c.apply("sub", c.add(ops.Scan("add", 0), c.cast(is_first, DType.int64)), 1)
    zeros = c.expand(c.scalar(0, DType.int64), starts.shape)
    lengths = put(c, zeros, [runs], c.scalar(1, DType.int64), "add")
    if order is None:
        return [starts, runs, lengths]
    return [_rows(c, order, starts), put(c, runs, [order], runs), lengths]


def _starts_run(c: Frame, rows: Value) -> Value:
    """Whether each element differs from the one in the row before. None in the first row does."""
    numbers = c.add(ops.Arange(0, rows.shape[0], 1))
    before = _rows(c, rows, c.apply("clamp_min", c.apply("sub", numbers, 1), 0))
    follows = c.reshape(c.apply("gt", numbers, 0), (rows.shape[0], 1))
    return c.apply("bitwise_and", c.apply("ne", rows, before), follows)


def _lexical_order(c: Frame, rows: Value) -> Value:
    """Each round ranks every column, and joins the ranks of two neighbours into one key."""
    count, width = rows.shape
    if not isinstance(width, int):
        raise Unsupported("the sizes of its other dimensions must be fixed")
    if not width:
        return c.add(ops.Arange(0, count, 1))
    order = c.add(ops.Argsort(0, count, descending=False), rows)
    if width == 1:
        return flattened(c, order)
    steps = _starts_run(c, c.add(ops.Gather((0,), False), rows, order))
    ranks = c.add(ops.Scan("add", 0), c.cast(steps, DType.int64))
    ranks = c.add(ops.Scatter((0,), False), ranks, ranks, order)
    ranks = c.add(ops.Pad((0, 0), (0, width % 2), "constant"), ranks)
    major, minor = (c.slice(ranks, 1, first, (width + 1) // 2, 2) for first in range(2))
    return _lexical_order(c, c.apply("add", c.apply("mul", major, count), minor))


def distinct_slices(c: Frame, x: Value, axis: int, sorts: bool = True) -> list[Value]:
    """Where each first occurs, which one each slice is, and their counts.

    Unless it `sorts`, only neighbours count as the same.
    """
    moved = c.permute(x, (axis, *(other for other in range(x.rank) if other != axis)))
    rows = c.reshape(moved, (moved.shape[0], product(moved.shape[1:])))
    return _runs(c, rows, _lexical_order(c, rows) if sorts else None)


def _unique(
    c: Frame, x: Value, dim: int | None, sorts: bool, gives_places: bool, gives_counts: bool
) -> list[Value]:
    source, axis = (flattened(c, x), 0) if dim is None else (x, axis_of(x, dim))
    firsts, places, counts = distinct_slices(c, source, axis, sorts)
    if dim is not None:  # the tracer has all three, whatever is asked for
        return [pick(c, source, axis, firsts), places, counts]
    nothing = constant(np.zeros(0, np.int64))
    return [
        _rows(c, source, firsts),
        c.reshape(places, x.shape) if gives_places else nothing,
        counts if gives_counts else nothing,
    ]


def _unique_consecutive(
    c: Frame, x: Value, gives_places: bool, gives_counts: bool, dim: int | None
) -> list[Value]:
    if dim == -1:
        raise Unsupported(f"torch.export gets its shape wrong for dim=-1; give dim={x.rank - 1}")
    return _unique(c, x, dim, False, gives_places, gives_counts)


def _rows(c: Frame, x: Value, places: Value) -> Value:
    return c.add(ops.Gather((0,), False), x, c.reshape(places, places.shape + (1,) * (x.rank - 1)))


# Converters that find their result's size, and so do not ask for it.
_MEASURING: Mapping[str, Callable[..., Any]] = {
    "nonzero": _nonzero,
    "masked_select": _masked_select,
    "_unique2": lambda c, x, _, *gives: _unique(c, x, None, True, *gives),
    "unique_dim": lambda c, x, dim, _, *gives: _unique(c, x, dim, True, *gives),
    "unique_consecutive": _unique_consecutive,
    "castiron::nms": _nms,
    "torchvision::nms": _nms,
}
for _name, _convert in _MEASURING.items():
    (converts_optional if "::" in _name else converts)(_name, computes=False)(_convert)


def measures_itself(target: Any) -> bool:
    return target in CONVERTERS and CONVERTERS[target].convert in _MEASURING.values()
