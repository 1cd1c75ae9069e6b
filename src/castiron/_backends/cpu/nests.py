"""Tiles a loop nest: merges loops, picks the one to vectorise, and cuts it into tasks."""

import math
from collections.abc import Iterator, Sequence

from castiron._backends.cpu.tasks import TASK_CYCLES, for_many_cores
from castiron._backends.cpu.vectors import can_vectorise, estimate_cycles, transposed_loads
from castiron._backends.cpu.work import Loop, TiledNest
from castiron._ir.sizes import Symbol, product, upper
from castiron._lower.loops import Loops, Store, merge_loops
from castiron._lower.requests import Nest

# A transposing task covers this many vectors, so that the lines that it reads stay in the cache.
_TRANSPOSED_RUN = 16

_ORDERED_TASK_ELEMENTS = 8192


def tile_nest(nest: Nest, lanes: int) -> TiledNest:
    if nest.serial is not None:
        return _in_order(nest, nest.serial, lanes)
    loops, stores = merge_loops(list(nest.counts.items()), nest.stores)
    loops, vectorised, transposing = min(
        _candidates(loops, stores, lanes), key=lambda way: estimate_cycles(stores, lanes, *way)
    )
    cycles = estimate_cycles(stores, lanes, loops, vectorised, transposing)

    counts = [max(upper(count), 1) for _, count in loops]
    units = [lanes if x < vectorised + transposing else 1 for x in reversed(range(len(loops)))]
    each = cycles / math.prod(counts)
    room = TASK_CYCLES / each  # iterations of the innermost loop that a task has left
    chunks: list[int] = []
    for depth, (count, unit) in enumerate(zip(counts[::-1], units[::-1], strict=True)):
        most = min(room, _TRANSPOSED_RUN * lanes) if transposing and depth == 0 else room
        pieces = max(round(count / max(most, unit)), 1)
        chunks.insert(0, -(-count // (pieces * unit)) * unit)
        room /= min(chunks[0], count)
    for place, (count, unit) in enumerate(zip(counts, units, strict=True)):
        others = [x for other, x in enumerate(zip(counts, chunks, strict=True)) if other != place]
        unit_cycles = each * unit * math.prod(map(min, others))
        tasks = math.prod(-(-length // chunk) for length, chunk in others)
        chunks[place] = for_many_cores(count, chunks[place], unit, unit_cycles, tasks)
    shaped = (
        Loop(index, count, chunk) for (index, count), chunk in zip(loops, chunks, strict=True)
    )
    return TiledNest(tuple(shaped), tuple(stores), vectorised, transposing)


def _in_order(nest: Nest, serial: Sequence[Symbol], lanes: int) -> TiledNest:
    """Every task walks the `serial` loops whole."""
    inner = [index for index in list(nest.counts)[-1:] if index not in serial]
    outer = [index for index in nest.counts if index not in (*serial, *inner)]
    chunks = {index: upper(count) for index, count in nest.counts.items()}
    room = _ORDERED_TASK_ELEMENTS // upper(product(nest.counts[index] for index in serial))
    for index in reversed(outer + inner):
        unit = 4 * lanes if index in inner else 1
        chunks[index] = -(-max(min(room, chunks[index]), 1) // unit) * unit
        room //= chunks[index]
    loops = tuple(Loop(i, nest.counts[i], chunks[i]) for i in (*outer, *serial, *inner))
    vectorised = any(can_vectorise(nest.stores, index) for index in inner)
    return TiledNest(loops, nest.stores, vectorised, transposing=False, ordered=True)


def _candidates(
    loops: Loops, stores: Sequence[Store], lanes: int
) -> Iterator[tuple[Loops, bool, bool]]:
    for loop in reversed(loops):
        if not can_vectorise(stores, loop[0]):
            continue
        others = [other for other in loops if other is not loop]
        yield [*others, loop], True, False
        for partner in others:
            if upper(partner[1]) >= lanes and transposed_loads(stores, loop[0], partner[0]):
                yield (
                    [*(other for other in others if other is not partner), partner, loop],
                    True,
                    True,
                )
    yield loops, False, False
