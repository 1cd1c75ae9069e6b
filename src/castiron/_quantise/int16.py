"""For x86 in float16: large layers multiply 16-bit integers, two for each float32 product.

Integers round a row's small values as coarsely as its large ones, and a trained layer makes up for
a large input with small weights. So each column of weights is scaled to one size, and its input by
the inverse. Whatever the input, the noise of all outputs together is then about float16's.
"""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from castiron._ir import ops
from castiron._ir.graph import Graph, Node, Value
from castiron._ir.int16 import INT16_PART, INT16_WEIGHT_LENGTH, Int16Conv, Int16Linear
from castiron._ir.quantised import LowPrecision
from castiron._ir.rewrite import Rewriter, rewrite
from castiron._ir.sizes import upper
from castiron._reference.tensors import to_constant, to_tensor
from castiron._support.dtypes import DType

# With fewer, rounding the input costs more than the products gain.
_FEWEST_CHANNELS, _FEWEST_PAIRS = 64, 1 << 15
_AT_ONCE = 1 << 17  # weights, so that the work stays in the cache
_NEGLIGIBLE = 1 / 16  # of the usual weight in a row; a twentieth of normal ones are smaller
_DEAD = 2.0**-14  # a shorter row has no normal float16 in it
_TINY = 1e-30


def multiply_in_int16(graph: Graph) -> Graph:
    """The number of rows has no say, so that methods which share a weight store it once."""
    rounded = functools.cache(_rounded)

    def swap(b: Rewriter, node: Node) -> Value | None:
        if not isinstance(node.op, LowPrecision) or not _is_large(node):
            return None
        x, weight, bias, _ = node.inputs
        is_tied = any(user and isinstance(user.op, ops.Gather) for user in graph.users[weight])
        if weight.dtype != DType.float16 or is_tied or not (found := rounded(weight)):
            return None
        op = Int16Conv(node.op.window, 1) if isinstance(node.op, ops.Conv) else Int16Linear()
        whole, scales, gains = found
        return b.add(op, x, whole, bias, scales, gains)

    return rewrite(graph, swap)


def suits_int16(layer: Node) -> bool:
    """Whether that pass will take a layer that is still in float32."""
    return _is_large(layer) and _rounded(layer.inputs[1]) is not None


def _is_large(layer: Node) -> bool:
    op, (outputs, inputs, *taps) = layer.op, map(upper, layer.inputs[1].shape)
    stride = math.prod(op.window.stride) if isinstance(op, ops.Conv) else 1
    uses = outputs * math.prod(taps) // stride  # of each input
    is_large = min(uses, inputs) >= _FEWEST_CHANNELS and outputs * inputs >= _FEWEST_PAIRS
    return is_large and getattr(op, "groups", 1) == 1


def _rounded(weight: Value) -> tuple[Value, Value, Value] | None:
    """The integers, their scales and the gains, unless an output would lose too much."""
    assert weight.data is not None
    blocks = _blocks(to_tensor(weight.data, weight.dtype))
    if all(torch.equal(x, x.round()) for x in blocks):
        return None  # floats sum masks and counts exactly
    lengths = [torch.linalg.vector_norm(x.float(), dim=(1, 2), keepdim=True) for x in blocks]
    gains = _column_sizes(blocks, lengths)
    inverse, columns = torch.where(gains > 0, 1 / gains, 0)[:, None], int(gains.count_nonzero())
    whole, scales = torch.empty(weight.data.shape, dtype=torch.int16), []
    for rows, length, to in zip(blocks, lengths, _blocks(whole), strict=True):
        balanced = rows.float() * inverse
        if (_ignores_half(balanced, columns) & (length.flatten() >= _DEAD)).any():
            return None
        parts = zip(balanced.split(INT16_PART, 1), to.split(INT16_PART, 1), strict=True)
        scales.append(torch.cat([_round_part(*part) for part in parts], 1))
    by_part = torch.cat(scales).reshape(len(whole), -1, *whole.shape[2:])
    return to_constant(whole), to_constant(by_part), to_constant(gains)


def _blocks(weight: Tensor) -> Sequence[Tensor]:
    """Each is [some outputs, input, tap]."""
    return weight.reshape(*weight.shape[:2], -1).split(max(_AT_ONCE // weight[0].numel(), 1))


def _column_sizes(blocks: Sequence[Tensor], lengths: list[Tensor]) -> Tensor:
    """The largest is 1. No row counts for more than the median one."""
    median = torch.cat(lengths).median().clamp_min(_DEAD)
    shares = (x.float() / size.clamp_min(median) for x, size in zip(blocks, lengths, strict=True))
    sizes = torch.stack([x.square_().sum(0).sum(1) for x in shares]).sum(0).sqrt()
    return sizes / sizes.max().clamp_min(_TINY)


def _ignores_half(rows: Tensor, columns: int) -> Tensor:
    """For each row, as in a filter bank. The inputs that it ignores would yet set its noise."""
    sizes = rows.abs().amax(2) if rows.shape[2] > 1 else rows[..., 0].abs()
    usual = torch.linalg.vector_norm(sizes, dim=1, keepdim=True) / math.sqrt(max(columns, 1))
    return 2 * sizes.gt_(usual * _NEGLIGIBLE).sum(1) <= columns


def _round_part(weights: Tensor, to: Tensor) -> Tensor:
    """Returns the scales. No weight becomes zero, so that an infinite input keeps its sign."""
    sizes = weights.abs()
    length = torch.linalg.vector_norm(sizes, dim=1, keepdim=True)
    scale = torch.maximum(length / INT16_WEIGHT_LENGTH, sizes.amax(1, keepdim=True) / 32767)
    to.copy_(sizes.div_(scale.clamp_min(_TINY)).round_().clamp_min_(1).mul_(weights.sign()))
    return scale
