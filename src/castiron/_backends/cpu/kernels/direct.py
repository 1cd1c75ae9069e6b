"""Sets up conv.h, for direct convolutions and GEMMs."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from castiron._backends.cpu.kernels import batch, prefetch
from castiron._backends.cpu.kernels.common import (
    CpuScheduler,
    Geometry,
    as_nibbles,
    flattened,
    in_panels,
    zeros,
)
from castiron._backends.cpu.kernels.constants import LIMITS
from castiron._backends.cpu.kernels.microkernels import FLOAT32, Microkernel
from castiron._backends.cpu.kernels.split_k import KSlice
from castiron._backends.cpu.kernels.tiles import Tile, choose_tile, even_blocks
from castiron._backends.cpu.targets import Feature, Target
from castiron._backends.cpu.tasks import TASK_CYCLES, for_many_cores
from castiron._backends.cpu.work import ByRows, Kernel, KernelEpilogue, Parameters
from castiron._ir.graph import Value
from castiron._ir.sizes import Size, ceil_div, lower, minimum, round_up, upper
from castiron._lower.memory import Memory, View, temporary
from castiron._lower.packing import Packing, indices, pack
from castiron._support.dtypes import DType

_MOST_SLIDING_TAPS = 7
_ENOUGH_TASKS = 64  # for many cores, even if the last round leaves most of them idle


@dataclass(frozen=True)
class GemmProblem:
    """For each group, [pixels, taps * channels] times [taps * channels, outputs]."""

    x: Memory
    geometry: Geometry
    channels: Size
    channel_pitch: Size
    outputs: Size
    groups: Size = 1
    group_pitch: Size = 0
    microkernel: Microkernel = FLOAT32
    zero_point: int = 0

    @property
    def words(self) -> Size:
        return self.channels // self.microkernel.per_word

    @property
    def depth(self) -> Size:
        return self.geometry.taps * self.words

    @property
    def is_flat(self) -> bool:
        """Whether the input is a matrix, with a row for each pixel."""
        g = self.geometry
        return g == Geometry.of_rows(g.pixels, g.x.pitch)

    @property
    def is_stem(self) -> bool:
        """Whether a window slides over an image of floats, whose few channels lie in planes."""
        is_planar = self.channel_pitch != 1 and self.geometry.x.pitch == 1
        return is_planar and self.microkernel is FLOAT32 and self.geometry.y.kernel > 1

    @property
    def is_dense(self) -> bool:
        """Whether it reads most of the memory that a row of the input spans."""
        pitch = upper(self.geometry.x.pitch)
        return self.groups == self.channel_pitch == 1 and 0 < pitch <= 2 * upper(self.channels)


@dataclass(frozen=True)
class Panels:
    memory: Memory
    group_pitch: Size
    panel_pitch: Size
    row_pitch: Size
    is_constant: bool
    width: int  # a weight that is packed already keeps its width, so that it is stored once
    are_widened: bool = False  # from float16, by each task; the pitches then count halves


Packer = Callable[[Tile], Panels]


def constant_panels(
    s: CpuScheduler, weight: Value, part: KSlice, groups: int = 1, kind: Microkernel = FLOAT32
) -> Packer:
    def describe(width: int) -> Packing:
        assert weight.data is not None
        data, count = weight.data, upper(part.count)
        if kind.weight_bits == 4:
            data = s.packings.spill.put(as_nibbles(data))
            count = data.shape[1]
        output, channel, *taps = indices((len(data), count, *data.shape[2:]))
        group, panel, lane = in_panels(output, width, groups)
        word, place = divmod(channel, kind.side * kind.weight_bytes // data.itemsize)
        return pack(data, group, panel, *taps, word, lane, place, first=part.first)

    def panels(tile: Tile) -> Panels:
        key = (weight, groups, part, kind.weight_bits, kind.per_word, kind.side)
        buffer = s.packed(key, lambda: describe(tile.width), weight.dtype)
        assert buffer.packing
        (_, count, *_, width, _), words = buffer.packing.shape, buffer.bytes // 4 // groups
        pitches = words, words // count, width * kind.weight_bytes // 4
        return Panels(Memory(buffer), *pitches, True, width)

    return panels


def widened_panels(halves: Packer) -> Packer:
    """The same packing, for the float32 microkernel."""

    def panels(tile: Tile) -> Panels:
        p = halves(tile)
        pitches = (2 * p.group_pitch, 2 * p.panel_pitch, 2 * p.row_pitch)
        return Panels(p.memory, *pitches, True, p.width, are_widened=True)

    return panels


def run_time_panels(s: CpuScheduler, matrix: View, batch: int = 1) -> Packer:
    """The last axis of `matrix` is the outputs. `batch` axes and then the depth's precede it."""

    def panels(tile: Tile) -> Panels:
        (*depth, outputs), rows = matrix.shape, flattened(matrix, batch, -1)
        if not (rows and rows.strides[2] == 1 and _whole_vectors(outputs, tile)):
            pitch = spread_pitch(outputs, tile)
            copy = temporary(DType.float32, (*depth, pitch)).slice(len(depth), 0, outputs)
            s.copy(matrix, copy)
            rows = flattened(copy, batch, -1)
        assert rows
        return Panels(rows.memory, rows.strides[0], tile.width, rows.strides[1], False, tile.width)

    return panels


def spread_pitch(outputs: Size, tile: Tile) -> Size:
    """In words. An odd number of cache lines spreads a panel's rows over the whole cache."""
    return round_up(round_up(outputs, tile.width), 32) + 16


def add_step(
    s: CpuScheduler,
    p: GemmProblem,
    packer: Packer,
    fused: KernelEpilogue,
    name: str,
    share: float = 1,
) -> View:
    pixels, strided = p.geometry.pixels, p.channel_pitch != 1
    sliding = _sliding_tile(p, s.target)
    tile = sliding or choose_tile(pixels, p.outputs, s.target, None, strided, p.microkernel)
    weights = packer(tile)
    if weights.width != tile.width:
        tile = choose_tile(pixels, p.outputs, s.target, weights.width, strided, p.microkernel)
    panel_count = upper(ceil_div(p.outputs, tile.width))
    depth, cache = upper(p.depth), s.target.l2_bytes
    panel_bytes = p.microkernel.weight_bytes * depth * tile.width
    tile_cycles = tile.cycles(tile.rows, tile.width) * (depth + 16)

    # A block of pixels and a block of panels meet in L2. The larger operand is
    # walked once, by the outer loop; the other is read again for each of its blocks.
    pixel_bytes = (
        4 * upper(p.words) * min(p.geometry.taps, p.geometry.x.stride * p.geometry.y.stride)
    )
    panels_outermost = panel_bytes * panel_count > pixel_bytes * upper(pixels)
    if panels_outermost:
        block_pixels = even_blocks(
            upper(pixels), max(cache / 2 / pixel_bytes, 10 * tile.rows), tile.rows
        )
        wanted = max(cache / 32 / panel_bytes, TASK_CYCLES / tile_cycles * tile.rows / block_pixels)
        block_panels = even_blocks(panel_count, wanted)
    else:
        fits = panel_bytes * panel_count <= cache / 4
        block_panels = panel_count if fits else even_blocks(panel_count, cache / 16 / panel_bytes)
        tiles = max(TASK_CYCLES / tile_cycles / block_panels, 1 if fits else 8)
        block_pixels = even_blocks(upper(pixels), tiles * tile.rows, tile.rows)
    if panels_outermost or not weights.are_widened:  # or else each task would widen them again
        block_pixels, block_panels = _for_many_cores(
            p, tile, tile_cycles, block_pixels, block_panels
        )
    if block_panels == panel_count:
        fetching = _prefetching_input(p, tile, s.target)
    elif weights.is_constant:
        served = pixels if panels_outermost else minimum(pixels, block_pixels)
        fetching = prefetch.weights(tile, served, 0.5**weights.are_widened)
    else:
        fetching = prefetch.NOTHING
    parameters: Parameters = {
        "microkernel": p.microkernel.enumerator,
        "window": p.geometry.in_words(p.microkernel.per_word).parameters,
        "groups": p.groups,
        "group_pitch": p.group_pitch // p.microkernel.per_word,
        "channels": p.words,
        "channel_pitch": p.channel_pitch,
        "outputs": p.outputs,
        "weight_group_pitch": weights.group_pitch,
        "weight_panel_pitch": weights.panel_pitch,
        "weight_row_pitch": weights.row_pitch,
        **tile.parameters(pixels, p.outputs),
        "slides": tile.slides,
        "prefetches_planes": _prefetches_planes(p, s.target),
        "block_pixels": block_pixels,
        "block_panels": block_panels,
        "panels_outermost": panels_outermost,
        **fetching,
    }
    blocks = ceil_div(pixels, block_pixels) * ceil_div(p.outputs, tile.width * block_panels)
    along = p.geometry.x
    padding = p.channels + tile.slides * (tile.rows * along.stride + along.kernel) * along.pitch
    operands = (p.x, weights.memory, zeros(s, padding, p.x.buffer.dtype, p.zero_point))
    by_rows = _by_rows(p, tile, s.target)
    kernel = Kernel("conv", parameters, operands, fused, p.groups * blocks, 0, by_rows)
    is_plain = p.is_flat and p.groups == p.channel_pitch == 1 and weights.is_constant
    if weights.are_widened:
        scratch = block_panels * panel_bytes
        kernel = replace(kernel, name="conv_widened", scratch_bytes=scratch, by_rows=None)
    elif is_plain and batch.suits(s, p.x, pixels):
        tall = choose_tile(batch.TILE_ROWS, p.outputs, s.target, tile.width, False, p.microkernel)
        kernel = batch.wrapped(kernel, tall.rows, 4 * block_panels * tile.width)
    s.add_step(kernel, f"{name} {tile.rows}x{tile.width}", share=share)
    return fused.to


def _for_many_cores(
    p: GemmProblem, tile: Tile, tile_cycles: float, block_pixels: int, block_panels: int
) -> tuple[int, int]:
    """Pixels are cut first, since one thread then goes through the tiles in much the same order."""
    pixels, panel_count = upper(p.geometry.pixels), upper(ceil_div(p.outputs, tile.width))
    others = upper(p.groups) * -(-panel_count // block_panels)
    block_pixels = for_many_cores(
        pixels, block_pixels, tile.rows, tile_cycles * block_panels, others
    )
    others = upper(p.groups) * -(-pixels // block_pixels)
    if block_panels == panel_count and others >= _ENOUGH_TASKS:
        return block_pixels, block_panels  # only a task with all panels prefetches its input
    panel_cycles = tile_cycles * block_pixels / tile.rows
    return block_pixels, for_many_cores(panel_count, block_panels, 1, panel_cycles, others)


def _sliding_tile(p: GemmProblem, target: Target) -> Tile | None:
    """For conv_sliding, if the layer is narrow and whole tiles fill a row of its image."""
    x, vectors = p.geometry.x, -(-upper(p.outputs) // target.lanes)
    gains = p.microkernel.feature == Feature.U8S8_DOT or p.is_stem
    if not gains or vectors > 2 or not isinstance(x.output, int):
        return None
    if not (x.stride < x.kernel <= _MOST_SLIDING_TAPS and x.dilation == 1):
        return None
    if not all(isinstance(size, int) and size >= 0 for size in (x.input, x.pitch, x.padding)):
        return None
    most_rows = min((target.registers - 2) // vectors - x.kernel, LIMITS["MOST_ROWS"])
    rows = next((m for m in range(most_rows, 0, -1) if x.output % m == 0), 0)
    if rows * vectors < (3 if p.is_stem else 2) * p.microkernel.cost.latency:
        return None
    return Tile(rows, vectors, target.lanes, microkernel=p.microkernel, slides=True)


def _prefetching_input(p: GemmProblem, tile: Tile, target: Target) -> Parameters:
    """A tile reads several rows at once, which the core does not recognise as a stream."""
    pitch, turns = p.geometry.x.pitch, upper(p.words) // tile.microkernel.unroll
    is_stream = p.is_flat and p.is_dense and isinstance(pitch, int)
    if not (is_stream and turns and prefetch.exceeds_l2(p.x.buffer, target)):
        return {"prefetches_input": False, **prefetch.NOTHING}
    turns *= -(-upper(p.outputs) // tile.width)
    tile_bytes = tile.rows * pitch * p.x.buffer.dtype.itemsize
    return {"prefetches_input": True, **prefetch.at_rate(ceil_div(tile_bytes, turns))}


def _prefetches_planes(p: GemmProblem, target: Target) -> bool:
    """A stem reads more lines at once than the core follows by itself."""
    g, is_large = p.geometry, prefetch.exceeds_l2(p.x.buffer, target)
    return (
        p.is_stem and is_large and isinstance(p.channels, int) and max(g.x.stride, g.y.stride) <= 4
    )


def _by_rows(p: GemmProblem, tile: Tile, target: Target) -> ByRows | None:
    g = p.geometry
    if p.groups != 1 or not isinstance(g.pixels, int):
        return None

    def parameters(pixels: int, _: int) -> Parameters:
        whole = {"block_pixels": pixels, "block_panels": ceil_div(p.outputs, tile.width)}
        fetching = _prefetching_input(p, tile, target)
        slides = tile.slides and pixels % tile.rows == 0
        return {**tile.parameters(pixels, p.outputs), "slides": slides, **whole, **fetching}

    reach = (p.channels - 1) * p.channel_pitch
    is_even = p.is_flat and lower(reach) >= 0 and p.x.keeps_to_parts(g.pixels, g.x.pitch, reach)
    return ByRows(g.pixels, is_even, parameters)


def _whole_vectors(outputs: Size, tile: Tile) -> bool:
    """Whether the kernel's reads stay inside rows of this length."""
    return outputs % (tile.lanes if isinstance(outputs % tile.width, int) else tile.width) == 0
