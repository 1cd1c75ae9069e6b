"""Attention as one operator, so that its scores never leave the cache."""

from collections.abc import Iterable

from castiron._ir.builder import Builder
from castiron._ir.graph import Op, TensorType, Value
from castiron._ir.ops import broadcast
from castiron._ir.requirements import Requirement, broadcasts, same
from castiron._ir.sizes import Shape, Size, product
from castiron._support.dtypes import DType

MOST_BATCH_AXES = 3


class Attention(Op):
    """softmax(scale * q k' + mask) v, for q [..., m, d], k [..., n, d], v [..., n, e].

    The mask is optional. q, k and v may be float16, and all else is float32. Operands have one
    rank, and their leading axes broadcast.

    With `causal`, query i sees keys up to `past + i`; `past` is not negative. A query that sees no
    key gives zeros if `zero_masked_rows`, and otherwise NaN, as a plain softmax does.
    """

    is_matmul = True
    core_axes = 2
    dtype = DType.float32

    scale: float
    causal: bool
    zero_masked_rows: bool
    past: Size = 0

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


def can_fuse(*operands: Value) -> bool:
    return all(
        x.dtype == DType.float32 and x.rank <= MOST_BATCH_AXES + 2 and 0 not in x.shape
        for x in operands
    )


def split_heads(b: Builder, x: Value, groups: Size) -> Value:
    """Into groups, over whose members the keys and values broadcast."""
    *batch, heads, rows, columns = x.shape
    split = (1, 1) if heads == 1 else (groups, heads // groups)
    return b.reshape(x, (*batch, *split, rows, columns))
