"""The low-precision kernels, built by GCC and compared with the same model's .iron file."""

import ctypes
import subprocess

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from checking import layers
from torch import nn

import castiron
from castiron._backends.cpu import targets
from castiron._reference.answers import decibels

APP = """#include "net/net.h"
static net_memory memory;
const char *run(const float *x, float *y) { return net_forward(&memory, x, y); }
"""


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("cache", torch.randn(1, 2, 40, 32))
        self.linear = nn.Linear(64, 24)

    def forward(self, query):
        return self.linear(F.scaled_dot_product_attention(query, self.cache, self.cache).flatten(1))


@pytest.mark.parametrize(
    ("make", "shape", "scheme", "kernels"),
    [
        (Decoder, (1, 2, 1, 32), "w4", ["block-quantised 4-bit", "decode attention"]),
        (lambda: nn.Conv2d(8, 8, 3), (1, 8, 4, 4), "int8", ["int8"]),
    ],
    ids=["w4", "int8"],
)
def test_gcc_builds_it_without_a_warning(tmp_path, make, shape, scheme, kernels):
    x = torch.randn(shape)
    model = torch.export.export(make().eval(), (x,))
    options = {"quantize": scheme, "calibration": [(x,)] if scheme == "int8" else None}
    program = castiron.compile(model, **options)
    assert all(any(name in layer.kernel for layer in layers(program)) for name in kernels)

    castiron.export(model, to="c", path=tmp_path / "net", **options)
    (tmp_path / "app.c").write_text(APP)
    flags = [*targets.native().flags, "-O2", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC"]
    sources = ["app.c", *tmp_path.glob("net/src/*.c")]
    subprocess.run(["gcc", *flags, *sources, "-lm", "-o", "app.so"], cwd=tmp_path, check=True)

    want = program(x.numpy())
    got = np.zeros_like(want)
    run = ctypes.CDLL(tmp_path / "app.so").run
    run.restype = ctypes.c_char_p
    assert run(x.numpy().ctypes, got.ctypes) is None
    assert decibels(got, want) > 50  # an input or two may round the other way
