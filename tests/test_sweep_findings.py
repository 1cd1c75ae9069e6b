"""Faults that public architectures brought out, each cut down to a few layers."""

import pytest
import torch
from torch import nn

from benchmarks.results import flatten
from castiron._capture.sources import copy_module
from castiron._verify.float64 import run_in_float64


@pytest.mark.parametrize("layer", [nn.Conv1d(4, 4, 3), nn.LSTM(4, 4)], ids=["conv", "lstm"])
def test_layers_that_check_their_parameters_types_run_in_float64(layer: nn.Module) -> None:
    x = torch.randn(2, 4, 4)
    got, _ = run_in_float64(copy_module(layer), ((x,), {}))
    assert all(parameter.dtype == torch.float32 for parameter in layer.parameters())
    want = copy_module(layer, share_parameters=False).double()(x.double())
    torch.testing.assert_close(flatten(got), flatten(want), rtol=1e-12, atol=1e-12)
