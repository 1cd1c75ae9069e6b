"""What a recurrent layer computes, in torch calls."""

import torch
import torch.nn.functional as F
from torch import Tensor

from castiron._ir.recurrent import Kind, Operands


def run_layer(kind: Kind, reverse: tuple[bool, ...], x: Operands[Tensor]) -> tuple[Tensor, ...]:
    weights = x.weight.to(x.gates.dtype) * (1 if x.scale is None else x.scale)
    found = []
    for direction, gates in enumerate(x.gates.chunk(len(reverse), 2)):
        state = [each[direction] for each in (x.hidden, x.cell) if each is not None]
        bias = None if x.bias is None else x.bias[direction]
        y = gates.new_empty(*gates.shape[:2], x.hidden.shape[2])
        for time in range(len(gates))[:: -1 if reverse[direction] else 1]:
            new = _step(kind, gates[time], weights[direction], bias, *state)
            if x.projection is not None:
                new[0] = F.linear(new[0], x.projection[direction])
            is_active = torch.tensor(True) if x.lengths is None else time < x.lengths[:, None]
            state = [torch.where(is_active, *pair) for pair in zip(new, state, strict=True)]
            y[time] = torch.where(is_active, new[0], 0)
        found.append((y, *state))
    outputs, *states = zip(*found, strict=True)
    return torch.cat(outputs, 2), *map(torch.stack, states)


def _step(
    kind: Kind, gates: Tensor, weight: Tensor, bias: Tensor | None, hidden: Tensor, *cell: Tensor
) -> list[Tensor]:
    if kind.startswith("gru"):
        (reset, update, new), (of_reset, of_update, of_new) = gates.chunk(3, 1), weight.chunk(3)
        reset = (reset + F.linear(hidden, of_reset)).sigmoid()
        update = (update + F.linear(hidden, of_update)).sigmoid()
        if kind == "gru":
            new = (new + reset * F.linear(hidden, of_new, bias)).tanh()
        else:
            new = (new + F.linear(reset * hidden, of_new)).tanh()
        return [new + update * (hidden - new)]
    gates = gates + F.linear(hidden, weight)
    if kind != "lstm":
        return [gates.tanh() if kind == "rnn_tanh" else gates.relu()]
    admit, forget, new, output = gates.chunk(4, 1)
    new = forget.sigmoid() * cell[0] + admit.sigmoid() * new.tanh()
    return [output.sigmoid() * new.tanh(), new]
