"""What the kernels' set-ups share: the window's geometry, the epilogue and packed weights."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from castiron._backends.cpu.kernels.prefetch import is_far
from castiron._ir import ops
from castiron._ir.sizes import Shape, Size, product, upper
from castiron._lower import loops
from castiron._lower.memory import Memory, Order, View, temporary
from castiron._lower.plan import Epilogue, Parameters
from castiron._lower.scheduler import Finish, Scheduler
from castiron._support.dtypes import DType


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
        return {
            "batch": self.batch,
            "batch_pitch": self.batch_pitch if self.batch != 1 else 0,
            **axes,
        }


def geometry_of(x: View, w: ops.Window) -> Geometry:
    along = zip(
        x.shape[2:],
        x.strides[2:],
        w.positions(x.shape[2:]),
        w.kernel,
        w.stride,
        w.dilation,
        w.before,
        strict=True,
    )
    axes = [Axis(*numbers) for numbers in along]
    width, height, depth = [*reversed(axes), Axis(), Axis()][:3]
    return Geometry(width, height, depth, x.shape[0], x.strides[0])


def as_rows(view: View, order: Order) -> View | None:
    """As [pixel, channel], with the last axis of `order` as the channels, if strides allow."""
    *space, channels = (view.shape[axis] for axis in order)
    return view.permute(order).reshape((product(space), channels))


def destination(finish: Finish, order: Order) -> View:
    """The result's home, if vectors along the last axis of `order` can be stored there."""
    if finish.home.is_contiguous_along(order[-1]):
        return finish.home
    return temporary(finish.dtype, finish.home.shape, order)


def epilogue(
    s: Scheduler,
    finish: Finish,
    to: View,
    counts: Shape,
    place: Callable[[Size, Size, Size], Shape],
) -> Epilogue:
    """`place` gives the result's index for a group, pixel and channel; `counts` bounds those."""
    group, pixel, channel = map(loops.loop_index, counts)
    index = place(0 if counts[0] == 1 else group, pixel, channel)
    value = finish.value(index, loops.Sums(DType.float32, channel))
    store = loops.store(to, index, value)
    touched = (x.memory.buffer for x in loops.walk([store]) if isinstance(x, loops.Load))
    far = frozenset(buffer for buffer in touched if is_far(buffer, s.target))
    return Epilogue(group, pixel, channel, store, far)


def zeros(s: Scheduler, count: Size, dtype: DType = DType.float32, zero_point: int = 0) -> Memory:
    length = 1 << max(upper(count), 1024 if dtype == DType.float32 else 32).bit_length()
    key = ("zeros", length, dtype, zero_point)
    return Memory(s.weights(key, lambda: np.full(length, zero_point, dtype.numpy), dtype))


def panels(weights: np.ndarray, width: int) -> np.ndarray:
    """Pack [group, output, *rest] as [group, output / width, *rest, width], padded with zeros."""
    groups, outputs, *rest = weights.shape
    whole, spare = divmod(outputs, width)
    packed = np.zeros((groups, whole + bool(spare), *rest, width), weights.dtype)
    by_output = np.moveaxis(packed, -1, 2)
    by_output[:, :whole] = weights[:, : whole * width].reshape(groups, whole, width, *rest)
    if spare:
        by_output[:, whole, :spare] = weights[:, whole * width :]
    return packed
