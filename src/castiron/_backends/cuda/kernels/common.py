"""What the kernels' set-ups share: aligned operands, windows and epilogues."""

import itertools
import re
from collections.abc import Sequence
from pathlib import Path

from castiron._backends.cpu.kernels.common import Geometry
from castiron._backends.cpu.work import Parameters
from castiron._backends.cuda.grids import widest
from castiron._backends.cuda.work import KernelEpilogue
from castiron._ir import ops
from castiron._ir.sizes import Shape, Size, dot, product, round_up, unflatten, upper
from castiron._lower import loops
from castiron._lower.memory import Order, View, inverse, row_major, temporary, with_innermost
from castiron._lower.requests import Epilogue
from castiron._lower.scheduler import Scheduler
from castiron._support.dtypes import DType
from castiron._support.errors import CompileError

_HEADERS = "".join(path.read_text("utf-8") for path in Path(__file__).parent.glob("*.h"))

# The headers' enumerators that are plain numbers.
LIMITS = {name: int(n) for name, n in re.findall(r"\b([A-Z_]+) = (\d+)(?=,| })", _HEADERS)}
CHUNK = LIMITS["CHUNK"]


def in_chunks(dtype: DType, shape: Shape, order: Order) -> View:
    """New memory in which every run along the innermost axis starts a chunk."""
    axis = order[-1]
    padded = ops.with_axis(shape, axis, round_up(shape[axis], CHUNK // dtype.itemsize))
    return temporary(dtype, padded, order).slice(axis, 0, shape[axis])


def starts_of_runs(view: View, axis: int) -> list[Size]:
    """The sizes that decide how runs along `axis` are aligned."""
    return [view.memory.offset, *(x for a, x in enumerate(view.pitches) if a != axis)]


def chunked(s: Scheduler, view: View, axis: int) -> View:
    """The view, or a copy, with contiguous runs along `axis` that each start a chunk."""
    elements = CHUNK // view.dtype.itemsize
    if view.is_contiguous_along(axis) and widest(starts_of_runs(view, axis), elements) == elements:
        return view
    return copied(s, view, with_innermost(row_major(len(view.shape)), axis))


def copied(s: Scheduler, view: View, order: Order) -> View:
    s.copy(view, copy := in_chunks(view.dtype, view.shape, order))
    return copy


def row_bytes(chunks: int) -> int:
    return (chunks | 1) * CHUNK


def result_bytes(rows: int, columns: int) -> int:
    """Of a block's results in shared memory, with their padding."""
    return 4 * rows * (columns + 8)


def window_parameters(s: Scheduler, geometry: Geometry) -> Parameters:
    check_count(s, geometry.pixels)
    return geometry.parameters


def check_count(s: Scheduler, count: Size) -> None:
    """Kernels count pixels, threads and blocks in 32 bits."""
    if upper(count) >= 1 << 30:
        place = s.node and str(s.node.origin)
        raise CompileError(
            f"{place or 'forward'}: a GPU takes fewer than 2^30 pixels in one layer, and this can "
            f"have {upper(count)}. Use a smaller input, or lower the bounds of dynamic_shapes."
        )


def offset_of(view: View, matrix: Size, batch: Shape) -> Size:
    """Of one matrix of a batch, over which the view's leading axes broadcast."""
    return dot(unflatten(matrix, batch), view.pitches[: len(batch)])


def fuse(
    epilogue: Epilogue,
    order: Order,
    cuts: Sequence[int] = (0, -1),
    groups: Size = 1,
    most: int = LIMITS["MOST_WIDTH"],
) -> KernelEpilogue:
    """`cuts` part the result's axes, taken in `order`, into a kernel's matrix, row and column.

    A convolution's `groups` divide the columns instead.
    """
    to = epilogue.destination
    sizes = to.permute(order).shape
    batch, space, channels = (sizes[a:b] for a, b in itertools.pairwise((0, *cuts, None)))
    columns, by_rows = product(channels) // groups, not to.is_contiguous_along(order[-1])
    width = 1 if by_rows else widest([columns], min(most, CHUNK // to.dtype.itemsize))
    counts = (groups * product(batch), product(space), columns // width)
    matrix, row, strip = map(loops.loop_index, counts)
    accumulators, stores = [loops.Accumulator(DType.float32, strip) for _ in range(width)], []
    for place, accumulator in enumerate(accumulators):
        column = strip * width + place + (0 if groups == 1 else matrix * columns)
        point = (*unflatten(matrix, batch), *unflatten(row, space), *unflatten(column, channels))
        index = tuple(point[axis] for axis in inverse(order))
        stores.append(loops.store(to, index, epilogue.value(index, accumulator)))
    return KernelEpilogue(matrix, row, strip, tuple(accumulators), tuple(stores), by_rows)
