"""Where a concat puts neighbouring slices of one tensor back together, takes them as one piece.

The tensor can then be written straight into the concat's memory.
"""

from castiron._ir import ops
from castiron._ir.graph import Node, Value
from castiron._ir.rewrite import Rewriter, rewrite_pass
from castiron._ir.sizes import Size


@rewrite_pass
def rejoin_slices(b: Rewriter, node: Node) -> Value | None:
    if not isinstance(node.op, ops.Concat):
        return None
    axis = node.op.axis
    runs: list[tuple[Value, Size, Size]] = []
    for piece in node.inputs:
        whole, start = _cut_from(b, piece, axis)
        stop = start + piece.shape[axis]
        if runs and runs[-1][0] is whole and runs[-1][2] == start:
            start = runs.pop()[1]
        runs.append((whole, start, stop))
    if len(runs) == len(node.inputs):
        return None
    pieces = [b.slice(whole, axis, start, stop - start) for whole, start, stop in runs]
    return b.concat(pieces, axis)


def _cut_from(b: Rewriter, piece: Value, axis: int) -> tuple[Value, Size]:
    source = b.producers.get(piece)
    if source and isinstance(cut := source.op, ops.Slice) and (cut.axis, cut.step) == (axis, 1):
        return source.inputs[0], cut.start
    return piece, 0
