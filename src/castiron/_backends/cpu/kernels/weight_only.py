"""Sets up weight_only.h."""

import numpy as np

from castiron._backends.cpu.kernels.common import CpuScheduler, as_matrices, as_nibbles, fuse
from castiron._backends.cpu.kernels.tiles import even_blocks
from castiron._backends.cpu.work import Kernel
from castiron._ir.quantised import fits_nibbles
from castiron._ir.sizes import ceil_div, upper
from castiron._lower.memory import Memory, View, row_major
from castiron._lower.packing import Packing, indices, interleave, pack
from castiron._lower.requests import Epilogue, WeightOnlyGemm
from castiron._support.dtypes import DType

_LEAST_BLOCK_PIXELS = 48  # so many pay for dequantising a panel
_MOST_ROWS = 6
_TASK_BYTES = 32 << 10  # of weights


def launch(s: CpuScheduler, request: WeightOnlyGemm, epilogue: Epilogue) -> View:
    stored = (request.weight, request.scales, request.shifts)
    weight, scales, shifts = (np.asarray(value.data) for value in stored)
    (outputs, channels), order = weight.shape, row_major(request.x.rank)
    group, width = channels // scales.shape[1], s.target.lanes * s.target.registers // 8
    bits = 4 if group % 2 == 0 and fits_nibbles(weight) else 8
    shift = "ZERO_POINTS" if shifts.dtype == np.int8 else "OFFSETS"
    heads, shift = ([scales, shifts], shift) if shifts.any() else ([scales], "NO_SHIFT")
    packed = s.packed(stored, lambda: _packing(s, weight, heads, bits, width), DType.int8)

    matrix = as_matrices(s, request.x, order)
    pixels, panel_count = matrix.shape[1], -(-outputs // width)
    rows = min(even_blocks(upper(pixels), _MOST_ROWS), _MOST_ROWS)
    fitting = max(s.target.l2_bytes / 2 / (4 * channels), _LEAST_BLOCK_PIXELS)
    block_pixels = even_blocks(upper(pixels), fitting, rows)
    block_panels = even_blocks(panel_count, _TASK_BYTES * panel_count / packed.bytes / rows)
    parameters = {
        "pixels": pixels,
        "pitch": matrix.strides[1],
        "channels": channels,
        "outputs": outputs,
        "group": group,
        "bits": bits,
        "shift": shift,
        "rounding": f"AS_{request.op.rounding.name.upper()}",
        "rows": rows,
        "vectors": width // s.target.lanes,
        "block_pixels": block_pixels,
        "block_panels": block_panels,
    }
    tasks = ceil_div(pixels, block_pixels) * -(-panel_count // block_panels)
    fused, operands = fuse(s, epilogue, order), (matrix.memory, Memory(packed))
    kernel = Kernel("weight_only", parameters, operands, fused, tasks, 4 * channels * width)
    s.add_step(kernel, f"weight-only {bits}-bit {rows}x{width}")
    return fused.to


def _packing(
    s: CpuScheduler, weight: np.ndarray, heads: list[np.ndarray], bits: int, width: int
) -> Packing:
    def in_groups(array: np.ndarray) -> Packing:
        output, column = indices(array.shape)
        group, place = divmod(column, column.size // heads[0].shape[1])
        return pack(array, output // width, group, place, output % width)

    entries = s.packings.spill.put(as_nibbles(weight)) if bits == 4 else weight
    return interleave([in_groups(array) for array in (*heads, entries)], 2)
