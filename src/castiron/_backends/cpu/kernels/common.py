"""What the kernels' set-ups share: the window's geometry, the epilogue and packed weights."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from castiron._backends.cpu.kernels.prefetch import exceeds_l2
from castiron._backends.cpu.targets import Options, Target
from castiron._backends.cpu.work import KernelEpilogue, Parameters
from castiron._ir import ops
from castiron._ir.graph import Value
from castiron._ir.sizes import Size, product, unflatten, upper
from castiron._lower import loops
from castiron._lower.memory import Memory, Order, View, inverse, temporary
from castiron._lower.packing import Index
from castiron._lower.requests import Epilogue
from castiron._lower.scheduler import Scheduler
from castiron._support.dtypes import DType


class CpuScheduler(Scheduler):
    options: Options

    @property
    def target(self) -> Target:
        return self.options.target


@dataclass(frozen=True)
class Axis:
    """As in window.h."""

    input: Size = 1
    pitch: Size = 0
    output: Size = 1
    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    padding: Size = 0

    @property
    def span(self) -> int:
        return self.dilation * (self.kernel - 1) + 1

    @property
    def share_inside(self) -> float:
        """Of all taps of all outputs, about the part that is not in the padding."""
        length, count, padding = upper(self.input), upper(self.output), upper(self.padding)
        starts = (k * self.dilation - padding for k in range(self.kernel))
        spans = (min(x + count * self.stride, length) - max(x, 0) for x in starts)
        return sum(max(span, 0) for span in spans) / (self.kernel * count * self.stride)


@dataclass(frozen=True)
class Geometry:
    x: Axis
    y: Axis = Axis()
    z: Axis = Axis()
    batch: Size = 1
    batch_pitch: Size = 0

    @staticmethod
    def of(x: View, w: ops.Window) -> "Geometry":
        sizes = (x.shape[2:], x.strides[2:], w.positions(x.shape[2:]))
        along = zip(*sizes, w.kernel, w.stride, w.dilation, w.before, strict=True)
        width, height, depth = [*reversed([Axis(*axis) for axis in along]), Axis(), Axis()][:3]
        return Geometry(width, height, depth, x.shape[0], x.strides[0])

    @staticmethod
    def of_rows(count: Size, pitch: Size) -> "Geometry":
        return Geometry(Axis(count, pitch, count))

    @property
    def pixels(self) -> Size:
        return product((self.batch, self.z.output, self.y.output, self.x.output))

    @property
    def taps(self) -> int:
        return self.z.kernel * self.y.kernel * self.x.kernel

    def in_words(self, per_word: int) -> "Geometry":
        x, y, z = (replace(axis, pitch=axis.pitch // per_word) for axis in (self.x, self.y, self.z))
        return Geometry(x, y, z, self.batch, self.batch_pitch // per_word)

    @property
    def parameters(self) -> Parameters:
        axes = {name: vars(getattr(self, name)) for name in "zyx"}
        pitch = self.batch_pitch if self.batch != 1 else 0
        return {"batch": self.batch, "batch_pitch": pitch, **axes}


def flattened(view: View, *cuts: int) -> View | None:
    """With the axes between the `cuts` merged, if strides allow."""
    spans = itertools.pairwise((0, *cuts, None))
    return view.reshape(tuple(product(view.shape[start:stop]) for start, stop in spans))


def as_matrices(s: CpuScheduler, x: Value, order: Order, batch: int = 0, few: int = 0) -> View:
    """As [group, row, depth], from a copy if need be. A depth of `few` may have any stride."""
    rows = flattened(s.view(x).permute(order), batch, -1)
    if not rows or not (rows.is_contiguous_along(2) or upper(rows.shape[2]) <= few):
        rows = flattened(s.copy_of(x, order).permute(order), batch, -1)
    assert rows
    return rows


def fuse(
    s: CpuScheduler,
    epilogue: Epilogue,
    order: Order,
    cuts: Sequence[int] = (0, -1),
    groups: Size = 1,
) -> KernelEpilogue:
    """`cuts` part the result's axes, taken in `order`, into a kernel's group, pixel and channel.

    A convolution's `groups` divide the channels instead. Vectors run along the last axis.
    """
    to = epilogue.destination
    if not to.is_contiguous_along(order[-1]):
        to = temporary(to.dtype, to.shape, order)
    sizes = to.permute(order).shape
    batch, space, channels = (sizes[a:b] for a, b in itertools.pairwise((0, *cuts, None)))
    outputs = product(channels) // groups
    counts = (groups * product(batch), product(space), outputs)
    group, pixel, channel = map(loops.loop_index, counts)
    column = channel if groups == 1 else group * outputs + channel
    image = unflatten(0 if counts[0] == 1 else group, batch)
    place = (*image, *unflatten(pixel, space), *unflatten(column, channels))
    index = tuple(place[axis] for axis in inverse(order))
    store = loops.store(to, index, epilogue.value(index, loops.Accumulator(DType.float32, channel)))
    touched = (x.memory.buffer for x in loops.walk([store]) if isinstance(x, loops.Load))
    prefetched = frozenset(buffer for buffer in touched if exceeds_l2(buffer, s.target))
    return KernelEpilogue(group, pixel, channel, store, to, prefetched)


def zeros(
    s: CpuScheduler, count: Size, dtype: DType = DType.float32, zero_point: int = 0
) -> Memory:
    length = 1 << max(upper(count), 1024 if dtype == DType.float32 else 32).bit_length()
    key = ("zeros", length, dtype, zero_point)
    return Memory(s.weights(key, lambda: np.full(length, zero_point, dtype.numpy), dtype))


def in_panels(output: Index, width: int, groups: int = 1) -> tuple[Index, Index, Index]:
    """An output's group, its panel in that, and its lane in the panel."""
    group, place = divmod(output, output.size // groups)
    return group, *divmod(place, width)


def as_nibbles(weight: np.ndarray) -> np.ndarray:
    """Two channels in each byte, the first in its low half."""
    pairs: np.ndarray = weight[:, 0::2] & 15
    pairs[:, : weight.shape[1] // 2] |= weight[:, 1::2] << 4
    return pairs
