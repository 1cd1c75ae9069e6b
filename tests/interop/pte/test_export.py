"""`castiron.export(to="pte")`. Lowering takes seconds, so each model here shows several things."""

import sys
import zipfile

import pytest
import torch
import torch.nn.functional as F
from checking import Function, assert_same, eager
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from stages import captured
from torch import nn
from torch.export import Dim

import castiron
from castiron._interop.pte.backends import Xnnpack
from castiron._interop.pte.calls import Calls, exported
from castiron._interop.pte.quantising import quantised
from castiron._quantise.recipe import Recipe
from castiron._reference.answers import decibels, error
from interop.pte.lowering import first_method, lower, run

pytestmark = pytest.mark.usefixtures("in_process")


class Pitfalls(nn.Module):
    """The first two results are EfficientDet's head: one convolution, and a norm for each level."""

    def __init__(self):
        super().__init__()
        self.shared = nn.Conv2d(3, 4, 1)
        self.norms = nn.ModuleList(nn.BatchNorm2d(4) for _ in range(2))
        self.norms[1].running_mean += 1
        self.eval()

    def forward(self, fine, coarse):
        first, second = self.norms[0](self.shared(fine)), self.norms[1](self.shared(coarse))
        resized = F.interpolate(first, scale_factor=1.7, mode="bilinear")
        return first, second, first.softmax(-1), resized


@pytest.mark.slow
def test_what_executorch_lowers_wrongly_comes_out_right(tmp_path):
    model, path = Pitfalls(), tmp_path / "model.pte"
    example, unseen = ((torch.randn(1, 3, 6, 6), torch.randn(1, 3, 3, 3)) for _ in range(2))
    want = eager(model, *unseen)

    lower(model, example, path, XnnpackPartitioner())
    errors = [error(a.numpy(), b.numpy()) for a, b in zip(run(path, unseen)[0], want, strict=True)]
    assert errors[0] < 1e-5 and min(errors[1:]) > 1e-2

    castiron.export(model, example, to="pte", path=path)
    assert_same(run(path, unseen)[0], want)
    assert "aten::convolution.out" not in first_method(path).operators


@pytest.mark.slow
def test_a_volume_runs_in_xnnpack(tmp_path):
    """As SegResNet. ExecuTorch has no 3-D convolution: see test_commands.py."""
    layers = nn.Conv3d(2, 4, 2), nn.Upsample(scale_factor=24, mode="trilinear"), nn.GroupNorm(2, 4)
    model = nn.Sequential(*layers).eval()
    path, (example, unseen) = tmp_path / "model.pte", torch.randn(2, 1, 2, 3, 4, 5)
    castiron.export(model, (example,), to="pte", path=path)
    assert_same(run(path, [unseen])[0], (eager(model, unseen),))
    assert first_method(path).operators == {"aten::native_layer_norm.out": 1}


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.tensor([5.0, 7.0]))
        self.eval()

    def forward(self, x):
        before = self.total.clone()
        self.total += x.sum(0)
        return {"before": before, "rows": x[1:]}


def test_portable_with_state_a_dynamic_size_and_an_etrecord(tmp_path):
    path, record = tmp_path / "model.pte", tmp_path / "model.etrecord"
    options = {"backend": "portable", "etrecord": record}
    options["dynamic_shapes"] = ({0: Dim("rows", min=3, max=6)},)
    castiron.export(Counter(), (torch.randn(4, 2),), to="pte", path=path, **options)

    model, calls = Counter(), [[torch.randn(rows, 2)] for rows in (6, 3)]
    assert_same(run(path, *calls), [tuple(model(*call).values()) for call in calls])
    assert first_method(path).delegates == {}
    with zipfile.ZipFile(record) as archive:
        assert "debug_handle_map" in archive.namelist()
        assert any(b"test_export.py" in archive.read(name) for name in archive.namelist())


@pytest.mark.slow
def test_int8_runs_on_integers_but_for_what_is_kept(tmp_path, caplog):
    layers = nn.Conv2d(64, 64, 3), nn.ReLU6(), nn.Conv2d(64, 16, 3)
    model, path = nn.Sequential(*layers).eval(), tmp_path / "model.pte"
    *calibration, unseen = ((x,) for x in torch.randn(5, 1, 64, 6, 6))
    options = {"quantize": "int8", "calibration": calibration, "keep_float": ["2"]}
    castiron.export(model, calibration[0], to="pte", path=path, **options)

    assert 25 < decibels(run(path, unseen)[0][0].numpy(), eager(model, *unseen).numpy()) < 60
    least = layers[0].weight.numel() + layers[2].weight.nbytes
    assert least < path.stat().st_size < least + 8000
    assert first_method(path).operators == {}
    assert "above its noise" in caplog.text


@pytest.mark.slow
def test_a_quantised_classifier(tmp_path):
    layers = nn.Conv2d(3, 8, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4)
    model, path = nn.Sequential(*layers).eval(), tmp_path / "model.pte"
    *data, unseen = ((x,) for x in torch.rand(5, 2, 3, 4, 4))
    castiron.export(model, data[0], to="pte", path=path, quantize="int8", calibration=data)
    assert decibels(run(path, unseen)[0][0].numpy(), eager(model, *unseen).numpy()) > 25


def test_int8_leaves_a_masked_attention_its_scores():
    first, last = nn.Linear(8, 8), nn.Linear(8, 8)
    args = torch.randn(1, 5, 8), torch.ones(5, 5).triu() > 0
    model = Function(
        lambda x, mask: last(F.scaled_dot_product_attention(*[3 * first(x)] * 3, mask))
    )
    graph = captured(model, *args).graph
    program, recipe = exported(Calls(graph), graph, args), Recipe("int8", "float32", [args], ())
    module = quantised(program, graph, Xnnpack("native", "int8"), recipe, [args])
    assert decibels(eager(module, *args)[0].numpy(), eager(model, *args).numpy()) > 25


def test_quantising_keeps_a_dynamic_size(tmp_path):
    model, path, x = nn.Linear(8, 4).eval(), tmp_path / "model.pte", torch.randn(4, 8)
    options = {"quantize": "int8-dynamic", "dynamic_shapes": ({0: Dim("rows", max=4)},)}
    castiron.export(model, (x[:2],), to="pte", path=path, **options)
    assert 25 < decibels(run(path, [x])[0][0].numpy(), eager(model, x).numpy()) < 70


def test_a_branch_on_a_size_is_refused(tmp_path):
    model = Function(lambda x: x + 1 if x.shape[0] != 5 else x - 1)
    options = {"backend": "portable", "dynamic_shapes": (({0: Dim.DYNAMIC(max=8)},),)}
    with pytest.raises(castiron.CompileError, match="depends on data or on a dynamic size"):
        castiron.export(model, (torch.randn(3),), to="pte", path=tmp_path / "model.pte", **options)
    assert not list(tmp_path.iterdir())


def test_a_wrong_program_is_not_written(tmp_path, monkeypatch):
    path = tmp_path / "model.pte"
    path.write_text("mine")
    monkeypatch.setattr("castiron._interop.pte.calls.call", lambda op, node, x: x.cos())
    with pytest.raises(castiron.VerifyError, match=r"output: error .*\nNothing was written"):
        castiron.export(
            Function(torch.sin), (torch.randn(3),), to="pte", path=path, backend="portable"
        )
    assert [x.read_text() for x in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (torch.sin, {"backend": "tpu"}, "no backend 'tpu'"),
        (torch.sin, {"quantize": "w4"}, "xnnpack backend takes .*int8-dynamic"),
        (torch.sin, {"target": "aarch64"}, "takes no target"),
        (torch.sin, {"precision": "float16"}, "not for a .pte"),
        (torch.sin, {"etrecord": "model.pte"}, "would overwrite"),
        (torch.sin, {"quantize": "int8-dynamic"}, "suits no layer"),
        (torch.sin, {"backend": "qnn"}, "needs the chip as target, as SM8650"),
        (torch.sin, {"backend": "qnn", "target": "SM8650"}, "Qualcomm's .* QNN_SDK_ROOT is not"),
        (torch.sin, {"backend": "nxp", "target": "imxrt700"}, "takes quantize='int8'"),
        (torch.sin, {"backend": "nxp", "target": "imxrt700", "quantize": "int8"}, "eIQ Neutron"),
        (lambda x: x[x > 0], {}, "checking.py.* depends on data"),
        (lambda x: x.add_(1), {}, "writes to an input"),
    ],
)
def test_refusals(function, options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("QNN_SDK_ROOT", "")
    with pytest.raises(castiron.CompileError, match=message):
        castiron.export(
            Function(function), (torch.randn(3),), to="pte", path="model.pte", **options
        )
    assert not any(tmp_path.iterdir())
    assert "executorch.backends.qualcomm.utils" not in sys.modules
