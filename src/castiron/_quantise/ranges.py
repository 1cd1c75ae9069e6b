"""What calibration learns about an activation, and the scale that follows from it."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

_BINS = 2048
_MOST_POINTS = 16 * _BINS
_SHARES = np.linspace(1, 0.3, 36)[:, None]  # of the range, to try


class Histogram:
    """Values with their counts. It needs no range beforehand, so the data is read only once."""

    def __init__(self) -> None:
        self.values, self.counts = np.zeros(1), np.zeros(1)  # the range always holds zero

    def add(self, x: Tensor) -> None:
        if x.numel() == 0:
            return
        least, most = (float(end) for end in x.aminmax())
        if not np.isfinite(most - least):  # as under a mask; rounding saturates those
            return self.add(x[x.isfinite()])
        counts = torch.histc(x, _BINS, least, most) if most > least else torch.tensor([x.numel()])
        self.values = np.concatenate([self.values, np.linspace(least, most, len(counts))])
        self.counts = np.concatenate([self.counts, counts.numpy()])
        if len(self.values) > _MOST_POINTS:
            self.counts, edges = np.histogram(self.values, _BINS, weights=self.counts)
            self.values = np.linspace(edges[0], edges[-1], _BINS)


def scale_and_zero(histograms: Sequence[Histogram], low: int, high: int) -> tuple[float, int]:
    """Those that leave the least squared error, from rounding and from clipping together."""
    values = np.concatenate([histogram.values for histogram in histograms])
    counts = np.concatenate([histogram.counts for histogram in histograms])
    least, most = min(values.min(), 0), max(values.max(), 0)
    values, counts = values[counts > 0], counts[counts > 0]

    def best_end(end: float, other_end: float, values: np.ndarray) -> float:
        ends = end * _SHARES
        clipped = np.maximum(values - ends, 0) ** 2 @ counts
        rounded = ((ends[:, 0] + other_end) / (high - low)) ** 2 / 12 * counts[values != 0].sum()
        return float(ends[np.argmin(clipped + rounded), 0])

    most = best_end(most, -least, values)
    least = -best_end(-least, most, -values)
    scale = float(np.float32(max((most - least) / (high - low), 1e-20)))
    return scale, low + round(-least / scale)
