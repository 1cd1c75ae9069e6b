"""Recurrent layers and counted loops in other formats, and on a GPU. Each export checks itself."""

import onnx
import pytest
import torch
from checking import net
from torch import nn
from torch._higher_order_ops import scan
from torch.export import Dim
from torch.nn.utils.rnn import pack_padded_sequence

import castiron
from castiron._runtime.program import describe


def stack():
    def forward(self, x):
        y, state = self.lstm(x)
        y, hidden = self.gru(y)
        y = self.projected(self.rnn(y)[0])[0]
        return scan(lambda total, row: (total / 2 + row, total * row), y[0] * 2, y), state, hidden

    return net(
        forward,
        lstm=nn.LSTM(3, 5, bidirectional=True),
        gru=nn.GRU(10, 4),
        rnn=nn.RNN(4, 6, nonlinearity="relu", bias=False),
        projected=nn.LSTM(6, 5, proj_size=2),
    )


def operators(path):
    return [node.op_type for node in onnx.load(path).graph.node]


def test_onnx_gets_its_own_operators(tmp_path):
    path, shapes = tmp_path / "m.onnx", ({0: Dim("time", min=2, max=20)},)
    castiron.export(stack(), (torch.randn(4, 2, 3),), path=path, to="onnx", dynamic_shapes=shapes)
    kept = [x for x in operators(path) if x in ("LSTM", "GRU", "RNN", "Scan")]
    assert kept == ["LSTM", "GRU", "RNN", "Scan", "Scan"]


@pytest.mark.parametrize("quantize", [None, "int8-dynamic"])
def test_onnx_takes_packed_sequences(quantize, tmp_path):
    def forward(self, x, lengths):
        return self.gru(pack_padded_sequence(x, lengths, enforce_sorted=False))[1]

    model, args = net(forward, gru=nn.GRU(8, 8)), (torch.randn(5, 3, 8), torch.tensor([2, 5, 3]))
    castiron.export(model, args, path=tmp_path / "m.onnx", to="onnx", quantize=quantize)
    assert "GRU" in operators(tmp_path / "m.onnx")


@pytest.mark.slow
@pytest.mark.parametrize("to", ["pte", "c"])
def test_other_formats(to, tmp_path):
    model = nn.LSTM(3, 4).eval() if to == "pte" else stack()
    castiron.export(model, (torch.randn(2, 2, 3),), path=tmp_path / f"m.{to}", to=to)
    assert (tmp_path / f"m.{to}").exists()


def test_a_gpu_loops_over_plain_operators():
    model, shapes = nn.GRU(3, 8, bidirectional=True).eval(), ({0: Dim("time", max=40)},)
    program = castiron.compile(model, (torch.randn(4, 2, 3),), dynamic_shapes=shapes, target="cuda")
    assert len(describe(program).routines[0].layers) < 40
