"""Recurrent layers, as ONNX's LSTM, GRU and RNN where those can say them."""

from typing import Any

from castiron._interop.onnx.writer import ABSENT, Writer, translates
from castiron._ir.graph import TensorType, Value
from castiron._ir.quantised import Dequantize
from castiron._ir.recurrent import GATES, Recurrent
from castiron._passes.expand_recurrent import as_loops
from castiron._support.dtypes import DType

# PyTorch's gates, in ONNX's order.
_ORDERS = {4: (0, 3, 1, 2), 3: (1, 0, 2), 1: (0,)}
_DIRECTIONS = {(False,): "forward", (True,): "reverse", (False, True): "bidirectional"}


@translates(Recurrent)
def _recurrent(w: Writer, op: Recurrent, *inputs: Value) -> tuple[Value, ...]:
    x, gates, results = op.operands(inputs), GATES[op.kind], w.results
    linear = w.linears.get(x.gates)
    if x.projection or not linear or op.reverse not in _DIRECTIONS:
        return as_loops(w, op.kind, op.reverse, x)
    source, weight, *bias = linear.inputs
    (time, batch, _), (directions, _, units) = x.gates.shape, x.hidden.shape

    def reordered(parameter: Value, *depth: Any) -> Value:
        whole = w.reshape(parameter, (directions, gates * units, *depth))
        return w.concat([w.slice(whole, 1, n * units, units) for n in _ORDERS[gates]], 1)

    def zeros(count: Any) -> Value:
        return w.expand(w.scalar(0, DType.float32), (directions, count * units))

    recurrence = x.weight
    if x.scale:
        recurrence = w.add(Dequantize(), x.weight, x.scale, w.scalar(0, DType.float32))
    biases = [reordered(*bias) if bias else zeros(gates), zeros(gates - bool(x.bias))]
    options: dict[str, Any] = {"hidden_size": units, "direction": _DIRECTIONS[op.reverse]}
    if op.kind == "gru":
        options["linear_before_reset"] = 1
    if op.kind == "rnn_relu":
        options["activations"] = ["Relu"] * len(op.reverse)
    operands = [
        source,
        reordered(weight, weight.shape[1]),
        reordered(recurrence, units),
        w.concat([*biases, *filter(None, [x.bias])], 1),
        w.cast(x.lengths, DType.int32) if x.lengths else ABSENT,
        *filter(None, (x.hidden, x.cell)),
    ]
    by_direction = TensorType(DType.float32, (time, directions, batch, units))
    kind = op.kind.partition("_")[0].upper()
    y, *state = w.onnx_many(kind, operands, [by_direction, *results[1:]], **options)
    return w.reshape(w.transpose(y, 1, 2) if directions != 1 else y, results[0].shape), *state
