"""Sets up winograd.h, where that is estimated to beat direct convolution."""

from dataclasses import replace
from enum import Enum, auto

import numpy as np

from castiron._backends.cpu.kernels import prefetch
from castiron._backends.cpu.kernels import winograd_precision as precision
from castiron._backends.cpu.kernels.common import Axis, CpuScheduler, in_panels, zeros
from castiron._backends.cpu.kernels.direct import GemmProblem
from castiron._backends.cpu.kernels.microkernels import FLOAT32
from castiron._backends.cpu.kernels.split_taps import take_taps
from castiron._backends.cpu.kernels.tiles import Tile, choose_tile, even_blocks, typical
from castiron._backends.cpu.kernels.winograd_schemes import SCHEMES, Scheme
from castiron._backends.cpu.targets import Options, Target
from castiron._backends.cpu.tasks import TASK_CYCLES, span
from castiron._backends.cpu.work import Kernel, KernelEpilogue
from castiron._ir.graph import Value
from castiron._ir.sizes import Size, ceil_div, lower, minimum, upper
from castiron._lower.memory import Memory, View
from castiron._lower.packing import Packing, indices, pack

# Measured costs, in cycles: for one vector at one point of a patch or of the weights, and for one
# byte of weights that must come from memory, or again from L3.
_INPUT_CYCLES, _OUTPUT_CYCLES, _FILTER_CYCLES = 3.0, 2.5, 3.0
_FILTER_CYCLES_IN_TILE = 3.0  # the same, for each tile that does so in its registers
_BYTE_CYCLES, _REREAD_BYTE_CYCLES = 0.15, 0.03
# An input with planes has few channels, and must first be interleaved. Its layer is then bound by
# memory, and takes about this many times the estimate.
_PLANAR_COST = 2

_FILTER_REGISTERS = 8  # beside the accumulators
_MOST_BLOCK_LANES = 192  # patches times lanes, where the weights stay in the cache
_BUNDLE_CHANNELS = 64
# The smallest tile that costs one thread little, and what many cores must gain to be worth that.
_SMALL_TILE_ROWS, _SMALL_TILE_WIDTH, _SMALL_TASK_GAIN = 7, 32, 1.2
_FEWEST_PAIRED_CHANNELS, _FEWEST_PAIRED_SLICES, _FEWEST_PAIRED_PATCHES = 16, 8, 128
_FEWEST_ON_THE_FLY = 1 << 16  # inputs times outputs
_MOST_ON_THE_FLY_PATCHES = 30  # they form one block
# Where so many patches share the cost of the transform, smaller layers take it too.
_MANY_PATCHES, _FEWEST_WITH_MANY_PATCHES = 20, 1 << 14


class _Transformed(Enum):
    """Where the weights are transformed. Unless they are stored so, each call does it."""

    stored = auto()
    in_scratch = auto()
    in_registers = auto()


def choose(p: GemmProblem, weight: Value, options: Options, rival: float = 1) -> Scheme | None:
    """Direct convolution counts as `rival` times as fast as it is in float32."""
    g, target = p.geometry, options.target
    fitting = [scheme for scheme in SCHEMES if scheme.fits(g)]
    if not fitting or g.z.dilation != 1:
        return None
    if options.strict_math or weight.data is None or not np.isfinite(weight.data).all():
        return None
    if precision.are_integers(weight.data):
        return None
    lanes, wide = target.lanes, widened(p, target.lanes)
    if precision.swamped_lanes(_by_group(weight, wide), lanes) == 1:  # no lanes to vote
        return None

    def multiplying(p: GemmProblem, rows: Size, products: float, stored: int) -> float:
        step = choose_tile(rows, p.outputs, target).cycles(typical(rows), upper(p.outputs))
        depth = upper(p.groups * p.channels) * g.z.kernel
        return depth * (products * step + stored * _BYTE_CYCLES * 4 * upper(p.outputs))

    def cycles(scheme: Scheme | None) -> float:
        taps = g.y.kernel * g.x.kernel
        if scheme is None:
            # A tile is part of a row, and so is seldom all in the padding at the sides.
            inside = g.y.share_inside * (1 + 2 * g.x.share_inside) / 3
            return multiplying(p, g.pixels, taps * inside, taps) / rival
        patches, points = scheme.patches(g), scheme.points_in_patch(g)
        vectors = typical(wide.groups * ceil_div(wide.outputs, lanes) * g.z.output)
        inputs = _INPUT_CYCLES * typical(ceil_div(p.groups * p.channels, lanes) * g.z.input)
        transforming = typical(patches) * (inputs + _OUTPUT_CYCLES * vectors)
        stored = scheme.stored_points(g)
        transformed, tile = _tiling(wide, scheme, target)
        if transformed is _Transformed.in_registers:
            count = typical(patches)
            each = count * FLOAT32.cost.product + -(-count // tile.rows) * _FILTER_CYCLES_IN_TILE
            depth = upper(wide.channels) * g.z.kernel
            return points * (transforming + each * vectors * depth)
        if transformed is _Transformed.in_scratch:
            transforming += _FILTER_CYCLES * vectors * upper(wide.channels) * g.z.kernel
            stored = taps
        products = points * typical(g.z.output)
        estimate = multiplying(wide, patches, products, stored) + points * transforming
        stored_bytes = 4 * stored * g.z.kernel * upper(wide.groups * wide.channels * wide.outputs)
        if stored_bytes > target.l2_bytes:  # each slice reads them again
            estimate += stored_bytes * (typical(g.z.output) - 1) * _REREAD_BYTE_CYCLES
        return estimate if p.channel_pitch == 1 else _PLANAR_COST * estimate

    return min([None, *fitting], key=cycles)


def _tiling(p: GemmProblem, scheme: Scheme, target: Target) -> tuple[_Transformed, Tile]:
    """Transforming taps in each call spares most of a large layer's memory.

    Into scratch, that is about a tenth slower on one core. In registers it is faster, where each
    slice's few patches would wait for the stored weights.
    """
    g, patches, outputs = p.geometry, scheme.patches(p.geometry), upper(p.outputs)
    if scheme.stride == 1 and min(g.y.kernel, g.x.kernel) > 1:
        pairs, count = upper(p.groups * p.channels * outputs), upper(patches)
        has_many = count >= _MANY_PATCHES
        fewest = _FEWEST_WITH_MANY_PATCHES if has_many else _FEWEST_ON_THE_FLY
        is_large = pairs >= fewest and count * upper(g.z.output) <= _MOST_ON_THE_FLY_PATCHES
        streams = 4 * pairs * g.z.kernel * scheme.stored_points(g) > target.l2_bytes
        # A tile in registers takes a row of points at once, and transforms taps beside it.
        rows = (target.registers - _FILTER_REGISTERS) // scheme.points
        has_registers = rows >= 4 and not target.multiplies_by_lane
        if has_registers and not has_many and (is_large or (streams and count <= 2 * rows)):
            return _Transformed.in_registers, Tile(min(rows, count), 1, target.lanes)
        if is_large:
            # A thin panel stays in L2 while it is read for each row of points.
            width = 2 * target.lanes if outputs > target.lanes else None
            return _Transformed.in_scratch, choose_tile(patches, outputs, target, width)
    return _Transformed.stored, choose_tile(patches, outputs, target)


def _blocking(
    p: GemmProblem, scheme: Scheme, tile: Tile, slices: int, target: Target
) -> tuple[Tile, int]:
    """For stored weights: the tile, and the patches of a task, which makes `slices` of depth."""
    g, outputs, lanes = p.geometry, upper(p.outputs), target.lanes
    patches, points = upper(scheme.patches(g)), scheme.points_in_patch(g)
    depth, planes = upper(p.channels) * g.z.kernel, upper(p.groups * ceil_div(g.z.output, slices))
    vectors = upper(ceil_div(_bundled(p) * p.channels, lanes))

    # The ring should stay in L2. Weights that do not fit beside it stream through
    # once for each block, and then a block must be large enough to hide that.
    room = target.l2_bytes / 2
    streams = 4 * upper(p.groups) * depth * outputs * scheme.stored_points(g) > room
    if streams:
        fitting = room / (4 * g.z.kernel * points * vectors * lanes)
        unit = max(tile.rows, lanes // 2)  # wider vectors use weights up sooner
        wanted = min(max(fitting, 3.5 * unit), 5 * unit)
    else:
        wanted = min(2 * tile.rows, _MOST_BLOCK_LANES / lanes)
    large = tile, even_blocks(patches, wanted, tile.rows)

    wanted = (1 + streams) * _SMALL_TILE_ROWS
    if tile.width >= _SMALL_TILE_WIDTH:
        # Patches that are little more than a task fill its tiles evenly, and leave no sliver.
        rows = (
            _SMALL_TILE_ROWS if patches > 1.3 * wanted else even_blocks(patches, _SMALL_TILE_ROWS)
        )
        tile = choose_tile(rows, outputs, target, _SMALL_TILE_WIDTH)
    small = tile, even_blocks(patches, wanted, tile.rows)

    def on_many_cores(tile: Tile, block: int) -> float:
        """At worst, each task transforms its inputs."""
        tasks = planes * -(-patches // block) * -(-outputs // tile.width)
        multiplying = tile.cycles(block, min(tile.width, outputs)) * depth
        return span(tasks, points * (multiplying + _INPUT_CYCLES * block * vectors))

    return small if _SMALL_TASK_GAIN * on_many_cores(*small) < on_many_cores(*large) else large


def _bundled(p: GemmProblem) -> int:
    most = max(_BUNDLE_CHANNELS // upper(p.channels), 1)
    return max(n for n in range(1, most + 1) if p.groups % n == 0)


def widened(p: GemmProblem, lanes: int) -> GemmProblem:
    """Join groups whose outputs fill part of a vector, with zeros for the weights between them."""
    groups = upper(p.groups)
    joined = max(n for n in range(1, max(lanes // upper(p.outputs), 1) + 1) if groups % n == 0)
    return replace(
        p,
        groups=groups // joined,
        channels=p.channels * joined,
        outputs=p.outputs * joined,
        group_pitch=p.group_pitch * joined,
    )


def add_step(
    s: CpuScheduler,
    p: GemmProblem,
    weight: Value,
    scheme: Scheme,
    fused: KernelEpilogue,
    taps: range | None = None,
) -> View:
    """`p` has been `widened`. It may be a `TapRun`, which takes only some `taps`."""
    g, inputs, outputs, groups = p.geometry, upper(p.channels), upper(p.outputs), upper(p.groups)
    patches, points = scheme.patches(g), scheme.points_in_patch(g)
    transformed, tile = _tiling(p, scheme, s.target)
    on_the_fly = transformed is not _Transformed.stored
    in_registers = transformed is _Transformed.in_registers
    own = take_taps(weight, taps)
    assert own.data is not None and weight.data is not None
    by_group = _by_group(own, p)
    has_lone_lanes = precision.has_lone_filter(by_group, tile.lanes)
    has_lone_lanes |= precision.has_zero_taps(own.data)
    # The check for lone lanes reads the products, which pairs do not keep apart.
    in_pairs = not (on_the_fly or has_lone_lanes) and _gains_by_pairs(p, scheme)
    slices = 1 + in_pairs
    block_patches = even_blocks(upper(patches), upper(patches), tile.rows)
    if not on_the_fly:
        tile, block_patches = _blocking(p, scheme, tile, slices, s.target)
    layout_of_weights = (taps, scheme, tile.width, on_the_fly, in_pairs)
    key = (weight, groups, inputs, *layout_of_weights)
    packed = s.packed(key, lambda: _packing(weight, p, *layout_of_weights))
    bundled = _bundled(p)
    cell = -(-bundled * inputs // tile.lanes) * tile.lanes
    ring_depth = g.z.kernel + in_pairs
    panel_cycles = tile.cycles(block_patches, tile.width) * points * inputs * ring_depth
    panel_count = bundled * -(-outputs // tile.width)
    block_panels = even_blocks(panel_count, TASK_CYCLES / panel_cycles)
    is_read_once = panel_count == 1 and not on_the_fly
    layout = _scratch_layout(points, block_patches, cell, ring_depth, tile.width, is_read_once)
    fetching = prefetch.NOTHING
    if in_registers:  # a turn of its loop takes one channel through one row of points
        turns = scheme.points * ceil_div(patches, tile.rows)
        fetching = prefetch.at_rate(ceil_div(4 * g.y.kernel * g.x.kernel * tile.width, turns))
    elif packed.bytes > s.target.l2_bytes / 2:
        stored = g.y.kernel * g.x.kernel / points if on_the_fly else 1
        fetching = prefetch.weights(tile, minimum(patches, block_patches), stored)
    terms, kernel_shape = scheme.recovery(g, in_pairs), (g.z.kernel, g.y.kernel, g.x.kernel)
    recovery = s.weights(("recovery", scheme, in_pairs, kernel_shape), lambda: terms)
    parameters = {
        "window": g.parameters,
        "channels": inputs,
        "outputs": outputs,
        "bundles": groups // bundled,
        "groups": bundled,
        "points": scheme.points,
        "slices": slices,
        **tile.parameters(patches, outputs),
        "block_patches": block_patches,
        "block_panels": block_panels,
        **layout,
        "transforms_filters": on_the_fly,
        "in_registers": in_registers,
        "prefetches_input": groups == 1 and prefetch.far_exceeds_l2(p.x.buffer, s.target),
        "prefetches_output": groups == 1
        and prefetch.far_exceeds_l2(fused.store.memory.buffer, s.target),
        **fetching,
        "joined": inputs // upper(weight.shape[1]),
        "swamped_lanes": max(precision.swamped_lanes(by_group, tile.lanes), 2),
        "has_lone_lanes": has_lone_lanes,
        "is_unpadded": _is_unpadded(g.y) and _is_unpadded(g.x),
        "recovery_terms": terms.shape[1],
    }
    tasks = (
        ceil_div(patches, block_patches)
        * (groups // bundled)
        * ceil_div(g.z.output, slices)
        * ceil_div(panel_count, block_panels)
    )
    scratch = 4 * (layout["products_offset"] + slices * block_patches * layout["products_pitch"])
    if in_pairs:
        scratch += 4 * ring_depth * tile.rows * cell
    if transformed is _Transformed.in_scratch:
        scratch += 4 * scheme.points * (g.z.kernel * inputs + 1) * tile.width
    operands = (p.x, Memory(packed), zeros(s, bundled * inputs), Memory(recovery))
    kernel = Kernel("winograd", parameters, operands, fused, tasks, scratch)
    name = f"winograd {scheme.name(g)} {tile.rows}x{tile.width}"
    name += " with filter transform" * on_the_fly + " by two slices" * in_pairs
    s.add_step(kernel, name, share=own.data.size / weight.data.size)
    return fused.to


def _gains_by_pairs(p: GemmProblem, scheme: Scheme) -> bool:
    """Whether to take winograd_depth.h. It has a third fewer products, but a third more weights."""
    g = p.geometry
    if (g.z.kernel, g.z.stride, p.groups) != (3, 1, 1) or g.y.kernel * g.x.kernel > 9:
        return False
    is_deep = typical(g.z.output) >= _FEWEST_PAIRED_SLICES
    has_many = typical(scheme.patches(g) * g.z.output) >= _FEWEST_PAIRED_PATCHES
    return is_deep and has_many and upper(p.channels) >= _FEWEST_PAIRED_CHANNELS


def _scratch_layout(
    points: int, patches: int, cell: int, slices: int, width: int, is_read_once: bool
) -> dict[str, int]:
    """In floats. A `cell` holds a patch's channels at one point.

    A ring that several panels read is in the order of that reading. If only one does, it is in the
    order of writing, and products of the same size take the place of their inputs.
    """
    if is_read_once:
        patch_pitch, point_pitch = _spread(points * cell), cell
        slice_pitch = patches * patch_pitch
    else:
        patch_pitch, point_pitch = cell, _spread(patches * cell)
        slice_pitch = points * point_pitch
    in_place = is_read_once and slices == 1 and cell == width
    return {
        "slice_pitch": slice_pitch,
        "patch_pitch": patch_pitch,
        "point_pitch": point_pitch,
        "products_offset": 0 if in_place else slices * slice_pitch,
        "products_pitch": _spread(points * width),
    }


def _spread(floats: int) -> int:
    """Rows that are an odd number of cache lines apart use the whole cache."""
    return (-(-floats // 16) | 1) * 16


def _is_unpadded(a: Axis) -> bool:
    reach = (a.output - 1) * a.stride + (a.kernel - 1) * a.dilation
    return upper(a.padding) <= 0 and lower(a.input + a.padding - reach) > 0


def _by_group(weight: Value, p: GemmProblem) -> np.ndarray:
    """[group, output, channel, depth tap, tap], for the groups of `p`, which may be joined."""
    assert weight.data is not None
    g, groups, inputs = p.geometry, upper(p.groups), upper(p.channels)
    data = weight.data.reshape(groups, upper(p.outputs), -1, g.z.kernel, g.y.kernel * g.x.kernel)
    if (joined := inputs // data.shape[2]) > 1:
        apart = data.reshape(groups, joined, -1, *data.shape[2:])
        data = np.einsum("gjoizt,jk->gjokizt", apart, np.eye(joined, dtype=np.float32))
        data = data.reshape(groups, -1, inputs, *data.shape[-2:])
    return data


def _packing(
    weight: Value,
    p: GemmProblem,
    run: range | None,
    scheme: Scheme,
    width: int,
    on_the_fly: bool,
    in_pairs: bool,
) -> Packing:
    assert weight.data is not None
    data, g = weight.data, p.geometry
    transform = scheme.volume_transform(g) if in_pairs else scheme.plane_transform(g)
    if run:  # it is made from the whole filter, which a file then stores once for all its uses
        transform = transform @ np.eye(data[0, 0].size)[run.start : run.stop]
    untransformed = data.shape[:2] if in_pairs else (*data.shape[:2], *data.shape[2:-2])
    output, channel, *taps = indices(data.shape if on_the_fly else (*untransformed, len(transform)))
    depth, plane = taps[: len(untransformed) - 2], taps[len(untransformed) - 2 :]
    group, panel, lane = in_panels(output, width, upper(p.groups))
    joined = upper(p.channels) // channel.size
    member = output % upper(p.outputs) // (upper(p.outputs) // joined)
    floats = np.dtype(np.float32)
    if on_the_fly:
        return pack(data, group, panel, *depth, member, channel, *plane, lane, dtype=floats)
    layout = group, panel, *plane, *depth, member, channel, lane
    return pack(data, *layout, dtype=floats, transform=transform)
