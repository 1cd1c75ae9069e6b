"""The FFT kernel, against PyTorch in float64."""

import pytest
import torch
from checking import Function
from stages import (
    TARGETS,
    bundled,
    captured,
    name_of,
    run_at_every_thread_count,
    run_poisoned,
    runnable,
)
from torch import fft

import castiron
from backends.cpu.arm.emulation import AARCH64, emulate

ACCURACY = 1e-6  # of a row's largest bin. PyTorch's float32 is within about 3e-7.


def assert_accurate(model, got, args):
    precise = model(*(x.to(torch.promote_types(x.dtype, torch.float64)) for x in args))
    for place, (ours, want) in enumerate(zip(got, precise, strict=True)):
        within = (ours - want).abs() <= ACCURACY * want.abs().amax(-1, keepdim=True)
        assert (within | want.isnan()).all(), f"output {place}"


@pytest.fixture(scope="module")
def lengths_and_layouts():
    """Each radix, primes on both sides of Bluestein's threshold, and each way to load and store."""

    def model(x, z):
        lengths = (1, 2, 105, 122, 134, 1009, 2048)
        kinds = ((fft.rfft, x), (fft.ifft, z), (fft.irfft, z))
        return (
            *(function(signal, n) for n in lengths for function, signal in kinds),
            fft.rfft(x.T.contiguous(), dim=0).T,
            fft.fft(z.mT.contiguous(), dim=0).mT,
            fft.rfft(x[:, ::3]),
            fft.rfft(x[:, :36].unflatten(1, (3, 3, 2, 2))[:, ::2, ::2].transpose(0, 3)),
            fft.fft(torch.complex(x, x[:, :1])).abs(),
        )

    loudness = torch.logspace(-12, 12, 19)[:, None]
    x, z = torch.randn(19, 70) * loudness, torch.randn(19, 70, dtype=torch.complex64) * loudness
    x[3], x[4, 0] = 0, torch.nan
    return model, captured(model, x, z), (x, z)


@pytest.mark.parametrize("target", TARGETS, ids=name_of)
def test_rows_are_accurate_and_independent(lengths_and_layouts, target):
    model, capture, args = lengths_and_layouts
    got = run_at_every_thread_count(bundled(capture, runnable(target)), args)
    assert_accurate(model, got, args)


@pytest.mark.slow
def test_arm_under_qemu(lengths_and_layouts, monkeypatch):
    model, capture, args = lengths_and_layouts
    emulate(monkeypatch)
    assert_accurate(model, run_poisoned(bundled(capture, AARCH64), args), args)


def test_long_signals():
    def model(x):
        return fft.rfft(x), fft.fft(x[:20011]), fft.irfft(fft.fft(x[:8193]) * 1j)

    x = torch.randn(48000)
    assert_accurate(model, castiron.compile(Function(model), (x,), verify=False)(x), (x,))


def test_the_phase_of_real_bins_and_of_silence():
    x = torch.stack([-torch.rand(16), torch.zeros(16)])
    x[0, ::2] -= 1
    got = castiron.compile(Function(lambda x: fft.rfft(x).angle()), (x,), verify=False)(x)
    assert got[0, 0] == got[0, -1] == torch.tensor(torch.pi)
    assert not got[1].any()
