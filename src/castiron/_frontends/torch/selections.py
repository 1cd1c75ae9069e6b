"""Operators for which data decides how many elements there are: masks, `unique` and NMS."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch

from castiron._frontends.torch.converters.indexing import put
from castiron._frontends.torch.converters.registry import CONVERTERS, Converter
from castiron._frontends.torch.frame import Frame
from castiron._ir import dynamic, ops
from castiron._ir.graph import Value, constant
from castiron._ir.requirements import same
from castiron._ir.sizes import maximum, product, upper
from castiron._reference.tensors import Unsupported
from castiron._support.dtypes import DType

aten = torch.ops.aten


def _flat(c: Frame, x: Value) -> Value:
    return c.reshape(x, (product(x.shape),))


def _nonzero_places(c: Frame, mask: Value) -> Value:
    """In the flattened mask. Tensors that one mask selects from get the very same size."""
    if mask.data is not None:
        return constant(np.flatnonzero(c.cast(mask, DType.bool).data))  # type: ignore[arg-type]
    if mask not in c.made:
        count = c.symbol("count", 0, upper(product(mask.shape)))
        c.made[mask] = c.add(dynamic.Nonzero(count), _flat(c, c.cast(mask, DType.bool)))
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
    return _rows(c, _flat(c, c.expand(x, shape)), places)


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


def _unique(c: Frame, x: Value, _: bool, gives_places: bool, gives_counts: bool) -> list[Value]:
    flat = _flat(c, x)
    (length,) = flat.shape
    order = c.add(ops.Argsort(0, length, descending=False), flat)
    ordered, numbers = _rows(c, flat, order), c.add(ops.Arange(0, length, 1))
    before = _rows(c, ordered, c.apply("clamp_min", c.apply("sub", numbers, 1), 0))
    is_first = c.apply("bitwise_or", c.apply("eq", numbers, 0), c.apply("ne", ordered, before))
    starts = _nonzero_places(c, is_first)
    runs = c.apply("sub", c.add(ops.Scan("add", 0), c.cast(is_first, DType.int64)), 1)
    places = c.reshape(put(c, runs, [order], runs), x.shape)
    zeros = c.expand(c.scalar(0, DType.int64), starts.shape)
    counts = put(c, zeros, [runs], c.scalar(1, DType.int64), "add")
    nothing = constant(np.zeros(0, np.int64))
    return [
        _rows(c, ordered, starts),
        places if gives_places else nothing,
        counts if gives_counts else nothing,
    ]


def _rows(c: Frame, x: Value, places: Value) -> Value:
    return c.add(ops.Gather((0,), False), x, c.reshape(places, places.shape + (1,) * (x.rank - 1)))


# Converters that find their result's size, and so do not ask for it. torchvision may be absent.
_MEASURING: Mapping[str, Callable[..., Any]] = {
    "aten.nonzero.default": _nonzero,
    "aten.masked_select.default": _masked_select,
    "aten._unique2.default": _unique,
    "castiron.nms.default": _nms,
    "torchvision.nms.default": _nms,
}


def measures_itself(target: Any) -> bool:
    return str(target) in _MEASURING


def register_selections(targets: Iterable[Any]) -> None:
    for target in filter(measures_itself, targets):
        CONVERTERS[target] = Converter(_MEASURING[str(target)], computes=False)


register_selections([aten.nonzero.default, aten.masked_select.default, aten._unique2.default])
