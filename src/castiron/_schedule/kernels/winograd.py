"""Sets up winograd.h, where that is estimated to beat direct convolution."""

import math
from dataclasses import dataclass, replace

import numpy as np

from castiron._graph.graph import Value
from castiron._graph.sizes import Size, ceil_div, product, upper
from castiron._schedule.kernels.common import panels, zeros
from castiron._schedule.kernels.direct import Product
from castiron._schedule.kernels.tiles import NO_PREFETCHING, choose_tile, even_blocks, prefetching
from castiron._schedule.memory import Memory
from castiron._schedule.nests import TASK_CYCLES
from castiron._schedule.plan import Epilogue, Kernel
from castiron._schedule.scheduler import Scheduler

# Measured costs, in cycles: for one vector at one point of a patch, and for one byte of weights
# that must come from memory.
_SPREAD_CYCLES, _GATHER_CYCLES = 3.0, 2.5
_BYTE_CYCLES = 0.15

_BUNDLE_CHANNELS = 64


@dataclass(frozen=True)
class Scheme:
    """`side` outputs along an axis, from products at `points` and at infinity."""

    side: int
    stride: int
    points: tuple[float, ...]

    @property
    def products(self) -> int:
        return self.stride * (self.side - 1) + 3

    @property
    def weight_transform(self) -> np.ndarray:
        """[product, tap]: the taps' polynomial at each point, over its Lagrange denominator."""
        taps = range(0, 3, self.stride)
        matrix = np.zeros((self.products, 3))
        for row, point in enumerate(self.points):
            denominator = math.prod(point - other for other in self.points if other != point)
            matrix[row, taps] = [point**power / denominator for power in range(len(taps))]
        matrix[len(self.points), 2] = 1
        matrix[len(self.points) + 1 :, 1] = 1
        return matrix

    def patches(self, p: Product) -> Size:
        g = p.geometry
        along = (ceil_div(a.output, self.side * a.dilation) * a.dilation for a in (g.y, g.x))
        return g.batch * product(along)


# The points and their order are those of winograd_transforms.h.
SCHEMES = (
    Scheme(2, 1, (0, 1, -1)),
    Scheme(4, 1, (0, 2**0.5, -(2**0.5), 0.5**0.5, -(0.5**0.5))),
    Scheme(4, 2, (0, 1, -1, 2)),
)


def choose(s: Scheduler, p: Product, weight: Value) -> Scheme | None:
    g = p.geometry
    if (g.y.kernel, g.x.kernel, g.z.dilation, p.channel_pitch) != (3, 3, 1, 1):
        return None
    if s.options.strict_math or weight.data is None or not np.isfinite(weight.data).all():
        return None
    lanes = s.target.lanes

    def multiplying(p: Product, rows: Size, matrices: int, repeats: int) -> float:
        step = choose_tile(rows, p.outputs, s.target).cycles(upper(rows), upper(p.outputs))
        depth = upper(p.groups * p.channels) * g.z.kernel
        return matrices * depth * (repeats * step + _BYTE_CYCLES * 4 * upper(p.outputs))

    def cycles(scheme: Scheme | None) -> float:
        if scheme is None:
            return multiplying(p, g.pixels, 9, 1)
        wide, patches, points = widened(p, lanes), scheme.patches(p), scheme.products**2
        spread = _SPREAD_CYCLES * upper(ceil_div(p.groups * p.channels, lanes) * g.z.input)
        gather = _GATHER_CYCLES * upper(wide.groups * ceil_div(wide.outputs, lanes) * g.z.output)
        transforming = points * upper(patches) * (spread + gather)
        return multiplying(wide, patches, points, upper(g.z.output)) + transforming

    is_dilated = max(g.y.dilation, g.x.dilation) > 1
    fitting = (
        x
        for x in SCHEMES
        if x.stride == g.y.stride == g.x.stride and (x.stride == 1 or not is_dilated)
    )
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
    patches, points = scheme.patches(p), scheme.products**2
    tile = choose_tile(patches, outputs, s.target)
    key = (weight, scheme, tile.width, groups, inputs)
    packed = s.weights(key, lambda: _transformed(weight, groups, inputs, scheme, tile.width))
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
        "side": scheme.side,
        **tile.parameters(patches, outputs),
        "block_patches": block_patches,
        "block_panels": block_panels,
        "patch_pitch": patch_pitch,
        "point_pitch": point_pitch,
        **(prefetching(4 * tile.width, block_patches // tile.rows) if streams else NO_PREFETCHING),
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
    stride = " stride 2" if scheme.stride == 2 else ""
    s.add_step(kernel, f"winograd F({scheme.side},3){stride} {tile.rows}x{tile.width}")


def _transformed(weight: Value, groups: int, inputs: int, scheme: Scheme, width: int) -> np.ndarray:
    assert weight.data is not None
    data = weight.data.reshape(groups, len(weight.data) // groups, weight.data.shape[1], -1, 9)
    if (joined := inputs // data.shape[2]) > 1:
        apart = data.reshape(groups, joined, -1, *data.shape[2:])
        data = np.einsum("gjoizt,jk->gjokizt", apart, np.eye(joined, dtype=np.float32))
        data = data.reshape(groups, -1, inputs, *data.shape[-2:])
    both_axes = np.kron(scheme.weight_transform, scheme.weight_transform)
    taps = panels(data.transpose(0, 1, 4, 3, 2), width)
    taps = taps.reshape(-1, *taps.shape[2:])
    packed = np.empty((len(taps), len(both_axes), taps[0, 0].size), np.float32)
    for panel, source in zip(packed, taps, strict=True):
        panel[...] = both_axes @ source.reshape(9, -1)
    return packed
