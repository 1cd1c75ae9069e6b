"""Sets up winograd.h, where that is estimated to beat direct convolution."""

from dataclasses import replace

import numpy as np

from castiron._graph.graph import Value
from castiron._graph.sizes import Size, ceil_div, minimum, upper
from castiron._schedule.kernels.common import panels, zeros
from castiron._schedule.kernels.direct import Product
from castiron._schedule.kernels.tiles import (
    NO_PREFETCHING,
    choose_tile,
    even_blocks,
    prefetching,
    typical,
)
from castiron._schedule.kernels.winograd_schemes import SCHEMES, Scheme
from castiron._schedule.memory import Memory
from castiron._schedule.nests import TASK_CYCLES
from castiron._schedule.plan import Epilogue, Kernel
from castiron._schedule.scheduler import Scheduler

# Measured costs, in cycles: for one vector at one point of a patch, and for one byte of weights
# that must come from memory.
_SPREAD_CYCLES, _GATHER_CYCLES = 3.0, 2.5
_BYTE_CYCLES = 0.15

_BUNDLE_CHANNELS = 64


def choose(s: Scheduler, p: Product, weight: Value) -> Scheme | None:
    g = p.geometry
    fitting = [scheme for scheme in SCHEMES if scheme.fits(g)]
    if not fitting or g.z.dilation != 1 or p.channel_pitch != 1:
        return None
    if s.options.strict_math or weight.data is None or not np.isfinite(weight.data).all():
        return None
    lanes = s.target.lanes

    def multiplying(p: Product, rows: Size, matrices: int, repeats: int) -> float:
        step = choose_tile(rows, p.outputs, s.target).cycles(typical(rows), upper(p.outputs))
        depth = upper(p.groups * p.channels) * g.z.kernel
        return matrices * depth * (repeats * step + _BYTE_CYCLES * 4 * upper(p.outputs))

    def cycles(scheme: Scheme | None) -> float:
        if scheme is None:
            return multiplying(p, g.pixels, g.y.kernel * g.x.kernel, 1)
        wide, patches, points = widened(p, lanes), scheme.patches(g), scheme.points_in_patch(g)
        spread = _SPREAD_CYCLES * typical(ceil_div(p.groups * p.channels, lanes) * g.z.input)
        gather = _GATHER_CYCLES * typical(wide.groups * ceil_div(wide.outputs, lanes) * g.z.output)
        transforming = points * typical(patches) * (spread + gather)
        return multiplying(wide, patches, points, typical(g.z.output)) + transforming

    return min([None, *fitting], key=cycles)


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
    tile = choose_tile(patches, outputs, s.target)
    key = (weight, scheme, tile.width, groups, inputs)
    packed = s.weights(key, lambda: _transformed(weight, p, scheme, tile.width))
    bundled = max(n for n in range(1, max(_BUNDLE_CHANNELS // inputs, 1) + 1) if groups % n == 0)

    # The ring should stay in the second cache. Weights that do not fit beside it stream through
    # once for each block, and then a block must be large enough to hide that.
    cache = s.target.l2_bytes
    patch_pitch = -(-bundled * inputs // tile.lanes) * tile.lanes
    streams = packed.bytes > cache / 2
    fitting = cache / 2 / (4 * g.z.kernel * points * patch_pitch)
    wanted = min(max(fitting, 3.5 * tile.rows), 5 * tile.rows) if streams else 2 * tile.rows
    block_patches = even_blocks(upper(patches), wanted, tile.rows)
    # An odd number of cache lines spreads the points over the whole cache.
    point_pitch = (-(-block_patches * patch_pitch // 16) | 1) * 16
    panel_cycles = tile.cycles(block_patches, tile.width) * points * inputs * g.z.kernel
    panel_count = bundled * -(-outputs // tile.width)
    block_panels = even_blocks(panel_count, TASK_CYCLES / panel_cycles)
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
        **(prefetching(tile, minimum(patches, block_patches)) if streams else NO_PREFETCHING),
    }
    tasks = (
        ceil_div(patches, block_patches)
        * (groups // bundled)
        * g.z.output
        * ceil_div(panel_count, block_panels)
    )
    scratch = 4 * points * (g.z.kernel * point_pitch + block_patches * tile.width)
    operands = (p.x, Memory(packed), zeros(s, bundled * inputs))
    kernel = Kernel("winograd", parameters, operands, epilogue, tasks, scratch)
    s.add_step(kernel, f"winograd {scheme.name(g)} {tile.rows}x{tile.width}")


def _transformed(weight: Value, p: Product, scheme: Scheme, width: int) -> np.ndarray:
    assert weight.data is not None
    g, groups, inputs = p.geometry, upper(p.groups), upper(p.channels)
    data = weight.data.reshape(groups, upper(p.outputs), -1, g.z.kernel, g.y.kernel * g.x.kernel)
    if (joined := inputs // data.shape[2]) > 1:
        apart = data.reshape(groups, joined, -1, *data.shape[2:])
        data = np.einsum("gjoizt,jk->gjokizt", apart, np.eye(joined, dtype=np.float32))
        data = data.reshape(groups, -1, inputs, *data.shape[-2:])
    both_axes = np.kron(scheme.weight_transform(g.y.kernel), scheme.weight_transform(g.x.kernel))
    taps = panels(data.transpose(0, 1, 4, 3, 2), width)
    taps = taps.reshape(-1, *taps.shape[2:])
    packed = np.empty((len(taps), len(both_axes), taps[0, 0].size), np.float32)
    for panel, source in zip(packed, taps, strict=True):
        panel[...] = both_axes @ source.reshape(len(source), -1)
    return packed
