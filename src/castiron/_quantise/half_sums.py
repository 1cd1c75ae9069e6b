"""For Arm in float16: which layers may multiply halves, and sum each run of products in halves.

Noise is counted in roundings of every product. With its operands rounded a layer has two, and each
partial sum adds in proportion to its square. 6 dB more is four times as much.
"""

import math

import torch
from torch import Tensor

from castiron._ir import ops
from castiron._ir.graph import Node
from castiron._ir.quantised import HALF_RUN
from castiron._ir.sizes import upper
from castiron._reference.tensors import to_tensor

# With fewer, the step that rounds the input costs most of what the products gain.
_FEWEST_CHANNELS, _FEWEST_WEIGHTS = 64, 1 << 15
_LARGEST_WEIGHT = 128  # a larger one would leave the inputs too little of a half's range
_SAMPLED = 1 << 20  # weights
_ONE_ROUNDING = 2.0**-22 / 5.5  # of a half, as a share of its square
_UNRELATED_SUMS = 2.5  # the noise of the partial sums, if products have signs by chance
_MOST_NOISE = 2.8  # times that of rounded operands; inputs vary, so it stops short of four


def suits_half_sums(layer: Node) -> bool:
    """It takes a layer that is still in float32. The number of rows has no say."""
    op, weight = layer.op, layer.inputs[1]
    outputs, inputs, *taps = map(upper, weight.shape)
    stride = math.prod(op.window.stride) if isinstance(op, ops.Conv) else 1
    uses = outputs * math.prod(taps) // stride  # of each input
    is_large = min(uses, inputs) >= _FEWEST_CHANNELS and uses * inputs >= _FEWEST_WEIGHTS
    if not is_large or inputs % (2 * HALF_RUN) or getattr(op, "groups", 1) > 1:
        return False
    assert weight.data is not None
    whole = to_tensor(weight.data, weight.dtype)
    if not 0 < max(abs(float(end)) for end in whole.aminmax()) <= _LARGEST_WEIGHT:
        return False
    return _noise(whole[:: -(-whole.numel() // _SAMPLED)].double()) <= _MOST_NOISE


def _noise(weight: Tensor) -> float:
    """Against that of rounded operands. It is high for weights that halves hold exactly, and for
    neighbours of one sign, as in a filter bank, whose sums grow if the inputs have one sign too."""
    runs = weight.movedim(1, -1).reshape(-1, HALF_RUN)
    signal = runs.square().sum()
    operands = signal + (runs.half() - runs).square().sum() / _ONE_ROUNDING
    of_one_sign = runs.cumsum(1).square().sum()
    return float(1 + torch.maximum(of_one_sign, _UNRELATED_SUMS * signal) / operands)
