"""Sets up indexed_gemm.h."""

from castiron._backends.cpu.kernels import block_quantised
from castiron._backends.cpu.kernels.common import CpuScheduler, as_matrices, in_panels
from castiron._backends.cpu.kernels.constants import LIMITS
from castiron._backends.cpu.kernels.tiles import even_blocks
from castiron._backends.cpu.work import Kernel, Parameters
from castiron._ir.experts import BlockQuantisedIndexedLinear
from castiron._ir.quantised import GROUP
from castiron._ir.sizes import minimum, upper
from castiron._lower.memory import Memory, View, temporary
from castiron._lower.packing import Packing, indices, pack
from castiron._lower.requests import IndexedGemm
from castiron._support.dtypes import DType

_TILE_ROWS = 6
_TASK_BYTES = 48 << 10  # of weights, where each serves about one row
_TASK_OUTPUTS = 1024  # where they serve many: so many pay for collecting and rounding those


def launch(s: CpuScheduler, request: IndexedGemm) -> View:
    op, weight, to = request.op, request.stored[0], request.destination
    experts, outputs, channels = map(upper, weight.shape)
    matrix, width = as_matrices(s, request.x, (0, 1)), block_quantised.panel_width(s)
    if not to.is_contiguous_along(1):
        to = temporary(to.dtype, to.shape)
    rows, layer = matrix.shape[1], op.layer if isinstance(op, BlockQuantisedIndexedLinear) else None
    bits = layer.bits if layer else 0
    packed = s.packed(
        (*request.stored, bits), lambda: _packing(s, request, bits, width), DType.int8
    )

    is_shared, panel_count = upper(rows) > experts, -(-outputs // width)
    most_streams = block_quantised.most_streams(s) if layer else LIMITS["MOST_STREAMS"]
    streams = 1 if is_shared else min(most_streams, panel_count)
    apart, expert_bytes = -(-panel_count // streams), packed.bytes // experts
    wanted = _TASK_OUTPUTS / width if is_shared else _TASK_BYTES * apart / expert_bytes
    block_panels, block_pixels = even_blocks(apart, wanted), LIMITS["MOST_COLLECTED"]
    groups = -(-channels // GROUP)
    widened = is_shared * width * (groups * (2 * bits + 1) if layer else channels)
    each: Parameters = {
        "pixels": rows,
        "pitch": matrix.strides[1],
        "channels": channels,
        "outputs": outputs,
        **(block_quantised.arithmetic(s, layer) if layer else {}),
        "rows": _TILE_ROWS,
        "vectors": width // s.target.lanes,
        "block_pixels": block_pixels,
        "block_panels": block_panels,
        "unpacks": is_shared,
        "streams": streams,
    }
    parameters: Parameters = {
        "each": each,
        "experts": experts,
        "expert_bytes": expert_bytes,
        "result_pitch": to.strides[0],
        "widened_floats": widened,
        "format": "OF_BLOCKS" if layer else f"OF_{weight.dtype.name.upper()}",
    }
    scratch = 4 * (block_pixels + widened) + bool(layer) * groups * block_pixels * (8 + 8 * bits)
    tasks = minimum(rows, experts) * -(-apart // block_panels)
    operands = (matrix.memory, Memory(packed), request.experts.memory, to.memory)
    kernel = Kernel("indexed_gemm", parameters, operands, None, tasks, scratch)
    s.add_step(kernel, f"indexed gemm {f'{bits}-bit' if layer else weight.dtype}")
    return to


def _packing(s: CpuScheduler, request: IndexedGemm, bits: int, width: int) -> Packing:
    weight, *scales = request.stored
    if scales:
        return block_quantised.packing(s, weight, scales[0], bits)
    assert weight.data is not None
    rows = weight.data.reshape(-1, weight.data.shape[-1])
    output, channel = indices(rows.shape)
    expert, panel, lane = in_panels(output, width, len(weight.data))
    return pack(rows, expert, panel, channel, lane)
