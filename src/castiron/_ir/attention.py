"""Attention as one operator, so that its scores never leave the cache."""

from collections.abc import Iterable

import numpy as np

from castiron._ir.builder import Builder
from castiron._ir.graph import Op, TensorType, Value, constant
from castiron._ir.ops import Softmax, broadcast
from castiron._ir.requirements import Requirement, broadcasts, same
from castiron._ir.sizes import Shape, Size, product, upper
from castiron._support.dtypes import DType

MOST_BATCH_AXES = 3


class Attention(Op):
    """softmax(scale * q k' + mask) v, for q [..., m, d], k [..., n, d], v [..., n, e].

    The mask is optional. q, k and v may be float16, and all else is float32. Operands have one
    rank, and their leading axes broadcast.

    With `causal`, query i sees keys up to `past + i`; `past` is not negative. A query that sees no
    key gives zeros if `zero_masked_rows`, and otherwise NaN, as a plain softmax does.

    A sink is one more score in the softmax, whose value is zero. There are none, or one for each
    head, in the order of the result's leading axes.
    """

    is_matmul = True
    core_axes = 2
    dtype = DType.float32

    scale: float
    causal: bool
    zero_masked_rows: bool
    past: Size = 0
    sinks: tuple[float, ...] = ()

    def result_shape(self, *inputs: TensorType) -> Shape:
        q, _, v = inputs[:3]
        batch = broadcast(*(operand.shape[:-2] for operand in inputs))
        return (*batch, q.shape[-2], v.shape[-1])

    def requires(self, result: Shape, *inputs: TensorType) -> Iterable[Requirement]:
        (*_, rows, width), keys, values, *masks = (x.shape for x in inputs)
        yield from (same(width, keys[-1]), same(keys[-2], values[-2]))
        for x in inputs:
            yield from broadcasts(x.shape[:-2], result[:-2])
        for shape in masks:
            yield from broadcasts(shape[-2:], (rows, keys[-2]))

    def multiply_adds(self, result: Shape, *inputs: TensorType) -> Size:
        keys, channels = inputs[1].shape[-2:]
        return product((*result[:-1], keys, channels + result[-1]))


class Bfloat16Attention(Attention):
    """It rounds both sides of each product to bfloat16: scale * q and k, and then v and the
    softmax's weights, while the largest of those is 1."""

    is_quantised = True

    @property
    def name(self) -> str:
        return "attention"


def can_fuse(*operands: Value) -> bool:
    return all(
        x.dtype == DType.float32 and x.rank <= MOST_BATCH_AXES + 2 and 0 not in x.shape
        for x in operands
    )


def softmax_of(b: Builder, op: Attention, scores: Value) -> Value:
    """The weights of the keys, for where attention is spelled out."""
    last, keys = scores.rank - 1, scores.shape[-1]
    if op.sinks:
        sinks = np.array(op.sinks, np.float32).reshape(*map(upper, scores.shape[:-2]), 1, 1)
        scores = b.concat([scores, b.expand(constant(sinks), (*scores.shape[:-1], 1))], last)
    return b.slice(b.add(Softmax(last), scores), last, 0, keys)


def split_heads(b: Builder, x: Value, groups: Size) -> Value:
    """Into groups, over whose members the keys and values broadcast."""
    *batch, heads, rows, columns = x.shape
    split = (1, 1) if heads == 1 else (groups, heads // groups)
    return b.reshape(x, (*batch, *split, rows, columns))
