"""Lets attention read a float16 cache as it is, where the model widens it first."""

from castiron._ir import ops
from castiron._ir.attention import Attention
from castiron._ir.graph import Node, Value
from castiron._ir.rewrite import Rewriter, rewrite_pass
from castiron._support.dtypes import DType


@rewrite_pass
def fuse_kv_casts(b: Rewriter, node: Node) -> Value | None:
    if not isinstance(node.op, Attention):
        return None
    casts = (b.source(x, ops.Cast) for x in node.inputs[1:3])
    halves = [x.inputs[0] for x in casts if x and x.inputs[0].dtype == DType.float16]
    return b.add(node.op, node.inputs[0], *halves, *node.inputs[3:]) if halves[1:] else None
