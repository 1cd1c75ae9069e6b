"""Sets up attention.h."""

from collections.abc import Sequence

import numpy as np

from castiron._backends.cpu.kernels.common import CpuScheduler, fuse, zeros
from castiron._backends.cpu.kernels.tiles import choose_tile, typical
from castiron._backends.cpu.work import Kernel, Parameters
from castiron._ir.attention import MOST_BATCH_AXES, Attention, Bfloat16Attention
from castiron._ir.sizes import Size, ceil_div, product, upper
from castiron._lower import loops
from castiron._lower.memory import Memory, View, dense, row_major, temporary
from castiron._lower.requests import Epilogue, FusedAttention
from castiron._support.dtypes import DType

_FEWEST_SHARING_BLOCKS = 8
_AXES = ("outer", "middle", "inner", "row", "column")


def launch(s: CpuScheduler, request: FusedAttention, epilogue: Epilogue) -> View:
    *batch, queries, outputs = epilogue.destination.shape
    keys, channels = request.operands[1].shape[-2:]
    views = [_in_float32(s, s.view(operand)) for operand in request.operands]
    tile = choose_tile(outputs, queries, s.target)
    if tile.vectors == 1 and upper(queries) > tile.lanes:  # the softmax would wait on one chain
        tile = choose_tile(outputs, queries, s.target, 2 * tile.lanes)
    spare = ceil_div(queries % tile.width, tile.lanes)
    # Rows that lie far apart crowd a few of the cache's sets, so a long head does not stay there.
    copies = 4 * typical(keys * (channels + outputs)) >= s.target.l2_bytes // 3
    copies &= typical(queries) >= _FEWEST_SHARING_BLOCKS * tile.width
    copies &= all(x.strides[-1] == 1 and isinstance(x.shape[-1], int) for x in views[1:3])
    in_bfloat16 = isinstance(request.op, Bfloat16Attention)
    parameters: Parameters = {
        **operand_parameters(request.op, views, batch),
        "queries": queries,
        "copies_heads": copies or in_bfloat16,
        "in_bfloat16": in_bfloat16,
        "has_sinks": bool(request.op.sinks),
        "rows": tile.rows,
        "vectors": tile.vectors,
        "short_keys": tile.parameters(keys, queries)["short_rows"],
        "short_outputs": tile.parameters(outputs, queries)["short_rows"],
        "short_vectors": spare % tile.vectors if isinstance(spare, int) else tile.vectors - 1,
    }
    fused = fuse(s, epilogue, row_major(len(batch) + 2), (-2, -1))
    scratch = 4 * tile.width * (max(upper(channels), upper(outputs)) + upper(keys))
    if in_bfloat16:
        scratch += 4 * upper(
            keys * ceil_div(channels, 2) + ceil_div(keys, 2) * outputs + tile.lanes
        )
    elif copies:
        scratch += 4 * upper(keys * (channels + outputs + tile.rows))
    tasks = product(batch) * ceil_div(queries, tile.width)
    sinks = sinks_of(s, request.op, batch).memory if request.op.sinks else zeros(s, 1)
    kernel = Kernel("attention", parameters, (*with_mask(s, views), sinks), fused, tasks, scratch)
    s.add_step(kernel, f"{'bfloat16 ' * in_bfloat16}attention {tile.rows}x{tile.width}")
    return fused.to


def operand_parameters(op: Attention, views: Sequence[View], batch: Sequence[Size]) -> Parameters:
    _, middle, inner = [*[1] * MOST_BATCH_AXES, *batch][-MOST_BATCH_AXES:]
    return {
        "middle": middle,
        "inner": inner,
        "keys": views[1].shape[-2],
        "channels": views[1].shape[-1],
        "outputs": views[2].shape[-1],
        **dict(zip(("q", "k", "v", "mask"), map(_pitches, views), strict=False)),
        "scale": float(op.scale),
        "masked": len(views) > 3,
        "causal": op.causal,
        "past": op.past,
        "zero_masked_rows": op.zero_masked_rows,
    }


def with_mask(s: CpuScheduler, views: Sequence[View]) -> tuple[Memory, ...]:
    return (*(view.memory for view in views), *([] if len(views) > 3 else [zeros(s, 1)]))


def sinks_of(s: CpuScheduler, op: Attention, batch: Sequence[Size]) -> View:
    return dense(s.weights(op.sinks, lambda: np.array(op.sinks, np.float32)), tuple(batch))


def _in_float32(s: CpuScheduler, view: View) -> View:
    """Many queries read each key, so widening it once costs little."""
    if view.dtype == DType.float32:
        return view
    wide = temporary(DType.float32, view.shape)
    s.fill([wide], lambda index: [loops.cast(loops.load(view, index), wide.dtype)], "widen")
    return wide


def _pitches(view: View) -> Parameters:
    return dict(zip(_AXES[-len(view.shape) :], view.pitches, strict=True))
