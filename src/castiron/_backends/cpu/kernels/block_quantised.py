"""Sets up block_quantised.h."""

import numpy as np

from castiron._backends.cpu.kernels import batch
from castiron._backends.cpu.kernels.common import CpuScheduler, as_matrices, fuse, in_panels
from castiron._backends.cpu.kernels.constants import LIMITS
from castiron._backends.cpu.kernels.tiles import even_blocks
from castiron._backends.cpu.targets import Feature
from castiron._backends.cpu.work import Kernel, Parameters
from castiron._ir.graph import Value
from castiron._ir.quantised import GROUP, BlockQuantisedLinear
from castiron._ir.sizes import Shape, Size, ceil_div, round_up, upper
from castiron._lower import loops
from castiron._lower.loops import Expr, Reader, apply
from castiron._lower.memory import Memory, View, row_major
from castiron._lower.packing import Packing, indices, interleave, pack
from castiron._lower.requests import BlockQuantisedGemm, Epilogue
from castiron._support.dtypes import DType

_BLOCK_PIXELS = 64  # so many rounded rows stay in L2, and pay for unpacking a panel
_MOST_ROWS = 6
# In outputs. Targets whose panels differ read the same packing, and so share a mapped file's pages.
_STRIP, _WIDEST_PANEL = 16, 64
_TASK_BYTES = 48 << 10  # of weights


def launch(s: CpuScheduler, request: BlockQuantisedGemm, epilogue: Epilogue) -> View:
    op, weight, order = request.op, request.weight, row_major(request.x.rank)
    matrix = as_matrices(s, request.x, order)
    (_, pixels, channels), outputs = matrix.shape, upper(weight.shape[0])
    packed, width = _packed(s, weight, request.scales, op.bits), panel_width(s)
    rows = min(even_blocks(upper(pixels), _MOST_ROWS), _MOST_ROWS)
    block_pixels = even_blocks(upper(pixels), _BLOCK_PIXELS, rows)
    unpacks = block_pixels > 2 * rows
    panel_count, groups = -(-outputs // width), -(-upper(channels) // GROUP)
    streams = min(most_streams(s), panel_count) if upper(pixels) == 1 else 1
    apart = -(-panel_count // streams)
    block_panels = even_blocks(apart, _TASK_BYTES * apart / packed.buffer.bytes)
    parameters = {
        "pixels": pixels,
        "pitch": matrix.strides[1],
        "channels": channels,
        "outputs": outputs,
        **arithmetic(s, op),
        "rows": rows,
        "vectors": width // s.target.lanes,
        "block_pixels": block_pixels,
        "block_panels": block_panels,
        "unpacks": unpacks,
        "streams": streams,
    }
    scratch = groups * (block_pixels * (8 + 8 * op.bits) + unpacks * 4 * width * (2 * op.bits + 1))
    tasks = ceil_div(pixels, block_pixels) * -(-apart // block_panels)
    fused = fuse(s, epilogue, order)
    kernel = Kernel("block_quantised", parameters, (matrix.memory, packed), fused, tasks, scratch)
    if batch.suits(s, matrix.memory, pixels):
        sums = 4 * streams * block_panels * width
        kernel = batch.wrapped(kernel, batch.TILE_ROWS, sums + groups * (8 + 8 * op.bits))
    s.add_step(kernel, f"block-quantised {op.bits}-bit {rows}x{width}")
    return fused.to


def arithmetic(s: CpuScheduler, op: BlockQuantisedLinear) -> Parameters:
    return {
        "bits": op.bits,
        "strip": _strip_width(s),
        "input_limit": op.input_limit,
        "unsigned_dots": s.target.has(Feature.U8S8_DOT),
        "signed_dots": s.target.has(Feature.S8S8_DOT),
        "squares": s.target.has(Feature.U8S8_MMLA),
    }


def reader(s: CpuScheduler, weight: Value, scales: Value) -> Reader:
    """Reads an 8-bit weight from the packing that a linear layer uses, so that they share it."""
    packed, width = _packed(s, weight, scales, 8), _strip_width(s)
    group_bytes, groups = width * (2 + GROUP), scales.shape[1]

    def byte(index: Size, dtype: DType) -> Expr:
        return loops.cast(loops.Load(DType.int8, packed, index), dtype)

    def element(index: Shape) -> Expr:
        row, column = index
        first = (row // width * groups + column // GROUP) * group_bytes + row % width * 2
        low, high = (byte(first + i, DType.int16) for i in range(2))
        scale = loops.bitcast(high * 256 + apply("bitwise_and", low, 255), DType.bfloat16)
        whole = byte(first + (1 + column % GROUP // 2) * 2 * width + column % 2, DType.float32)
        return whole * loops.cast(scale, DType.float32)

    return element


def panel_width(s: CpuScheduler) -> int:
    """It does not depend on the layer, so that prefill and decode share one packing."""
    return s.target.lanes * s.target.registers // 8


def most_streams(s: CpuScheduler) -> int:
    """The panels to read at once. Each strip of one is a stream already."""
    return max(LIMITS["MOST_STREAMS"] * _strip_width(s) // panel_width(s), 1)


def _strip_width(s: CpuScheduler) -> int:
    return min(panel_width(s), _STRIP)


def _packed(s: CpuScheduler, weight: Value, scales: Value, bits: int) -> Memory:
    key = (weight, scales, bits)
    return Memory(s.packed(key, lambda: packing(s, weight, scales, bits), DType.int8))


def packing(s: CpuScheduler, weight: Value, scales: Value, bits: int) -> Packing:
    """An axis before the outputs' counts experts."""
    assert weight.data is not None and scales.data is not None
    entries, factors = (x.reshape(-1, x.shape[-1]) for x in (weight.data, scales.data))
    if bits == 4:
        whole = np.pad(entries, ((0, 0), (0, -entries.shape[1] % GROUP))) + 8
        halves = whole.view(np.uint8).reshape(len(whole), -1, 2, GROUP // 2)
        pairs = halves[:, :, 0] | halves[:, :, 1] << 4
        entries = s.packings.spill.put(pairs.reshape(len(whole), -1))
    (output, column), (_, block) = indices(entries.shape), indices(factors.shape)
    experts, width = len(entries) // upper(weight.shape[-2]), _strip_width(s)
    expert, strip, lane = in_panels(output, width, experts)
    if width == _STRIP:
        strip = strip.padded(upper(round_up(strip.size, _WIDEST_PANEL // width)))
    group, place = divmod(column, GROUP * bits // 8)
    word, byte = divmod(place, 16 // bits)
    heads = pack(factors, expert, strip, block, lane)
    return interleave([heads, pack(entries, expert, strip, group, word, lane, byte)], 3)
