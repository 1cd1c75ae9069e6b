"""LSTM, GRU and RNN."""

import functools
from collections.abc import Sequence

from castiron._frontends.onnx.context import Context
from castiron._frontends.onnx.converters.registry import converts, fixed, flat
from castiron._frontends.torch.recurrent import recurrent
from castiron._ir import ops
from castiron._ir.graph import Value
from castiron._ir.recurrent import Kind
from castiron._ir.sizes import Size
from castiron._reference.tensors import Unsupported
from castiron._support.dtypes import DType

_REVERSE = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}
_GATES = {"LSTM": (0, 2, 3, 1), "GRU": (1, 0, 2), "RNN": (0,)}  # ONNX's, in PyTorch's order
_KINDS: dict[str, Kind] = {
    "LSTM sigmoid tanh tanh": "lstm",
    "GRU sigmoid tanh": "gru",
    "RNN tanh": "rnn_tanh",
    "RNN relu": "rnn_relu",
}


def _kind(name: str, activations: Sequence[str] | None) -> Kind:
    """Every direction must have the same activations."""
    given = " ".join(activations or ()).lower()
    for key, kind in _KINDS.items():
        layer, _, own = key.partition(" ")
        if layer == name and given in ("", own, f"{own} {own}"):
            return kind
    raise Unsupported(f"it is not supported with the activations {given}")


def layer(
    name: str,
    c: Context,
    x: Value,
    input_weight: Value,
    state_weight: Value,
    biases: Value | None = None,
    lengths: Value | None = None,
    hidden: Value | None = None,
    cell: Value | None = None,
    peepholes: Value | None = None,
    *,
    direction: str = "forward",
    layout: int = 0,
    linear_before_reset: int = 0,
    activations: Sequence[str] | None = None,
    hidden_size: int = 0,
    input_forget: int = 0,
    clip: float | None = None,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
) -> list[Value]:
    if (
        clip is not None
        or input_forget
        or (peepholes and (peepholes.data is None or peepholes.data.any()))
    ):
        raise Unsupported("it is not supported with clip, input_forget or peepholes")
    kind, reverse = _kind(name, activations), _REVERSE[direction]
    kind = "gru_reset_first" if kind == "gru" and not linear_before_reset else kind
    (units,), directions = fixed(state_weight.shape[2:], "hidden size"), len(reverse)
    rows = len(_GATES[name]) * units

    def batch_second(each: Value) -> Value:
        return c.transpose(each, 0, 1) if layout else each

    def by_gate(each: Value, *rest: Size) -> Value:
        each = c.reshape(each, (directions, rows, *rest))
        return c.concat([c.slice(each, 1, gate * units, units) for gate in _GATES[name]], 1)

    x, bias, reset_bias = batch_second(x), [], None
    time, batch, width = x.shape
    if biases:
        of_input, of_state = (by_gate(c.slice(biases, 1, first, rows)) for first in (0, rows))
        if kind == "gru":
            reset_bias, of_state = (
                c.slice(of_state, 1, 2 * units, units),
                c.slice(of_state, 1, 0, 2 * units),
            )
            of_state = c.add(ops.Pad((0, 0), (0, units), "constant"), of_state)
        bias = [flat(c, c.apply("add", of_input, of_state))]
    weight = c.reshape(by_gate(input_weight, width), (directions * rows, width))
    hidden, cell = (
        c.expand(batch_second(state) if state else c.scalar(0, x.dtype), (directions, batch, units))
        for state in (hidden, cell)
    )
    operands = (c.add(ops.Linear(), x, weight, *bias), by_gate(state_weight, units), hidden)
    others = (cell if kind == "lstm" else None, reset_bias, None)
    y, *last = recurrent(
        c, kind, reverse, *operands, *others, lengths and c.cast(lengths, DType.int64)
    )
    y = c.reshape(y, (time, batch, directions, units))
    return [c.permute(y, (1, 0, 2, 3) if layout else (0, 2, 1, 3)), *map(batch_second, last)]


for _name in _GATES:
    converts(_name)(functools.partial(layer, _name))
