"""Places buffers in one arena. It sees only sizes and lifetimes."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

ALIGNMENT = 64

_RETRIES = 8
_GOOD_ENOUGH = 1.05  # times what is alive at one step


@dataclass(frozen=True)
class Lifetime:
    size: int  # a multiple of ALIGNMENT
    first: int
    last: int  # the last step that uses it


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def peak(lifetimes: Sequence[Lifetime]) -> tuple[int, int]:
    """A step at which the most bytes are alive, and how many."""
    changes = sorted(
        change for x in lifetimes for change in ((x.first, x.size), (x.last + 1, -x.size))
    )
    totals = itertools.accumulate(size for _, size in changes)
    most, step = max(zip(totals, (step for step, _ in changes), strict=True), default=(0, 0))
    return step, most


def place(lifetimes: Sequence[Lifetime]) -> tuple[list[int], int]:
    """Return each buffer's offset, and the arena's size: the best of a few greedy orders."""
    _, least = peak(lifetimes)
    neighbours = _neighbours(lifetimes)
    orders = (
        lambda x: (-x.size, x.first),
        lambda x: (-x.size * (x.last - x.first + 1), x.first),
        lambda x: (x.first - x.last, -x.size),
        lambda x: (x.first, -x.size),
    )
    attempts = []
    for key in orders:
        order = sorted(range(len(lifetimes)), key=lambda i: key(lifetimes[i]))  # type: ignore[no-untyped-call]
        attempts.append(_fit(lifetimes, neighbours, order))
        # A buffer that sticks out came too late to find a gap, so it goes first in another try.
        for _ in range(_RETRIES):
            offsets, size = attempts[-1]
            if size <= _GOOD_ENOUGH * least:
                break
            order.sort(key=lambda i: offsets[i] + lifetimes[i].size < size)
            attempts.append(_fit(lifetimes, neighbours, order))
        if attempts[-1][1] == least:
            break
    return min(attempts, key=lambda attempt: attempt[1])


def _neighbours(lifetimes: Sequence[Lifetime]) -> list[list[int]]:
    """For each buffer, those that are alive at the same time."""
    neighbours: list[list[int]] = [[] for _ in lifetimes]
    alive: list[int] = []
    for new in sorted(range(len(lifetimes)), key=lambda i: lifetimes[i].first):
        alive = [old for old in alive if lifetimes[old].last >= lifetimes[new].first]
        for old in alive:
            neighbours[old].append(new)
            neighbours[new].append(old)
        alive.append(new)
    return neighbours


def _fit(
    lifetimes: Sequence[Lifetime], neighbours: list[list[int]], order: list[int]
) -> tuple[list[int], int]:
    offsets: dict[int, int] = {}
    for new in order:
        offset = 0
        for start, old in sorted((offsets[old], old) for old in neighbours[new] if old in offsets):
            if start - offset >= lifetimes[new].size:
                break
            offset = max(offset, start + lifetimes[old].size)
        offsets[new] = offset
    size = max((offset + lifetimes[i].size for i, offset in offsets.items()), default=0)
    return [offsets[i] for i in range(len(lifetimes))], size
