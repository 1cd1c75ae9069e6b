"""Sets up depthwise.h."""

from castiron._backends.cpu.kernels.common import Geometry
from castiron._backends.cpu.work import Parameters
from castiron._backends.cuda.grids import widest
from castiron._backends.cuda.kernels.common import (
    LIMITS,
    check_count,
    copied,
    fuse,
    starts_of_runs,
    window_parameters,
)
from castiron._backends.cuda.target import MULTIPROCESSORS
from castiron._backends.cuda.work import Kernel, Pointer
from castiron._ir import ops
from castiron._ir.graph import Value
from castiron._ir.sizes import ceil_div, product, upper
from castiron._lower.layout import channels_last
from castiron._lower.memory import row_major, with_innermost
from castiron._lower.requests import Epilogue
from castiron._lower.scheduler import Scheduler
from castiron._support.dtypes import DType

_THREADS, _WIDTH = 128, 4
_ENOUGH_THREADS = 256 * MULTIPROCESSORS


def launch(s: Scheduler, op: ops.Conv, x: Value, weight: Value, epilogue: Epilogue) -> None:
    order, view = channels_last(x.rank), s.view(x)
    view = view if view.is_contiguous_along(1) else copied(s, view, order)
    by_tap = with_innermost(row_major(weight.rank), 0)
    filters = s.view(weight, by_tap)
    filters = filters if filters.permute(by_tap).is_dense() else s.copy_of(weight, by_tap)

    g, fused = (
        Geometry.of(view, op.window),
        fuse(epilogue, order, most=widest(starts_of_runs(view, 1), _WIDTH)),
    )
    strips = op.groups // fused.width
    # Neighbouring outputs share loads, but a small layer needs all the threads that it can have.
    spare = min(upper(g.pixels) * strips // _ENOUGH_THREADS, upper(g.x.output))
    pixels = widest([], min(spare, LIMITS["MOST_PIXELS"]))
    threads = product((g.batch, g.z.output, g.y.output, ceil_div(g.x.output, pixels), strips))
    check_count(s, threads)
    parameters: Parameters = {
        "window": window_parameters(s, g),
        "channels": op.groups,
        "halves": x.dtype == DType.float16,
        "pixels": pixels,
        "threads": _THREADS,
        "epilogue": fused.parameters,
    }
    operands = (Pointer(view.memory), Pointer(filters.memory))
    blocks = ceil_div(threads, _THREADS)
    s.add_step(Kernel("depthwise", parameters, operands, fused, 1, blocks, _THREADS), "depthwise")
