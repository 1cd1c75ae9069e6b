"""Whole compiles for AMX: which layers take it, and which build a system then runs."""

import re
import subprocess
from dataclasses import replace

import pytest
import torch
from checking import eager, layers, net
from runtime.test_devices import on_x86
from stages import captured, plan_of
from torch import nn
from torch.export import Dim

import castiron
from castiron._backends.cpu import targets
from castiron._quantise.exact_halves import halve_exact_weights
from castiron._reference.answers import decibels
from castiron._runtime.program import describe, from_bundle, poison

from . import emulation
from .emulation import AMX

APP = """#include <stdio.h>
#include "net/net.h"
static net_memory memory;
static float x[NET_FORWARD_IN_INPUT_COUNT], y[NET_FORWARD_OUT_OUTPUT_COUNT];
int main(void) {
  for (int i = 0; i < NET_FORWARD_IN_INPUT_COUNT; i++) x[i] = 1;
  const char *failure = net_forward(&memory, x, y);
  if (failure) fputs(failure, stderr);
  printf("%f", y[NET_FORWARD_OUT_OUTPUT_COUNT - 1]);
}
"""


def on_amx(program):
    return [layer.module for layer in layers(program) if "AMX" in layer.kernel]


def residual(m, x):
    x = m.stem(x)
    x = x + torch.nn.functional.silu(m.dense(x))
    return m.head(m.wide(x).relu().mean((2, 3)))


@pytest.mark.parametrize(
    ("options", "wanted", "least"),
    [
        ({"quantize": "int8"}, ["dense", "wide"], 30),
        ({"precision": "bfloat16"}, ["dense", "wide"], 45),
        ({"precision": "float16"}, ["wide"], 66),
    ],
    ids=["int8", "bfloat16", "float16"],
)
def test_large_layers_take_it_at_any_size(options, wanted, least, monkeypatch):
    parts = {"stem": nn.Conv2d(3, 64, 3, 2), "dense": nn.Conv2d(64, 64, 3, padding=1)}
    model = net(residual, **parts, wide=nn.Conv2d(64, 520, 1), head=nn.Linear(520, 40))
    x = torch.randn(1, 3, 21, 25)
    shapes = [{2: Dim("h", min=5, max=60), 3: Dim("w", min=5, max=50)}]
    options = options | ({"calibration": [(x,)]} if "quantize" in options else {})
    monkeypatch.setattr(targets, "resolve", lambda *_: [emulation.with_twins(AMX)])
    program = castiron.compile(model, (x,), dynamic_shapes=shapes, **options)
    assert set(wanted) <= set(on_amx(program)) <= {"dense", "wide"}
    poison(program)
    x = torch.randn(1, 3, 57, 8)
    assert decibels(program(x).numpy(), eager(model, x).numpy()) > least


@pytest.mark.parametrize(
    ("outputs", "side", "stride"), [(256, 8, 1), (160, 14, 1), (128, 28, 2)], ids=str
)
def test_the_build_beside_it_keeps_winograd_on_the_same_halves(outputs, side, stride):
    model, x = nn.Conv2d(256, outputs, 3, stride, 1).eval(), torch.randn(1, 256, side, side)
    model.weight.data[:4] *= 1e-3  # float16's denormals
    program = castiron.compile(model, (x,), precision="float16", target=[AMX.name, "x86_64-v3"])
    first, second = describe(program).bundle.builds
    assert "AMX" in "".join(layer.kernel for layer in first.routines[0].layers)
    assert "winograd" in "".join(layer.kernel for layer in second.routines[0].layers)
    assert first.weights.size < 0.55 * model.weight.nbytes


def test_float32_keeps_its_bits_though_its_weights_are_halves():
    model = nn.Linear(256, 256).half().float().eval()
    graph = halve_exact_weights(captured(model, torch.randn(64, 256)).graph)
    (kernel,) = (step.layer.kernel for step in plan_of(graph, AMX).steps)
    assert "float16" in kernel and "AMX" not in kernel


@pytest.fixture(scope="module")
def linear():
    torch.manual_seed(0)
    return torch.export.export(nn.Linear(128, 64).eval(), (torch.randn(64, 128),))


def test_a_file_of_small_layers_does_not_need_it():
    model, x = nn.Linear(128, 64).eval(), torch.randn(1, 128)
    program = castiron.compile(model, (x,), target=AMX.name, precision="float16", verify=False)
    assert "amx_tile" not in describe(program).bundle.builds[0].features


@pytest.fixture(scope="module")
def files(linear, tmp_path_factory):
    """With AMX alone, and with a build for any CPU too. Both have passed the check."""
    folder = tmp_path_factory.mktemp("amx")
    tiles, generic = targets.resolve(["x86_64-v4+amx", "generic"])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(targets, "resolve", lambda *_: [emulation.with_real_tiles(tiles), generic])
        both = castiron.compile(linear, precision="float16")
    both.save(folder / "both.iron")
    bundle = describe(both).bundle
    from_bundle(replace(bundle, builds=bundle.builds[:1])).save(folder / "alone.iron")
    return folder


@on_x86
@pytest.mark.parametrize(
    ("pretend", "target", "is_asked"),
    [
        ("", "x86_64-v4+amx", True),
        ("refusal", "generic", True),
        ("no-xcr0", "generic", False),
        ("no-cpu", "generic", False),
    ],
)
def test_the_runtime_takes_it_only_with_permission(files, pretend, target, is_asked):
    done, counts = emulation.run(
        "--model_path", files / "both.iron", "--self-test", pretend=pretend
    )
    assert done.returncode == 0 and f"its {target} code gives" in done.stdout
    assert bool(counts.requests) == is_asked


@on_x86
def test_a_refusal_is_explained(files):
    done, _ = emulation.run("--model_path", files / "alone.iron", pretend="refusal")
    assert done.returncode == 1 and "the system forbids AMX" in done.stderr
    assert "+amx" not in re.search("--target (.*)", done.stderr)[1]


@on_x86
def test_exported_c_asks_for_permission(linear, tmp_path):
    castiron.export(linear, to="c", path=tmp_path / "net", target=AMX.name, precision="float16")
    assert "-mamx-tile" in (tmp_path / "net/net.h").read_text()
    (tmp_path / "app.c").write_text(APP)
    flags = [*emulation.with_real_tiles(AMX).flags, "-O2", "-Wall", "-Wextra", "-Werror"]
    sources = ["app.c", *tmp_path.glob("net/src/*.c"), emulation.emulator_object()]
    command = ["gcc", *flags, "-Wno-psabi", *sources, "-Wl,--wrap=syscall", "-lm", "-o", "app"]
    subprocess.run(command, cwd=tmp_path, check=True)
    done, _ = emulation.run(program=tmp_path / "app")
    want = linear.module()(torch.ones(64, 128))[-1, -1].item()
    assert float(done.stdout.split()[0]) == pytest.approx(want, abs=2e-3)
    done, counts = emulation.run(program=tmp_path / "app", pretend="refusal")
    assert "forbids AMX" in done.stderr and not counts.products
