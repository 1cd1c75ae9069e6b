"""Computes a transposed convolution as plain ones: one for each phase of the stride, interleaved.

No zeros are stuffed into the input or the weights, so no arithmetic is wasted.
"""

import math
from dataclasses import dataclass

from castiron._graph import ops
from castiron._graph.graph import Graph, Node, Value
from castiron._graph.sizes import Size, ceil_div
from castiron._passes.rewrite import Rewriter, rewrite


@dataclass(frozen=True)
class _Phase:
    """Along one axis, the taps that reach every stride-th output, last tap first."""

    taps: range
    dilation: int
    before: Size
    after: Size


def split_transposed_convs(graph: Graph) -> Graph:
    return rewrite(graph, _split)


def _split(b: Rewriter, node: Node) -> Value | None:
    if not isinstance(node.op, ops.ConvTranspose):
        return None
    window, groups = node.op.window, node.op.groups
    x, weight, *bias = node.inputs
    batch, channels, *space = node.output.shape
    counts = tuple(map(ceil_div, space, window.stride))
    inputs, outputs = weight.shape[0] // groups, weight.shape[1]
    weight = b.transpose(b.reshape(weight, (groups, inputs, outputs, *window.kernel)), 1, 2)
    weight = b.reshape(weight, (channels, inputs, *window.kernel))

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
