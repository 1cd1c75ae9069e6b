"""LSTM, GRU and RNN layers as one operator each, which the tracer need not unroll.

PyTorch finds the shapes of its own by tracing every step, which also fixes their length.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from castiron._frontends.torch.converters.registry import Context, converts
from castiron._ir.graph import Value
from castiron._ir.recurrent import Kind, Operands, add_recurrent, suits_kernel
from castiron._passes.expand_recurrent import as_loops
from castiron._reference.recurrent import run_layer

KINDS: tuple[Kind, ...] = ("lstm", "gru", "rnn_tanh", "rnn_relu")  # ATen's operators

_MISFIT = "a recurrent layer's state must be [layers * directions, batch, its size]"


def recurrent_layer(
    kind: Kind,
    x: Tensor,
    state: Sequence[Tensor],
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias_ih: Tensor | None = None,
    bias_hh: Tensor | None = None,
    projection: Tensor | None = None,
    *,
    reverse: Sequence[bool] = (False,),
    lengths: Tensor | None = None,
) -> list[Tensor]:
    """Takes x [time, batch, inputs]. Gives [time, batch, directions * width], and the last state.

    `state` is the hidden state, and an LSTM's cell. Those and the parameters are PyTorch's, stacked
    along a first axis of directions, each of which may run in `reverse`. Past its entry in
    `lengths`, a row keeps its state and gives zeros.
    """
    reset_bias = None
    if kind == "gru" and bias_hh is not None:
        units = weight_hh.shape[2]
        bias_hh, reset_bias = F.pad(bias_hh[:, :-units], (0, units)), bias_hh[:, -units:]
    biases = [each.flatten() for each in (bias_ih, bias_hh) if each is not None]
    gates = F.linear(x, weight_ih.flatten(0, 1), sum(biases[1:], biases[0]) if biases else None)
    cell = state[1] if kind == "lstm" else None
    results: list[Tensor] = torch.ops.castiron.recurrent(
        kind, list(reverse), gates, weight_hh, state[0], cell, reset_bias, projection, lengths
    )
    return results


def stacked_layers(
    kind: Kind,
    input: Tensor,
    hx: Any,
    params: Sequence[Tensor],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
    lengths: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """Takes the arguments of ATen's operator of this `kind`, and gives its results."""
    x, reverse = input.transpose(0, 1) if batch_first else input, (False, True)[: 1 + bidirectional]
    each, finals = len(params) // num_layers, []
    states = hx if kind == "lstm" else [hx]
    for whole in states:
        torch._check(whole.shape[0] == num_layers * len(reverse), lambda: _MISFIT)
    for layer in range(num_layers):
        own, apart = params[layer * each : (layer + 1) * each], each // len(reverse)
        stacked: list[Any] = [torch.stack(list(own[place::apart])) for place in range(apart)]
        stacked[2:2] = [] if has_biases else [None, None]
        state = [whole.narrow(0, layer * len(reverse), len(reverse)) for whole in states]
        x = F.dropout(x, dropout) if layer and train and dropout else x
        x, *last = recurrent_layer(kind, x, state, *stacked, reverse=reverse, lengths=lengths)
        finals.append(last)
    return x.transpose(0, 1) if batch_first else x, *map(torch.cat, zip(*finals, strict=True))


RECURRENT_DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    getattr(torch.ops.aten, kind).input: functools.partial(stacked_layers, kind) for kind in KINDS
}


@torch.library.custom_op(
    "castiron::recurrent",
    mutates_args=(),
    schema="(str kind, bool[] reverse, Tensor gates, Tensor weight, Tensor hidden, Tensor? cell, "
    "Tensor? bias, Tensor? projection, Tensor? lengths) -> Tensor[]",
)
def _operator(kind: Kind, reverse: Sequence[bool], *operands: Any) -> list[Tensor]:
    return list(run_layer(kind, tuple(reverse), Operands(*operands)))


@_operator.register_fake
def _(kind: Kind, reverse: Sequence[bool], *operands: Any) -> list[Tensor]:
    x = Operands(*operands)
    time, batch, _ = x.gates.shape
    states = [each for each in (x.hidden, x.cell) if each is not None]
    for state, matrix in zip(states, (x.weight, x.projection), strict=False):
        wanted = (len(reverse), batch, (x.weight if matrix is None else matrix).shape[2])
        for sizes in zip(state.shape, wanted, strict=True):
            torch._check(sizes[0] == sizes[1], lambda: _MISFIT)
    y = x.gates.new_empty(time, batch, len(reverse) * x.weight.shape[2])
    return [y, *(state.new_empty(state.shape) for state in states)]


@converts("castiron::recurrent")
def recurrent(c: Context, kind: Kind, reverse: Sequence[bool], *operands: Any) -> Sequence[Value]:
    x = Operands(*operands)
    return (add_recurrent if suits_kernel(x) else as_loops)(c, kind, reverse, x)
