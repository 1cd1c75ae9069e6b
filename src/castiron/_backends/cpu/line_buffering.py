"""Line-buffered fusion: joins neighbouring steps into one that goes through an image row by row.

A tensor that exceeds L2 then never exists whole: the next layer takes each row while it is hot.
One of the layers may be a depthwise convolution. Those before it fill a ring with the rows that
its window covers.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from castiron._backends.cpu.targets import Target
from castiron._backends.cpu.work import (
    Kernel,
    KernelEpilogue,
    LineBuffered,
    RowBuffer,
    RowWindow,
    TiledNest,
)
from castiron._format.bundle import Layer
from castiron._ir.sizes import Size, Symbol, bounds, slope, substitute
from castiron._lower.loops import Load, Store, walk
from castiron._lower.memory import Buffer, Space
from castiron._lower.plan import Step

_MOST_STAGES = 6
_SMALLEST_ROW_BYTES = 16 << 10  # where no window fixes what a row is


@dataclass(frozen=True)
class _Stage:
    """A step whose work divides into `units`, each of which stands alone."""

    step: Step
    work: TiledNest | Kernel
    units: int
    written: tuple[Buffer, ...]
    touched: frozenset[Buffer]
    uneven: frozenset[Buffer]  # those of which the n-th unit does not keep to the n-th part
    window: RowWindow | None = None


def fuse_by_lines(steps: Sequence[Step], target: Target) -> list[Step]:
    """Of all ways to group the steps, take the one that spares the most traffic."""
    stages = list(map(_stage, steps))
    users = Counter(b for step in steps for b in {m.buffer for m in step.work.memories()})
    best: list[tuple[int, int, Step | None]] = [(0, 0, None)]  # bytes spared, start, last step
    for stop in range(1, len(steps) + 1):
        ways = [(best[stop - 1][0], stop - 1, steps[stop - 1])]
        for start in reversed(range(max(stop - _MOST_STAGES, 0), stop - 1)):
            run = [stage for stage in stages[start:stop] if stage]
            if len(run) == stop - start and (found := _fused(run, users, target)):
                ways.append((best[start][0] + found[0], start, found[1]))
        best.append(max(ways, key=lambda way: way[0]))

    joined, stop = [], len(steps)
    while step := best[stop][2]:
        joined.append(step)
        stop = best[stop][1]
    return joined[::-1]


def _fused(
    run: Sequence[_Stage], users: Counter[Buffer], target: Target
) -> tuple[int, Step] | None:
    """The bytes that fusing these stages spares, and their step, if they can be fused."""
    inside = Counter(buffer for stage in run for buffer in stage.touched)
    passed = [b for stage in run for b in stage.written if inside[b] > 1]
    local = [b for b in dict.fromkeys(passed) if b.space == Space.arena and inside[b] == users[b]]
    large = {buffer for buffer in passed if buffer.bytes >= target.l2_bytes}
    weights = sum(buffer.bytes for buffer in inside if buffer.space == Space.weights)
    if weights > target.l2_bytes // 3 or any(large.isdisjoint(x.touched) for x in run):
        return None
    if any(not stage.uneven.isdisjoint(passed) for stage in run):
        return None

    windowed = [place for place, stage in enumerate(run) if stage.window]
    split = windowed[0] if windowed else 0
    ringed = {buffer for stage in run[:split] for buffer in stage.written}
    if len(windowed) > 1 or not ringed.issubset(local):
        return None
    if windowed and not _only_the_window_reads(ringed, passed, run[split:]):
        return None

    window, works = run[split].window or _free_rows(run, large), []
    for place, stage in enumerate(run):
        rows = window.input_rows if place < split else window.output_rows
        work = _in_rows(stage, rows, window.span if split else 0, target)
        if work is None:
            return None
        if isinstance(work, Kernel) and work.epilogue:
            work = replace(work, epilogue=_epilogue_inside(work.epilogue, local, run[place + 1 :]))
        works.append(work)

    fused = LineBuffered(
        tuple(works[:split]), tuple(works[split:]), window, *_scratch(local, ringed, window)
    )
    step = Step(fused, _layer(run), tuple(value for stage in run for value in stage.step.values))
    return sum(buffer.bytes * (2 if buffer in local else 1) for buffer in large), step


def _only_the_window_reads(
    ringed: set[Buffer], passed: Sequence[Buffer], from_window: Sequence[_Stage]
) -> bool:
    """Rows before the window are computed twice at times, so nothing else may need them."""
    window, *later = from_window
    source, *others = (memory.buffer for memory in window.work.memories())
    if not (source in ringed if ringed else source not in passed):
        return False
    return ringed.isdisjoint(set(others).union(*(stage.touched for stage in later)))


def _scratch(
    local: Sequence[Buffer], ringed: set[Buffer], window: RowWindow
) -> tuple[dict[Buffer, RowBuffer], int]:
    buffers, offset = {}, 0
    for buffer in local:
        rows, held = (
            (window.input_rows, window.span) if buffer in ringed else (window.output_rows, 1)
        )
        buffers[buffer] = RowBuffer(offset, buffer.length // rows, held, buffer in ringed)
        offset += -(-buffer.bytes // rows * held // 64) * 64
    return buffers, offset


def _layer(run: Sequence[_Stage]) -> Layer:
    layers = [stage.step.layer for stage in run]
    return replace(
        max(layers, key=lambda layer: layer.flops),
        kernel=f"line-buffered {', '.join(layer.kernel for layer in layers)}",
        operators=tuple(name for layer in layers for name in layer.operators),
        flops=sum(layer.flops for layer in layers),
    )


def _free_rows(run: Sequence[_Stage], large: set[Buffer]) -> RowWindow:
    common = math.gcd(*(stage.units for stage in run))
    most = max(max(buffer.bytes for buffer in large) // _SMALLEST_ROW_BYTES, 1)
    rows = next(rows for rows in range(min(most, common), 0, -1) if common % rows == 0)
    return RowWindow(1, rows, rows)


def _in_rows(stage: _Stage, rows: int, ring_rows: int, target: Target) -> TiledNest | Kernel | None:
    """The same work, with one task for each row."""
    work, (per_row, rest) = stage.work, divmod(stage.units, rows)
    if rest or rows < 8:  # fewer would starve the threads
        return None
    if isinstance(work, Kernel):
        assert work.by_rows
        changed = work.by_rows.parameters(per_row, ring_rows)
        return replace(work, parameters={**work.parameters, **changed}, tasks=rows)
    outer, *inner = work.loops
    if work.vectorised and not inner and per_row % target.lanes:
        return None
    whole = (replace(loop, chunk=max(bounds(loop.count)[1], 1)) for loop in inner)
    return replace(work, loops=(replace(outer, chunk=per_row), *whole))


def _epilogue_inside(
    epilogue: KernelEpilogue, local: Sequence[Buffer], later: Sequence[_Stage]
) -> KernelEpilogue:
    """What stays in scratch needs no fetching. And SiLU is exact before a GEMM of the same step.

    The check cannot see inside a step. The GEMM would spread each byte that a rough SiLU rounded
    the other way over all of its outputs, which would look like a fault.
    """
    feeds_gemm = any(isinstance(stage.work, Kernel) and not stage.window for stage in later)
    prefetched = epilogue.prefetched.difference(local)
    return replace(epilogue, prefetched=prefetched, is_rough=epilogue.is_rough and not feeds_gemm)


def _stage(step: Step) -> _Stage | None:
    work = step.work
    units: Size
    if isinstance(work, Kernel) and work.by_rows and work.epilogue:
        unit, units = work.epilogue.pixel, work.by_rows.pixels
        stores: Sequence[Store] = [work.epilogue.store]
        uneven = {m.buffer for m in work.operands[work.by_rows.reads_evenly :]}
        window = work.by_rows.window
    elif isinstance(work, TiledNest) and work.loops and not (work.transposing or work.ordered):
        unit, units = work.loops[0].index, work.loops[0].count
        stores, uneven, window = work.stores, set(), None
    else:
        return None
    if not isinstance(units, int) or not isinstance(work.tasks, int):
        return None
    uneven.update(_unevenly_used(stores, unit, units))
    written = tuple(store.memory.buffer for store in stores)
    touched = frozenset(memory.buffer for memory in work.memories())
    return _Stage(step, work, units, written, touched, frozenset(uneven), window)


def _unevenly_used(stores: Sequence[Store], unit: Symbol, units: int) -> Iterator[Buffer]:
    for load in (x for x in walk(stores) if isinstance(x, Load)):
        pitch = slope(load.index, unit)
        if pitch is None or not load.memory.keeps_to_parts(
            units, pitch, substitute(load.index, {unit: 0})
        ):
            yield load.memory.buffer
