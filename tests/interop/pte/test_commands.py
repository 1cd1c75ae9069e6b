"""`castiron inspect` and `castiron verify` on programs that ExecuTorch's own recipe made."""

import json
import signal

import numpy as np
import pytest
import torch
from checking import Function
from executorch.exir._serialize._program import deserialize_pte_binary
from torch import nn

import castiron
from castiron._cli import main
from castiron._interop.pte import runtime
from interop.pte.lowering import lower


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(2, 3, 1)

    def forward(self, x, count):
        return self.conv(x).sin().sin(), torch.arange(count)


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("pte"), Model().eval()
    args = torch.randn(1, 2, 4, 5).contiguous(memory_format=torch.channels_last), 3
    lower(model, args, folder / "model.pte")
    torch.export.save(torch.export.export(model, args), folder / "model.pt2")
    torch.export.save(torch.export.export(Model().eval(), args), folder / "other.pt2")
    return folder


@pytest.fixture
def command(made, capsys, monkeypatch):
    monkeypatch.chdir(made)

    def call(*arguments, status=0):
        assert main(list(map(str, arguments))) == status, capsys.readouterr().err
        return capsys.readouterr()[status]

    return call


def test_inspect_agrees_with_executorchs_own_reader(made, command, in_process):
    report = json.loads(command("inspect", "model.pte", "--json"))
    (plan,) = deserialize_pte_binary((made / "model.pte").read_bytes()).program.execution_plan
    (method,) = report["methods"]
    assert set(method["operators"]) == {f"{x.name}.{x.overload}" for x in plan.operators}
    assert method["operators"]["aten::sin.out"] == 2
    assert method["planned_bytes"] == sum(plan.non_const_buffer_sizes) > 0
    assert [port["value"] for port in method["inputs"]] == [None, 3]
    assert report["lacking_operators"] == report["lacking_backends"] == []
    text = command("inspect", "model.pte")
    assert "float32 [1, 2, 4, 5] in the order [0, 2, 3, 1]" in text and "int64 [3]" in text


def test_inspect_needs_no_executorch(command, monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    text = command("inspect", "model.pte")
    assert "ExecuTorch is not installed" in text and "aten::convolution.out" in text
    assert "'executorch<" in command("verify", "model.pte", status=1)


def test_inspect_outlives_a_runtime_that_cannot_start(command, monkeypatch):
    monkeypatch.setattr(runtime, "run_main", lambda *_, **__: (-signal.SIGILL, ""))
    text = command("inspect", "model.pte")
    assert "is not known: ExecuTorch's runtime crashed" in text and "aten::convolution.out" in text


def test_a_file_with_results_that_the_model_lacks_is_not_the_same(command, tmp_path, in_process):
    args = (torch.randn(3),)
    lower(lambda x: (x.sin(), x.cos()), args, tmp_path / "two.pte")
    torch.export.save(torch.export.export(Function(torch.sin), args), tmp_path / "one.pt2")
    assert "results number 2" in command(
        "verify", tmp_path / "two.pte", tmp_path / "one.pt2", status=1
    )


def test_verify(command, tmp_path, in_process):
    assert "same as PyTorch's" in command("verify", "model.pte", "model.pt2")
    assert "loads and runs forward" in command("verify", "model.pte")
    assert "0: error" in command("verify", "model.pte", "other.pt2", status=1)
    np.save(tmp_path / "x.npy", np.ones((1, 2, 4, 6), np.float32))
    assert "got (float32 [1, 2, 4, 6])" in command(
        "verify", "model.pte", tmp_path / "x.npy", status=1
    )
    assert "it has forward" in command("verify", "model.pte", "--method", "decode", status=1)


def test_what_the_runtime_lacks_is_named(made, command, tmp_path, monkeypatch):
    path = tmp_path / "custom"
    path.write_bytes((made / "model.pte").read_bytes().replace(b"aten::sin", b"mine::\x1b[m"))
    in_child = runtime._in_child

    def only_runs_in_a_child(function, *arguments):
        return in_child(function, *arguments) if arguments else function()

    monkeypatch.setattr(runtime, "_in_child", only_runs_in_a_child)
    assert r"the installed runtime lacks mine::\x1b[m.out" in command("inspect", path)
    assert r"because it lacks mine::\x1b[m.out" in command("verify", path, status=1)


def test_a_failure_names_its_operator(command, tmp_path):
    """This is how SegResNet fails."""
    lower(nn.Conv3d(1, 1, 1), (torch.randn(1, 1, 2, 2, 2),), tmp_path / "volume.pte")
    message = command("verify", tmp_path / "volume.pte", status=1)
    assert "running the method 'forward', in the operator aten::convolution.out" in message
    assert "argument that it does not take (error 0x12)" in message
    assert "Expect input tensor to be 3-D or 4-D" in message


def test_a_crash_is_only_a_message():
    with pytest.raises(castiron.VerifyError, match="crashed while starting: Killed"):
        runtime._in_child(signal.raise_signal, signal.SIGKILL)


def test_damaged_files(made, command, tmp_path):
    whole, path = (made / "model.pte").read_bytes(), tmp_path / "damaged.pte"
    for data, message in [
        (b"", "not an ExecuTorch program"),
        (whole.replace(b"ET12", b"ET13"), "its identifier is b'ET13'"),
        (whole[:20], "cut short"),
        (whole[:-1], f"cut short, at {len(whole) - 1} of {len(whole)} bytes"),
        (b"\xff\xff\xff\x7f" + whole[4:], "damaged"),
    ]:
        path.write_bytes(data)
        assert message in command("inspect", path, status=1)
