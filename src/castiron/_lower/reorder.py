"""Reorders: loop nests that move a tensor from one layout to another. NumPy can run them."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from castiron._lower.packing import Packing, Part


@dataclass(frozen=True)
class Loop:
    """Its pitches are in bytes. One that has no even pitches lists each turn's two offsets."""

    count: int
    from_pitch: int = 0
    to_pitch: int = 0
    offsets: tuple[tuple[int, int], ...] = ()

    @property
    def reach(self) -> int:
        return max((to for _, to in self.offsets), default=(self.count - 1) * self.to_pitch)


@dataclass(frozen=True)
class Reorder:
    start: tuple[int, int]  # the offsets of its first element
    loops: tuple[Loop, ...]  # outermost first; the last has even pitches


def reorders(
    old: Sequence[np.ndarray], new: Sequence[np.ndarray], item_bytes: int | None = None
) -> Iterator[Reorder]:
    """`old` and `new` hold the offsets along each axis.

    Given `item_bytes`, the last loop is a run of bytes, where it is otherwise one of elements.
    """
    axes = (_nests(np.stack(pair, 1)) for pair in zip(old, new, strict=True))
    for nests in itertools.product(*axes):
        start = np.sum([first for first, _ in nests], axis=0)
        loops = sorted((x for _, some in nests for x in some if x.count > 1), key=lambda x: x.reach)
        if item_bytes or not loops or loops[0].offsets:
            loops.insert(0, Loop(item_bytes or 1, 1, 1))
        yield Reorder((int(start[0]), int(start[1])), _merged(loops))


def _nests(pairs: np.ndarray) -> list[tuple[np.ndarray, list[Loop]]]:
    """Loops that visit each pair of offsets, and where each nest of them starts."""
    if len(pairs) <= 1:
        return [(pair, []) for pair in pairs]
    steps = np.diff(pairs, axis=0)
    breaks = np.flatnonzero((steps != steps[0]).any(axis=1)) + 1
    run = int(np.gcd.reduce(breaks)) if len(breaks) else len(pairs)
    if run == 1:
        listed = tuple(map(tuple, (pairs - pairs[0]).tolist()))
        return [(pairs[0], [Loop(len(pairs), offsets=listed)])]
    whole, inner = len(pairs) // run * run, Loop(run, *steps[0].tolist())
    body = [(first, [*outer, inner]) for first, outer in _nests(pairs[:whole:run])]
    return body + _nests(pairs[whole:])


def _merged(innermost_first: Sequence[Loop]) -> tuple[Loop, ...]:
    merged = [innermost_first[0]]
    for loop in innermost_first[1:]:
        inner = merged[-1]
        ends = (inner.count * inner.from_pitch, inner.count * inner.to_pitch)
        if not (loop.offsets or inner.offsets) and (loop.from_pitch, loop.to_pitch) == ends:
            merged[-1] = replace(inner, count=inner.count * loop.count)
        else:
            merged.append(loop)
    return tuple(reversed(merged))


def packed_bytes(packing: Packing) -> np.ndarray:
    result = np.zeros(packing.bytes, np.uint8)
    for part in packing.parts:
        source = _elements(part)
        own = [np.arange(n) * pitch for n, pitch in zip(source.shape, source.strides, strict=True)]
        flat = source.reshape(-1).view(np.uint8)
        for reorder in reorders(own, part.offsets, source.itemsize):
            if reorder.loops == (Loop(packing.bytes, 1, 1),):
                return flat  # a large table is not copied only to be the same
            _copy(reorder, flat, result)
    return result


def _elements(part: Part) -> np.ndarray:
    source = part.source[:, part.first : part.channels.stop]
    if part.transform is not None:
        taps = source.reshape(-1, part.transform.shape[1])
        source = (taps @ part.transform.T).reshape(*map(len, part.offsets))
    return np.ascontiguousarray(source, part.dtype)


def _copy(reorder: Reorder, source: np.ndarray, target: np.ndarray) -> None:
    *even, run = (loop for loop in reorder.loops if not loop.offsets)
    word = min(run.count & -run.count, 8)  # NumPy is slow with short rows
    even.append(Loop(run.count // word, word, word))
    shape = [loop.count for loop in even]
    from_strides, to_strides = [x.from_pitch for x in even], [x.to_pitch for x in even]
    for turns in itertools.product(*(loop.offsets for loop in reorder.loops if loop.offsets)):
        old, new = map(sum, zip(reorder.start, *turns, strict=True))
        elements = np.ndarray(shape, f"u{word}", source, old, from_strides)
        np.ndarray(shape, f"u{word}", target, new, to_strides)[...] = elements
