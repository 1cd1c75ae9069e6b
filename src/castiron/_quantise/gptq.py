"""Rounds weights to 4 bits so that a layer's outputs change least, given typical inputs.

This is GPTQ (Frantar et al., 2022). The columns are rounded one by one, those with the largest
inputs first, and the rest make up for each error as far as their inputs are correlated.
As in GPTAQ (Li et al., 2025), a layer also makes up for errors of the layers before it.
"""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from castiron._ir.graph import Graph, Node, Value
from castiron._ir.quantised import GROUP
from castiron._quantise.rounding import Rounded, group_scales
from castiron._reference.interpreter import steps
from castiron._reference.operators import block_dequantised

_LOWEST, _HIGHEST = -8, 7
_WIDEST = 2048  # columns that make up for each other, so that time is linear in the weights
_COLUMNS_AT_ONCE = 32
# Shares of each input's own power, and of the mean, that count as uncorrelated. The samples are
# few, and some of their correlations are chance.
_OWN_DAMPING, _MEAN_DAMPING = 0.4, 0.01
_MADE_UP = 0.5  # of the earlier layers' errors; more fits the samples and not other inputs
_TINY = 1e-30


def fit_in_order(
    graph: Graph,
    layers: Collection[Node],
    calls: Sequence[Sequence[Tensor]],
    fit: Callable[[Tensor, Tensor, Tensor], Rounded],
) -> None:
    """Gives `fit` the arguments of `by_group` for each of these linear layers.

    Each call runs twice, once with the weights that `fit` has rounded. All advance together, so
    only one layer's inputs are held at once.
    """
    graph = replace(graph, outputs=(), writes=())  # or each call would keep its whole new state
    exact, noisy = ([dict[Value, Tensor]() for _ in calls] for _ in range(2))
    runs = [
        filter(layers.__contains__, steps(graph, inputs, tensors, keep=()))
        for run in (exact, noisy)
        for inputs, tensors in zip(calls, run, strict=True)
    ]
    for layer, *_ in zip(*runs, strict=True):
        x, weight = layer.inputs[:2]
        rows = [torch.stack([each[x] for each in run]).flatten(0, -2) for run in (exact, noisy)]
        if len(rows[0]) > len(calls):  # an output layer reads only each text's last token
            rounded = block_dequantised(*fit(exact[0][weight], *rows))
            for tensors in noisy:
                tensors[weight] = rounded


def by_group(weight: Tensor, exact: Tensor, noisy: Tensor) -> Rounded:
    """As `rounding.by_group`. On the `noisy` rows, it should give what `weight` does on `exact`."""
    # A text's first token can be a thousand times larger than the others, and matters no more.
    sizes = torch.maximum(exact.norm(dim=1), noisy.norm(dim=1))[:, None]
    exact, noisy = ((x / sizes).nan_to_num_(0, 0, 0) for x in (exact, noisy))
    parts = math.ceil(weight.shape[1] / _WIDEST)
    width = GROUP * math.ceil(weight.shape[1] / parts / GROUP)
    found = map(_rounded, *(x.split(width, 1) for x in (weight, exact, noisy)))
    whole, scales = (torch.cat(x, 1) for x in zip(*found, strict=True))
    return whole, scales


def _rounded(weight: Tensor, exact: Tensor, noisy: Tensor) -> Rounded:
    power = noisy.square().sum(0)
    order = power.argsort(stable=True)
    inputs, power, places = noisy.T[order], power[order], order.argsort()
    hessian = inputs @ inputs.T
    hessian.diagonal().add_(_OWN_DAMPING * power + _MEAN_DAMPING * power.mean() + _TINY)
    # The outputs' error is the norm of (the weights' errors) @ factor.
    factor = torch.linalg.cholesky(hessian)
    missed = torch.linalg.multi_dot([inputs, exact - noisy, weight.T])
    columns = weight.T[order].add_(torch.cholesky_solve(missed, factor), alpha=_MADE_UP)
    scales = group_scales(columns[places].T, 4, factor.diagonal()[places].square())
    feedback = (factor / factor.diagonal()).T.contiguous()
    whole = _with_feedback(columns, scales.float().T[order // GROUP], feedback)
    return whole[places].T.contiguous(), scales


def _with_feedback(columns: Tensor, scales: Tensor, feedback: Tensor) -> Tensor:
    """Rounds from the last column, whose error enters column i times `feedback[i, -1]`."""
    errors, whole = torch.empty_like(columns), np.empty(columns.shape, np.int8)
    inverses = torch.where(scales.abs() < _TINY, 0, 1 / scales).numpy()
    # NumPy takes less time than torch to start each of these small operations.
    exact, scale, error, share = (x.numpy() for x in (columns, scales, errors, feedback))
    for end in range(len(columns), 0, -_COLUMNS_AT_ONCE):
        start = max(end - _COLUMNS_AT_ONCE, 0)
        targets = columns[start:end].addmm(feedback[start:end, end:], errors[end:]).numpy()
        for i in reversed(range(start, end)):
            target = targets[i - start] + share[i, i + 1 : end] @ error[i + 1 : end]
            whole[i] = rounded = np.rint(target * inverses[i]).clip(_LOWEST, _HIGHEST)
            error[i] = exact[i] - rounded * scale[i]
    return torch.from_numpy(whole)
