"""What the layers on 16-bit integers compute."""

import torch
from torch import Tensor

from castiron._ir import ops
from castiron._ir.int16 import INT16_INPUT_LENGTH, INT16_PART, Int16Conv, Int16Linear
from castiron._reference.operators import defines, evaluate, linear_in_parts


@defines(Int16Linear)
def _linear(
    _: Int16Linear, x: Tensor, weight: Tensor, bias: Tensor, scales: Tensor, gains: Tensor
) -> Tensor:
    return linear_in_parts(_rounded(x * gains), _dequantised, weight, scales) + bias


@defines(Int16Conv)
def _conv(
    op: Int16Conv, x: Tensor, weight: Tensor, bias: Tensor, scales: Tensor, gains: Tensor
) -> Tensor:
    x = _rounded(x.movedim(1, -1) * gains).movedim(-1, 1)
    return evaluate(ops.Conv(op.window, 1), [x, _dequantised(weight, scales), bias])[0]


def _dequantised(weight: Tensor, scales: Tensor) -> Tensor:
    parts = zip(weight.split(INT16_PART, 1), scales.split(1, 1), strict=True)
    return torch.cat([whole * scale for whole, scale in parts], 1)


def _rounded(x: Tensor) -> Tensor:
    def rounded(part: Tensor) -> Tensor:
        step = torch.linalg.vector_norm(part, dim=-1, keepdim=True) / INT16_INPUT_LENGTH
        found = torch.where(step.isinf() | (step == 0), part, (part / step).round() * step)
        return found.masked_fill(part.isinf().sum(-1, keepdim=True) > 1, torch.nan).float()

    return torch.cat([rounded(part.double()) for part in x.split(INT16_PART, -1)], -1)
