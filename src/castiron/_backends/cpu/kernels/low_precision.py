"""Sets up conv.h and depthwise.h for layers on integers, or in half precision."""

from dataclasses import replace

import numpy as np

from castiron._backends.cpu.kernels import (
    amx,
    depthwise,
    direct,
    half_sums,
    winograd,
    winograd_bytes,
)
from castiron._backends.cpu.kernels.amx_costs import on_amx
from castiron._backends.cpu.kernels.common import CpuScheduler, Geometry, flattened, fuse
from castiron._backends.cpu.kernels.gemm import is_planar
from castiron._backends.cpu.kernels.microkernels import (
    FLOAT32,
    SHORTS_BY_BYTES,
    Microkernel,
    choose_microkernel,
)
from castiron._backends.cpu.kernels.split_k import KSlice
from castiron._backends.cpu.kernels.tiles import Tile, typical, widest_panel
from castiron._backends.cpu.kernels.winograd_precision import is_magnified
from castiron._backends.cpu.targets import Feature, Target
from castiron._backends.cpu.work import KernelEpilogue
from castiron._ir.graph import Value, constant
from castiron._ir.ops import is_depthwise
from castiron._ir.quantised import LowPrecision, LowPrecisionConv
from castiron._ir.sizes import round_up, upper
from castiron._lower.loops import apply, cast, load
from castiron._lower.memory import Memory, Order, Space, View, row_major, temporary, with_innermost
from castiron._lower.requests import Epilogue, LowPrecisionLayer
from castiron._support.dtypes import DType

_FEWEST_WIDENED = 32  # pixels
_FEWEST_USES = 16  # of each byte, to repay a step that widens it
_COARSE = (DType.uint8, DType.bfloat16)  # inputs with 8 bits of precision


def launch(s: CpuScheduler, request: LowPrecisionLayer, epilogue: Epilogue) -> View:
    op, x, weight = request.op, request.x, request.weight
    assert weight.data is not None
    axis, groups = (1, op.groups) if isinstance(op, LowPrecisionConv) else (x.rank - 1, 1)
    if op.sums_in_halves and s.target.has(Feature.F16_FMA):
        return half_sums.launch(s, request, _scaled(s, request, axis, 0, epilogue))
    order = with_innermost(row_major(x.rank), axis)
    view = _in_whole_words(s, x, order)
    if not (geometry := _geometry(op, view, order)):
        geometry = _geometry(op, view := _copied(s, x, order, x.dtype), order)
    assert geometry
    if is_depthwise(op, weight):
        fused = _roughened(s, request, fuse(s, _scaled(s, request, axis, 0, epilogue), order))
        return depthwise.add_step(s, view.memory, geometry, weight, fused, op.zero_point)

    kind, zero = choose_microkernel(x.dtype, weight.data, s.target), op.zero_point
    outputs, depth = len(weight.data) // groups, upper(round_up(weight.shape[1], kind.per_word))
    p = direct.GemmProblem(view.memory, geometry, depth, 1, outputs, groups, depth, kind, zero)
    scaled = _scaled(s, request, axis, zero - kind.input_offset, epilogue)
    pack = direct.constant_panels(s, weight, KSlice.whole(weight), groups, kind)
    if layer := on_amx(op, (x, weight), s.target):
        fused = _roughened(s, request, fuse(s, scaled, order, groups=groups))
        return amx.add_step(s, layer, p, pack, fused)
    # The leading target would have kept such a layer in float32, unless it has AMX.
    floats = replace(p, microkernel=FLOAT32)
    scheme = winograd.choose(floats, weight, s.options) if weight.dtype == DType.float16 else None
    if scheme and not is_magnified(s.graph, request.result):
        wide = winograd.widened(floats, s.target.lanes)
        return winograd.add_step(
            s, wide, weight, scheme, fuse(s, scaled, order, groups=wide.groups)
        )
    if winograd_bytes.suits(p, weight, s.target):
        fused = _roughened(s, request, fuse(s, _scaled(s, request, axis, 0, epilogue), order))
        return winograd_bytes.add_step(s, p, weight, fused)
    if geometry.taps == kind.side == 1 and (planes := _as_planes(s, request, view, epilogue)):
        return _transposed(s, request, planes, kind, scaled)
    if _repays_widening_bytes(p, s.target):
        p = _on_shorts(s, request, p, order)
        pack = direct.constant_panels(s, weight, KSlice.whole(weight), 1, p.microkernel)
    name = f"{p.microkernel.name} {'gemm' if geometry.taps == 1 else 'direct'}"
    if weight.dtype == DType.float16 and _repays_widening(p, s.target):
        p, pack = floats, direct.widened_panels(pack)
        name = f"widened {name}"
    fused = _roughened(s, request, fuse(s, scaled, order, groups=groups))
    return direct.add_step(s, p, pack, fused, name)


def _geometry(op: LowPrecision, x: View, order: Order) -> Geometry | None:
    """Without a window, the pixels must be the rows of a matrix."""
    if isinstance(op, LowPrecisionConv) and not op.is_pointwise:
        return Geometry.of(x, op.window)
    rows = flattened(x.permute(order), -1)
    return Geometry.of_rows(rows.shape[0], rows.strides[0]) if rows else None


def _repays_widening_bytes(p: direct.GemmProblem, target: Target) -> bool:
    """Once, for a microkernel that would otherwise widen them for each panel."""
    g, kind = p.geometry, p.microkernel
    widens = kind.input == DType.uint8 and not (kind.feature or kind.headroom)
    uses = upper(p.outputs) * g.taps // (g.x.stride * g.y.stride * g.z.stride)
    return widens and target.has(Feature.S16_PAIRS) and p.groups == 1 and uses >= _FEWEST_USES


def _on_shorts(
    s: CpuScheduler, request: LowPrecisionLayer, p: direct.GemmProblem, order: Order
) -> direct.GemmProblem:
    shorts = _copied(s, request.x, order, DType.int16)
    geometry, depth = _geometry(request.op, shorts, order), round_up(request.weight.shape[1], 2)
    assert geometry
    return replace(
        p, x=shorts.memory, geometry=geometry, channels=depth, microkernel=SHORTS_BY_BYTES
    )


def _as_planes(
    s: CpuScheduler, request: LowPrecisionLayer, x: View, epilogue: Epilogue
) -> View | None:
    """As [image, word, pixel, place in the word], if that is less to rearrange than the result."""
    op, (outputs, channels) = request.op, map(upper, request.weight.shape[:2])
    if not (isinstance(op, LowPrecisionConv) and op.is_pointwise and x.dtype in _COARSE):
        return None
    per_word = 4 // x.dtype.itemsize
    if channels % per_word or 2 * outputs < channels:
        return None
    planes = is_planar(epilogue.destination, 1, s.target.lanes) and flattened(x, 1, 2)
    words = planes and planes.reshape((x.shape[0], channels // per_word, per_word, planes.shape[2]))
    return words.permute((0, 1, 3, 2)) if words else None


def _transposed(
    s: CpuScheduler, request: LowPrecisionLayer, x: View, kind: Microkernel, epilogue: Epilogue
) -> View:
    """Put vectors along the pixels, with the weights as rows."""
    weight, (images, words, pixels, per_word) = request.weight, x.shape

    def pack(tile: Tile) -> direct.Panels:
        pitch = direct.spread_pitch(pixels, tile)
        copy = temporary(x.dtype, (images, words, pitch, per_word)).slice(2, 0, pixels)
        s.copy(x, copy)
        return direct.Panels(copy.memory, words * pitch, tile.width, pitch, False, tile.width)

    rows = s.constant_in_order(weight, row_major(weight.rank))
    outputs, channels = weight.shape[:2]
    if x.dtype != weight.dtype:
        kind = replace(kind, enumerator=f"{kind.enumerator} | SWAPPED")
    geometry = Geometry.of_rows(outputs, channels)
    p = direct.GemmProblem(Memory(rows), geometry, channels, 1, pixels, images, 0, kind)
    fused = _roughened(s, request, fuse(s, epilogue, row_major(weight.rank), (1, 2)))
    return direct.add_step(s, p, pack, fused, f"{kind.name} transposed gemm")


def _roughened(
    s: CpuScheduler, request: LowPrecisionLayer, fused: KernelEpilogue
) -> KernelEpilogue:
    """After a coarse convolution, an exact SiLU may take longer than the sums."""
    is_coarse = isinstance(request.op, LowPrecisionConv) and request.x.dtype in _COARSE
    return replace(fused, is_rough=is_coarse and not s.options.strict_math)


def _repays_widening(p: direct.GemmProblem, target: Target) -> bool:
    """Whether enough tiles read each panel of halves, and its floats stay in L2."""
    panel_bytes = 4 * upper(p.depth) * widest_panel(target)
    return typical(p.geometry.pixels) >= _FEWEST_WIDENED and panel_bytes <= target.l2_bytes


def _scaled(
    s: CpuScheduler, request: LowPrecisionLayer, axis: int, zero_point: int, epilogue: Epilogue
) -> Epilogue:
    """The kernel sums x * weight, so the zero point's share comes off the bias."""
    weight, bias, scale = request.weight.data, request.bias.data, request.scale.data
    assert weight is not None and bias is not None and scale is not None
    if zero_point:
        totals = weight.reshape(len(weight), -1).sum(axis=1, dtype=np.float64)
        bias = (bias - zero_point * totals * scale).astype(np.float32)
    factor, offset = s.read(request.scale), s.read(constant(bias), (0,))
    return epilogue.after(lambda i, x: apply("mul_add", x, factor((i[axis],)), offset((i[axis],))))


def _in_whole_words(s: CpuScheduler, x: Value, order: Order) -> View:
    """A pixel's last word may hold more than its channels: their weights are zero."""
    view, per_word = s.view(x), 4 // x.dtype.itemsize
    places = [view.memory.offset, *(view.strides[a] for a in order[:-1] if x.shape[a] != 1)]
    is_aligned = per_word == 1 or view.memory.buffer.space != Space.port
    is_aligned &= all(place % per_word == 0 for place in places)
    is_usable = is_aligned and view.is_contiguous_along(order[-1])
    return view if is_usable else _copied(s, x, order, x.dtype)


def _copied(s: CpuScheduler, x: Value, order: Order, dtype: DType) -> View:
    source, shape, axis = s.view(x), list(x.shape), order[-1]
    shape[axis] = round_up(shape[axis], 4 // dtype.itemsize)
    copy = temporary(dtype, tuple(shape), order).slice(axis, 0, x.shape[axis])
    s.fill([copy], lambda index: [cast(load(source, index), dtype)], "copy")
    return copy
