"""Sets up amx.h. It reads the panels that conv.h does, so layers share them whichever runs."""

from castiron._backends.cpu.kernels.amx_costs import BLOCK, SIDE, Layer
from castiron._backends.cpu.kernels.common import CpuScheduler, zeros
from castiron._backends.cpu.kernels.direct import GemmProblem, Packer
from castiron._backends.cpu.kernels.tiles import Tile, even_blocks
from castiron._backends.cpu.targets import Target
from castiron._backends.cpu.tasks import TASK_CYCLES, for_many_cores
from castiron._backends.cpu.work import Kernel, KernelEpilogue, Parameters
from castiron._ir.sizes import ceil_div, product, upper
from castiron._lower.memory import View

_L1_BYTES = 48 << 10
_FEWEST_PIXELS_TO_STAGE_WEIGHTS = 256


def add_step(
    s: CpuScheduler, layer: Layer, p: GemmProblem, pack: Packer, fused: KernelEpilogue
) -> View:
    g, kind = p.geometry, layer.arithmetic
    weights = pack(Tile(BLOCK, min(-(-layer.outputs // SIDE), 2), SIDE))
    block_pixels, columns = _block_pixels(layer, s.target), -(-layer.outputs // BLOCK)
    cycles = layer.product_cycles(block_pixels, BLOCK)
    down = ceil_div(g.y.output * g.x.output, block_pixels)
    places = product((p.groups, g.batch, g.z.output, down))
    block_columns = even_blocks(columns, TASK_CYCLES / cycles)
    block_outputs = BLOCK * for_many_cores(columns, block_columns, 1, cycles, upper(places))
    plane_rows = (block_pixels + layer.halo) | 1  # so that a row's chunks share no cache set
    input_bytes, weight_bytes = plane_rows * layer.row_bytes, layer.block_weight_bytes
    # Weights that many blocks of pixels read are in L2 for all but the first.
    is_cold = columns > 1 and (layer.pixels <= 4 * block_pixels or not _stay(layer, s.target))
    parameters: Parameters = {
        "kind": kind.enumerator,
        "window": g.in_words(kind.per_word).parameters,
        "groups": p.groups,
        "group_pitch": p.group_pitch // kind.per_word,
        "channels": layer.words,
        "outputs": layer.outputs,
        "width": weights.width,
        "weight_group_pitch": weights.group_pitch,
        "weight_panel_pitch": weights.panel_pitch,
        "weight_row_pitch": weights.row_pitch,
        "plane_rows": plane_rows,
        "block_pixels": block_pixels,
        "block_outputs": block_outputs,
        "streams_input": weight_bytes <= 0.75 * _L1_BYTES < weight_bytes + input_bytes,
        "prefetches": is_cold,
    }
    tasks = places * ceil_div(p.outputs, block_outputs)
    operands = (p.x, weights.memory, zeros(s, p.channels, p.x.buffer.dtype, p.zero_point))
    scratch = input_bytes + layer.stages_weights * weight_bytes
    name = f"AMX {kind.name} {'gemm' if g.taps == 1 else 'direct'} {BLOCK}x{BLOCK}"
    s.add_step(Kernel("amx", parameters, operands, fused, tasks, scratch), name)
    return fused.to


def _stay(layer: Layer, target: Target) -> bool:
    """Whether all of the weights stay in L2."""
    return layer.block_weight_bytes * layer.outputs / BLOCK <= target.l2_bytes / 2


def _block_pixels(layer: Layer, target: Target) -> int:
    """Each block of pixels reads all the weights again, and stages its halo again."""
    wanted: float = layer.most_pixels(target)
    if _stay(layer, target):
        for_a_task = TASK_CYCLES / layer.product_cycles(BLOCK, layer.outputs) * BLOCK
        fewest = _FEWEST_PIXELS_TO_STAGE_WEIGHTS if layer.stages_weights else 4 * BLOCK
        wanted = min(wanted, max(for_a_task, 2 * layer.halo, fewest))
    return even_blocks(layer.pixels, wanted, BLOCK)
