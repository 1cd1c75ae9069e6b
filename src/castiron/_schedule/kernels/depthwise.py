"""Sets up depthwise.h."""

from castiron._graph.graph import Value
from castiron._graph.sizes import ceil_div, upper
from castiron._schedule.kernels.common import Axis, Geometry, panels
from castiron._schedule.kernels.tiles import even_blocks
from castiron._schedule.memory import Memory
from castiron._schedule.nests import TASK_CYCLES
from castiron._schedule.plan import Epilogue, Kernel, Parameters
from castiron._schedule.scheduler import Scheduler

_WINDOW_BYTES = 24 << 10  # the input rows that one output row reads should stay in the first cache


def add_step(
    s: Scheduler, x: Memory, geometry: Geometry, weight: Value, epilogue: Epilogue
) -> None:
    assert weight.data is not None
    data, lanes = weight.data, s.target.lanes
    channels, width = len(data), upper(geometry.x.output)
    packed = s.weights((weight, "depthwise"), lambda: panels(data[None], lanes))
    columns = even_blocks(width, s.target.registers // 2)
    columns = min(columns, 16) if isinstance(geometry.x.output, int) else min(width, 8)

    rows = geometry.batch * geometry.z.output * geometry.y.output
    line_bytes = 4 * upper(geometry.x.input) * geometry.y.kernel * geometry.z.kernel
    block_channels = even_blocks(channels, max(_WINDOW_BYTES / line_bytes, 64), 16)
    row_cycles = width * block_channels / lanes * (geometry.taps / 2 + 4)
    block_rows = even_blocks(upper(rows), TASK_CYCLES / row_cycles)
    parameters: Parameters = {
        "window": geometry.parameters,
        "channels": channels,
        "columns": columns,
        "padding_at_ends": _padding_at_ends(geometry.x, columns),
        "block_rows": block_rows,
        "block_channels": block_channels,
    }
    tasks = ceil_div(rows, block_rows) * ceil_div(channels, block_channels)
    s.add_step(Kernel("depthwise", parameters, (x, Memory(packed)), epilogue, tasks), "depthwise")


def _padding_at_ends(x: Axis, columns: int) -> bool:
    if not isinstance(x.output, int):
        return False
    last_strip = (x.output - 1) // columns * columns
    reach = (last_strip - 1) * x.stride + (x.kernel - 1) * x.dilation - x.padding
    return upper(x.padding) <= columns * x.stride and upper(reach - x.input) < 0
