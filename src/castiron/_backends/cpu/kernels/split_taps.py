"""Cuts a filter that is too long for Winograd, as in a vocoder, into runs of taps that fit it."""

import itertools
from dataclasses import dataclass, replace

from castiron._backends.cpu.kernels.tiles import typical
from castiron._ir import ops
from castiron._ir.graph import Value, constant
from castiron._ir.sizes import Size, upper

_FEWEST_TAPS, _MOST_TAPS, _TAPS_IN_RUN = 7, 16, 6
_FEWEST_CHANNELS, _FEWEST_PIXELS = 16, 64  # to pay for each run's transforms


@dataclass(frozen=True)
class TapRun:
    """A convolution of the layer's input. The results of a layer's runs add up to its own."""

    op: ops.Conv
    taps: range | None = None  # of the layer's filter, unless it takes them all


def split_taps(op: ops.Conv, weight: Value, pixels: Size) -> list[TapRun]:
    """There are no runs if the layer does not suit them."""
    window = op.window
    *others, taps = sorted(window.kernel)
    axis = window.kernel.index(taps)
    if weight.data is None or max(others, default=1) > 1 or axis < len(window.kernel) - 2:
        return []
    channels = min(upper(weight.shape[0]) // op.groups, upper(weight.shape[1]))
    is_large = channels >= _FEWEST_CHANNELS and typical(pixels) >= _FEWEST_PIXELS
    if not (is_large and _FEWEST_TAPS <= taps <= _MOST_TAPS and window.stride[axis] == 1):
        return []

    runs, count, dilation = [], -(-taps // _TAPS_IN_RUN), window.dilation[axis]
    for first, stop in itertools.pairwise(taps * n // count for n in range(count + 1)):
        before = window.before[axis] - first * dilation
        after = window.after[axis] - (taps - stop) * dilation
        own = replace(
            window,
            kernel=tuple(min(size, stop - first) for size in window.kernel),
            before=ops.with_axis(window.before, axis, before),
            after=ops.with_axis(window.after, axis, after),
        )
        runs.append(TapRun(ops.Conv(own, op.groups), range(first, stop)))
    return runs


def take_taps(weight: Value, taps: range | None) -> Value:
    """A run's weights, as [output, channel, tap]."""
    if taps is None or weight.data is None:
        return weight
    return constant(weight.data.reshape(*weight.data.shape[:2], -1)[..., taps.start : taps.stop])
