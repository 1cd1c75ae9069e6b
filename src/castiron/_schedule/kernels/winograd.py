"""Sets up winograd.h, where that is estimated to beat direct convolution."""

from dataclasses import replace

import numpy as np

from castiron._graph.graph import Value
from castiron._graph.sizes import Size, ceil_div, minimum, upper
from castiron._schedule.kernels.common import panels, zeros
from castiron._schedule.kernels.direct import Product
from castiron._schedule.kernels.prefetch import NO_PREFETCHING, is_very_far, prefetching
from castiron._schedule.kernels.tiles import choose_tile, even_blocks, typical
from castiron._schedule.kernels.winograd_schemes import SCHEMES, Scheme
from castiron._schedule.memory import Memory
from castiron._schedule.nests import TASK_CYCLES
from castiron._schedule.plan import Epilogue, Kernel
from castiron._schedule.scheduler import Scheduler

# Measured costs, in cycles: for one vector at one point of a patch or of the weights, and for one
# byte of weights that must come from memory.
_SPREAD_CYCLES, _GATHER_CYCLES, _WEIGH_CYCLES = 3.0, 2.5, 3.0
_BYTE_CYCLES = 0.15
# An input with planes has few channels, and must first be interleaved. Its layer is then bound by
# memory, and takes about this many times the estimate.
_PLANAR_COST = 2

_BUNDLE_CHANNELS = 64
_FEWEST_WEIGHED = 1 << 16  # inputs times outputs
_MOST_WEIGHED_PATCHES = 30  # they form one block


def choose(s: Scheduler, p: Product, weight: Value) -> Scheme | None:
    g = p.geometry
    fitting = [scheme for scheme in SCHEMES if scheme.fits(g)]
    if not fitting or g.z.dilation != 1:
        return None
    if s.options.strict_math or weight.data is None or not np.isfinite(weight.data).all():
        return None
    lanes, wide = s.target.lanes, widened(p, s.target.lanes)

    def multiplying(p: Product, rows: Size, products: float, stored: int) -> float:
        step = choose_tile(rows, p.outputs, s.target).cycles(typical(rows), upper(p.outputs))
        depth = upper(p.groups * p.channels) * g.z.kernel
        return depth * (products * step + stored * _BYTE_CYCLES * 4 * upper(p.outputs))

    def cycles(scheme: Scheme | None) -> float:
        taps = g.y.kernel * g.x.kernel
        if scheme is None:
            # A tile is part of a row, and so is seldom all in the padding at the sides.
            inside = g.y.share_inside * (1 + 2 * g.x.share_inside) / 3
            return multiplying(p, g.pixels, taps * inside, taps)
        patches, points = scheme.patches(g), scheme.points_in_patch(g)
        vectors = typical(wide.groups * ceil_div(wide.outputs, lanes) * g.z.output)
        spread = _SPREAD_CYCLES * typical(ceil_div(p.groups * p.channels, lanes) * g.z.input)
        transforming = typical(patches) * (spread + _GATHER_CYCLES * vectors)
        stored = scheme.stored_points(g)
        if _is_from_taps(wide, scheme):
            transforming += _WEIGH_CYCLES * vectors * upper(wide.channels) * g.z.kernel
            stored = taps
        products = points * typical(g.z.output)
        estimate = multiplying(wide, patches, products, stored) + points * transforming
        return estimate if p.channel_pitch == 1 else _PLANAR_COST * estimate

    return min([None, *fitting], key=cycles)


def _is_from_taps(p: Product, scheme: Scheme) -> bool:
    """Whether the weights are stored as they are, and transformed in each call.

    That is a little slower on one core, but spares most of a large layer's memory.
    """
    g = p.geometry
    is_large = upper(p.groups * p.channels * p.outputs) >= _FEWEST_WEIGHED
    has_few_patches = upper(scheme.patches(g) * g.z.output) <= _MOST_WEIGHED_PATCHES
    return is_large and has_few_patches and scheme.stride == 1 < min(g.y.kernel, g.x.kernel)


def widened(p: Product, lanes: int) -> Product:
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


def add_step(s: Scheduler, p: Product, weight: Value, scheme: Scheme, epilogue: Epilogue) -> None:
    """`p` has been `widened`."""
    g, inputs, outputs, groups = p.geometry, upper(p.channels), upper(p.outputs), upper(p.groups)
    patches, points = scheme.patches(g), scheme.points_in_patch(g)
    from_taps = _is_from_taps(p, scheme)
    # A narrow panel of taps stays in the second cache while it is read for each row of points.
    narrow = 2 * s.target.lanes if from_taps and outputs > s.target.lanes else None
    tile = choose_tile(patches, outputs, s.target, narrow)
    key = (weight, scheme, from_taps, tile.width, groups, inputs)
    packed = s.weights(key, lambda: _packed(weight, p, scheme, tile.width))
    bundled = max(n for n in range(1, max(_BUNDLE_CHANNELS // inputs, 1) + 1) if groups % n == 0)

    # The ring should stay in the second cache. Weights that do not fit beside it stream through
    # once for each block, and then a block must be large enough to hide that.
    cache = s.target.l2_bytes
    patch_pitch = -(-bundled * inputs // tile.lanes) * tile.lanes
    streams = packed.bytes > cache / 2
    fitting = cache / 2 / (4 * g.z.kernel * points * patch_pitch)
    wanted = min(max(fitting, 3.5 * tile.rows), 5 * tile.rows) if streams else 2 * tile.rows
    block_patches = even_blocks(upper(patches), upper(patches) if from_taps else wanted, tile.rows)
    # An odd number of cache lines spreads the points over the whole cache.
    point_pitch = (-(-block_patches * patch_pitch // 16) | 1) * 16
    panel_cycles = tile.cycles(block_patches, tile.width) * points * inputs * g.z.kernel
    panel_count = bundled * -(-outputs // tile.width)
    block_panels = even_blocks(panel_count, TASK_CYCLES / panel_cycles)
    share = g.y.kernel * g.x.kernel / points if from_taps else 1
    fetching = prefetching(tile, minimum(patches, block_patches), share)
    parameters = {
        "window": g.parameters,
        "channels": inputs,
        "outputs": outputs,
        "bundles": groups // bundled,
        "groups": bundled,
        "points": scheme.points,
        **tile.parameters(patches, outputs),
        "block_patches": block_patches,
        "block_panels": block_panels,
        "patch_pitch": patch_pitch,
        "point_pitch": point_pitch,
        "from_taps": from_taps,
        "far_input": p.is_dense and is_very_far(p.x.buffer, s.target),
        "far_output": groups == 1 and is_very_far(epilogue.store.memory.buffer, s.target),
        **(fetching if streams else NO_PREFETCHING),
    }
    tasks = (
        ceil_div(patches, block_patches)
        * (groups // bundled)
        * g.z.output
        * ceil_div(panel_count, block_panels)
    )
    scratch = 4 * points * (g.z.kernel * point_pitch + block_patches * tile.width)
    if from_taps:
        scratch += 4 * scheme.points * (g.z.kernel * inputs + 1) * tile.width
    operands = (p.x, Memory(packed), zeros(s, bundled * inputs))
    kernel = Kernel("winograd", parameters, operands, epilogue, tasks, scratch)
    name = f"winograd {scheme.name(g)} {tile.rows}x{tile.width}"
    s.add_step(kernel, f"{name} from taps" if from_taps else name)


def _packed(weight: Value, p: Product, scheme: Scheme, width: int) -> np.ndarray:
    assert weight.data is not None
    g, groups, inputs = p.geometry, upper(p.groups), upper(p.channels)
    data = weight.data.reshape(groups, upper(p.outputs), -1, g.z.kernel, g.y.kernel * g.x.kernel)
    if (joined := inputs // data.shape[2]) > 1:
        apart = data.reshape(groups, joined, -1, *data.shape[2:])
        data = np.einsum("gjoizt,jk->gjokizt", apart, np.eye(joined, dtype=np.float32))
        data = data.reshape(groups, -1, inputs, *data.shape[-2:])
    if _is_from_taps(p, scheme):
        return panels(data.transpose(0, 1, 3, 2, 4), width)
    both_axes = np.kron(*(scheme.weight_transform(axis.kernel) for axis in (g.y, g.x)))
    taps = panels(data.transpose(0, 1, 4, 3, 2), width)
    taps = taps.reshape(-1, *taps.shape[2:])
    packed = np.empty((len(taps), len(both_axes), taps[0, 0].size), np.float32)
    for panel, source in zip(packed, taps, strict=True):
        panel[...] = both_axes @ source.reshape(len(source), -1)
    return packed
