"""Whole models for the target cuda, in the emulator."""

import copy
import os
import platform

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchvision
from checking import Function, assert_same, check, eager, layers, net
from delegates.models import BiFPN, level_sizes, levels
from random_programs import RandomProgram
from random_steps import MIXES
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.export import Dim

import castiron
from backends.cuda.running import assert_assembles, emulated, kernels  # noqa: F401
from castiron._backends.cuda import emulator
from castiron._backends.cuda.codegen import launcher
from castiron._reference.answers import decibels


def assert_near(got, want, least=55):
    for ours, theirs in zip(got, want, strict=True):
        assert decibels(np.asarray(ours), theirs.numpy()) > least


def test_the_bifpn_from_torchscript_in_float16(tmp_path, caplog):
    model = BiFPN(24)
    example, other = ([torch.randn(1, 24, 6 * n, 5 * n) for n in (4, 2, 1)] for _ in range(2))
    torch.jit.trace(model, example).save(tmp_path / "bifpn.pt")
    program = castiron.compile(tmp_path / "bifpn.pt", example, target="cuda", precision="float16")
    assert "checked in an emulator" in caplog.text
    program.save(tmp_path / "bifpn.iron")
    results = castiron.load(tmp_path / "bifpn.iron")(*(x.numpy() for x in other))
    assert_near(results, eager(model, *other))
    assert sum(name.startswith("float16 gemm") for name in kernels(program)) == 4
    assert not any("cast" in layer.operators[:1] for layer in layers(program))
    assert_assembles(program)


def test_dynamic_sizes_update_one_graph():
    model = BiFPN()
    program = castiron.compile(model, levels(), dynamic_shapes=level_sizes(), target="cuda")
    before = emulator.counts()
    for width in (9, 2, 5):
        assert_same(program(*(x := levels(width))), eager(model, *x))
    after = emulator.counts()
    assert after.graph_launches == before.graph_launches + 3
    assert after.graph_instantiations <= before.graph_instantiations + 1


@pytest.mark.parametrize("seed", range(int(os.environ.get("CASTIRON_TEST_PROGRAMS", "2"))))
@pytest.mark.parametrize("mix", MIXES)
def test_random_program(mix, seed):
    drawn = RandomProgram((mix, seed), MIXES[mix])
    model, (ours, theirs) = drawn.model(), (copy.deepcopy(drawn.args) for _ in range(2))
    try:
        program = castiron.compile(model, ours, target="cuda", verify=False)
        with torch.no_grad():
            assert_same((program(*ours), ours), (model(*theirs), theirs))
    except Exception as failure:
        failure.add_note(str(drawn))
        raise


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.towers = nn.ModuleList(
            nn.Sequential(nn.Conv2d(8, 8, k, padding="same"), nn.SiLU(), nn.Conv2d(8, 8, 1))
            for k in (1, 3, 5)
        )
        self.eval()

    def forward(self, x):
        return torch.cat([tower(x) for tower in self.towers], 1).amax(1)


def test_independent_branches_run_side_by_side_and_no_others(monkeypatch):
    found, find = [], launcher.dependencies
    monkeypatch.setattr(launcher, "dependencies", lambda *x: found.append(find(*x)) or found[-1])
    x = torch.randn(1, 9, 11, 8).permute(0, 3, 1, 2)
    check(Towers(), x, target="cuda")
    depths = []
    for earlier in found[0]:
        depths.append(1 + max((depths[n] for n in earlier), default=0))
    assert sorted(depths)[-7:] == [max(depths) - n for n in (2, 2, 2, 1, 1, 1, 0)]

    monkeypatch.setattr(launcher, "dependencies", lambda launches, _: [[] for _ in launches])
    with pytest.raises(AssertionError):
        check(Towers(), x, target="cuda")


def test_control_flow_and_nms_are_host_steps():
    def model(boxes, scores):
        kept = torchvision.ops.nms(boxes, scores, 0.3)
        (halved,) = torch.while_loop(lambda x: x.max() > 0.1, lambda x: (x / 2,), (scores,))
        return boxes[kept], torch.cond(scores.sum() > 20, torch.sin, torch.cos, (halved,))

    def inputs(scale):
        corners = torch.rand(30, 2)
        return torch.cat([corners, corners + 0.4], 1), torch.rand(30) * scale

    program = castiron.compile(Function(model), inputs(1), target="cuda")
    assert {"host nms", "host branch", "host bind a size"} <= set(kernels(program))
    for scale in (0.01, 9):
        assert_same(program(*(x := inputs(scale))), eager(model, *x))


def test_state_stays_on_the_device_and_a_fault_names_its_layer():
    def forward(self, ids):
        return self.total.add_(self.table(ids).sum(0)) * 2

    model = net(forward, table=nn.Embedding(10, 6), total=torch.ones(6))
    shapes = ({0: Dim("count", min=0, max=9)},)
    program = castiron.compile(model, (torch.arange(3),), dynamic_shapes=shapes, target="cuda")
    with pytest.raises(castiron.RunError, match="an index is out of range"):
        program(torch.tensor([1, 10]))
    program.reset()
    for ids in (torch.tensor([9, 0]), torch.arange(0), torch.arange(9)):
        assert_same(program(ids), eager(model, ids))


def test_a_value_that_halves_cannot_hold_stays_in_float32():
    model = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 4)).eval()
    model[0].bias.data.fill_(1e6)
    x = torch.randn(5, 16)
    program = castiron.compile(model, (x,), target="cuda", precision="float16")
    assert [name.split()[0] for name in kernels(program) if "gemm" in name] == [
        "float16",
        "float32",
    ]
    assert_near([program(x)], [eager(model, x)])


def test_one_file_takes_the_gpu_where_there_is_one(tmp_path):
    model, x = nn.Linear(20, 9).eval(), torch.randn(3, 20)
    options = {"target": ["generic", "cuda"], "precision": "float16"}
    castiron.compile(model, (x,), **options).save(file := tmp_path / "both.iron")
    for gpu, chosen in [(emulator.Gpu(), "cuda"), (emulator.Gpu(capability=75), "generic")]:
        with emulator.running(gpu):
            program = castiron.load(file)
            assert program.target == chosen
            assert_near([program(x)], [eager(model, x)])
            assert castiron.verify(program, model, (x,))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"quantize": "w8"}, "no kernels for w8"),
        ({"precision": "bfloat16"}, "no kernels for bfloat16"),
        ({"delegates": ["onnxruntime"]}, "takes regions from a CPU's code"),
    ],
)
def test_what_has_no_gpu_kernels_is_refused(options, words):
    with pytest.raises(castiron.CompileError, match=words):
        castiron.compile(Function(F.relu), (torch.ones(3),), target="cuda", **options)


def test_an_export_holds_no_gpu_code(tmp_path):
    with pytest.raises(castiron.CompileError, match=r"Only a \.iron file holds code for a GPU"):
        castiron.export(Function(F.relu), (torch.ones(3),), to="c", path=tmp_path, target="cuda")


def test_a_host_of_another_architecture(caplog):
    other = "aarch64" if platform.machine() == "x86_64" else "x86_64"
    program = castiron.compile(Function(F.relu), (torch.ones(3),), target=f"cuda-{other}")
    assert f"cannot run {other} code" in caplog.text
    with pytest.raises(castiron.LoadError, match=f"is for {other}"):
        program(torch.ones(3))


def test_only_layers_and_residuals_see_a_rounded_value():
    def forward(self, x):
        time, offset, hidden = x * 1000, x + 3000, self.first(x).relu()
        layers = self.second(time) + self.second(offset[:, :8]), hidden + self.second(hidden)
        return *layers, (time * 3).sin(), offset - 3000.5

    model, x = net(forward, first=nn.Linear(8, 8), second=nn.Linear(8, 8)), torch.rand(5, 8)
    program = castiron.compile(model, (x,), target="cuda", precision="float16")
    got, want = program(x), eager(model, x)
    assert_near(got[:2], want[:2])
    assert_same(got[2:], want[2:])
    assert ("linear", "relu", "cast") in [layer.operators for layer in layers(program)]


def test_a_model_on_another_device_is_refused():
    with FakeTensorMode():
        model = net(lambda self, x: x + self.weight)
        model.weight = nn.Parameter(torch.empty(2, device="cuda"), requires_grad=False)
    with pytest.raises(castiron.CompileError, match=r"'weight' is on cuda:0\. Compile model\.cpu"):
        castiron.compile(model, (torch.ones(2),), target="cuda")


def test_kernels_that_differ_only_in_alignment_keep_their_own_twins():
    for start in (0, 1):
        check(lambda x, start=start: x.narrow(2, start, 2), torch.randn(5, 5, 5), target="cuda")
