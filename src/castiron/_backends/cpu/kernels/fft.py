"""Sets up fft.h."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from castiron._backends.cpu.kernels.common import CpuScheduler
from castiron._backends.cpu.kernels.constants import LIMITS
from castiron._backends.cpu.work import Kernel, Parameters
from castiron._ir.fft import FFT
from castiron._ir.sizes import Size, ceil_div, upper
from castiron._lower.memory import View, row_major, temporary, with_innermost
from castiron._lower.requests import FourierTransform

_TASK_POINTS = 1024  # in each lane
_LEVELS = ("outer", "inner", "row")


@dataclass(frozen=True)
class _Level:
    """A loop over transforms, with its pitch in the input and in the output."""

    count: Size = 1
    input: Size = 0
    output: Size = 0


def launch(s: CpuScheduler, request: FourierTransform) -> View:
    op, to, lanes = request.op, request.destination, s.target.lanes
    parts = request.operands[: 1 if op.kind == "r2c" else 2]
    views, rank = [s.view(part) for part in parts], parts[0].rank
    order = with_innermost(row_major(rank), op.axis)
    if len(_levels(views[0], to, op.axis)) > len(_LEVELS):
        to = temporary(to.dtype, to.shape, (*range(rank, len(to.shape)), *order))
    if len(_levels(views[0], to, op.axis)) > len(_LEVELS) or views[0].pitches != views[-1].pitches:
        views = [s.copy_of(part, order) for part in parts]
    views += map(s.dense_view, request.operands[len(parts) :])
    levels = _with_rows_last(_levels(views[0], to, op.axis), lanes)
    outer, inner, row = levels = [_Level()] * (len(_LEVELS) - len(levels)) + levels

    def pitches(side: str, view: View) -> Parameters:
        each = {name: getattr(level, side) for name, level in zip(_LEVELS, levels, strict=True)}
        return {**each, "point": view.pitches[op.axis]}

    room, per_task = _room(op), max(_TASK_POINTS // upper(op.length), 1)
    parameters: Parameters = {
        "kind": f"FFT_{op.kind.upper()}",
        "spectrum": f"FFT_{op.spectrum.upper()}",
        "length": op.length,
        "norm": op.norm,
        "inverse": op.inverse,
        "has_window": len(views) > len(parts),
        "outers": outer.count,
        "inners": inner.count,
        "rows": row.count,
        "input": pitches("input", views[0]),
        "output": pitches("output", to),
        "output_imag": to.strides[-1] if op.gives_pairs else 0,
        "blocks_per_task": per_task,
        "room": room,
    }
    tasks = ceil_div(outer.count * inner.count * ceil_div(row.count, lanes), per_task)
    scratch = room * (8 * lanes + LIMITS["FFT_TABLE_BYTES"]) + LIMITS["FFT_PLAN_BYTES"]
    operands = (views[0].memory, views[-1].memory, to.memory)
    s.add_step(Kernel("fft", parameters, operands, None, tasks, scratch), "fft")
    return to


def _levels(source: View, to: View, axis: int) -> list[_Level]:
    """The other axes, outermost first. Those that both tensors walk through as one are merged."""
    levels: list[_Level] = []
    for other in (
        a for a in to.order if a != axis and a < len(source.shape) and source.shape[a] != 1
    ):
        level = _Level(source.shape[other], source.strides[other], to.strides[other])
        whole = (level.count * level.input, level.count * level.output)
        if levels and (levels[-1].input, levels[-1].output) == whole:
            level = replace(level, count=levels.pop().count * level.count)
        levels.append(level)
    return levels


def _with_rows_last(levels: Sequence[_Level], lanes: int) -> list[_Level]:
    """Vectors run along the level that fills them best, and is contiguous if there is a choice."""

    def merit(level: _Level) -> float:
        count = upper(level.count)
        return count / (-(-count // lanes) * lanes) * (2 + (level.input == 1) + (level.output == 1))

    best = max(reversed(range(len(levels))), key=lambda i: merit(levels[i]), default=0)
    return [*levels[:best], *levels[best + 1 :], *levels[best : best + 1]]


def _room(op: FFT) -> int:
    """As `make_fft_plan` needs it."""
    length = upper(op.length)
    if isinstance(op.length, int):
        rest = length = length // 2 if op.kind != "c2c" and length % 2 == 0 else length
        for radix in range(2, LIMITS["FFT_LARGEST_RADIX"] + 1):
            while rest % radix == 0:
                rest //= radix
        if rest == 1:
            return length + 1
    return 1 << (2 * length - 1).bit_length()
