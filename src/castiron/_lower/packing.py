"""Packings: where a kernel wants each element of a weight.

A packing describes its bytes and does not hold them, so a file can store a weight once and have
other packings made from that at load.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np


@dataclass(frozen=True, eq=False)
class Index:
    """An axis of a packed array, as a function of one axis of the weight."""

    axis: int
    values: np.ndarray
    size: int  # with any padding

    def __floordiv__(self, divisor: int) -> Index:
        return Index(self.axis, self.values // divisor, -(-self.size // divisor))

    def __mod__(self, divisor: int) -> Index:
        return Index(self.axis, self.values % divisor, divisor)

    def __divmod__(self, divisor: int) -> tuple[Index, Index]:
        return self // divisor, self % divisor

    def padded(self, size: int) -> Index:
        return replace(self, size=size)


@dataclass(frozen=True, eq=False)
class Part:
    """An element lies at the sum of its indices' `offsets`, in bytes.

    `transform`, as [point, tap], replaces the last axes of `source` with one axis of points.
    """

    source: np.ndarray
    offsets: tuple[np.ndarray, ...]
    dtype: np.dtype  # of the packed elements
    first: int = 0  # along axis 1, of which it may take only some
    transform: np.ndarray | None = None

    @property
    def channels(self) -> range:
        return range(self.first, self.first + len(self.offsets[1]))

    @property
    def is_copy(self) -> bool:
        return self.transform is None and self.dtype == self.source.dtype

    @property
    def source_bytes(self) -> int:
        return self.source[:, self.first : self.channels.stop].nbytes


@dataclass(frozen=True, eq=False)
class Packing:
    """What lies between the elements is zero."""

    parts: tuple[Part, ...]
    shape: tuple[int, ...]
    bytes: int


def indices(shape: Sequence[int]) -> list[Index]:
    return [Index(axis, np.arange(size), size) for axis, size in enumerate(shape)]


def pack(
    source: np.ndarray,
    *layout: Index,
    dtype: np.dtype | None = None,
    first: int = 0,
    transform: np.ndarray | None = None,
) -> Packing:
    """A dense array with the axes `layout`, outermost first. The options are as in a `Part`.

    With `row, column = indices(x.shape)`, panels of 16 rows are `row // 16, column, row % 16`.
    """
    dtype = source.dtype if dtype is None else dtype
    offsets: dict[int, np.ndarray] = {}
    pitch = dtype.itemsize
    for index in reversed(layout):
        offsets[index.axis] = offsets.get(index.axis, 0) + index.values * pitch
        pitch *= index.size
    part = Part(source, tuple(offsets[a] for a in range(len(offsets))), dtype, first, transform)
    return Packing((part,), tuple(index.size for index in layout), pitch)


def interleave(packings: Sequence[Packing], shared: int) -> Packing:
    """For each place along their first `shared` axes, the rest of each packing in turn."""
    outer = packings[0].shape[:shared]
    sizes = [packing.bytes // math.prod(outer) for packing in packings]
    *starts, record = itertools.accumulate(sizes, initial=0)
    parts = []
    for packing, size, start in zip(packings, sizes, starts, strict=True):
        for part in packing.parts:
            head, *rest = (x // size * record + x % size for x in part.offsets)
            parts.append(replace(part, offsets=(head + start, *rest)))
    return Packing(tuple(parts), (*outer, record), math.prod(outer) * record)
