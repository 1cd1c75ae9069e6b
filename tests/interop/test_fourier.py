"""FFTs and complex tensors, wherever else a model can go."""

import subprocess

import numpy as np
import pytest
import torch
from backends.cuda.running import emulated  # noqa: F401
from checking import Function, assert_same, eager, net
from torch import fft, nn
from torch.export import Dim

import castiron
from castiron._reference.answers import decibels
from castiron._reference.tensors import as_pairs
from castiron._support.onnx_packages import onnx_runtime
from interop.c.test_export import WARNINGS
from interop.pte.test_rewrites import cleaned_and_checked

WINDOW = torch.hamming_window(20)
SHAPES = (({1: Dim.DYNAMIC(min=40, max=140)},),)


def transforms(x):
    z = torch.stft(x, 20, 6, window=WINDOW, return_complex=True)
    return (
        torch.istft(z * 1j, 20, 6, window=WINDOW),
        torch.stft(x, 20, 9, window=WINDOW, normalized=True, return_complex=True).abs(),
        fft.ifft(torch.complex(x, x.flip(0))),
        fft.irfft(fft.rfft(x[:, :37], 150), 9),
    )


def signals():
    return [torch.randn(2, length) for length in (60, 40, 134)]


def as_ports(results):
    return tuple(map(as_pairs, results))


@pytest.mark.slow
def test_cuda():
    calls = signals()
    options = {"dynamic_shapes": SHAPES, "target": "cuda", "verify": False}
    program = castiron.compile(Function(transforms), (calls[0],), **options)
    for x in calls[1:]:
        assert_same(program(x), transforms(x))


def test_onnx(tmp_path):
    calls, path = signals(), tmp_path / "model.onnx"
    castiron.export(Function(transforms), (calls[0],), to="onnx", path=path, dynamic_shapes=SHAPES)
    session = onnx_runtime().InferenceSession(path)
    for x in calls:
        got = session.run(None, {session.get_inputs()[0].name: x.numpy()})
        assert_same(tuple(map(torch.from_numpy, got)), as_ports(transforms(x)))


def test_the_graph_for_executorch():
    cleaned_and_checked(lambda x: as_ports(transforms(x)), torch.randn(2, 131))


APPLICATION = """
#include <complex.h>
#include <stdio.h>
#include "model/model.h"
static model_memory memory;
int main(void) {
  float complex in[3 * 67], out[3 * 34];
  if (fread(in, sizeof in, 1, stdin) != 1) return 1;
  model_reset(&memory);
  if (model_forward(&memory, (const float *)in, (float *)out)) return 2;
  return fwrite(out, sizeof out, 1, stdout) != 1;
}
"""


def test_c_passes_its_own_complex_numbers(tmp_path):
    model, z = (
        Function(lambda z: fft.rfft(fft.irfft(fft.fft(z), 66))),
        torch.randn(3, 67) * (1 + 2j),
    )
    castiron.export(model, (z,), to="c", path=tmp_path / "model", verify=False)
    (tmp_path / "app.c").write_text(APPLICATION)
    flags = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    sources = ["app.c", *tmp_path.glob("model/src/*.c")]
    command = ["gcc", "-std=c11", "-Wno-psabi", *flags, *WARNINGS, *sources, "-lm", "-o", "app"]
    subprocess.run(command, cwd=tmp_path, check=True)
    got = subprocess.check_output(tmp_path / "app", input=z.numpy().tobytes())
    assert_same(torch.tensor(np.frombuffer(got, np.complex64).reshape(3, 34)), model(z))


def test_quantising_leaves_the_transforms_alone():
    def forward(self, z):
        return fft.rfft(self.linear(fft.irfft(z)))

    model = net(forward, linear=nn.Linear(64, 64))
    z, *samples = torch.randn(9, 16, 33, dtype=torch.complex64)
    program = castiron.compile(
        model, (z,), quantize="int8", calibration=[x.numpy() for x in samples]
    )
    assert decibels(*(as_pairs(x).numpy() for x in (program(z), eager(model, z)))) > 30
