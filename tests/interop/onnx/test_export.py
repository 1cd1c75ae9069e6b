"""What an ONNX export writes, checks and refuses."""

import importlib.util
import os
import re
from collections import Counter

import onnx
import pytest
import torch
import torch.nn.functional as F
from checking import Function, assert_same, eager, net
from onnx.reference import ReferenceEvaluator
from quantise.models import Detector, Tagger, images
from torch import nn
from torch.export import Dim

import castiron
from castiron._cli import main
from castiron._interop.onnx import model as onnx_model
from castiron._interop.onnx import pointwise
from castiron._reference.answers import decibels
from castiron._support.notes import tell
from interop.onnx.test_operators import run


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def exported(path, model, *args, **options):
    castiron.export(model, args, to="onnx", path=path, **options)
    return onnx.load(path, load_external_data=False).graph


def dims(port):
    return [dim.dim_param or dim.dim_value for dim in port.type.tensor_type.shape.dim]


def test_a_model_is_clean_and_its_dimensions_keep_their_names(path):
    model, sizes = Detector(), ({0: Dim("batch", max=4), 3: 4 * Dim("tiles", min=2, max=9)},)
    graph = exported(path, model, torch.randn(2, 3, 16, 24), dynamic_shapes=sizes)
    assert [(x.name, dims(x)) for x in graph.input] == [("x", ["batch", 3, 16, "tiles * 4"])]
    assert [(x.name, dims(x)) for x in graph.output] == [("output", ["batch", 5, 8, "tiles * 2"])]
    kinds = Counter(node.op_type for node in graph.node)
    assert (kinds["Conv"], kinds["Clip"], kinds["Split"], kinds["Resize"]) == (7, 1, 2, 1)
    assert not kinds.keys() & {"BatchNormalization", "Constant", "Shape", "Slice"}
    assert graph.node[0].name == "stem.0/Conv"
    x = torch.randn(3, 3, 16, 36)
    assert_same(run(path, x), (eager(model, x),))


def test_outputs_that_no_node_of_their_own_makes(path):
    class Passing(nn.Module):
        def forward(self, x):
            y = x + 1
            return {"x": x, "y": y, "again": y, "known": torch.ones(300, 300)}

    x = torch.randn(3)
    graph = exported(path, Passing().eval(), x)
    assert [port.name for port in graph.output] == ["x_2", "y", "again", "known"]
    assert path.stat().st_size < 2000
    assert_same(run(path, x), (x, x + 1, x + 1, torch.ones(300, 300)))


@pytest.mark.parametrize(
    ("scheme", "weights", "least"),
    [
        ("int8", "INT8", 20),
        ("16a4w", "INT4", 10),
        ("int8-dynamic", "INT8", 30),
        ("w8", "INT8", 30),
        ("w4", "INT4", 15),
    ],
)
def test_quantised_graphs_become_qdq(path, scheme, weights, least):
    model, x, data = Tagger(), torch.randint(600, (2, 7)), None
    if scheme in ("int8", "16a4w"):
        model, x, data = Detector(), images(1)[0][0], images(4)
    graph = exported(path, model, x, quantize=scheme, calibration=data)
    makers = {name: node for node in graph.node for name in node.output}
    stored = {x.name: onnx.TensorProto.DataType.Name(x.data_type) for x in graph.initializer}
    _, second, *_ = (node for node in graph.node if node.op_type in ("Conv", "MatMul"))
    activation, weight = (makers[name] for name in second.input[:2])
    assert (weight.op_type, stored[weight.input[0]]) == ("DequantizeLinear", weights)
    if not scheme.startswith("w"):
        assert makers[activation.input[0]].op_type == "QuantizeLinear"
    roundings = (node for node in graph.node if node.op_type == "QuantizeLinear")
    sources = (makers[node.input[0]] for node in roundings if node.input[0] in makers)
    assert all(node.op_type != "DequantizeLinear" for node in sources)
    assert decibels(run(path, x)[0].numpy(), eager(model, x).numpy()) > least


def test_an_image_layer_does_not_saturate_onnx_runtimes_sums(path):
    """Its weights are large only in the last channel of one tap, and the first of the next."""
    model, x = nn.Sequential(nn.Conv2d(3, 8, 2), nn.Conv2d(8, 8, 1)).eval(), torch.rand(1, 3, 9, 9)
    model[0].weight.data[:, 2, 0, 0] = model[0].weight.data[:, 0, 0, 1] = 3
    options = {"quantize": "int8", "calibration": [(x,)], "target": "x86_64-v3"}
    graph = exported(path, model, x, **options)
    assert [w.data_type for w in graph.initializer if len(w.dims) == 4] == [2, 3]  # UINT8, INT8
    assert decibels(run(path, x)[0].numpy(), eager(model, x).numpy()) > 35


def test_the_users_own_quantisation_keeps_its_ranges(path):
    def rounded(x):
        ops, ranges = (
            torch.ops.quantized_decomposed,
            [(-100, 90, torch.int8), (0, 65535, torch.int)],
        )
        return tuple(
            ops.dequantize_per_tensor(ops.quantize_per_tensor(x, 1 / 64, 7, *r), 1 / 64, 7, *r)
            for r in ranges
        )

    x = torch.randn(200) * 2
    kinds = Counter(node.op_type for node in exported(path, Function(rounded), x).node)
    assert kinds == {"Clip": 1, "QuantizeLinear": 2, "DequantizeLinear": 2}
    assert_same(run(path, x), rounded(x))


def test_large_weights_go_to_a_file_that_no_other_model_reads(path, monkeypatch):
    monkeypatch.setattr(onnx_model, "MOST_INLINE_BYTES", 10_000)
    first, second, x = nn.Linear(64, 64).eval(), nn.Linear(64, 64).eval(), torch.randn(2, 64)
    exported(path, first, x)
    earlier = path.rename(path.with_name("earlier.onnx"))
    exported(path, second, x)
    assert path.stat().st_size < 1000
    assert sorted(file.suffix for file in path.parent.iterdir()) == [".data"] * 2 + [".onnx"] * 2
    assert_same(run(earlier, x) + run(path, x), (eager(first, x), eager(second, x)))


@pytest.mark.parametrize("name", ["model.ort", "\udcff..onnx", "x" * 250])
def test_any_name_takes_large_weights_even_a_link(name, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(onnx_model, "MOST_INLINE_BYTES", 0)
    (folder := tmp_path / "links").mkdir()
    (folder / name).symlink_to(tmp_path / "real.onnx")
    model, x = nn.Linear(64, 64).eval(), torch.randn(2, 64)
    castiron.export(model, (x,), to="onnx", path=folder / name)
    (weights,) = folder.glob("*.data")
    assert f"The weights are in {weights}" in caplog.text
    assert_same(run((tmp_path / "real.onnx").rename(folder / "a.onnx"), x), (eager(model, x),))
    os.mkfifo(pipe := tmp_path / "pipe")
    with pytest.raises(castiron.CompileError, match="must be a regular file"):
        castiron.export(model, (x,), to="onnx", path=pipe)


def test_a_factor_that_pytorch_ignores_at_some_sizes_is_refused(path):
    model, x = nn.Upsample(scale_factor=1.1, mode="linear").eval(), torch.randn(1, 2, 12)
    with pytest.raises(castiron.CompileError, match="raise the Dim's min"):
        exported(path, model, x, dynamic_shapes=({2: Dim.DYNAMIC(max=20)},))
    exported(path, model, x, dynamic_shapes=({2: Dim.DYNAMIC(min=10, max=20)},))


def test_rows_with_their_own_scales_may_be_dynamic_in_number(path):
    model, x = nn.Linear(64, 8).eval(), torch.randn(2, 7, 64)
    exported(path, model, x, quantize="int8-dynamic", dynamic_shapes=({1: Dim("n", max=40)},))
    longer = torch.randn(2, 19, 64)
    (got,) = run(path, longer)
    assert decibels(got, model(longer).detach().numpy()) > 30


def test_a_note_keeps_a_name_from_the_terminal(caplog):
    tell(["in a\x1b[2J\n  and b"])
    assert caplog.messages == ["in a\\x1b[2J\n  and b"]


@pytest.mark.parametrize("quantize", [None, "int8-dynamic"])
def test_wrong_answers_leave_the_old_file(path, monkeypatch, quantize):
    monkeypatch.setitem(pointwise._NAMES, "tanh", "Sigmoid")
    monkeypatch.setattr(onnx_model, "MOST_INLINE_BYTES", 0)
    path.write_text("old")
    model = nn.Sequential(nn.Tanh(), nn.Linear(64, 64)).eval()
    with pytest.raises(castiron.VerifyError, match="differ"):
        exported(path, model, torch.randn(2, 64), quantize=quantize)
    assert [file.read_text() for file in path.parent.iterdir()] == ["old"]


def test_all_that_onnx_cannot_express_is_listed(path):
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(3))

        def forward(self, x):
            self.total += x
            return self.total.lgamma().cumprod(0)

    with pytest.raises(castiron.CompileError) as refusal:
        exported(path, nn.Sequential(Counting()).eval(), torch.rand(3))
    for what in ("a write to the state '0.total'", "lgamma", "scan: ONNX has running sums"):
        assert re.search(rf"{what}.*\n    in 0 \(test_export.py:\d+\)", str(refusal.value))
    assert not path.exists()


def test_what_the_runtime_lacks_can_still_be_written(path):
    model, x = nn.Conv1d(1, 1, 1).double().eval(), torch.randn(1, 1, 3, dtype=torch.float64)
    with pytest.raises(castiron.VerifyError, match=r"(?s)cannot run.*Conv.*--no-verify"):
        exported(path, model, x)
    assert [node.op_type for node in exported(path, model, x, verify=False).node] == ["Conv"]


def test_conditions_that_the_file_cannot_check_are_told(path, caplog):
    model = Function(lambda x: F.pad(x, (3, 3), "reflect")[:, :9] * x.reshape(2, -1, 2).sum())
    sizes = (({1: 2 * Dim("pairs", max=9)},),)
    exported(path, model, torch.randn(2, 8), dynamic_shapes=sizes)
    assert "ONNX does not check these" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "float16"}, "Only castiron's own code takes precision"),
        ({"name": "mine"}, "Only an export to c takes name"),
        ({"quantize": "w8"}, "w8 suits no layer"),
    ],
)
def test_options_that_do_not_apply(path, options, message):
    with pytest.raises(castiron.CompileError, match=message):
        exported(path, nn.ReLU().eval(), torch.randn(3), **options)


def test_the_command(path, capsys, monkeypatch):
    model, x, source = nn.Linear(4, 3).eval(), torch.randn(2, 4), path.with_suffix(".pt2")
    torch.export.save(torch.export.export(model, (x,)), source)
    command = ["export", str(source), "--to", "onnx", "-o"]
    assert not main([*command, str(path)])
    assert_same(run(path, x), (eager(model, x),))
    assert main([*command, str(source)])
    assert "would overwrite the input" in capsys.readouterr().err
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda x: None if x == "onnx" else find(x))
    assert main([*command, str(path)])
    assert "pip install 'onnx>=" in capsys.readouterr().err


def faint_scores():
    """A detector's head that sees nothing: boxes beside scores below 1e-4."""
    torch.manual_seed(0)
    boxes, classes = nn.Conv1d(8, 4, 1), nn.Conv1d(8, 6, 1)

    def forward(self, x):
        return torch.cat([self.boxes(x) * 8, (self.classes(x) - 10).sigmoid()], 1)

    return net(forward, boxes=boxes, classes=classes), torch.randn(1, 8, 100)


@pytest.mark.parametrize("inline", [1 << 20, 0])
def test_the_runtimes_rounding_of_tiny_scores_is_no_fault(path, caplog, monkeypatch, inline):
    monkeypatch.setattr(onnx_model, "MOST_INLINE_BYTES", inline)
    monkeypatch.setattr(onnx_model, "_SMALLEST_EXTERNAL", 100)
    model, x = faint_scores()
    graph = exported(path, model, x)
    assert "Sigmoid" in {node.op_type for node in graph.node}
    assert "ONNX Runtime's Sigmoid loses the digits" in caplog.text
    assert len(list(path.parent.iterdir())) == 1 + (not inline)
    (got,) = ReferenceEvaluator(onnx.load(path)).run(None, {"x": x.numpy()})
    assert_same(torch.from_numpy(got), eager(model, x))


def test_tiny_scores_that_are_slightly_wrong_are_refused(path, monkeypatch):
    def shifted(w, x):  # by less than the runtime's own rounding
        return w.onnx("Sigmoid", w.apply("add", x, 1e-3))

    monkeypatch.delitem(pointwise._NAMES, "sigmoid")
    monkeypatch.setitem(pointwise._SPELLED, "sigmoid", shifted)
    with pytest.raises(castiron.VerifyError, match=r"output: error 1\.0e-03"):
        exported(path, *faint_scores())
    assert not path.exists()
