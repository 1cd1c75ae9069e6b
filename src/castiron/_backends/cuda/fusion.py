"""Spares launches: a nest whose results only one other nest reads is computed there.

That joins a norm's or a softmax's statistics with the nest that applies them. A team then finds a
row's statistics, and goes on through that row.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from castiron._backends.cuda.work import Grid, Launch, loads_of
from castiron._ir.sizes import Symbol, dot, product, symbols, unflatten, upper
from castiron._lower.loops import Computed, Expr, Reduce, Require, substitute, walk
from castiron._lower.memory import Buffer, Space
from castiron._lower.plan import Step

_LONGEST_ROW, _LONGEST_STRIDED_ROW = 16384, 32
_MOST_RECOMPUTED = 16  # expressions


def fuse_nests(steps: Sequence[Step]) -> list[Step]:
    users: dict[Buffer, set[int]] = defaultdict(set)
    for number, step in enumerate(steps):
        for memory in step.work.memories():
            users[memory.buffer].add(number)
    kept = dict(enumerate(steps))
    for number in range(len(steps)):
        if not isinstance(producer := kept[number].work, Grid):
            continue
        others = {n for memory in producer.writes() for n in users[memory.buffer]} - {number}
        if len(others) != 1 or (reader := others.pop()) < number:
            continue
        consumer, between = kept[reader].work, (kept[n] for n in range(number + 1, reader + 1))
        if not isinstance(consumer, Grid) or not _can_wait(producer, between):
            continue
        if fused := _inlined(producer, consumer):
            kept[reader] = replace(kept[reader], work=fused)
            del kept[number]
            for memory in producer.reads():
                users[memory.buffer] = users[memory.buffer] - {number} | {reader}
    return list(kept.values())


def _can_wait(producer: Grid, steps: Iterable[Step]) -> bool:
    read = {memory.buffer for memory in producer.reads()}
    return all(
        isinstance(step.work, Launch) and read.isdisjoint(x.buffer for x in step.work.writes())
        for step in steps
    )


def _inlined(producer: Grid, consumer: Grid) -> Grid | None:
    made = set(producer.writes())
    buffers = {memory.buffer for memory in made}
    loads = [x for x in loads_of(consumer.stores) if x.memory.buffer in buffers]
    places = {load.index for load in loads}
    if not _is_plain(producer) or consumer.is_ordered or len(places) != 1:
        return None
    if any(x.buffer in buffers for x in consumer.writes()) or {x.memory for x in loads} - made:
        return None
    (place,), exprs = places, list(walk(producer.stores))
    if any(isinstance(x, Computed) for x in symbols(place)):
        return None
    if any(isinstance(x, Reduce) for x in exprs):
        if not (by_rows := _by_rows(consumer, producer, symbols(place))):
            return None
        consumer = by_rows
    elif len(exprs) > _MOST_RECOMPUTED:
        return None
    loops = dict(producer.outer)
    point = unflatten(place, list(loops.values()))
    moved = substitute(producer.stores, dict(zip(loops, point, strict=True)))
    values = {store.memory: store.value for store in moved}
    swaps: dict[Expr, Expr] = {load: values[load.memory] for load in loads}
    return replace(consumer, stores=substitute(consumer.stores, {}, swaps))


def _is_plain(grid: Grid) -> bool:
    """Whether it cannot fail, and fills temporaries of its own, each in the order of its loops."""
    counts = [count for _, count in grid.outer]
    pitches = (product(counts[depth + 1 :]) for depth in range(len(counts)))
    flat = dot((index for index, _ in grid.outer), pitches)
    buffers = {store.memory.buffer for store in grid.stores}
    return (
        not (grid.inner or grid.is_ordered)
        and len(buffers) == len(grid.stores)
        and all(x.index == flat and x.memory.buffer.space == Space.arena for x in grid.stores)
        and not any(isinstance(x, Require) for x in walk(grid.stores))
    )


def _by_rows(consumer: Grid, producer: Grid, indices: frozenset[Symbol]) -> Grid | None:
    """With a point for each of the producer's, so that no reduction is repeated."""
    loops = [*consumer.outer, *consumer.inner]
    outer = [loop for loop in loops if loop[0] in indices]
    inner = [loop for loop in loops if loop[0] not in indices]
    exprs = list(walk(consumer.stores))
    if any(isinstance(x, Require) for x in exprs):  # it would have no teams
        return None
    reduced = {x.index for x in exprs if isinstance(x, Reduce)}
    if product(count for _, count in outer) != producer.points or reduced & indices:
        return None
    if reduced and outer != consumer.outer:
        return None
    longest = _LONGEST_ROW if inner[-1:] == loops[-1:] else _LONGEST_STRIDED_ROW
    fits = upper(product(count for _, count in inner)) <= longest
    return replace(consumer, outer=outer, inner=inner) if fits else None
