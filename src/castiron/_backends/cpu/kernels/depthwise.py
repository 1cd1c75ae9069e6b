"""Sets up depthwise.h."""

import numpy as np

from castiron._backends.cpu.kernels.common import Axis, CpuScheduler, Geometry
from castiron._backends.cpu.kernels.constants import LIMITS
from castiron._backends.cpu.kernels.prefetch import exceeds_l2, far_exceeds_l2
from castiron._backends.cpu.kernels.tiles import even_blocks
from castiron._backends.cpu.targets import Feature
from castiron._backends.cpu.tasks import TASK_CYCLES, for_many_cores
from castiron._backends.cpu.work import ByRows, Kernel, KernelEpilogue, Parameters, RowWindow
from castiron._ir import ops
from castiron._ir.graph import Value
from castiron._ir.sizes import ceil_div, lower, upper
from castiron._lower.memory import Memory, View
from castiron._lower.packing import Packing, indices, pack
from castiron._support.dtypes import DType

_WINDOW_BYTES = 24 << 10  # the input rows that one output row reads should stay in L1


def suits(op: ops.Conv, weight: Value, lanes: int) -> bool:
    """Whether each vector of outputs holds whole groups, and reads the same vector of inputs."""
    if op.groups == 1 or weight.data is None or not ops.has_few_lines(weight):
        return False
    outputs, members = weight.data.shape[:2]
    return bool(outputs == op.groups * members and lanes % members == 0)


def add_step(
    s: CpuScheduler,
    x: Memory,
    geometry: Geometry,
    weight: Value,
    fused: KernelEpilogue,
    zero_point: int = 0,
) -> View:
    assert weight.data is not None
    data, lanes = weight.data, s.target.lanes
    (channels, members), width = data.shape[:2], upper(geometry.x.output)
    by_dots = x.buffer.dtype == DType.uint8 and s.target.has(Feature.U8S8_DOT)
    dtype = DType.int32 if by_dots else DType.float32
    packed = s.packed((weight, "depthwise", dtype), lambda: _packing(data, lanes, by_dots), dtype)
    # Arm's arithmetic reads no memory, so its inputs and taps need more of the registers.
    columns = even_blocks(width, s.target.registers // (4 if s.target.multiplies_by_lane else 2))
    is_static = isinstance(geometry.x.output, int)
    columns = min(columns, LIMITS["MOST_COLUMNS"]) if is_static else min(width, 8)

    rows = geometry.batch * geometry.z.output * geometry.y.output
    line_bytes = (
        x.buffer.dtype.itemsize * upper(geometry.x.input) * geometry.y.kernel * geometry.z.kernel
    )
    wanted = max(_WINDOW_BYTES / line_bytes, 64)
    if members > 1:  # their weights should stay in L1 too
        wanted = min(wanted, _WINDOW_BYTES / data[0].nbytes)
    block_channels = even_blocks(channels, wanted, 16)
    row_cycles = width * block_channels / lanes * (geometry.taps * members / 2 + 4)
    block_rows = even_blocks(upper(rows), TASK_CYCLES / row_cycles)
    others = -(-channels // block_channels)
    block_rows = for_many_cores(upper(rows), block_rows, 1, row_cycles, others)
    others, cycles = -(-upper(rows) // block_rows), block_rows * row_cycles * 16 / block_channels
    block_channels = for_many_cores(channels, block_channels, 16, cycles, others)
    slides = upper(geometry.y.output) > 1 and max(geometry.x.stride, geometry.y.stride) <= 2
    parameters: Parameters = {
        "window": geometry.parameters,
        "channels": channels,
        "members": members,
        "input_bytes": x.buffer.dtype.itemsize,
        "zero_point": zero_point,
        "by_dots": by_dots,
        "columns": columns,
        "padding_at_ends": _padding_at_ends(geometry.x, columns),
        "prefetches_input": slides and exceeds_l2(x.buffer, s.target),
        "prefetches_output": far_exceeds_l2(fused.store.memory.buffer, s.target),
        "block_rows": block_rows,
        "block_channels": block_channels,
    }
    tasks = ceil_div(rows, block_rows) * ceil_div(channels, block_channels)
    by_rows = _by_rows(x, geometry, channels)
    kernel = Kernel("depthwise", parameters, (x, Memory(packed)), fused, tasks, 0, by_rows)
    s.add_step(kernel, "depthwise" if members == 1 else "grouped")
    return fused.to


def _packing(weights: np.ndarray, lanes: int, by_dots: bool) -> Packing:
    """For dots, each word holds one tap from each of four lines."""
    if weights.dtype == np.int8:  # floats keep their shape, which other kernels store them by
        weights = weights.reshape(*weights.shape[:2], -1, weights.shape[-1])
    channel, member, *lines, tap = indices(weights.shape)
    vector, lane = divmod(channel, lanes)
    if by_dots:
        return pack(weights, vector, lines[0] // 4, member, tap, lane, lines[0] % 4)
    return pack(weights, vector, *lines, member, tap, lane, dtype=np.dtype(np.float32))


def _by_rows(x: Memory, g: Geometry, channels: int) -> ByRows | None:
    y = g.y
    sizes = (g.batch, y.input, y.output, y.span, y.stride, y.padding)
    numbers = [size for size in sizes if isinstance(size, int)]
    if g.z != Axis() or len(numbers) < len(sizes) or not isinstance(g.pixels, int):
        return None
    window = RowWindow(*numbers)

    def parameters(_: int, ring_rows: int) -> Parameters:
        return {"block_rows": 1, "block_channels": channels, "ring_rows": ring_rows}

    reach = (g.x.input - 1) * g.x.pitch + channels - 1
    is_stacked = g.batch == 1 or g.batch_pitch == y.input * y.pitch
    is_even = (
        is_stacked and lower(g.x.pitch) >= 0 and x.keeps_to_parts(window.input_rows, y.pitch, reach)
    )
    return ByRows(g.pixels, is_even, parameters, window)


def _padding_at_ends(x: Axis, columns: int) -> bool:
    if not isinstance(x.output, int):
        return False
    last_strip = (x.output - 1) // columns * columns
    reach = (last_strip - 1) * x.stride + x.span - 1 - x.padding
    return upper(x.padding) <= columns * x.stride and upper(reach - x.input) < 0
