"""Moves a batch norm or an activation in front of a concat of convolutions.

Each convolution can then fold the norm and run the activation as its epilogue.
"""

from castiron._ir import ops
from castiron._ir.graph import Node, Value, constant
from castiron._ir.rewrite import Rewriter, rewrite_pass
from castiron._ir.sizes import upper


@rewrite_pass
def hoist_over_concats(b: Rewriter, node: Node) -> Value | None:
    is_norm = isinstance(node.op, ops.BatchNorm)
    if not (is_norm or isinstance(node.op, ops.Pointwise)):
        return None
    x, *others = node.inputs
    concat = b.private_source(x)
    if not (concat and concat.op == ops.Concat(1) and x.type == node.output.type):
        return None
    arrays = [y.data for y in others if y.data is not None and (is_norm or y.data.size == 1)]
    if len(arrays) < len(others) or not all(_ends_in_conv(b, piece) for piece in concat.inputs):
        return None

    pieces, stop = [], 0
    for piece in concat.inputs:
        start, stop = stop, stop + upper(piece.shape[1])
        own = [constant(array[start:stop]) for array in arrays] if is_norm else others
        pieces.append(b.add(node.op, piece, *own))
        b.uses[pieces[-1]] = 1  # so that what follows can move too
    return b.concat(pieces, 1)


def _ends_in_conv(b: Rewriter, piece: Value) -> bool:
    """One that shares its weight does not count: folding a norm would make a second copy."""
    source = b.private_source(piece)
    while source and isinstance(source.op, ops.BatchNorm | ops.Pointwise):
        source = b.private_source(source.inputs[0])
    return bool(source and isinstance(source.op, ops.Conv) and b.uses[source.inputs[1]] == 1)
