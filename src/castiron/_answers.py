"""What "the same answer" means: the error of a result against PyTorch's."""

import math

import numpy as np

TOLERANCE = 1e-4
# An ill-conditioned model may be this many times as far off as PyTorch is from its float64 self.
CONDITIONING_FACTOR = 10

_SMALLEST_SLICE = 16
_SMALLEST_SLICE_SCALE = 1e-6


def error(got: np.ndarray, want: np.ndarray) -> float:
    """Return max |got - want| / max |want|, or infinity where the two cannot be the same answer.

    From rank 3 up it is taken for each slice along axis 1, so that large values in one channel
    cannot hide wrong ones in another. Integers, booleans, NaN and infinity must be equal.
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
    if want.size == 0:
        return 0.0

    axes = _within_a_slice(want)
    distance = np.abs(np.subtract(got, want, dtype=np.float64)).max(axis=axes, keepdims=True)
    if not (scale := scales(want)).any():
        return math.inf if distance.any() else 0.0
    return float(np.max(distance / scale))


def scales(want: np.ndarray) -> np.ndarray:
    """What `error` divides each element's distance by."""
    scale = np.abs(want).max(axis=_within_a_slice(want), keepdims=True).astype(np.float64)
    return np.asarray(np.maximum(scale, _SMALLEST_SLICE_SCALE * scale.max()))


def _within_a_slice(want: np.ndarray) -> tuple[int, ...] | None:
    sliced = want.ndim >= 3 and want.size // want.shape[1] >= _SMALLEST_SLICE
    return (0, *range(2, want.ndim)) if sliced else None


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
