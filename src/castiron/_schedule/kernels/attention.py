"""Sets up attention.h."""

from castiron._graph.attention import MOST_BATCH_AXES, Attention
from castiron._graph.graph import Node
from castiron._graph.sizes import ceil_div, product, unflatten, upper
from castiron._schedule.kernels.common import destination, epilogue, zeros
from castiron._schedule.kernels.tiles import choose_tile
from castiron._schedule.memory import View, row_major
from castiron._schedule.plan import Kernel, Parameters
from castiron._schedule.scheduler import Finish, Scheduler

_AXES = ("outer", "middle", "inner", "row", "column")


def launch(s: Scheduler, op: Attention, node: Node, finish: Finish) -> View:
    *batch, queries, outputs = node.output.shape
    keys, channels = node.inputs[1].shape[-2:]
    views = [s.view(operand) for operand in node.inputs]
    tile = choose_tile(outputs, queries, s.target)
    spare = ceil_div(queries % tile.width, tile.lanes)
    _, middle, inner = [*[1] * MOST_BATCH_AXES, *batch][-MOST_BATCH_AXES:]
    parameters: Parameters = {
        "middle": middle,
        "inner": inner,
        "queries": queries,
        "keys": keys,
        "channels": channels,
        "outputs": outputs,
        **dict(zip(("q", "k", "v", "mask"), map(_pitches, views), strict=False)),
        "scale": float(op.scale),
        "masked": len(views) > 3,
        "causal": op.causal,
        "past": op.past,
        "blind_gives_zero": op.blind_gives_zero,
        "rows": tile.rows,
        "vectors": tile.vectors,
        "short_keys": tile.parameters(keys, queries)["short_rows"],
        "short_outputs": tile.parameters(outputs, queries)["short_rows"],
        "short_vectors": spare % tile.vectors if isinstance(spare, int) else tile.vectors - 1,
    }
    heads, to = product(batch), destination(finish, row_major(node.output.rank))
    finished = epilogue(
        finish, to, (heads, queries, outputs), lambda h, i, c: (*unflatten(h, batch), i, c)
    )
    operands = (*(view.memory for view in views), *([] if len(views) > 3 else [zeros(s, 1)]))
    scratch = 4 * tile.width * (max(upper(channels), upper(outputs)) + upper(keys))
    tasks = heads * ceil_div(queries, tile.width)
    kernel = Kernel("attention", parameters, operands, finished, tasks, scratch)
    s.add_step(kernel, f"attention {tile.rows}x{tile.width}")
    return to


def _pitches(view: View) -> Parameters:
    pitches = [
        0 if size == 1 else stride for size, stride in zip(view.shape, view.strides, strict=True)
    ]
    return dict(zip(_AXES[-len(pitches) :], pitches, strict=True))
