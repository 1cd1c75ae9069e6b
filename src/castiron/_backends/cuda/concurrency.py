"""Finds the launches that may run side by side."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from castiron._backends.cuda.work import Kernel, Launch
from castiron._lower.memory import Buffer, Space
from castiron._lower.plan import Step

Extent = tuple[Hashable, int, int]  # a space, and the start and end of some bytes in it


class _Access(NamedTuple):
    launch: int
    buffer: Buffer
    start: int
    end: int
    writes: bool
    is_epilogue: bool


def in_waves(steps: Sequence[Step]) -> Iterator[Step]:
    """Each launch as early as its inputs allow. The arena then keeps those of one wave apart."""
    for is_launch, group in itertools.groupby(steps, lambda step: isinstance(step.work, Launch)):
        run = list(group)
        if not is_launch:
            yield from run
            continue
        launches = [step.work for step in run if isinstance(step.work, Launch)]
        waves: list[int] = []
        for earlier in dependencies(launches, lambda buffer: (buffer, 0, 1)):
            waves.append(1 + max((waves[n] for n in earlier), default=0))
        order = sorted(range(len(run)), key=waves.__getitem__)
        for place, n in enumerate(order):
            yield replace(run[n], is_concurrent=place > 0 and waves[order[place - 1]] == waves[n])


def dependencies(launches: Sequence[Launch], extent: Callable[[Buffer], Extent]) -> list[list[int]]:
    """For each launch, the earlier ones that it must wait for, leaving out those that others do."""
    history: dict[Hashable, list[_Access]] = defaultdict(list)
    found, ancestors = [], list[int]()
    for number, launch in enumerate(launches):
        uses = {(x.buffer, False) for x in launch.reads() if x.buffer.space != Space.weights}
        uses |= {(x.buffer, True) for x in launch.writes()}
        conflicts = set()
        for buffer, writes in uses:
            space, start, end = extent(buffer)
            access = _Access(number, buffer, start, end, writes, isinstance(launch, Kernel))
            conflicts |= {x.launch for x in history[space] if _conflict(x, access)}
            history[space].append(access)
        direct, reached = [], 0  # as bits
        for other in sorted(conflicts - {number}, reverse=True):
            if not reached >> other & 1:
                direct.append(other)
                reached |= ancestors[other] | 1 << other
        found.append(direct)
        ancestors.append(reached)
    return found


def _conflict(a: _Access, b: _Access) -> bool:
    if not (a.writes or b.writes) or a.end <= b.start or b.end <= a.start:
        return False
    # An epilogue's destination, such as its piece of a concat, is written by nothing else.
    are_pieces = a.writes and b.writes and a.buffer is b.buffer and (a.is_epilogue or b.is_epilogue)
    return not are_pieces
