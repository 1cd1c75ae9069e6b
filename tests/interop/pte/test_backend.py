"""castiron as a backend of ExecuTorch."""

import os
import subprocess
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from checking import assert_same, eager
from torch import nn
from torch.export import Dim

from castiron._interop.pte.backend_library import against_installed
from castiron.executorch import BACKEND_SOURCE, CastironPartitioner
from interop.pte.lowering import lower, run


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.SiLU())
        self.register_buffer("calls", torch.zeros(1))
        self.eval()

    def forward(self, x):
        self.calls += 1
        y = self.block(x)
        tokens = y.flatten(2).mT
        attended = F.scaled_dot_product_attention(tokens, tokens, tokens)
        return F.interpolate(y, scale_factor=2), attended.argmax(-1)


def test_a_whole_model_with_channels_last_is_one_delegate(tmp_path):
    model, path = Detector(), tmp_path / "model.pte"
    example, unseen = (
        x.contiguous(memory_format=torch.channels_last) for x in torch.randn(2, 1, 4, 4, 4)
    )
    method = lower(model, (example,), path, CastironPartitioner())
    assert method.delegates == {"CastironBackend": 1}
    assert set(method.operators) <= {"aten::copy_"}  # of the state, which ExecuTorch keeps
    assert_same(run(path, [unseen], with_castiron=True)[0], eager(model, unseen))


def test_a_region_that_divides_by_an_integer(tmp_path):
    args, path = (torch.tensor([7, -9]), torch.tensor([2, 4])), tmp_path / "model.pte"
    assert not lower(torch.remainder, args, path, CastironPartitioner()).operators
    assert_same(run(path, args, with_castiron=True)[0], (torch.remainder(*args),))


class Mixed(nn.Module):
    """The partitioner leaves complex tensors to ExecuTorch: here, between two regions."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 3)
        self.eval()

    def forward(self, x):
        return torch.view_as_real(torch.fft.rfft(self.linear(x))).tanh()


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    model, path = Mixed(), tmp_path_factory.mktemp("pte") / "mixed.pte"
    shapes = ({0: Dim("rows", min=1, max=5)},)
    method = lower(model, (torch.randn(3, 4),), path, CastironPartitioner(), dynamic_shapes=shapes)
    assert method.delegates == {"CastironBackend": 2}
    return model, path


@pytest.mark.slow
def test_a_cpp_application_under_sanitizers(mixed, tmp_path):
    """It has dynamic sizes, and an operator that stays with ExecuTorch."""
    (model, path), (flags, libraries) = mixed, against_installed()
    compiler = ["g++", "-std=c++17", "-fsanitize=address,undefined", "-fno-sanitize=vptr"]
    strict = ["-fno-sanitize-recover=all", "-Wall", "-Wextra", "-Wshadow", "-Werror"]
    kernels = Path(libraries[0]).with_name("libexecutorch_kernels_optimized.so")
    folders = {Path(x).parent for x in libraries} | {Path(torch.__file__).parent / "lib"}
    linking = ["-Wl,--no-as-needed", *libraries, kernels, *(f"-Wl,-rpath,{x}" for x in folders)]
    sources = Path(__file__).with_name("app.cpp"), BACKEND_SOURCE
    subprocess.run(
        [*compiler, *strict, *flags, *sources, *linking, "-o", tmp_path / "app"], check=True
    )

    def app(path, *rows):
        environment = {**os.environ, "ASAN_OPTIONS": "detect_leaks=0"}
        command = [tmp_path / "app", path, *map(str, rows)]
        return subprocess.run(command, capture_output=True, text=True, env=environment)

    done = app(path, 5, 1, 2)
    assert done.returncode == 0, done.stderr
    want = [eager(model, torch.arange(rows * 4.0).reshape(rows, 4)) for rows in (5, 1, 2)]
    assert_same(torch.tensor(list(map(float, done.stdout.split()))), torch.cat(want).flatten())

    damaged = tmp_path / "damaged.pte"
    damaged.write_bytes(path.read_bytes().replace(b"dim_orders", b"dim_ordens"))
    done = app(damaged, 2)
    assert done.returncode == 0x23 and "castiron: " in done.stderr
