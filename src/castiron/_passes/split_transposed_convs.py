"""Computes a transposed convolution as plain ones: one for each phase of the stride, interleaved.

No zeros are stuffed into the input or the weights, so no arithmetic is wasted.
"""

import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass

from castiron._ir import ops
from castiron._ir.graph import Node, Value
from castiron._ir.rewrite import Rewriter, rewrite_pass
from castiron._ir.sizes import Size, ceil_div, lower, upper

_MOST_PHASES = 8  # beyond this, one convolution and a shuffle cost less than many small ones
_FEW_OUTPUTS = 4  # these fill little of a vector, unless the phases stand side by side


@dataclass(frozen=True)
class _Phase:
    """Along one axis, the taps that reach every stride-th output, last tap first."""

    taps: range
    dilation: int
    before: Size
    after: Size


@rewrite_pass
def split_transposed_convs(b: Rewriter, node: Node) -> Value | None:
    if not isinstance(node.op, ops.ConvTranspose):
        return None
    window, groups = node.op.window, node.op.groups
    x, weight, *bias = node.inputs
    batch, channels, *space = node.output.shape
    counts = tuple(map(ceil_div, space, window.stride))
    inputs, outputs = weight.shape[0] // groups, weight.shape[1]
    weight = b.transpose(b.reshape(weight, (groups, inputs, outputs, *window.kernel)), 1, 2)
    weight = b.reshape(weight, (channels, inputs, *window.kernel))

    has_few_outputs = upper(outputs) <= _FEW_OUTPUTS < upper(inputs)
    if (has_few_outputs or math.prod(window.stride) > _MOST_PHASES) and _phases_are_alike(window):
        y = _conv_and_pixel_shuffle(b, node.op, x, weight, bias)
        for axis, (start, size) in enumerate(zip(window.before, space, strict=True), 2):
            y = b.slice(y, axis, start, size)
        return y

    def convolve(phases: tuple[_Phase, ...]) -> Value:
        if not all(phase.taps for phase in phases):
            fill = (
                b.reshape(bias[0], (channels, *(1,) * len(space))) if bias else b.scalar(0, x.dtype)
            )
            return b.expand(fill, (batch, channels, *counts))
        taps = weight
        for axis, phase in enumerate(phases, 2):
            taps = b.slice(taps, axis, phase.taps.start, len(phase.taps), phase.taps.step)
        plain = ops.Window(
            kernel=tuple(len(phase.taps) for phase in phases),
            stride=(1,) * len(phases),
            dilation=tuple(phase.dilation for phase in phases),
            before=tuple(phase.before for phase in phases),
            after=tuple(phase.after for phase in phases),
        )
        return b.add(ops.Conv(plain, groups), x, taps, *bias)

    def interleave(chosen: tuple[_Phase, ...]) -> Value:
        axis = len(chosen)
        if axis == len(space):
            return convolve(chosen)
        parts = [
            interleave((*chosen, _phase(window, axis, offset, x.shape[axis + 2], counts[axis])))
            for offset in range(window.stride[axis])
        ]
        shape = parts[0].shape
        stacked = [b.reshape(part, (*shape[: axis + 3], 1, *shape[axis + 3 :])) for part in parts]
        return b.reshape(
            b.concat(stacked, axis + 3), ops.with_axis(shape, axis + 2, counts[axis] * len(parts))
        )

    y = interleave(())
    for axis, size in enumerate(space, 2):
        y = b.slice(y, axis, 0, size)
    return y


def _phases_are_alike(w: ops.Window) -> bool:
    divides = not any(taps % stride for taps, stride in zip(w.kernel, w.stride, strict=True))
    return divides and set(w.dilation) == {1} and min(map(lower, w.before + w.after)) >= 0


def _conv_and_pixel_shuffle(
    b: Rewriter, op: ops.ConvTranspose, x: Value, weight: Value, bias: Sequence[Value]
) -> Value:
    """One convolution with a channel for each phase, shuffled into the uncropped result."""
    strides, rank = op.window.stride, len(op.window.stride)
    taps = tuple(size // stride for size, stride in zip(op.window.kernel, strides, strict=True))
    (channels, inputs), phases = weight.shape[:2], math.prod(strides)
    tap_axes, phase_axes = range(2, 2 + 2 * rank, 2), range(3, 3 + 2 * rank, 2)
    weight = b.reshape(
        weight, (channels, inputs, *itertools.chain(*zip(taps, strides, strict=True)))
    )
    for axis, count in zip(tap_axes, taps, strict=True):
        weight = b.slice(weight, axis, count - 1, count, -1)
    weight = b.permute(weight, (0, *phase_axes, 1, *tap_axes))
    weight = b.reshape(weight, (channels * phases, inputs, *taps))
    bias = [b.expand(b.reshape(each, (channels, 1)), (channels, phases)) for each in bias]
    bias = [b.reshape(each, (channels * phases,)) for each in bias]

    padding = tuple(count - 1 for count in taps)
    window = ops.Window(taps, (1,) * rank, (1,) * rank, padding, padding)
    y = b.add(ops.Conv(window, op.groups), x, weight, *bias)
    batch, _, *cells = y.shape
    y = b.reshape(y, (batch, channels, *strides, *cells))
    y = b.permute(y, (0, 1, *(a for axis in range(2, 2 + rank) for a in (axis + rank, axis))))
    return b.reshape(y, (batch, channels, *map(operator.mul, cells, strides)))


def _phase(window: ops.Window, axis: int, offset: int, size: Size, count: Size) -> _Phase:
    # Tap k carries input i to output i * stride + k * dilation - before.
    stride, dilation = window.stride[axis], window.dilation[axis]
    place = offset + window.before[axis]
    reaching = [k for k in range(window.kernel[axis]) if (place - k * dilation) % stride == 0]
    if not reaching:
        return _Phase(range(0), 1, 0, 0)
    common = math.gcd(stride, dilation)
    before = (reaching[-1] * dilation - place) // stride
    span = (len(reaching) - 1) * (dilation // common) + 1
    taps = range(reaching[-1], -1, -stride // common)
    return _Phase(taps, dilation // common, before, count + span - 1 - size - before)
