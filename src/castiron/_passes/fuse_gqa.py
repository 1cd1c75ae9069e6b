"""Grouped-query attention: query heads share a head of keys and values that the model repeats."""

from castiron._ir import ops
from castiron._ir.attention import Attention, can_fuse, split_heads
from castiron._ir.graph import Node, Value
from castiron._ir.rewrite import Rewriter, rewrite_pass


@rewrite_pass
def fuse_gqa(b: Rewriter, node: Node) -> Value | None:
    if not isinstance(node.op, Attention):
        return None
    q, k, v, *masks = node.inputs
    own_k, own_v = _before_repeating(b, k), _before_repeating(b, v)
    if not (own_k and own_v and own_k.shape[-4] == own_v.shape[-4]):
        return None
    grouped, *masks = (split_heads(b, x, own_k.shape[-4]) for x in (q, *masks))
    operands = (grouped, _cast_last(b, own_k), _cast_last(b, own_v), *masks)
    if q.shape[-3] != k.shape[-3] or not can_fuse(*operands):
        return None
    return b.reshape(b.add(node.op, *operands), node.output.shape)


def _before_repeating(b: Rewriter, x: Value) -> Value | None:
    """The [..., groups, 1, rows, columns] that was expanded, and then merged into `x`."""
    merge = b.source(x, ops.Reshape)
    repeat = merge and b.source(merge.inputs[0], ops.Expand)
    if not repeat or x.rank < 3 or repeat.output.rank != x.rank + 1:
        return None
    *batch, groups, members, rows, columns = repeat.output.shape
    is_merged = x.shape == (*batch, groups * members, rows, columns)
    own = repeat.inputs[0]
    return own if is_merged and own.shape == (*batch, groups, 1, rows, columns) else None


def _cast_last(b: Rewriter, x: Value) -> Value:
    """A kernel can read a float16 cache itself, if the cast is all that stands between them."""
    split = b.source(x, ops.Reshape)
    cast = split and b.source(split.inputs[0], ops.Cast)
    return b.cast(b.reshape(cast.inputs[0], x.shape), x.dtype) if cast else x
