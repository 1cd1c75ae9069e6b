"""Sets up winograd_bytes.h, where that is exact and is estimated to beat direct convolution."""

from dataclasses import replace

import numpy as np

from castiron._backends.cpu.kernels import int16, prefetch
from castiron._backends.cpu.kernels.common import CpuScheduler, Geometry, zeros
from castiron._backends.cpu.kernels.constants import LIMITS
from castiron._backends.cpu.kernels.direct import GemmProblem
from castiron._backends.cpu.kernels.tiles import Tile, choose_tile, even_blocks, typical
from castiron._backends.cpu.targets import Feature, Target
from castiron._backends.cpu.tasks import TASK_CYCLES
from castiron._backends.cpu.work import Kernel, KernelEpilogue
from castiron._ir.graph import Value
from castiron._ir.sizes import Size, ceil_div, minimum, round_up, upper
from castiron._lower.memory import Memory, View
from castiron._lower.packing import Packing, indices, pack
from castiron._support.dtypes import DType

_SIDE, _POINTS = LIMITS["PATCH_SIDE"], LIMITS["PATCH_POINTS"]
# [point, tap] along one axis, as in the header: 24 times the usual one, but for the last point.
_TRANSFORM = np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 6]])
_LARGEST_SUM = (1 << 25) - 1
_GROWTH = 2 * _POINTS // 9  # of the weights' bytes, once they are transformed

# Costs in cycles, by lanes, for one vector at one point of a patch or of the weights. And for one
# byte of weights that must come from memory.
_INPUT_CYCLES, _OUTPUT_CYCLES, _FILTER_CYCLES = {8: 2.5, 16: 4}, {8: 2, 16: 3.5}, {8: 2.5, 16: 4}
_BYTE_CYCLES = 0.15
# Direct convolution can be line-buffered, and with a dot product of bytes it may also slide.
_LEAST_GAIN, _LEAST_GAIN_ON_DOTS = 1.15, 1.45
_MOST_ON_THE_FLY_PATCHES = 30  # they form one block


def suits(p: GemmProblem, weight: Value, target: Target) -> bool:
    g = p.geometry
    if p.microkernel.input != DType.uint8 or p.groups != 1 or not target.has(Feature.S16_PAIRS):
        return False
    if any((a.kernel, a.stride, a.dilation) != (3, 1, 1) for a in (g.y, g.x)):
        return False
    if g.z.dilation != 1 or g.z.kernel > LIMITS["MOST_DEPTH_TAPS"]:
        return False
    least = _LEAST_GAIN_ON_DOTS if target.has(Feature.U8S8_DOT) else _LEAST_GAIN
    return _gain(p, target) >= least and _largest_sum(weight, p.zero_point) <= _LARGEST_SUM


def _gain(p: GemmProblem, target: Target) -> float:
    """Over direct convolution."""
    g, words, outputs, lanes = p.geometry, upper(p.channels) // 2, upper(p.outputs), target.lanes
    fetching = 4 * outputs * _BYTE_CYCLES
    tile = choose_tile(g.pixels, outputs, target, microkernel=p.microkernel)
    direct = upper(p.depth) * (tile.cycles(typical(g.pixels), outputs) + fetching)

    tile, patches = _tile(p, target), typical(_patches(g) * g.z.output)
    vectors = -(-outputs // lanes)
    if _transforms_filters(p, target):
        fetching = fetching / _GROWTH + _FILTER_CYCLES[lanes] * vectors * upper(g.z.output)
    multiplying = g.z.kernel * words * (_cycles(tile, patches, outputs) + fetching)
    before = _INPUT_CYCLES[lanes] * g.z.stride * -(-words // lanes)
    return direct / (_POINTS * (multiplying + patches * (before + _OUTPUT_CYCLES[lanes] * vectors)))


def _transforms_filters(p: GemmProblem, target: Target) -> bool:
    """In each call, which spares the memory of large weights that serve few patches."""
    g = p.geometry
    is_large = _GROWTH * g.taps * upper(p.channels * p.outputs) > target.l2_bytes
    return is_large and upper(_patches(g) * g.z.output) <= _MOST_ON_THE_FLY_PATCHES


def _largest_sum(weight: Value, zero_point: int) -> int:
    """In size, for any bytes."""
    assert weight.data is not None
    rows = weight.data.reshape(len(weight.data), -1)
    above, below = np.maximum(rows, 0).sum(1, np.int64), -np.minimum(rows, 0).sum(1, np.int64)
    ends = (255 - zero_point) * np.stack([above, below]) + zero_point * np.stack([below, above])
    return int(ends.max())


def _patches(g: Geometry) -> Size:
    return g.batch * ceil_div(g.y.output, _SIDE) * ceil_div(g.x.output, _SIDE)


def _tile(p: GemmProblem, target: Target) -> Tile:
    patches, outputs = upper(_patches(p.geometry)), upper(p.outputs)
    tallest = choose_tile(patches, outputs, target, microkernel=int16.microkernel_for(target))
    tiles = (replace(tallest, rows=rows) for rows in range(tallest.rows, 0, -1))
    return min(tiles, key=lambda tile: _cycles(tile, patches, outputs))


def _cycles(tile: Tile, patches: int, outputs: int) -> float:
    """The last tile takes as long as the others, however few patches are left for it."""
    return tile.cycles(upper(round_up(patches, tile.rows)), outputs)


def add_step(s: CpuScheduler, p: GemmProblem, weight: Value, fused: KernelEpilogue) -> View:
    """The sums are of the inputs less their zero point."""
    g, inputs, outputs = p.geometry, upper(weight.shape[1]), upper(p.outputs)
    patches, tile, words = _patches(g), _tile(p, s.target), -(-inputs // 2)
    on_the_fly = _transforms_filters(p, s.target)
    key = (weight, "winograd", tile.width, on_the_fly)
    packed = s.packed(key, lambda: _packing(weight, tile.width, on_the_fly), DType.int8)

    # The products should stay in L1. But weights that do not stay in L2 stream through once for
    # each block, and then a block must be large enough to hide that.
    streams = on_the_fly or packed.bytes > s.target.l2_bytes // 2
    wanted = upper(patches) if on_the_fly else (4 if streams else 2) * tile.rows
    block_patches = even_blocks(upper(patches), wanted, tile.rows)
    patch_pitch = upper(round_up(words, tile.lanes))
    # An odd number of cache lines spreads the points over the whole cache.
    point_pitch = (-(-block_patches * patch_pitch // 16) | 1) * 16
    panel_cycles = tile.cycles(block_patches, tile.width) * _POINTS * words * g.z.kernel
    panel_count = -(-outputs // tile.width)
    block_panels = even_blocks(panel_count, TASK_CYCLES / panel_cycles)
    share = 1 / _GROWTH if on_the_fly else 1
    fetching = prefetch.weights(tile, minimum(patches, block_patches), share)
    parameters = {
        "window": g.parameters,
        "channels": inputs,
        "outputs": outputs,
        "zero_point": p.zero_point,
        "rows": tile.rows,
        "vectors": tile.vectors,
        "short_vectors": -(-(outputs % tile.width) // tile.lanes),
        "block_patches": block_patches,
        "block_panels": block_panels,
        "patch_pitch": patch_pitch,
        "point_pitch": point_pitch,
        "transforms_filters": on_the_fly,
        **(fetching if streams else prefetch.NOTHING),
        "prefetches_input": p.is_dense and prefetch.far_exceeds_l2(p.x.buffer, s.target),
    }
    tasks = ceil_div(patches, block_patches) * g.z.output * ceil_div(panel_count, block_panels)
    scratch = 4 * _POINTS * (g.z.kernel * point_pitch + block_patches * tile.width)
    if on_the_fly:
        filter_pitch = g.z.kernel * words * tile.width + LIMITS["FILTER_GAP"]
        scratch += 4 * LIMITS["PATCH_SPAN"] * filter_pitch
    operands = (p.x, Memory(packed), zeros(s, inputs, DType.uint8, p.zero_point))
    kernel = Kernel("winograd_bytes", parameters, operands, fused, tasks, scratch)
    name = f"int8 winograd F(4x4,3x3) {tile.rows}x{tile.width}"
    s.add_step(kernel, f"{name} with filter transform" if on_the_fly else name)
    return fused.to


def _packing(weight: Value, width: int, on_the_fly: bool) -> Packing:
    assert weight.data is not None
    data = weight.data
    output, channel, *taps = indices(data.shape if on_the_fly else (*data.shape[:-2], _POINTS))
    (panel, lane), (word, half) = divmod(output, width), divmod(channel, 2)
    if on_the_fly:
        return pack(data, panel, *taps[:-2], word, *taps[-2:], lane, half)
    layout = (panel, taps[-1], *taps[:-1], word, lane, half)
    both_axes = np.kron(_TRANSFORM, _TRANSFORM).astype(float)
    return pack(data, *layout, dtype=np.dtype(np.int16), transform=both_axes)
