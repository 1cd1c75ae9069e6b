"""Each check of a quantised program fires on a planted fault, and lets rounding pass."""

import numpy as np
import pytest
import torch
from stages import captured
from torch import nn

import castiron
from castiron._backends.cpu.kernels import low_precision
from castiron._quantise.noise import Loss, loss_of
from castiron._verify import quantised
from castiron._verify.noise import WithinNoise, limit_for

from .models import Detector, images


def complaint(function, x, got, loss):
    traced = captured(function, x)
    name = traced.signature.output_names[0]
    reference = WithinNoise(traced, [x], limits={name: limit_for(loss)})
    (finding,) = reference.findings([got.numpy()], 0)
    return finding.complaint


@pytest.mark.parametrize("decibels", [-2, 1, 9, 14, 40])
def test_a_blank_output_fails_however_noisy_the_model_is(decibels):
    x = torch.randn(4, 50)
    assert "every value is 0" in complaint(lambda x: x * 2, x, x * 0, Loss("", decibels))


def test_scores_that_are_lost_beside_boxes_fail():
    x, units = torch.rand(1, 300, 6), torch.tensor([640.0] * 4 + [1, 1])
    noisy = (x + 0.01 * torch.randn(x.shape)) * units
    loss = loss_of(noisy.numpy(), (x * units).numpy(), True)
    assert not complaint(lambda x: x * units, x, noisy, loss)
    noisy[..., 4:] = noisy[..., 4:].flip(1)
    assert "small values" in complaint(lambda x: x * units, x, noisy, loss)


def test_labels_may_differ_only_as_often_as_rounding_explains():
    def labels(x):
        return (x * 2).argmax(1)

    x = torch.randn(1000, 10)
    near = labels(x + 0.05 * torch.randn(x.shape))
    assert 0 < (loss := loss_of(near.numpy(), labels(x).numpy(), False)).share < 0.1
    assert not complaint(labels, x, labels(x + 0.05 * torch.randn(x.shape)), loss)
    wrong = torch.cat([(x[:100] * -1).argmax(1), labels(x[100:])])
    assert "100 of 1000 values differ" in complaint(labels, x, wrong, Loss("", share=0))
    assert "1 of 1 values differ" in complaint(labels, x[:1], wrong[:1], loss)


def test_a_small_object_may_not_vanish_from_a_mask():
    def mask(x):
        return x * 2 > 1

    x = torch.zeros(64, 64)
    x[:4, :4] = 5
    assert "every value is 0" in complaint(mask, x, x > 9, Loss("", share=0.5))
    assert "values differ" in complaint(mask, x, mask(x).flip(0), Loss("", share=0.1))


def test_pixels_are_judged_by_their_noise():
    def pixels(x):
        return (x * 255).to(torch.uint8)

    x = torch.rand(3, 16, 16) * 0.9
    loss = loss_of(pixels(x + 0.01).numpy(), pixels(x).numpy(), True)
    assert not complaint(pixels, x, pixels(x + 0.02), loss)
    assert "dB above the noise" in complaint(pixels, x, pixels(x / 2), loss)


def test_a_sparse_step_may_not_be_blank():
    want = np.zeros(100_000, np.uint8)
    want[::200] = 3
    assert quantised._difference(want * 0, want, quantised._BYTES)
    assert quantised._difference(want // 3, want, quantised._BYTES)
    got = want.copy()
    got[:2] += 1
    assert not quantised._difference(got, want, quantised._BYTES)


@pytest.fixture
def shifted_zero_point(monkeypatch):
    scaled = low_precision._scaled

    def wrong(s, request, axis, zero_point, epilogue):
        return scaled(s, request, axis, zero_point + 16, epilogue)

    return lambda: monkeypatch.setattr(low_precision, "_scaled", wrong)


def test_a_fault_far_below_an_8_bit_step_is_found_in_16_bits(shifted_zero_point):
    model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 8, 3)).eval()
    options = {"quantize": "16a4w", "calibration": images(4)}
    castiron.compile(model, *images(1), **options)
    shifted_zero_point()
    with pytest.raises(castiron.VerifyError, match="differs from the quantised graph"):
        castiron.compile(model, *images(1), **options)


def test_a_blank_example_does_not_hide_a_faulty_step(monkeypatch):
    detector, blank = Detector(), (torch.zeros(1, 3, 16, 16),)
    castiron.compile(detector, blank, quantize="int8", calibration=images(4))
    run = quantised.Stepper.call
    monkeypatch.setattr(
        quantised.Stepper, "call", lambda self, inputs: run(self, [x * 2 for x in inputs])
    )
    with pytest.raises(castiron.VerifyError, match="made-up inputs"):
        castiron.compile(detector, blank, quantize="int8", calibration=images(4))
