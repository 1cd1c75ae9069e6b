"""Maps a loop nest to threads."""

from collections.abc import Sequence
from dataclasses import replace

from castiron._backends.cuda.target import MULTIPROCESSORS, THREADS, WARP
from castiron._backends.cuda.work import Grid, loads_of
from castiron._ir.sizes import Size, product, slope, symbols, upper
from castiron._lower.loops import (
    Load,
    Reduce,
    Require,
    loop_index,
    merge_loops,
    substitute,
    walk,
)

_BUSY_THREADS = 512 * MULTIPROCESSORS  # enough to hide the latency of memory
_VECTOR_BYTES = 16
_FEWEST_SHARED_TERMS = 16
_WARP_TERMS = 1024  # one warp takes so many, and then needs no barrier
_STREAMING_TERMS = 1 << 20  # with more, whole sectors matter more than latency


def map_to_threads(grid: Grid) -> Grid:
    if not grid.is_ordered:
        outer, stores = merge_loops(grid.outer, grid.stores)
        inner, stores = merge_loops(grid.inner, stores)
        grid = _with_team(replace(grid, outer=outer, inner=inner, stores=tuple(stores)))
        grid = _widened(grid) if grid.team == 1 and not inner else grid
    # Small blocks spread a small grid over more multiprocessors.
    is_small = upper(grid.points) * grid.team < _BUSY_THREADS and not grid.is_interleaved
    return replace(grid, threads=max(THREADS // 2, grid.team) if is_small else THREADS)


def _with_team(grid: Grid) -> Grid:
    exprs = list(walk(grid.stores))
    if any(isinstance(x, Require) for x in exprs):  # a thread that fails leaves at once
        return grid
    reductions = [x for x in exprs if isinstance(x, Reduce)]
    deeper = {x.index for x in reductions} | {index for index, _ in grid.inner}
    shared = [(x.index, x.count) for x in reductions if x.free.isdisjoint(deeper)]
    shared += [(grid.inner[-1][0], product(n for _, n in grid.inner))] if grid.inner else []
    terms, points = max((upper(n) for _, n in shared), default=0), max(upper(grid.points), 1)
    if terms < _FEWEST_SHARED_TERMS:
        return grid
    loads = [x for x in exprs if isinstance(x, Load)]
    is_contiguous = any(
        slope(x.index, i) == 1 for x in loads for i, n in shared if upper(n) == terms
    )
    team = _BUSY_THREADS // points
    if is_contiguous:
        team = WARP if terms <= _WARP_TERMS else max(team, WARP)
    elif points * terms > _STREAMING_TERMS:
        team = min(team, WARP)
    team = 1 << max(min(team, THREADS, terms // 2), 1).bit_length() - 1
    return replace(grid, team=team, is_interleaved=team > 1 and not is_contiguous)


def _widened(grid: Grid) -> Grid:
    """Gives each thread neighbouring elements, whose loads and stores the compiler joins."""
    if not grid.outer or (width := _width(grid)) == 1:
        return grid
    *others, (index, count) = grid.outer
    strip = loop_index(count // width)
    each = (substitute(grid.stores, {index: strip * width + i}) for i in range(width))
    stores = tuple(store for copies in zip(*each, strict=True) for store in copies)
    return replace(grid, outer=[*others, (strip, count // width)], stores=stores)


def _width(grid: Grid) -> int:
    index, count = grid.outer[-1]
    reductions = (x for x in walk(grid.stores) if isinstance(x, Reduce))
    if any(index in symbols(x.count) for x in reductions):
        return 1
    if any(slope(store.index, index) != 1 for store in grid.stores):
        return 1
    moved = [x.dtype for x in loads_of(grid.stores) if slope(x.index, index) == 1]
    smallest = min(dtype.itemsize for dtype in (*moved, *(x.value.dtype for x in grid.stores)))
    most = min(_VECTOR_BYTES // max(smallest, 2), 2 * upper(grid.points) // _BUSY_THREADS)
    return widest([count], most)


def widest(sizes: Sequence[Size], most: int) -> int:
    """The largest power of two, up to `most`, that divides all of the sizes."""
    widths = (1 << shift for shift in reversed(range(max(most, 1).bit_length())))
    return next(width for width in widths if all(size % width == 0 for size in sizes))
