"""Interpolation, as one Resize wherever that reads the cells which PyTorch reads."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from castiron._interop.onnx.moves import counting, take
from castiron._interop.onnx.writer import ABSENT, Writer, translates
from castiron._ir import conditions, ops
from castiron._ir.graph import Value, constant
from castiron._ir.sizes import Size, symbols
from castiron._reference.tensors import Unsupported
from castiron._support.dtypes import FLOATS, DType

_MOST_CELLS_COMPARED = 1 << 26

Lengths = np.ndarray  # every pair of an axis's length before and after


@translates(ops.Resize, ops.FilteredResize)
def _resize(w: Writer, op: Any, x: Value) -> Value:
    is_nearest = op.mode.startswith("nearest")
    if x.dtype not in FLOATS:
        return _gathered(w, op, x)
    factors = None if op.align_corners else op.scales
    scales: list[Any] = [1, 1]
    for size, resized, factor in _axes(op, x):
        if factor and op.mode == "linear" and size == resized:  # PyTorch then copies
            factor = 1
        lengths = _lengths(size, resized) if factors or is_nearest else None
        if factor not in (None, 1) and factors and op.mode == "linear" and _may_keep(lengths):
            raise Unsupported(
                f"PyTorch ignores {factor} where it keeps the size; raise the Dim's min"
            )
        choices = _scales(factor, lengths) if factors else [None]
        fitting = [s for s in choices if not is_nearest or _same_cells(op, lengths, factor, s)]
        if not fitting and is_nearest:
            return _gathered(w, op, x)
        if not fitting:
            raise Unsupported(f"no float32 factor gives the sizes that {factor} does; give a size")
        scales.append(fitting[0])
    if factors:
        return w.onnx("Resize", x, ABSENT, constant(np.array(scales, np.float32)), **_options(op))
    return w.onnx("Resize", x, ABSENT, ABSENT, w.sizes(w.result.shape), **_options(op))


def _options(op: Any) -> dict[str, Any]:
    mode, places = op.mode, "align_corners" if op.align_corners else "half_pixel"
    options: dict[str, Any] = {}
    if mode == "nearest":
        places, options = "asymmetric", {"nearest_mode": "floor"}
    elif mode == "nearest-exact":
        mode, options = "nearest", {"nearest_mode": "round_prefer_ceil"}
    elif getattr(op, "antialias", False):
        options = {"antialias": 1, "exclude_outside": 1, "cubic_coeff_a": -0.5}
    return {"mode": mode, "coordinate_transformation_mode": places, **options}


def _axes(op: Any, x: Value) -> Iterator[tuple[Size, Size, Any]]:
    return zip(x.shape[2:], op.space, op.scales or [None] * len(op.space), strict=True)


def _lengths(size: Size, resized: Size) -> Lengths | None:
    """None if there are too many."""
    grid = conditions.every_value(symbols(size) | symbols(resized))
    if grid is None:
        return None
    both = np.broadcast_arrays(*(conditions.evaluate(n, grid) for n in (size, resized)))
    pairs = np.unique(np.stack(both, -1).reshape(-1, 2), axis=0)
    return pairs[(pairs > 0).all(1)]


def _may_keep(lengths: Lengths | None) -> bool:
    return lengths is not None and any(1 < size == resized for size, resized in lengths)


def _scales(factor: float, lengths: Lengths | None) -> Iterator[np.float32]:
    """The nearest that give the right lengths, whichever precision a runtime multiplies in."""
    nearest = np.float32(factor)
    for scale in (nearest, *np.nextafter(nearest, np.array([np.inf, 0], np.float32))):
        if float(scale) == factor:
            yield scale
        elif lengths is not None:
            scaled = (np.multiply(lengths[:, 0], scale, dtype=x) for x in (np.float32, np.float64))
            if all(np.array_equal(np.floor(x), lengths[:, 1]) for x in scaled):
                yield scale


def _same_cells(op: Any, lengths: Lengths | None, factor: Any, scale: np.float32 | None) -> bool:
    """PyTorch multiplies by a step where ONNX divides by a scale, and the two round differently."""
    if lengths is None:
        return False
    if scale is not None and float(scale) == factor == int(factor):
        lengths = lengths[-1:]  # the others are its beginnings
    if lengths[:, 1].sum() > _MOST_CELLS_COMPARED:
        return False
    half = np.float32(0.5 if op.mode == "nearest-exact" else 0)
    for size, resized in lengths.astype(np.float32):
        centres = np.arange(resized, dtype=np.float32) + half
        theirs = centres * (np.float32(1 / factor) if factor else size / resized)
        ours = centres / (scale or resized / size)
        if not np.array_equal(*(np.minimum(np.floor(x), size - 1) for x in (ours, theirs))):
            return False
    return True


def _gathered(w: Writer, op: Any, x: Value) -> Value:
    half = 0.5 if op.mode == "nearest-exact" else 0
    for axis, (size, resized, factor) in enumerate(_axes(op, x), 2):
        step = 1 / factor if factor else w.apply("div", w.scalar(size, DType.float32), resized)
        centres = w.apply("add", w.cast(counting(w, resized), DType.float32), half)
        cells = w.cast(w.apply("mul", centres, step), DType.int64)
        x = take(w, x, axis, w.apply("minimum", cells, size - 1))
    return x
