"""Sets up recurrent.h: how a layer divides into tasks, and how its weights are packed."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from castiron._backends.cpu.kernels.common import CpuScheduler, zeros
from castiron._backends.cpu.kernels.constants import LIMITS
from castiron._backends.cpu.targets import Target
from castiron._backends.cpu.work import Kernel, Parameters
from castiron._ir.graph import Value
from castiron._ir.recurrent import GATES
from castiron._ir.sizes import ceil_div, lower, upper
from castiron._lower.memory import Memory, View, row_major, temporary
from castiron._lower.packing import Index, Packing, indices, interleave, pack
from castiron._lower.requests import Recurrence
from castiron._support.dtypes import DType

_LINE = 16  # floats in a cache line
_FEWEST_ROWS = 4  # that keep the multipliers busy, on weights that come from beyond L1
# In multiply-adds of one turn: what repays sharing it between two threads, and then a further part.
_LEAST_SHARED, _USUAL_PART = 400_000, 1 << 21
_MANY_PARTS = (16, 8, 4)
_L3_BY_L2 = 8  # about a core's share


@dataclass(frozen=True)
class _Tiling:
    tile_rows: int
    vectors: int  # in a panel
    rows: int  # of a task
    parts: int
    part_units: int
    prefetches: bool


def launch(s: CpuScheduler, request: Recurrence) -> list[View]:
    op, x, lanes = request.op, request.operands, s.target.lanes
    (length, batch, _), (directions, columns, width) = x.gates.shape, map(upper, x.weight.shape)
    gates, tiling = GATES[op.kind], _tiling(s.target, request)
    units, panel_width = columns // gates, tiling.vectors * lanes

    # The spare line holds a flag of the kernel's, and keeps rows out of each other's cache sets.
    slot = _round_up(max(units, width), _LINE)
    state = temporary(DType.float32, (directions, batch, (2 + bool(x.cell)) * slot + _LINE))
    s.copy(s.view(x.hidden), state.slice(2, length % 2 * slot, width))
    finals = [state.slice(2, 0, width)]
    if x.cell:
        finals.append(state.slice(2, 2 * slot, units))
        s.copy(s.view(x.cell), finals[1])
    source, to = s.view(x.gates), request.destination
    source = source if source.is_contiguous_along(2) else s.copy_of(x.gates, row_major(3))
    to = to if to.is_contiguous_along(2) else temporary(to.dtype, to.shape)

    def matrix(kind: str, depth: int) -> Parameters:
        shared = {name: getattr(tiling, name) for name in ("tile_rows", "vectors", "prefetches")}
        return {"format": f"WEIGHT_{kind}", "depth": depth, **shared}

    weight_format = _format(s.target, x.weight)
    panel_count = -(-gates * tiling.part_units // panel_width)
    sums_pitch = _round_up(max(panel_count * panel_width, width + panel_width), _LINE)
    parameters: Parameters = {
        "kind": op.kind.upper(),
        "gates": gates,
        "reversed": sum(bit << place for place, bit in enumerate(op.reverse)),
        "length": length,
        "batch": batch,
        "units": units,
        "width": width,
        **{name: getattr(tiling, name) for name in ("rows", "parts", "part_units")},
        "has_lengths": bool(x.lengths),
        "weight": matrix(weight_format, width),
        "projection": matrix("FLOATS", units if x.projection else 0),
        "panels": panel_count,
        "input": dict(zip(("time", "row"), source.pitches, strict=False)),
        "output": dict(zip(("time", "row"), to.pitches, strict=False)),
        "slot_pitch": slot,
        "state_pitch": state.shape[2],
        "sums_pitch": sums_pitch,
    }
    operands = (
        source.memory,
        _packed(s, x.weight, gates, tiling, in_pairs=weight_format == "BYTE_PAIRS"),
        _packed(s, x.scale, gates, tiling) if x.scale else zeros(s, 0),
        _padded(s, x.bias, slot) if x.bias else zeros(s, directions * slot),
        _projection(s, x.projection, panel_width) if x.projection else zeros(s, 0),
        s.dense_view(x.lengths).memory if x.lengths else zeros(s, 0, DType.int64),
        state.memory,
        to.memory,
    )
    tasks = directions * ceil_div(batch, tiling.rows) * tiling.parts
    scratch = 4 * tiling.rows * (sums_pitch + 2 * upper(state.shape[2]))
    with s.repeated(length) if tiling.parts > 1 else contextlib.nullcontext(0) as turn:
        parameters = {**parameters, "turn": turn}
        kernel = Kernel("recurrent", parameters, operands, None, tasks, scratch, written=2)
        s.add_step(kernel, "recurrent")
    return [to, *finals]


def _tiling(target: Target, request: Recurrence) -> _Tiling:
    """Directions and rows are independent. Sharing out units costs a barrier in each turn."""
    op, x = request.op, request.operands
    batch, (directions, columns, width) = x.gates.shape[1], map(upper, x.weight.shape)
    units, tile_rows = columns // GATES[op.kind], target.registers // 4
    weight_bytes = columns * width * x.weight.dtype.itemsize
    exceeds_l2 = weight_bytes > target.l2_bytes * 3 // 4

    # Weights that come from further away should serve more rows.
    if weight_bytes > _L3_BY_L2 * target.l2_bytes:
        rows = LIMITS["MOST_STATE_ROWS"]
    else:
        half = _round_up(max(lower(batch) * directions // 2, 1), _FEWEST_ROWS)
        rows = min(half, 2 * tile_rows if exceeds_l2 else tile_rows)
    rows = max(min(rows, upper(batch)), 1)

    tasks = max(directions * -(-upper(batch) // rows), 1)
    # To fetch a float takes as long as three rows take to use it.
    work = max(rows, 1 if x.scale else 3) * columns * width
    fewest = 2 if tasks == 1 and work >= _LEAST_SHARED else 1
    parts = next((n for n in _MANY_PARTS if work >= n * tasks * _USUAL_PART), fewest)
    if x.projection or op.kind == "gru_reset_first":  # a second product needs all of the first
        parts = 1

    vectors = 4 if upper(batch) == 1 else 3
    step = vectors * target.lanes if op.kind == "gru_reset_first" else target.lanes
    part_units = _round_up(-(-units // parts), _LINE if parts > 1 else step)
    prefetches = exceeds_l2 and rows >= 2 * tile_rows
    return _Tiling(tile_rows, vectors, rows, -(-units // part_units), part_units, prefetches)


def _format(target: Target, weight: Value) -> str:
    if weight.dtype == DType.int8:  # Arm cannot multiply and add pairs of int16s at once
        return "BYTES" if target.multiplies_by_lane else "BYTE_PAIRS"
    return "HALVES" if weight.dtype == DType.float16 else "FLOATS"


def _packed(
    s: CpuScheduler, weight: Value, gates: int, tiling: _Tiling, in_pairs: bool = False
) -> Memory:
    """As [direction][part][panel][depth][column]. A part's columns are its units of each gate."""
    parts, part_units = tiling.parts, tiling.part_units
    panel_width = tiling.vectors * s.target.lanes

    def describe(matrix: np.ndarray) -> Packing:
        row, depth = indices(matrix.shape)
        gate, unit = divmod(row, row.size // gates)
        part, unit = divmod(unit, part_units)
        column = Index(0, gate.values * part_units + unit.values, gates * part_units)
        (panel, lane), (word, half) = divmod(column, panel_width), divmod(depth, 1 + in_pairs)
        return pack(matrix, part.padded(parts), panel, word, lane, half)

    key = ("recurrent", weight, parts, part_units, panel_width)
    return Memory(s.packed(key, lambda: _each_direction(weight, describe), weight.dtype))


def _projection(s: CpuScheduler, weight: Value, panel_width: int) -> Memory:
    def describe(matrix: np.ndarray) -> Packing:
        output, depth = indices(matrix.shape)
        return pack(matrix, output // panel_width, depth, output % panel_width)

    key = ("projection", weight, panel_width)
    return Memory(s.packed(key, lambda: _each_direction(weight, describe)))


def _each_direction(weight: Value, describe: Callable[[np.ndarray], Packing]) -> Packing:
    """A GPU's build has a matrix for each, and a file stores once only what has the same shape."""
    assert weight.data is not None
    return interleave([describe(matrix) for matrix in weight.data], 0)


def _padded(s: CpuScheduler, bias: Value, length: int) -> Memory:
    data = bias.data
    assert data is not None
    spare = [(0, 0), (0, length - data.shape[1])]
    return Memory(s.weights(("padded", bias, length), lambda: np.pad(data, spare)))


def _round_up(count: int, step: int) -> int:
    return -(-count // step) * step
