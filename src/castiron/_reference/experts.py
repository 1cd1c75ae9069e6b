"""What the product in a mixture of experts computes."""

import torch
import torch.nn.functional as F
from torch import Tensor

from castiron._ir.experts import BlockQuantisedIndexedLinear, IndexedLinear
from castiron._reference.operators import defines, evaluate


@defines(IndexedLinear)
def _indexed_linear(
    op: IndexedLinear, x: Tensor, weights: Tensor, experts: Tensor, *scales: Tensor
) -> Tensor:
    if not op.wraps and (experts < 0).any():
        raise IndexError("an index is negative")
    y = x.new_empty(len(x), weights.shape[1])
    for expert in experts.unique():
        rows, weight = experts == expert, weights[int(expert)]
        if isinstance(op, BlockQuantisedIndexedLinear):
            operands = (x[rows], weight, torch.zeros(()), scales[0][int(expert)])
            y[rows] = evaluate(op.layer, operands)[0]
        else:
            y[rows] = F.linear(x[rows], weight.to(x.dtype))
    return y
