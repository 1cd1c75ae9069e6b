"""Sets up winograd.h, where that is estimated to beat direct convolution."""

import math
from dataclasses import dataclass

import numpy as np

from castiron._graph.graph import Value
from castiron._graph.sizes import Size, ceil_div, upper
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
        return g.batch * ceil_div(g.y.output, self.side) * ceil_div(g.x.output, self.side)


# The points and their order are those of winograd_transforms.h.
SCHEMES = (
    Scheme(2, 1, (0, 1, -1)),
    Scheme(4, 1, (0, 2**0.5, -(2**0.5), 0.5**0.5, -(0.5**0.5))),
    Scheme(4, 2, (0, 1, -1, 2)),
)


def choose(s: Scheduler, p: Product, weight: Value) -> Scheme | None:
    g = p.geometry
    fits = (g.y.kernel, g.x.kernel) == (3, 3) and g.z.dilation == g.y.dilation == g.x.dilation == 1
    if not fits or p.groups != 1 or p.channel_pitch != 1 or s.options.strict_math:
        return None
    if weight.data is None or not np.isfinite(weight.data).all():
        return None
    lanes, inputs, outputs = s.target.lanes, upper(p.channels), upper(p.outputs)

    def multiplying(rows: Size, matrices: int, repeats: int) -> float:
        step = choose_tile(rows, outputs, s.target).cycles(upper(rows), outputs)
        depth = inputs * g.z.kernel
        return matrices * depth * (repeats * step + _BYTE_CYCLES * 4 * outputs)

    def cycles(scheme: Scheme | None) -> float:
        if scheme is None:
            return multiplying(g.pixels, 9, 1)
        patches, points = scheme.patches(p), scheme.products**2
        spreading = _SPREAD_CYCLES * -(-inputs // lanes) * upper(g.z.input)
        gathering = _GATHER_CYCLES * -(-outputs // lanes) * upper(g.z.output)
        return multiplying(patches, points, upper(g.z.output)) + points * upper(patches) * (
            spreading + gathering
        )

    return min([None, *(x for x in SCHEMES if x.stride == g.y.stride == g.x.stride)], key=cycles)


def add_step(s: Scheduler, p: Product, weight: Value, scheme: Scheme, epilogue: Epilogue) -> None:
    g, inputs, outputs = p.geometry, upper(p.channels), upper(p.outputs)
    patches, points = scheme.patches(p), scheme.products**2
    tile = choose_tile(patches, outputs, s.target)
    packed = s.weights(
        (weight, scheme, tile.width), lambda: _transformed(weight, scheme, tile.width)
    )

    # The ring should stay in the second cache. Weights that do not fit beside it stream through
    # once for each block, and then a block must be large enough to hide that.
    cache = s.target.l2_bytes
    patch_pitch = -(-inputs // tile.lanes) * tile.lanes
    streams = packed.bytes > cache / 2
    fitting = cache / 2 / (4 * g.z.kernel * points * patch_pitch)
    wanted = min(max(fitting, 3.5 * tile.rows), 5 * tile.rows) if streams else 2 * tile.rows
    block_patches = even_blocks(upper(patches), wanted, tile.rows)
    # An odd number of cache lines spreads the points over the whole cache.
    point_pitch = (-(-block_patches * patch_pitch // 16) | 1) * 16
    panel_cycles = tile.cycles(block_patches, tile.width) * points * inputs * g.z.kernel
    panel_count = -(-outputs // tile.width)
    block_panels = even_blocks(panel_count, TASK_CYCLES / panel_cycles)
    parameters = {
        "window": g.parameters,
        "channels": inputs,
        "outputs": outputs,
        "side": scheme.side,
        **tile.parameters(patches, outputs),
        "block_patches": block_patches,
        "block_panels": block_panels,
        "patch_pitch": patch_pitch,
        "point_pitch": point_pitch,
        **(prefetching(4 * tile.width, block_patches // tile.rows) if streams else NO_PREFETCHING),
    }
    tasks = ceil_div(patches, block_patches) * g.z.output * ceil_div(panel_count, block_panels)
    scratch = 4 * points * (g.z.kernel * point_pitch + block_patches * tile.width)
    operands = (p.x, Memory(packed), zeros(s, inputs))
    kernel = Kernel("winograd", parameters, operands, epilogue, tasks, scratch)
    stride = " stride 2" if scheme.stride == 2 else ""
    s.add_step(kernel, f"winograd F({scheme.side},3){stride} {tile.rows}x{tile.width}")


def _transformed(weight: Value, scheme: Scheme, width: int) -> np.ndarray:
    assert weight.data is not None
    outputs, inputs = weight.data.shape[:2]
    both_axes = np.kron(scheme.weight_transform, scheme.weight_transform)
    taps = panels(weight.data.reshape(1, outputs, inputs, -1, 9).transpose(0, 1, 4, 3, 2), width)[0]
    packed = np.empty((len(taps), len(both_axes), taps[0, 0].size), np.float32)
    for panel, source in zip(packed, taps, strict=True):
        panel[...] = both_axes @ source.reshape(9, -1)
    return packed
