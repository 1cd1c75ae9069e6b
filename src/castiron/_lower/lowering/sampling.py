"""Reads images at places that come from data. A place is found once, for all of its channels."""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence

import numpy as np

from castiron._ir import sampling
from castiron._ir.graph import Node, Value
from castiron._ir.sizes import Shape, Size, product, upper
from castiron._lower import loops
from castiron._lower.loops import Expr, apply
from castiron._lower.lowering.registry import lowers
from castiron._lower.memory import View, temporary
from castiron._lower.scheduler import Scheduler
from castiron._support.dtypes import DType

Tap = tuple[Size, Expr]  # a cell along one axis, and its weight
Plane = Callable[[Size, Size], Expr]  # reads one channel at a row and a column

_MOST_UNROLLED = 3  # samples along a bin
_SHARING_PARTS, _LEAST_PART = (8, 4, 2), 16  # of the channels
_BANDS = 64  # of rows in a resized map
_LONGEST_SIDE = 1 << 15  # of a resized map, so that a place fits in 31 bits
_CUBIC = -0.75


def _within(x: Expr, limit: Expr) -> Expr:
    """Clamps to `0..limit`, and takes NaN as 0."""
    return apply("where", apply("gt", x, 0), apply("clamp_max", x, limit), 0)


def _cell(x: Expr, count: Size) -> Size:
    """A whole float as an index. Any beyond an end reads that end."""
    return loops.as_index(_within(x, loops.number(count - 1, x.dtype)), count)


def _both(left: Expr, right: Expr) -> Expr:
    return apply("bitwise_and", left, right)


def _weighted(terms: Sequence[tuple[Expr, Expr]]) -> Expr:
    total = terms[0][0] * terms[0][1]
    for x, weight in terms[1:]:
        total = apply("mul_add", x, weight, total)
    return total


def _images(s: Scheduler, x: Value, order: tuple[int, ...], result: Value) -> View:
    """With the last axis of `order` innermost, unless too little is read to pay for a copy."""
    view = s.view(x, order)
    is_sparse = 4 * upper(product(result.shape)) < upper(product(x.shape))
    return view if is_sparse or view.is_contiguous_along(order[-1]) else s.copy_of(x, order)


def _by_boxes(
    s: Scheduler,
    op: sampling.RoiOp,
    node: Node,
    pool: Callable[[Sequence[Plane], Sequence[Expr], Shape], Sequence[Expr]],
    has_loops: bool,
) -> None:
    """`pool` takes channels, a box's corners in cells, and a bin. It gives each channel's result.

    What it computes inside its own loops cannot be hoisted, so several parts of the channels then
    go through them together.
    """
    x, rois = node.inputs
    images = s.view(x) if op.position_sensitive else _images(s, x, (0, 2, 3, 1), node.output)
    read, channels = s.read(rois), node.output.shape[1]
    parts = next((n for n in _SHARING_PARTS if has_loops and channels % (n * _LEAST_PART) == 0), 1)
    to = s.views[node.output] = s.destination(node.output)
    starts = [part * (channels // parts) for part in range(parts)]

    def elements(index: Shape) -> Sequence[Expr]:
        box, channel, row, column = index
        number = read((box, 0))
        exists = _both(
            apply("gt", number, -1), apply("lt", number, loops.number(x.shape[0], x.dtype))
        )
        left, top, right, bottom = (
            loops.require(read((box, n)), exists, "a box is for an image that the batch lacks")
            * op.scale
            for n in range(1, 5)
        )
        image = _cell(number, x.shape[0])

        def plane(own: Size) -> Plane:
            if op.position_sensitive:
                own = (own * op.space[0] + row) * op.space[1] + column
            return lambda *place: loops.load(images, (image, own, *place))

        planes = [plane(start + channel) for start in starts]
        return pool(planes, (top, bottom, left, right), (row, column))

    s.fill([to.slice(1, start, channels // parts) for start in starts], elements)


class _Samples:
    """Those of one bin of RoiAlign, along one axis."""

    def __init__(
        self, op: sampling.RoiAlign, start: Expr, end: Expr, bins: int, which: Size, size: Size
    ) -> None:
        if op.aligned:
            start, end = start - 0.5, end - 0.5
        length = (end - start if op.aligned else apply("clamp_min", end - start, 1)) / bins
        self._size, self._length = size, length
        self._origin = start + loops.number(which, start.dtype) * length
        self.grid = loops.number(op.ratio, start.dtype) if op.ratio else apply("ceil", length)
        self._first = loops.number(0, start.dtype)
        self.count: Size = op.ratio
        if not op.ratio:
            # They are at least half a cell apart, so few touch the image, however large the box.
            before = apply("floor", (self._origin + 2) / (length / self.grid) * -1)
            self._first = _within(before, self.grid)
            self.count = _cell(self.grid - self._first, 2 * size + 12)

    def at(self, sample: Size) -> tuple[Expr, list[Tap]]:
        """Whether it counts, and the two cells that it lies between."""
        dtype, size = self.grid.dtype, self._size
        steps = self._first + loops.number(sample, dtype) + 0.5
        place = self._origin + steps * self._length / self.grid
        counts = _both(apply("ge", place, -1), apply("le", place, loops.number(size, dtype)))
        place = _within(place, loops.number(size - 1, dtype))
        near = apply("floor", place)
        share = place - near
        taps = [
            (loops.as_index(near, size), apply("sub", 1, share)),
            (_cell(near + 1, size), share),
        ]
        return counts, taps


def _sums(count: Size, terms: Callable[[Size], Sequence[Expr]]) -> Sequence[Expr]:
    if not isinstance(count, int) or count > _MOST_UNROLLED:
        return loops.reduce_each("add", count, terms)
    each = zip(*map(terms, range(count)), strict=True)
    return [functools.reduce(operator.add, some) for some in each]


@lowers(sampling.RoiAlign)
def roi_align(s: Scheduler, op: sampling.RoiAlign, node: Node) -> None:
    space = node.inputs[0].shape[2:]

    def pool(planes: Sequence[Plane], box: Sequence[Expr], which: Shape) -> Sequence[Expr]:
        down, across = (
            _Samples(op, box[2 * axis], box[2 * axis + 1], op.space[axis], which[axis], space[axis])
            for axis in range(2)
        )
        row_at, column_at = functools.cache(down.at), functools.cache(across.at)

        def sample(row: Size, column: Size) -> list[Expr]:
            (has_row, rows), (has_column, columns) = row_at(row), column_at(column)
            corners = [(y, x, a * b) for (y, a), (x, b) in itertools.product(rows, columns)]
            values = (_weighted([(read(y, x), w) for y, x, w in corners]) for read in planes)
            counts = _both(has_row, has_column)
            return [apply("where", counts, value, 0) for value in values]

        totals = _sums(down.count, lambda row: _sums(across.count, functools.partial(sample, row)))
        count = down.grid * across.grid
        share = apply("div", 1, count if op.position_sensitive else apply("clamp_min", count, 1))
        return [total * share for total in totals]

    _by_boxes(s, op, node, pool, has_loops=not 0 < op.ratio <= _MOST_UNROLLED)


def _round_half_away(x: Expr) -> Expr:
    whole = apply("trunc", x)
    return whole + apply("trunc", (x - whole) * 2)


@lowers(sampling.RoiPool)
def roi_pool(s: Scheduler, op: sampling.RoiPool, node: Node) -> None:
    space, dtype = node.inputs[0].shape[2:], node.output.dtype
    function, lowest = "add" if op.position_sensitive else "maximum", np.finfo(dtype.numpy).min
    # The position-sensitive kind leaves out the last row and column, of a box and of the image.
    spare = int(op.position_sensitive)

    def pool(planes: Sequence[Plane], box: Sequence[Expr], which: Shape) -> Sequence[Expr]:
        def span(axis: int) -> tuple[Size, Size]:
            start, end = map(_round_half_away, box[2 * axis : 2 * axis + 2])
            length = apply("clamp_min", end - start + (1 - spare), 1) / op.space[axis]
            limit, place = (
                loops.number(space[axis] - spare, dtype),
                loops.number(which[axis], dtype),
            )
            first = _within(apply("floor", place * length) + start, limit)
            stop = _within(apply("ceil", (place + 1) * length) + start, limit)
            return _cell(first, space[axis]), _cell(stop - first, space[axis] + 1)

        (top, rows), (left, columns) = span(0), span(1)

        def cells(row: Size, column: Size) -> list[Expr]:
            found = [read(top + row, left + column) for read in planes]
            if op.position_sensitive:
                return found
            return [apply("where", apply("gt", x, lowest), x, lowest) for x in found]  # skips NaN

        def line(row: Size) -> list[Expr]:
            return loops.reduce_each(function, columns, functools.partial(cells, row))

        area, pooled = loops.number(rows * columns, dtype), loops.reduce_each(function, rows, line)
        pooled = [x / area for x in pooled] if op.position_sensitive else pooled
        return [apply("where", apply("gt", area, 0), x, 0) for x in pooled]

    _by_boxes(s, op, node, pool, has_loops=True)


@lowers(sampling.BilinearSample)
def bilinear_sample(s: Scheduler, _: sampling.BilinearSample, node: Node) -> None:
    x, *operands = node.inputs
    images, readers = _images(s, x, (0, 3, 4, 1, 2), node.output), list(map(s.read, operands))

    def taps(place: Expr, size: Size) -> list[tuple[Size, Expr, Expr]]:
        near, end = apply("floor", place), loops.number(size, place.dtype)
        share = place - near
        return [
            (_cell(cell, size), weight, _both(apply("ge", cell, 0), apply("lt", cell, end)))
            for cell, weight in ((near, apply("sub", 1, share)), (near + 1, share))
        ]

    def element(index: Shape) -> Expr:
        row, column, gain = (read((*index[:2], 0, *index[3:])) for read in readers)
        terms = []
        for (y, a, has_row), (i, b, has_column) in itertools.product(
            taps(row, x.shape[3]), taps(column, x.shape[4])
        ):
            cell, counts = loops.load(images, (*index[:3], y, i)), _both(has_row, has_column)
            terms.append((apply("where", counts, cell, 0), apply("where", counts, a * b, 0)))
        return _weighted(terms) * gain

    s.define(node.output, element)


def _cubic_taps(place: Size, resized: Expr, size: Size) -> list[Tap]:
    step = loops.number(size, resized.dtype) / resized
    source = apply("mul_add", step, loops.number(place, resized.dtype) + 0.5, -0.5)
    near = apply("floor", source)
    share, a = source - near, _CUBIC
    rest = apply("sub", 1, share)

    def inner(d: Expr) -> Expr:
        return (d * (a + 2) - (a + 3)) * d * d + 1

    def outer(d: Expr) -> Expr:
        return ((d * a - 5 * a) * d + 8 * a) * d - 4 * a

    weights = (outer(share + 1), inner(share), inner(rest), outer(rest + 1))
    return [(_cell(near + n, size), weight) for n, weight in enumerate(weights, -1)]


@lowers(sampling.ResizedPeak)
def resized_peak(s: Scheduler, _: sampling.ResizedPeak, node: Node) -> None:
    """No resized map is stored. One step finds the maximum of each band of its rows, by vectors of
    channels. Another searches the best band, with keys that hold both a value and its place."""
    x, sizes = node.inputs
    count, channels, *space = x.shape
    view, read = s.view(x, order := (0, 2, 3, 1)), s.read(sizes)
    maps = view if view.is_contiguous_along(1) else s.copy_of(x, order)

    def side(number: Size, axis: int) -> Expr:
        given = read((number, axis))
        fits = _both(apply("gt", given, 0), apply("le", given, _LONGEST_SIDE))
        return loops.require(given, fits, f"a box's sides must be 1 to {_LONGEST_SIDE} pixels")

    def over_band(index: Shape, band: Expr, key: Callable[[Expr, Expr], Expr]) -> Expr:
        height, width = side(index[0], 0), side(index[0], 1)
        top, stop = (apply("trunc_divide", height * (band + n), _BANDS) for n in range(2))
        first = loops.as_index(top, _LONGEST_SIDE)

        def pixel(row: Size, column: Size) -> Expr:
            down = _cubic_taps(first + row, loops.cast(height, x.dtype), space[0])
            across = _cubic_taps(column, loops.cast(width, x.dtype), space[1])
            lines = [
                (_weighted([(loops.load(maps, (*index[:2], y, i)), b) for i, b in across]), a)
                for y, a in down
            ]
            return key(_weighted(lines), loops.number(first + row) * width + loops.number(column))

        rows = loops.as_index(stop - top, _LONGEST_SIDE // _BANDS + 1)
        columns = loops.as_index(width, _LONGEST_SIDE + 1)
        return loops.reduce(
            "maximum", rows, lambda y: loops.reduce("maximum", columns, functools.partial(pixel, y))
        )

    peaks = temporary(x.dtype, (count, channels, _BANDS), (0, 2, 1))
    s.fill([peaks], lambda i: [over_band(i, loops.number(i[2]), lambda value, _: value)], "bands")

    def best(index: Shape) -> list[Expr]:
        def of_band(band: Size) -> Expr:
            return _key(loops.load(peaks, (*index, band)), loops.number(band))

        band, _ = _from_key(loops.reduce("maximum", _BANDS, of_band))
        return list(_from_key(over_band(index, band, _key)))

    s.views.update({value: s.destination(value) for value in node.outputs})
    s.fill([s.views[value] for value in node.outputs], best)


_LOW_BITS = (1 << 31) - 1


def _in_order(bits: Expr) -> Expr:
    """Turns a float32's bits into an integer that orders as it does, and back."""
    return apply("where", apply("lt", bits, 0), apply("bitwise_xor", bits, _LOW_BITS), bits)


def _key(value: Expr, place: Expr) -> Expr:
    """Greatest for the first of the greatest values. NaN is greater than any number."""
    rank = _in_order(loops.bitcast(value + 0.0, DType.int32))
    rank = apply("where", apply("ne", value, value), _LOW_BITS, rank)
    return loops.cast(rank, DType.int64) * (1 << 31) + apply("sub", _LOW_BITS, place)


def _from_key(key: Expr) -> tuple[Expr, Expr]:
    rank = loops.cast(apply("bitwise_right_shift", key, 31), DType.int32)
    place = apply("sub", _LOW_BITS, apply("bitwise_and", key, _LOW_BITS))
    return place, loops.bitcast(_in_order(rank), DType.float32)
