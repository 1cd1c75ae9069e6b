"""Rounding to 4 bits with typical inputs."""

import pytest
import torch

from castiron._quantise import gptq, rounding
from castiron._reference.answers import decibels


def widened(whole, scales):
    return whole * scales.float().repeat_interleave(32, 1)[:, : whole.shape[1]]


@pytest.mark.parametrize(("width", "widest"), [(64, 2048), (77, 2048), (150, 64)])
def test_it_beats_plain_rounding_on_other_inputs_of_the_kind(width, widest, monkeypatch):
    monkeypatch.setattr(gptq, "_WIDEST", widest)
    torch.manual_seed(0)
    weight = torch.randn(48, width)
    inputs = torch.randn(1024, 6) @ torch.randn(6, width) + 0.3 * torch.randn(1024, width)
    seen, unseen = inputs.chunk(2)
    seen[0] = 1e4 * torch.randn(width)  # as a text's first token
    fitted, plain = gptq.by_group(weight, seen, seen), rounding.by_group(weight, 4)
    assert [(x.shape, x.dtype) for x in fitted] == [(x.shape, x.dtype) for x in plain]
    assert fitted[0].min() >= -8 and fitted[0].max() <= 7
    better, usual = (
        decibels((unseen @ widened(*x).T).numpy(), (unseen @ weight.T).numpy())
        for x in (fitted, plain)
    )
    assert better > usual + 4


@pytest.mark.parametrize("size", [1e-20, 1, 1e20])
@pytest.mark.parametrize("silent", [slice(0), slice(20, 70), slice(None)])
def test_weights_stay_close_where_inputs_or_weights_are_zero(size, silent):
    torch.manual_seed(0)
    weight, inputs = torch.randn(16, 96), torch.rand(40, 96)
    weight[3], weight[5, :32], inputs[:, silent], inputs[7] = 0, 0, 0, 0
    got = widened(*gptq.by_group(weight * size, inputs, inputs)) / size
    assert not got[3].any() and not got[5, :32].any()
    assert decibels(got.numpy(), weight.numpy()) > 18


def test_weights_that_have_4_bits_are_kept():
    torch.manual_seed(0)
    weight = torch.randint(-8, 8, (16, 64)) / 4
    weight[:, ::32] = -2
    inputs = torch.rand(100, 64)
    assert torch.equal(widened(*gptq.by_group(weight, inputs, inputs)), weight)


def test_it_makes_up_for_earlier_errors_and_passes_over_rows_that_are_not_finite():
    torch.manual_seed(0)
    weight, exact = torch.randn(16, 64), torch.randn(500, 64)
    noisy = 0.7 * exact
    exact[0, 0], noisy[1, 1], exact[2] = torch.nan, torch.inf, torch.inf
    aware, unaware = (
        decibels(0.7 * widened(*gptq.by_group(weight, x, noisy)).numpy(), weight.numpy())
        for x in (exact, noisy)
    )
    assert aware > unaware + 2
