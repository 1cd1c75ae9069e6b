"""Sets up depthwise.h."""

from castiron._backends.cpu.kernels.common import Axis, Geometry, panels
from castiron._backends.cpu.kernels.prefetch import is_far, is_very_far
from castiron._backends.cpu.kernels.tiles import even_blocks
from castiron._ir.graph import Value
from castiron._ir.sizes import ceil_div, lower, upper
from castiron._lower.memory import Memory
from castiron._lower.nests import TASK_CYCLES
from castiron._lower.plan import ByRows, Epilogue, Kernel, Parameters, RowWindow
from castiron._lower.scheduler import Scheduler

_MOST_COLUMNS = 16  # as in depthwise.h

_WINDOW_BYTES = 24 << 10  # the input rows that one output row reads should stay in the first cache


def add_step(
    s: Scheduler,
    x: Memory,
    geometry: Geometry,
    weight: Value,
    epilogue: Epilogue,
    zero_point: int = 0,
) -> None:
    assert weight.data is not None
    data, lanes = weight.data, s.target.lanes
    channels, width = len(data), upper(geometry.x.output)
    packed = s.weights((weight, "depthwise"), lambda: panels(data[None].astype("float32"), lanes))
    # Arm's arithmetic reads no memory, so its inputs and taps need more of the registers.
    columns = even_blocks(width, s.target.registers // (4 if s.target.multiplies_by_lane else 2))
    columns = min(columns, _MOST_COLUMNS) if isinstance(geometry.x.output, int) else min(width, 8)

    rows = geometry.batch * geometry.z.output * geometry.y.output
    line_bytes = (
        x.buffer.dtype.itemsize * upper(geometry.x.input) * geometry.y.kernel * geometry.z.kernel
    )
    block_channels = even_blocks(channels, max(_WINDOW_BYTES / line_bytes, 64), 16)
    row_cycles = width * block_channels / lanes * (geometry.taps / 2 + 4)
    block_rows = even_blocks(upper(rows), TASK_CYCLES / row_cycles)
    slides = upper(geometry.y.output) > 1 and max(geometry.x.stride, geometry.y.stride) <= 2
    parameters: Parameters = {
        "window": geometry.parameters,
        "channels": channels,
        "input_bytes": x.buffer.dtype.itemsize,
        "zero_point": zero_point,
        "columns": columns,
        "padding_at_ends": _padding_at_ends(geometry.x, columns),
        "far_input": slides and is_far(x.buffer, s.target),
        "far_output": is_very_far(epilogue.store.memory.buffer, s.target),
        "block_rows": block_rows,
        "block_channels": block_channels,
    }
    tasks = ceil_div(rows, block_rows) * ceil_div(channels, block_channels)
    by_rows = _by_rows(x, geometry, channels)
    kernel = Kernel("depthwise", parameters, (x, Memory(packed)), epilogue, tasks, 0, by_rows)
    s.add_step(kernel, "depthwise")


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
