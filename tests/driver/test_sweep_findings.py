"""Faults that public architectures brought out, each cut down to a few layers."""

import pytest
import torch
from checking import check, layers
from torch import nn

from benchmarks.results import flatten
from castiron._frontends.torch.float64 import run_in_float64
from castiron._frontends.torch.sources import copy_module


@pytest.mark.parametrize("layer", [nn.Conv1d(4, 4, 3), nn.LSTM(4, 4)], ids=["conv", "lstm"])
def test_layers_that_check_their_parameters_types_run_in_float64(layer: nn.Module) -> None:
    x = torch.randn(2, 4, 4)
    got, _ = run_in_float64(copy_module(layer), ((x,), {}))
    assert all(parameter.dtype == torch.float32 for parameter in layer.parameters())
    want = copy_module(layer, share_parameters=False).double()(x.double())
    torch.testing.assert_close(flatten(got), flatten(want), rtol=1e-12, atol=1e-12)


def test_a_write_reaches_the_grid_that_views_it() -> None:
    def model(x: torch.Tensor) -> torch.Tensor:
        line = x * 2
        grid = torch.meshgrid(line, x, indexing="ij")[0]
        line.add_(1)
        return grid + 0

    check(model, torch.randn(3))


def test_padding_the_innermost_axis_keeps_to_vectors() -> None:
    program = check(lambda x: nn.functional.pad(x, (3, 1, 0, 2), value=7.0), torch.randn(2, 5, 40))
    assert {layer.kernel for layer in layers(program)} == {"vector loops"}


def test_an_in_place_operator_keeps_its_own_type_and_argument_order() -> None:
    def model(x: torch.Tensor) -> tuple[torch.Tensor, ...]:
        steps = torch.arange(4.0).gt_(1) + torch.arange(4.0).gt_(0)
        narrow = torch.arange(4, dtype=torch.int32).mul_(torch.arange(4))
        return x * steps, narrow, x * torch.arange(4.0).pow_(2), (x + 1).pow_(2)

    check(model, torch.randn(4))


def test_a_long_chain_of_reductions_is_cut_into_steps() -> None:
    def model(x: torch.Tensor) -> torch.Tensor:
        peak = x[0]
        for row in x.unbind():
            peak = (peak[:, :1] + row[:, :1]).amax(1, keepdim=True)
        return peak

    check(model, torch.randn(120, 4, 3))


def test_a_transposed_convolution_with_a_large_stride_is_one_convolution() -> None:
    model = nn.ConvTranspose2d(4, 6, (16, 3), (8, 3), (4, 1), (1, 0), groups=2).eval()
    assert len(layers(check(model, torch.randn(2, 4, 3, 5)))) <= 3


def test_a_nearest_factor_that_rounds_to_one_or_two() -> None:
    def model(*images: torch.Tensor) -> list[torch.Tensor]:
        factors = [(1.1, 2.01), (2.03, 1.001), (1.1, 3.0)]
        return [nn.functional.interpolate(x, scale_factor=f) for x in images for f in factors]

    check(model, *(torch.randn(1, 2, 9, width) for width in (9, 59, 60, 110, 111)))
