"""Sets up a layer on 16-bit integers: int16_rows.h rounds its input, and conv.h multiplies that."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from castiron._backends.cpu.kernels import direct
from castiron._backends.cpu.kernels.common import CpuScheduler, Geometry, as_matrices, fuse
from castiron._backends.cpu.kernels.constants import LIMITS
from castiron._backends.cpu.kernels.microkernels import Cost, Microkernel
from castiron._backends.cpu.kernels.split_k import KSlice, split_k
from castiron._backends.cpu.kernels.tiles import Tile, even_blocks
from castiron._backends.cpu.targets import Feature, Target
from castiron._backends.cpu.tasks import TASK_CYCLES
from castiron._backends.cpu.work import Kernel
from castiron._ir import ops
from castiron._ir.int16 import INT16_PART, Int16Conv
from castiron._ir.sizes import ceil_div, product, round_up, upper
from castiron._lower.memory import Memory, Order, View, row_major, temporary, with_innermost
from castiron._lower.packing import Index, Packing, indices, pack
from castiron._lower.requests import Epilogue, Int16Gemm
from castiron._support.dtypes import DType

_TURN = LIMITS["INT16_TURN"]
# A word holds two integers or a scale, and counts as one channel.
_WITH_VNNI = Microkernel("int16", "SHORTS", DType.float32, 32, Cost(), unroll=_TURN)
_IN_PAIRS = replace(_WITH_VNNI, cost=Cost(0.7, latency=1), spare_registers=1)
_ROUNDING_CYCLES = 0.5  # for one input


def int16_speed(targets: Collection[Target]) -> float:
    """Against float32, as measured, on the slowest of these targets; 0 if one does without."""

    def speed(target: Target) -> float:
        if not target.has(Feature.S16_PAIRS) or target.has(Feature.TILES):
            return 0
        # With AVX-512, the additions take the ports that multiply.
        return 1.8 if target.has(Feature.U8S8_DOT) else 1.35 if target.lanes == 8 else 1

    return min(map(speed, targets))


def microkernel_for(target: Target) -> Microkernel:
    return _WITH_VNNI if target.has(Feature.U8S8_DOT) else _IN_PAIRS


def launch(s: CpuScheduler, request: Int16Gemm, epilogue: Epilogue) -> View:
    op, x = request.op, request.x
    axis = op.channel_axis % x.rank
    window = op.window if isinstance(op, Int16Conv) and not op.is_pointwise else None
    order = with_innermost(row_major(x.rank) if window else s.view(x).order, axis)
    rounded = _rounded_rows(s, request, order)
    if window:
        geometry = Geometry.of(rounded, window)
    else:
        pitch = rounded.shape[axis]
        geometry = Geometry.of_rows(product(rounded.shape) // pitch, pitch)
    kind = microkernel_for(s.target)
    name = f"int16 {'gemm' if geometry.taps == 1 else 'direct'}"

    def launch_slice(part: KSlice, epilogue: Epilogue) -> View:
        words = _words(upper(part.count))
        start = rounded.slice(axis, _words(part.first), words).memory
        p = direct.GemmProblem(start, geometry, words, 1, request.weight.shape[0], microkernel=kind)
        packer = _packer(s, request, part)
        return direct.add_step(s, p, packer, fuse(s, epilogue, order), name, part.share)

    return split_k(s, request.weight, epilogue, order, launch_slice, INT16_PART)


def _words(channels: int) -> int:
    return -(-channels // (2 * _TURN)) * _TURN + -(-channels // INT16_PART)


def _rounded_rows(s: CpuScheduler, request: Int16Gemm, order: Order) -> View:
    matrix = as_matrices(s, request.x, order)
    rows, channels = matrix.shape[1], upper(matrix.shape[2])
    # A gap keeps conv.h from taking neighbouring pixels for one row.
    pitch = round_up(_words(channels) + 1, 16)
    rounded = temporary(DType.float32, ops.with_axis(request.x.shape, order[-1], pitch), order)
    block_rows = even_blocks(upper(rows), TASK_CYCLES / 4 / _ROUNDING_CYCLES / channels)
    parameters = {
        "rows": rows,
        "pitch": matrix.strides[1],
        "channels": channels,
        "rounded_pitch": pitch,
        "block_rows": block_rows,
    }
    operands = (matrix.memory, s.dense_view(request.gains).memory, rounded.memory)
    kernel = Kernel("int16_rows", parameters, operands, None, ceil_div(rows, block_rows))
    s.add_step(kernel, "int16 rows", "round")
    return rounded


def _packer(s: CpuScheduler, request: Int16Gemm, part: KSlice) -> direct.Packer:
    def panels(tile: Tile) -> direct.Panels:
        key = (request.weight, request.scales, part)
        buffer = s.packed(key, lambda: _packing(request, part, tile.width), DType.int32)
        assert buffer.packing
        count, *_, width, _ = buffer.packing.shape
        return direct.Panels(
            Memory(buffer), buffer.length, buffer.length // count, width, True, width
        )

    return panels


def _packing(request: Int16Gemm, part: KSlice, width: int) -> Packing:
    """Each part of the channels is followed by its scale."""
    whole, scales, count = request.weight.data, request.scales.data, upper(part.count)
    assert whole is not None and scales is not None
    output, channel, *taps = indices((len(whole), count, *whole.shape[2:]))
    (panel, lane), (parts, place) = divmod(output, width), divmod(channel, INT16_PART)
    word = Index(1, parts.values * _words(INT16_PART) + place.values // 2, _words(count))
    ends = [_words(min(n * INT16_PART, count)) - 1 for n in range(1, parts.size + 1)]
    end = Index(1, np.array(ends), word.size)
    integers = pack(whole, panel, *taps, word, lane, channel % 2, first=part.first)
    factors = pack(scales, panel, *taps, end, lane, first=part.first // INT16_PART)
    return replace(integers, parts=integers.parts + factors.parts)
