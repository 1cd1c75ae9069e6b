"""Recurrent layers with quantised weights."""

import pytest
import torch
from checking import eager, net
from torch import nn

import castiron
from castiron._reference.answers import decibels
from castiron._runtime.program import describe


def stack():
    def forward(self, x):
        y, (_, cell) = self.lstm(x)
        return self.rnn(self.gru(y)[0])[0], cell

    lstm, gru = nn.LSTM(16, 75, bidirectional=True), nn.GRU(150, 192)
    return net(forward, lstm=lstm, gru=gru, rnn=nn.RNN(192, 33, nonlinearity="relu"))


@pytest.mark.parametrize(
    ("options", "most_bytes", "least_decibels"),
    [
        ({"quantize": "int8-dynamic"}, 1.5, 28),
        ({"precision": "float16"}, 2.5, 60),
        pytest.param({"quantize": "w8", "target": "aarch64"}, 1.6, None, marks=pytest.mark.slow),
        pytest.param({"quantize": "w4"}, 1.4, 15, marks=pytest.mark.slow),
        pytest.param({"quantize": "int8"}, 1.5, 25, marks=pytest.mark.slow),
    ],
    ids=lambda x: "-".join(x.values()) if isinstance(x, dict) else "",
)
def test_weights_shrink_and_answers_stay_near(options, most_bytes, least_decibels):
    model, x, other = stack(), torch.randn(9, 5, 16), 2 * torch.rand(9, 5, 16)
    calibration = [(x,), (other,)] if options.get("quantize") == "int8" else None
    program = castiron.compile(model, (x,), calibration=calibration, **options)
    assert describe(program).file_bytes < most_bytes * sum(p.numel() for p in model.parameters())
    if least_decibels:  # the check of another CPU's plan was part of the compile
        for got, want in zip(program(other), eager(model, other), strict=True):
            assert decibels(got.numpy(), want.numpy()) > least_decibels


def test_a_layer_that_torch_ao_has_quantised_is_refused():
    model = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.LSTM(4, 4)).eval(), {nn.LSTM})
    with pytest.raises(castiron.CompileError, match='quantize="int8-dynamic"'):
        castiron.compile(model, (torch.randn(3, 1, 4),))
