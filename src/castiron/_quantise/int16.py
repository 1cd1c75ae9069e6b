"""For x86 in float16: large layers multiply 16-bit integers, two for each float32 product.

Integers round a row's small values as coarsely as its large ones, and a trained layer makes up for
a large input with small weights. So each column of weights is scaled to one size, and its input by
the inverse. Whatever the input, the noise of all outputs together is then about float16's. But
each output gets its share of that, even from inputs that it ignores, so such layers stay on floats.
"""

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
from castiron._quantise.schemes import Schemes
from castiron._reference.tensors import to_tensor
from castiron._support.dtypes import DType

# With fewer, rounding the input costs more than the products gain.
_FEWEST_CHANNELS, _FEWEST_PAIRS = 64, 1 << 15
_AT_ONCE = 1 << 17  # weights, so that the work stays in the cache
_NEGLIGIBLE = 1 / 16  # of the usual weight in a row; a twentieth of normal ones are smaller
# This many neighbouring outputs ignore an input if all their weights for it are this small.
# Trained layers often come within a factor of four of that, and lose nothing by it.
_RUN, _UNREAD = 8, 1 / 64
_DEAD = 2.0**-14  # a shorter row has no normal float16 in it
_TINY = 1e-30


def multiply_in_int16(graph: Graph, schemes: Schemes) -> Graph:
    """The number of rows has no say, so that methods which share a weight store it once."""

    def swap(b: Rewriter, node: Node) -> Value | None:
        if not isinstance(node.op, LowPrecision) or not _is_large(node):
            return None
        x, weight, bias, _ = node.inputs
        is_tied = any(user and isinstance(user.op, ops.Gather) for user in graph.users[weight])
        if weight.dtype != DType.float16 or is_tied:
            return None
        if not (found := schemes.once(weight, _rounded)):
            return None
        op = Int16Conv(node.op.window, 1) if isinstance(node.op, ops.Conv) else Int16Linear()
        whole, scales, gains = found
        return b.add(op, x, whole, bias, scales, gains)

    return rewrite(graph, swap)


def suits_int16(layer: Node) -> bool:
    """Whether that pass will take a layer that is still in float32."""
    weight = layer.inputs[1]
    assert weight.data is not None
    return _is_large(layer) and _gains(to_tensor(weight.data, weight.dtype)) is not None


def _is_large(layer: Node) -> bool:
    op, (outputs, inputs, *taps) = layer.op, map(upper, layer.inputs[1].shape)
    stride = math.prod(op.window.stride) if isinstance(op, ops.Conv) else 1
    uses = outputs * math.prod(taps) // stride  # of each input
    is_large = min(uses, inputs) >= _FEWEST_CHANNELS and outputs * inputs >= _FEWEST_PAIRS
    return is_large and getattr(op, "groups", 1) == 1


def _gains(weight: Tensor) -> Tensor | None:
    """For each input, unless an output would lose too much."""
    blocks = _blocks(weight)
    if all(torch.equal(x, x.round()) for x in blocks):
        return None  # floats sum masks and counts exactly
    lengths = [torch.linalg.vector_norm(x.float(), dim=(1, 2), keepdim=True) for x in blocks]
    gains = _column_sizes(blocks, lengths)
    for rows, length in zip(blocks, lengths, strict=True):
        if _ignore_inputs(_balanced(rows, gains), length.flatten() >= _DEAD, gains > 0):
            return None
    return gains


def _rounded(halves: Tensor) -> tuple[Tensor, ...]:
    """The integers, their scales and the gains, or nothing if the layer must stay on floats."""
    if (gains := _gains(halves)) is None:
        return ()
    whole, scales = torch.empty(halves.shape, dtype=torch.int16), []
    for rows, to in zip(_blocks(halves), _blocks(whole), strict=True):
        parts = (x.split(INT16_PART, 1) for x in (_balanced(rows, gains), to))
        scales.append(torch.cat(list(map(_round_part, *parts)), 1))
    by_part = torch.cat(scales).reshape(len(whole), -1, *whole.shape[2:])
    return whole, by_part, gains


def _balanced(rows: Tensor, gains: Tensor) -> Tensor:
    return rows.float() * torch.where(gains > 0, 1 / gains, 0)[:, None]


def _blocks(weight: Tensor) -> Sequence[Tensor]:
    """Each is [some runs of outputs, input, tap]."""
    runs = max(_AT_ONCE // weight[0].numel() // _RUN, 1)
    return torch.split(weight.reshape(*weight.shape[:2], -1), runs * _RUN)


def _column_sizes(blocks: Sequence[Tensor], lengths: list[Tensor]) -> Tensor:
    """The largest is 1. No row counts for more than the median one."""
    median = torch.cat(lengths).median().clamp_min(_DEAD)
    shares = (x.float() / size.clamp_min(median) for x, size in zip(blocks, lengths, strict=True))
    sizes = torch.stack([x.square_().sum(0).sum(1) for x in shares]).sum(0).sqrt()
    return sizes / sizes.max().clamp_min(_TINY)


def _ignore_inputs(rows: Tensor, live_rows: Tensor, live_columns: Tensor) -> bool:
    """Whether one row ignores half of the inputs, as in a filter bank, or neighbouring rows ignore
    the same input, as under a mask or in one of several layers that were joined."""
    sizes = rows.abs().amax(2) if rows.shape[2] > 1 else rows[..., 0].abs()
    columns = int(live_columns.sum())
    usual = torch.linalg.vector_norm(sizes, dim=1, keepdim=True) / math.sqrt(max(columns, 1))
    sizes.div_(usual)[~live_rows] = 1

    def is_ignored(run: int, size: float) -> bool:
        runs = sizes[: len(sizes) // run * run].reshape(-1, run, sizes.shape[1])
        return bool(((runs.amax(1) <= size) & live_columns).any())

    if is_ignored(_RUN, _UNREAD) or is_ignored(2, 0):  # a lone zero may be chance
        return True
    return bool((2 * sizes.gt_(_NEGLIGIBLE).sum(1) <= columns).any())


def _round_part(weights: Tensor, to: Tensor) -> Tensor:
    """Returns the scales. No weight becomes zero, so that an infinite input keeps its sign."""
    sizes = weights.abs()
    length = torch.linalg.vector_norm(sizes, dim=1, keepdim=True)
    scale = torch.maximum(length / INT16_WEIGHT_LENGTH, sizes.amax(1, keepdim=True) / 32767)
    to.copy_(sizes.div_(scale.clamp_min(_TINY)).round_().clamp_min_(1).mul_(weights.sign()))
    return scale
