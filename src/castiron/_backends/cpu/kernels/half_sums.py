"""Sets up a layer on Arm's halves: half_rows.h rounds its input, and conv.h multiplies that."""

import math
from dataclasses import replace

from castiron._backends.cpu.kernels import direct
from castiron._backends.cpu.kernels.common import CpuScheduler, Geometry, as_matrices, fuse
from castiron._backends.cpu.kernels.microkernels import Cost, Microkernel, choose_microkernel
from castiron._backends.cpu.kernels.split_k import KSlice
from castiron._backends.cpu.kernels.tiles import Tile, even_blocks
from castiron._backends.cpu.tasks import TASK_CYCLES
from castiron._backends.cpu.work import Kernel
from castiron._ir import ops
from castiron._ir.quantised import HALF_RUN, HALF_SUMS, LowPrecisionConv
from castiron._ir.sizes import ceil_div, product, round_up, upper
from castiron._lower.memory import Order, View, row_major, temporary, with_innermost
from castiron._lower.requests import Epilogue, LowPrecisionLayer
from castiron._support.dtypes import DType

# A word holds two halves, and counts as one channel. Each row takes three more registers: for its
# inputs, and for two sums of halves.
# fmt: off
_HALVES = Microkernel(HALF_SUMS, "HALF_SUMS", DType.float32, 32, Cost(12 / 16, latency=2),
                      most_rows=4, vector_registers=0, spare_registers=13, unroll=HALF_RUN,
                      vectors_together=2)
# fmt: on
_ROUNDING_CYCLES = 1  # for one input
_LARGEST_SUM = 65000  # which leaves room for rounding


def launch(s: CpuScheduler, request: LowPrecisionLayer, epilogue: Epilogue) -> View:
    op, x, weight = request.op, request.x, request.weight
    assert weight.data is not None
    axis = op.channel_axis % x.rank
    window = op.window if isinstance(op, LowPrecisionConv) and not op.is_pointwise else None
    order = with_innermost(row_major(x.rank) if window else s.view(x).order, axis)
    rounded = _rounded_rows(s, request, order)
    pitch = rounded.shape[axis]
    rows = Geometry.of_rows(product(rounded.shape) // pitch, pitch)
    geometry = Geometry.of(rounded, window) if window else rows
    widening = choose_microkernel(x.dtype, weight.data, s.target)

    def pack(tile: Tile) -> direct.Panels:
        panels = direct.constant_panels(s, weight, KSlice.whole(weight), 1, widening)(tile)
        return replace(panels, row_pitch=2 * panels.row_pitch)

    outputs, words = weight.shape[0], weight.shape[1] // 2
    p = direct.GemmProblem(rounded.memory, geometry, words, 1, outputs, microkernel=_HALVES)
    name = f"{_HALVES.name} {'direct' if window else 'gemm'}"
    return direct.add_step(s, p, pack, fuse(s, epilogue, order), name)


def _rounded_rows(s: CpuScheduler, request: LowPrecisionLayer, order: Order) -> View:
    matrix = as_matrices(s, request.x, order)
    rows, channels = matrix.shape[1], upper(matrix.shape[2])
    pitch = round_up(channels // 2 + 1, 16)
    rounded = temporary(DType.float32, ops.with_axis(request.x.shape, order[-1], pitch), order)
    block_rows = even_blocks(upper(rows), TASK_CYCLES / 4 / _ROUNDING_CYCLES / channels)
    parameters = {
        "rows": rows,
        "pitch": matrix.strides[1],
        "channels": channels,
        "rounded_pitch": pitch,
        "block_rows": block_rows,
        "top": _top(request),
    }
    operands = (matrix.memory, rounded.memory)
    kernel = Kernel("half_rows", parameters, operands, None, ceil_div(rows, block_rows))
    s.add_step(kernel, "half rows", "round")
    return rounded


def _top(request: LowPrecisionLayer) -> int:
    """The exponent of the largest input that no run of products can take past a half's range."""
    assert request.weight.data is not None
    # Without their signs, halves have the order of their bits.
    largest = (request.weight.data.view("u2") & 0x7FFF).max().view("f2")
    return math.floor(math.log2(_LARGEST_SUM / max(HALF_RUN * float(largest), 1)))
