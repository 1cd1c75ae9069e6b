"""Sets up attention.h, and spells out the attention that it cannot take."""

import math

from castiron._backends.cpu.work import Parameters
from castiron._backends.cuda.kernels.common import (
    CHUNK,
    LIMITS,
    chunked,
    fuse,
    in_chunks,
    offset_of,
    result_bytes,
    row_bytes,
)
from castiron._backends.cuda.target import MOST_SHARED_BYTES, WARP
from castiron._backends.cuda.work import Kernel, Pointer
from castiron._ir import ops
from castiron._ir.attention import Attention, softmax_of
from castiron._ir.graph import Node, Value
from castiron._ir.rewrite import Rewriter, rewrite_pass
from castiron._ir.sizes import Size, ceil_div, product, round_up, upper
from castiron._lower import loops
from castiron._lower.memory import View, row_major
from castiron._lower.requests import Epilogue, FusedAttention
from castiron._lower.scheduler import Scheduler
from castiron._support.dtypes import DType

_ROWS = LIMITS["FRAGMENT_ROWS"]  # of a warp
_MOST_CHANNELS = LIMITS["MOST_COLUMN_FRAGMENTS"] * LIMITS["FRAGMENT_COLUMNS"]


def launch(s: Scheduler, request: FusedAttention, epilogue: Epilogue) -> None:
    op, dtype = request.op, request.operands[0].dtype
    *batch, queries, outputs = epilogue.destination.shape
    last, halves = len(batch) + 1, dtype == DType.float16
    q, k, v = (chunked(s, _as(s, s.view(x), dtype), last) for x in request.operands[:3])
    masks = list(map(s.view, request.operands[3:]))
    keys, channels = k.shape[-2:]
    tile_keys = 64 if halves and upper(keys) > 32 else 32

    def shared_bytes(warps: int) -> int:
        key, value = (_row_bytes(size, dtype) for size in (channels, outputs))
        rooms = 0 if halves else 4 * _ROWS * (tile_keys + 1)
        working = warps * (_ROWS * key + rooms) + 2 * tile_keys * (key + value)
        return max(working, result_bytes(warps * _ROWS, upper(round_up(outputs, 16))))

    warps = next(n for n in (4, 2) if shared_bytes(n) <= MOST_SHARED_BYTES)
    fused = fuse(epilogue, row_major(last + 1), (-2, -1))
    mask_pitches = masks[0].pitches[-2:] if masks else (0, 0)
    parameters: Parameters = {
        "queries": queries,
        "keys": keys,
        "channels": channels,
        "outputs": outputs,
        **{f"{name}_pitch": x.pitches[-2] for name, x in zip("qkv", (q, k, v), strict=True)},
        "mask_row_pitch": mask_pitches[0],
        "mask_column_pitch": mask_pitches[1],
        "scale": float(op.scale),
        "halves": halves,
        "masked": bool(masks),
        "causal": op.causal,
        "zero_masked_rows": op.zero_masked_rows,
        "past": op.past,
        "warps": warps,
        "tile_keys": tile_keys,
        "epilogue": fused.parameters,
    }
    found = [Pointer(x.memory, offset_of(x, fused.matrix, tuple(batch))) for x in (q, k, v, *masks)]
    grid = (product(batch), ceil_div(queries, warps * _ROWS), warps * WARP, shared_bytes(warps))
    kernel = Kernel("attention", parameters, (*found, None)[:4], fused, *grid)
    s.add_step(kernel, f"{dtype} attention {warps * _ROWS}x{tile_keys}")


def _row_bytes(elements: Size, dtype: DType) -> int:
    return row_bytes(upper(round_up(elements, 16)) * dtype.itemsize // CHUNK)


def _as(s: Scheduler, view: View, dtype: DType) -> View:
    if view.dtype == dtype:
        return view
    cast = in_chunks(dtype, view.shape, row_major(len(view.shape)))
    s.fill([cast], lambda index: [loops.cast(loops.load(view, index), dtype)], "cast")
    return cast


@rewrite_pass
def unfuse_wide_attention(b: Rewriter, node: Node) -> Value | None:
    """A head's accumulators must fit in a warp's registers, and the kernel knows no sinks."""
    if not isinstance(op := node.op, Attention):
        return None
    fits = all(isinstance(n := x.shape[-1], int) and n <= _MOST_CHANNELS for x in node.inputs[:3])
    if fits and not op.sinks:
        return None
    batch, last = node.output.shape[:-2], node.output.rank - 1
    q, k, v = (b.expand(b.cast(x, DType.float32), batch + x.shape[-2:]) for x in node.inputs[:3])
    scores = b.apply("mul", b.add(ops.Matmul(), q, b.transpose(k, last - 1, last)), op.scale)
    scores = b.combine("add", [scores, *node.inputs[3:]])
    if op.causal:
        queries, keys = scores.shape[-2:]
        newest = b.reshape(b.add(ops.Arange(op.past, queries, 1)), (queries, 1))
        is_hidden = b.apply("gt", b.add(ops.Arange(0, keys, 1)), newest)
        scores = b.apply("where", is_hidden, -math.inf, scores)
    weights = softmax_of(b, op, scores)
    if op.zero_masked_rows:
        is_masked = b.apply("eq", b.add(ops.Reduce("amax", (last,)), scores), -math.inf)
        weights = b.apply("where", is_masked, 0.0, weights)
    return b.add(ops.Matmul(), weights, v)
