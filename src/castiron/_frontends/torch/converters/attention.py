"""scaled_dot_product_attention."""

import math
from typing import Any

from castiron._frontends.torch.converters.registry import Context, converts
from castiron._ir import ops
from castiron._ir.attention import Attention, can_fuse, split_heads
from castiron._ir.graph import Value
from castiron._reference.tensors import Unsupported
from castiron._support.dtypes import DType


@converts("scaled_dot_product_attention")
def attention(
    c: Context,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None,
    dropout: float,
    causal: bool,
    scale: Any,
    enable_gqa: bool,
) -> Value:
    if dropout:
        raise Unsupported("its dropout is random: pass dropout_p=0 outside training")
    width = q.shape[-1]
    if not isinstance(scale, int | float):
        if scale is not None or not isinstance(width, int):
            raise Unsupported("its scale must not depend on a dynamic size")
        scale = 1 / math.sqrt(max(width, 1))
    if mask and mask.dtype == DType.bool:
        mask = c.apply("where", mask, c.scalar(0, q.dtype), c.scalar(-math.inf, q.dtype))
    operands = [q, k, v, *([c.cast(mask, q.dtype)] if mask else [])]
    operands = [c.with_rank(x, len(c.result.shape)) for x in operands]
    if enable_gqa and k.shape[-3] != q.shape[-3]:
        if any(x.shape[-3] not in (1, k.shape[-3], q.shape[-3]) for x in operands):
            raise Unsupported("its keys and values must have the same number of heads")
        operands = [split_heads(c, x, k.shape[-3]) for x in operands]
    op = Attention(scale, causal, zero_masked_rows=True)
    y = c.add(op, *operands) if can_fuse(*operands) else _spelled_out(c, op, *operands)
    return c.reshape(y, c.result.shape)


def _spelled_out(
    c: Context, op: Attention, q: Value, k: Value, v: Value, mask: Value | None = None
) -> Value:
    last = q.rank - 1
    batch = op.result(*(x.type for x in (q, k, v, mask or q))).shape[:-2]
    q, k, v = (c.expand(x, batch + x.shape[-2:]) for x in (q, k, v))
    scores = c.apply("mul", c.add(ops.Matmul(), q, c.transpose(k, last - 1, last)), op.scale)
    scores = c.apply("add", scores, mask) if mask else scores
    if op.causal:
        query, key = (c.add(ops.Arange(0, count, 1)) for count in scores.shape[-2:])
        visible = c.apply("le", key, c.reshape(query, (*query.shape, 1)))
        scores = c.apply("where", visible, scores, -math.inf)
    if 0 not in scores.shape:
        is_masked = c.apply("eq", c.add(ops.Reduce("amax", (last,)), scores), -math.inf)
        scores = c.apply("where", is_masked, 0, c.add(ops.Softmax(last), scores))
    return c.add(ops.Matmul(), scores, v)
