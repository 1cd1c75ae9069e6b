"""torch.fft, stft and istft."""

import functools

import pytest
import torch
from checking import Function, assert_same, check, eager, layers, net
from torch import fft, istft, nn
from torch.export import Dim

import castiron
from frontends.operators.together import check_all, compiled

KINDS = ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft")
spectrogram = functools.partial(torch.stft, return_complex=True)


def check_calls(functions, calls, shapes):
    model, program = compiled(functions, *calls[0], dynamic_shapes=(shapes,))
    for call in calls:
        assert_same(program(*call), eager(model, *call))


def test_every_function_with_its_options():
    def call(name, **options):
        takes_real = name.startswith(("rfft", "ihfft"))
        return lambda x, z: getattr(fft, name)(x if takes_real else z, **options)

    functions = {}
    for kind, norm in zip(KINDS, ["ortho", "forward", None] * 2, strict=True):
        functions[kind] = call(kind)
        functions[f"{kind} padded"] = call(kind, n=9, dim=1, norm="forward")
        functions[f"{kind}2"] = call(f"{kind}2", s=(4, 7), norm=norm)
        functions[f"{kind}n"] = call(f"{kind}n", s=(-1, 4), dim=(2, 0), norm="ortho")
    functions |= {
        "all axes of a real tensor": lambda x, _: fft.fftn(x),
        "inverse of a real tensor": lambda x, _: fft.ifft2(x.mT),
        "integers": lambda x, _: fft.rfft((x * 9).int()),
        "shifted": lambda _, z: fft.fftshift(fft.fft2(z.conj())),
        "float64": lambda x, _: fft.irfft(fft.rfft(x.double()).square(), 7),
    }
    check_all(functions, torch.rand(3, 5, 6), torch.randn(3, 5, 6, dtype=torch.complex64))


def test_a_dynamic_length():
    def convolve(x):
        length = x.shape[1]
        response = torch.arange(length).mul(-0.1).exp()[:, None]
        product = fft.rfft(x, 2 * length, 1) * fft.rfft(response, 2 * length, 0)
        return fft.irfft(product, 2 * length, 1)[:, :length]

    functions = {
        "convolution": convolve,
        "mixing": lambda x: fft.fftn(x, dim=(1, 2)).real,
        "odd or even": lambda x: fft.irfft(fft.rfft(x, dim=1, norm="ortho"), x.shape[1], 1),
        "float64": lambda x: fft.rfft(x[..., 0].double()),
        "frequencies": lambda x: fft.fftshift(fft.fftfreq(x.shape[1], 0.1)) * x[0, :, 0],
        "low pass": lambda x: fft.rfft(x.mT) * (fft.rfftfreq(x.shape[1]) < 0.21),
        "hann": lambda x: fft.rfft(x.mT * torch.hann_window(x.shape[1])),
        "hamming": lambda x: torch.hamming_window(x.shape[1] - 2, False),
        "blackman": lambda x: torch.blackman_window(x.shape[1], dtype=torch.float64),
        "fixed": lambda x: fft.rfft(x, 300, 1),
    }
    calls = [(torch.randn(n % 3 + 2, n, 6),) for n in (24, 4, 5, 67, 134, 256, 299)]
    check_calls(functions, calls, ({0: Dim.DYNAMIC(max=4), 1: Dim.DYNAMIC(min=4, max=299)},))


@pytest.mark.filterwarnings("ignore:A window was not provided", "ignore:stft with return_complex")
def test_stft_with_its_options():
    hann, chirp = torch.hann_window(20), torch.polar(torch.rand(32), torch.rand(32))
    functions = {
        "defaults": lambda x: spectrogram(x, 32),
        "short window": lambda x: spectrogram(x[0], 33, 7, 20, hann, normalized=True),
        "both sides": lambda x: spectrogram(x, 20, 30, window=hann, onesided=False, center=False),
        "zeros": lambda x: spectrogram(x, 32, 9, 11, pad_mode="constant"),
        "aligned": lambda x: spectrogram(x, 32, 8, 20, hann, False, align_to_window=True),
        "complex window": lambda x: spectrogram(x, 32, 8, window=chirp, pad_mode="circular"),
        "complex signal": lambda x: spectrogram(x * 1j + x.flip(1), 20, window=hann),
        "window from data": lambda x: spectrogram(x, 16, window=x[1, :32:2]),
        "pairs": lambda x: torch.stft(x, 20, window=hann, return_complex=False),
    }
    check_all(functions, torch.rand(2, 1100) - 0.3)


@pytest.mark.filterwarnings("ignore:A window was not provided", "ignore:The length of signal")
def test_istft_with_its_options():
    window = torch.hamming_window(12)
    functions = {
        "imported by name": lambda z: istft(z[:, :9], 16, length=50),
        "defaults": lambda z: torch.istft(z[:, :9], 16),
        "uneven hop": lambda z: torch.istft(z[0, :9], 16, 5, 12, window, normalized=True),
        "cut": lambda z: torch.istft(z[:, :7], 12, 4, window=window, center=False, length=30),
        "padded": lambda z: torch.istft(z, 12, 12, window=window, length=200),
        "complex": lambda z: torch.istft(z, 12, 3, window=window, return_complex=True),
    }
    check_all(functions, torch.randn(2, 12, 11, dtype=torch.complex64))


def test_istft_needs_windows_that_overlap():
    model = Function(lambda z, window: istft(z, 8, 4, window=window, center=False))
    z = torch.randn(5, 6, dtype=torch.complex64)
    program = check(model, z, torch.hamming_window(8))
    for run in (model, program):
        with pytest.raises((RuntimeError, castiron.RunError), match="overlap"):
            run(z, torch.hann_window(8))


@pytest.mark.slow
def test_a_denoiser_at_any_length():
    def forward(self, wave):
        z = spectrogram(wave, 400, 160, window=self.window)
        z = torch.polar(z.abs() * self.gate(z.abs()).sigmoid(), z.angle())
        same = istft(z, 400, 160, window=self.window, length=wave.shape[1])
        return same, torch.istft(z, 400, 160, window=self.window)

    model = net(forward, window=torch.hamming_window(400), gate=nn.Conv1d(201, 201, 1))
    shapes = ({0: Dim("batch", max=3), 1: Dim("samples", min=400, max=9000)},)
    program = castiron.compile(model, (torch.randn(2, 3000),), dynamic_shapes=shapes)
    for shape in ((1, 400), (3, 1279), (2, 9000)):
        assert_same(program(wave := torch.randn(shape)), eager(model, wave))


@pytest.mark.parametrize(
    ("finish", "steps"),
    [
        (lambda z: z[..., :-1].abs() ** 2, 1),
        (lambda z: z.reshape(2, 1, 17, -1).abs(), 0),
        (lambda z: z.real.square() + z.imag.square(), 0),
        (lambda z: torch.view_as_real(z).pow(2).sum(-1), 0),
        (lambda z: torch.view_as_real(z[0]).pow(2).sum(-1), 1),
        (lambda z: z.abs() + z.real, 1),
        (lambda z: z[:, 1:].real ** 2 + z[:, :-1].imag ** 2, 1),
    ],
)
def test_the_kernel_takes_the_window_and_the_power(finish, steps):
    window = torch.hann_window(32)
    model = Function(lambda x: finish(spectrogram(x, 32, window=window, center=False)))
    kernels = [layer.kernel for layer in layers(check(model, torch.randn(2, 200)))]
    assert (kernels[0], len(kernels)) == ("fft", 1 + steps)
