"""Where tensors live: buffers, and strided views of them."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from castiron._ir import ops
from castiron._ir.graph import Op
from castiron._ir.sizes import Shape, Size, bounds, product, upper
from castiron._lower.packing import Packing
from castiron._support.dtypes import DType

Order = tuple[int, ...]  # a tensor's axes, from the outermost in memory to the innermost


class Space(enum.Enum):
    port = enum.auto()
    weights = enum.auto()
    state = enum.auto()
    arena = enum.auto()


@dataclass(frozen=True, eq=False)
class Buffer:
    space: Space
    dtype: DType
    length: int  # in elements, at the upper bound of each size
    data: np.ndarray | None = None  # of weights, or a state's initial contents
    port: int = -1
    used: Size = 0  # the elements that a call's own sizes take, in the arena
    packing: Packing | None = None  # of weights, in place of `data`

    @property
    def bytes(self) -> int:
        return self.length * self.dtype.itemsize


@dataclass(frozen=True)
class Memory:
    """A pointer into a buffer."""

    buffer: Buffer
    offset: Size = 0

    def keeps_to_parts(self, parts: Size, pitch: Size, reach: Size) -> bool:
        """Whether indices `n * pitch + reach` lie in the n-th of the buffer's equal `parts`."""
        low, high = bounds(self.offset + reach)
        fills = isinstance(pitch, int) and pitch * parts == self.buffer.length
        return fills and 0 <= low <= high < upper(pitch)


@dataclass(frozen=True)
class View:
    memory: Memory
    shape: Shape
    strides: Shape

    @property
    def dtype(self) -> DType:
        return self.memory.buffer.dtype

    @property
    def order(self) -> Order:
        """An axis of size 1 follows the axis before it; one that repeats comes first."""
        ranks, rank = [], float("inf")
        for size, stride in zip(self.shape, self.strides, strict=True):
            rank = rank if size == 1 else abs(upper(stride)) or float("inf")
            ranks.append(rank)
        return tuple(sorted(range(len(ranks)), key=lambda axis: -ranks[axis]))

    @property
    def pitches(self) -> Shape:
        """The strides, with 0 along an axis of size 1."""
        return tuple(0 if n == 1 else s for n, s in zip(self.shape, self.strides, strict=True))

    def is_dense(self) -> bool:
        """Whether it is row-major, with no gaps."""
        return self.pitches == dense(self.memory.buffer, self.shape).pitches

    def is_contiguous_along(self, axis: int) -> bool:
        return self.shape[axis] == 1 or self.strides[axis] == 1

    def coincides(self, other: View) -> bool:
        moving = zip(self.shape, self.strides, other.strides, strict=True)
        return self.memory == other.memory and all(n == 1 or a == b for n, a, b in moving)

    def permute(self, order: Sequence[int]) -> View:
        shape, strides = (tuple(sizes[a] for a in order) for sizes in (self.shape, self.strides))
        return View(self.memory, shape, strides)

    def slice(self, axis: int, start: Size, length: Size, step: int = 1) -> View:
        stride = self.strides[axis]
        return View(
            replace(self.memory, offset=self.memory.offset + start * stride),
            ops.with_axis(self.shape, axis, length),
            ops.with_axis(self.strides, axis, stride * step),
        )

    def expand(self, shape: Shape) -> View:
        """An axis that is not 1 keeps its stride: its two sizes may be equal only at run time."""
        kept = zip(self.shape, shape, self.strides, strict=True)
        return View(self.memory, shape, tuple(0 if old == 1 != new else s for old, new, s in kept))

    def reshape(self, shape: Shape) -> View | None:
        """The same elements in another shape, if strides can say that."""
        if 0 in shape:
            return View(self.memory, shape, (0,) * len(shape))
        # Merge the old axes into runs of even stride, innermost last; then cut the new from them.
        runs: list[tuple[Size, Size]] = []
        for size, stride in zip(self.shape, self.strides, strict=True):
            if size != 1:
                merges = runs and runs[-1][1] == size * stride
                runs.append((runs.pop()[0] * size if merges else size, stride))
        strides: list[Size] = []
        taken: Size = 1
        for size in reversed(shape):
            if size == 1:
                strides.append(0)
                continue
            if not runs:
                return None
            strides.append(runs[-1][1] * taken)
            taken *= size
            # The last run takes whatever is left, even if the sizes' equality cannot be seen.
            if len(runs) > 1 and taken == runs[-1][0]:
                runs.pop()
                taken = 1
        return View(self.memory, shape, tuple(reversed(strides))) if len(runs) <= 1 else None

    def through(self, op: Op) -> View | None:
        match op:
            case ops.Permute():
                return self.permute(op.order)
            case ops.Slice():
                return self.slice(op.axis, op.start, op.length, op.step)
            case ops.Expand():
                return self.expand(op.shape)
            case ops.Reshape():
                return self.reshape(op.shape)
        raise NotImplementedError(op)


def row_major(rank: int) -> Order:
    return tuple(range(rank))


def with_innermost(order: Order, axis: int) -> Order:
    return (*(other for other in order if other != axis), axis)


def inverse(order: Sequence[int]) -> Order:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def dense(buffer: Buffer, shape: Shape, order: Order | None = None) -> View:
    order = row_major(len(shape)) if order is None else order
    inner = {
        axis: product(shape[a] for a in order[place + 1 :]) for place, axis in enumerate(order)
    }
    return View(Memory(buffer), shape, tuple(inner[axis] for axis in range(len(shape))))


def temporary(dtype: DType, shape: Shape, order: Order | None = None) -> View:
    used = product(shape)
    return dense(Buffer(Space.arena, dtype, max(upper(used), 0), used=used), shape, order)
