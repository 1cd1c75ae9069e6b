"""What "the same answer" means: the error of a result against PyTorch's.

An element's error is its distance from PyTorch's value, over a scale. Its own magnitude will not
do as the scale, since a sum that cancels keeps the rounding of its terms. Nor will the tensor's
largest, which would hide scores beside pixel coordinates. So the scale is that of its peers.
"""

import math

import numpy as np

TOLERANCE = 1e-4
# An ill-conditioned model may be this many times as far off as PyTorch is from its float64 self.
CONDITIONING_FACTOR = 10

# A slice has a scale of its own if it holds this many values, and enough of them differ.
_SMALLEST_SLICE, _FEWEST_VARIED = 16, 8
_LEAST_SLICE_SCALE = 1e-6  # of the tensor's
# Small values that form no slice count if they are this many times as dense as chance has them.
_CROWDING, _LEAST_CROWD_SCALE = 16, 1 / 64
# Fill values start at 2**6, and lie 2**6 or more above the others. A gap of g octaves above n
# values comes by chance once in 2**(g * n).
_LEAST_FILL_EXPONENT, _LEAST_GAP, _SIGNIFICANT_GAP = 6, 6, 16
_LEAST_SCALE = float(np.finfo(np.float32).tiny) / TOLERANCE  # denormals may flush to zero


def error(got: np.ndarray, want: np.ndarray, precise: np.ndarray | None = None) -> float:
    """The largest error of any element, or infinity where the two cannot be the same answer.

    Integers, booleans, NaN and infinity must be equal. `precise` is PyTorch's answer in float64.
    It widens the scale of the elements that PyTorch itself rounds badly.
    """
    if got.shape != want.shape:
        return math.inf
    if want.dtype.kind != "f":
        return 0.0 if np.array_equal(got, want) else math.inf
    finite = np.isfinite(want)
    if not finite.all():
        if not np.array_equal(got[~finite], want[~finite], equal_nan=True):
            return math.inf
        got, want = np.where(finite, got, 0), np.where(finite, want, 0)
    if not np.isfinite(got).all():
        return math.inf
    if not (distance := np.abs(np.subtract(got, want, dtype=np.float64))).any():
        return 0.0

    scale = scales(want)
    if precise is not None and precise.shape == want.shape:
        rounding = np.abs(np.where(finite & np.isfinite(precise), precise, want) - want)
        scale = np.maximum(scale, _peaks(rounding, np.abs(want)) * CONDITIONING_FACTOR / TOLERANCE)
    return float(np.max(distance / scale)) if scale.all() else math.inf


def scales(want: np.ndarray) -> np.ndarray:
    """What `error` divides each element's distance by. It broadcasts to `want`, which is finite."""
    size = np.abs(want, dtype=np.promote_types(want.dtype, np.float32))
    if not size.any():
        return np.zeros(())
    counts, exponents = _octaves(size)
    if (fills := _fills(size, counts, exponents)) is not None:
        return np.where(fills, scales(size * fills), scales(size * ~fills))

    # Values that spread evenly up to s have a share p of them below p * s.
    largest = float(size.max())
    evenly = np.min(np.ldexp(counts.sum() / counts.cumsum(), np.minimum(exponents, 900)))
    scale = np.maximum(_slice_peaks(size, size), np.float64(_LEAST_SLICE_SCALE * largest))
    if (crowd := max(_CROWDING * evenly, _LEAST_CROWD_SCALE * largest)) < largest:
        scale = np.minimum(scale, np.maximum(size, crowd))
    return np.asarray(np.maximum(scale, _LEAST_SCALE))


def _peaks(values: np.ndarray, size: np.ndarray) -> np.ndarray:
    """For each element, the largest of `values` among its peers by `size`."""
    if (fills := _fills(size, *_octaves(size))) is None:
        return _slice_peaks(values, size)
    return np.where(fills, *(_peaks(values * part, size * part) for part in (fills, ~fills)))


def _slice_peaks(values: np.ndarray, size: np.ndarray) -> np.ndarray:
    """For each element, the least of the peaks of `values` in the slices that it lies in."""
    found = np.max(values, keepdims=True)
    for axis, count in enumerate(size.shape):
        if count > 1 and size.size // count >= _SMALLEST_SLICE:
            others = tuple(other for other in range(size.ndim) if other != axis)
            peak = size.max(others, keepdims=True)
            # A channel that a ReLU has all but silenced says nothing of the size of its terms.
            varied = np.count_nonzero((size > 0) & (size < peak), others, keepdims=True)
            own = peak if values is size else values.max(others, keepdims=True)
            found = np.minimum(
                found, np.where((varied >= _FEWEST_VARIED) | (peak == 0), own, np.inf)
            )
    return np.asarray(found)


def _octaves(size: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """How many nonzero magnitudes lie just below each power of two that has any; its exponent."""
    exponents = np.frexp(size[size > 0])[1]
    least = exponents.min(initial=0)
    counts = np.bincount(exponents - least)
    return counts[counts > 0], np.flatnonzero(counts) + least


def _fills(size: np.ndarray, counts: np.ndarray, exponents: np.ndarray) -> np.ndarray | None:
    """Values such as the -1e9 of a masked logit, which are no measure of the others."""
    gaps = np.diff(exponents) - 1
    is_wide = (gaps >= _LEAST_GAP) & (gaps * counts.cumsum()[:-1] >= _SIGNIFICANT_GAP)
    for below in exponents[:-1][is_wide & (exponents[1:] > _LEAST_FILL_EXPONENT)]:
        return np.asarray(size >= math.ldexp(1, int(below)))
    return None


def decibels(got: np.ndarray, want: np.ndarray) -> float:
    """The ratio of signal to noise, over the values that should be finite. A bit is worth 6 dB."""
    finite = np.isfinite(want)
    if not finite.all():
        got, want = got[finite], want[finite]
    signal, noise = (
        float(np.square(x, dtype=np.float64).sum())
        for x in (want, np.subtract(got, want, dtype=np.float64))
    )
    if noise == 0:
        return math.inf
    return 10 * math.log10(signal / noise) if signal / noise > 0 else -math.inf


def units(want: np.ndarray) -> np.ndarray:
    """Scales for measuring noise: large values hide no others, nor do a few faint ones decide."""
    finite = np.where(np.isfinite(want), want, 0)
    if not finite.any():
        return np.ones(())
    each = np.broadcast_to(scales(finite), want.shape)
    return np.asarray(np.maximum(each, np.quantile(each[finite != 0], 1 / 8, method="lower")))


def balanced_decibels(got: np.ndarray, want: np.ndarray) -> float:
    """`decibels`, where each kind of value counts alike, however small it is."""
    unit = units(want)
    return decibels(got / unit, want / unit)


def informative(x: np.ndarray) -> int:
    """How many elements differ from the commonest value, which may be a mask's background."""
    if x.itemsize > 2:
        return x.size - int(np.unique(x, return_counts=True)[1].max(initial=0))
    return x.size - int(np.bincount(x.ravel().view(f"u{x.itemsize}")).max(initial=0))
