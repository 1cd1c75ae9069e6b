"""Sets up gemm.h, for linear layers, convolutions and batched GEMMs."""

from castiron._backends.cpu.kernels.common import Geometry, flattened
from castiron._backends.cuda.kernels.common import (
    CHUNK,
    chunked,
    copied,
    fuse,
    offset_of,
    window_parameters,
)
from castiron._backends.cuda.kernels.tiles import choose_tile
from castiron._backends.cuda.work import Kernel, KernelEpilogue, Pointer, SplitK
from castiron._ir import ops
from castiron._ir.graph import Value
from castiron._ir.sizes import Size, ceil_div, product, round_up, upper
from castiron._lower.layout import channels_last
from castiron._lower.memory import Memory, View, row_major, temporary, with_innermost
from castiron._lower.packing import Packing, indices, pack
from castiron._lower.requests import BatchedGemm, Epilogue
from castiron._lower.scheduler import Scheduler
from castiron._support.dtypes import DType


def linear(s: Scheduler, x: Value, axis: int, weight: Value, epilogue: Epilogue) -> None:
    view = chunked(s, s.view(x), axis)
    order = with_innermost(view.order, axis)
    rows = flattened(view.permute(order), -1) or flattened(
        copied(s, view, order).permute(order), -1
    )
    assert rows
    geometry = Geometry.of_rows(rows.shape[0], rows.pitches[0])
    memory, pitch = _filters(s, weight, x.dtype)
    fused, sizes = fuse(epilogue, order), (1, rows.shape[1], weight.shape[0])
    _add_step(s, geometry, Pointer(rows.memory), Pointer(memory), pitch, *sizes, fused)


def convolution(s: Scheduler, op: ops.Conv, x: Value, weight: Value, epilogue: Epilogue) -> None:
    (outputs, inputs, *_), (batch, _, *space) = weight.shape, x.shape
    groups = s.view(x).reshape((batch, op.groups, inputs, *space))
    assert groups
    groups = chunked(s, groups, 2)
    first = View(groups.memory, (batch, inputs, *space), (groups.strides[0], *groups.strides[2:]))
    memory, pitch = _filters(s, weight, x.dtype)
    fused, columns = fuse(epilogue, channels_last(x.rank), groups=op.groups), outputs // op.groups
    group = fused.matrix if op.groups > 1 else 0
    a, b = (
        Pointer(groups.memory, group * groups.pitches[1]),
        Pointer(memory, group * columns * pitch),
    )
    _add_step(s, Geometry.of(first, op.window), a, b, pitch, op.groups, inputs, columns, fused)


def batched(s: Scheduler, request: BatchedGemm, epilogue: Epilogue) -> None:
    *batch, rows, columns = epilogue.destination.shape
    order, last = row_major(len(batch) + 2), len(batch) + 1
    left = chunked(s, s.view(request.left), last)
    right = chunked(s, s.view(request.right, with_innermost(order, last - 1)), last - 1)
    fused = fuse(epilogue, order, (-2, -1))
    a, b = (Pointer(x.memory, offset_of(x, fused.matrix, tuple(batch))) for x in (left, right))
    geometry, sizes = Geometry.of_rows(rows, left.pitches[-2]), (left.shape[-1], columns)
    _add_step(s, geometry, a, b, right.pitches[-1], product(batch), *sizes, fused)


def _filters(s: Scheduler, weight: Value, dtype: DType) -> tuple[Memory, Size]:
    """As [output][tap][input, in whole chunks], and the pitch of an output."""
    order, inputs = channels_last(weight.rank), round_up(weight.shape[1], CHUNK // dtype.itemsize)
    pitch = product((*weight.shape[2:], inputs))
    if (data := weight.data) is None:
        is_pointwise = product(weight.shape[2:]) == 1
        view = chunked(s, s.view(weight), 1) if is_pointwise else copied(s, s.view(weight), order)
        return view.memory, view.pitches[0]

    def describe() -> Packing:
        output, channel, *taps = indices(data.shape)
        source = s.packings.spill.put(data.astype(dtype.numpy)) if dtype != weight.dtype else data
        return pack(source, output, *taps, channel.padded(upper(inputs)))

    return Memory(s.packed((weight, "filters", dtype), describe, dtype)), pitch


def _add_step(
    s: Scheduler,
    geometry: Geometry,
    a: Pointer,
    b: Pointer,
    b_pitch: Size,
    matrices: Size,
    channels: Size,
    columns: Size,
    epilogue: KernelEpilogue,
) -> None:
    dtype = a.memory.buffer.dtype
    halves, chunks = dtype == DType.float16, ceil_div(channels * dtype.itemsize, CHUNK)
    tile = choose_tile(matrices, geometry.pixels, columns, chunks * geometry.taps, halves)
    tiles = tile.count(geometry.pixels, columns)
    split = None
    if tile.splits > 1:
        each = tiles * tile.splits * tile.rows * tile.columns
        partials = temporary(DType.float32, (matrices * each,))
        split = SplitK(Pointer(partials.memory, epilogue.matrix * each), tiles)
    parameters = {
        "window": window_parameters(s, geometry),
        "channels": channels,
        "columns": columns,
        "b_pitch": b_pitch,
        "halves": halves,
        "tile_rows": tile.rows,
        "tile_columns": tile.columns,
        **{x: getattr(tile, x) for x in ("warp_rows", "warp_columns", "depth", "stages", "splits")},
        "epilogue": epilogue.parameters,
    }
    grid = (matrices, tiles * tile.splits, tile.threads, tile.shared_bytes)
    name = f"{dtype} {'gemm' if geometry.taps == 1 else 'implicit gemm'} {tile.rows}x{tile.columns}"
    kernel = Kernel(
        "gemm", parameters, (a, b, *([split] if split else [None, None])), epilogue, *grid
    )
    s.add_step(kernel, name + f", split-K {tile.splits}" * (tile.splits > 1))
