"""Computes a convolution with several filters for each channel as that many depthwise ones.

As a grouped convolution it would fill only a lane or two of each vector.
"""

from castiron._ir import ops
from castiron._ir.graph import Node, Value
from castiron._ir.rewrite import Rewriter, rewrite_pass

_MOST_FILTERS = 4  # more than this fill a vector well enough


@rewrite_pass
def split_channel_multipliers(b: Rewriter, node: Node) -> Value | None:
    if not isinstance(node.op, ops.Conv) or node.op.groups == 1:
        return None
    (x, *parameters), groups = node.inputs, node.op.groups
    weight = parameters[0].data
    if weight is None or weight.shape[1] != 1 or not 1 < len(weight) // groups <= _MOST_FILTERS:
        return None
    filters, (batch, _, *space) = len(weight) // groups, node.output.shape
    parts = (
        b.add(node.op, x, *(b.slice(p, 0, first, groups, filters) for p in parameters))
        for first in range(filters)
    )
    stacked = b.concat([b.reshape(part, (batch, groups, 1, *space)) for part in parts], 2)
    return b.reshape(stacked, node.output.shape)
