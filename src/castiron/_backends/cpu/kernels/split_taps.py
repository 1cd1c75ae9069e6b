"""Cuts a filter that is too long for Winograd, as in a vocoder, into runs of taps that fit it."""

import itertools
from dataclasses import dataclass, replace

from castiron._backends.cpu.kernels.tiles import typical
from castiron._ir import ops
from castiron._ir.graph import TensorType, Value
from castiron._ir.sizes import Size, upper

_FEWEST_TAPS, _MOST_TAPS, _TAPS_IN_RUN = 7, 16, 6
_FEWEST_CHANNELS, _FEWEST_PIXELS = 16, 64  # to pay for each run's transforms, and its weights


@dataclass(frozen=True)
class TapRun:
    """A convolution of the layer's input. The results of a layer's runs add up to its own."""

    op: ops.Conv
    weight: Value
    share: float = 1  # of the layer's arithmetic


def split_taps(op: ops.Conv, weight: Value, pixels: Size) -> list[TapRun]:
    """The runs do not depend on the target, so that all builds in a file share their weights."""
    window, whole = op.window, [TapRun(op, weight)]
    *others, taps = sorted(window.kernel)
    axis = window.kernel.index(taps)
    if weight.data is None or max(others, default=1) > 1 or axis < len(window.kernel) - 2:
        return whole
    channels = min(upper(weight.shape[0]) // op.groups, upper(weight.shape[1]))
    is_large = channels >= _FEWEST_CHANNELS and typical(pixels) >= _FEWEST_PIXELS
    if not (is_large and _FEWEST_TAPS <= taps <= _MOST_TAPS and window.stride[axis] == 1):
        return whole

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
        data = weight.data.take(range(first, stop), axis + 2)
        some = Value(TensorType(weight.dtype, data.shape), data)
        runs.append(TapRun(ops.Conv(own, op.groups), some, (stop - first) / taps))
    return runs
