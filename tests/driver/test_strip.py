"""`strip` leaves out how the model was written, and nothing else."""

import pytest
import torch
from runtime.native import output_of, runner
from torch import nn

import castiron
from castiron._cli import main
from castiron.delegates import OnnxRuntime

SECRETS = (b"secret", b"test_strip")
LENGTH = ({0: torch.export.Dim("length", min=2, max=40)},)


class Inner(nn.Module):
    def __init__(self):
        super().__init__()
        self.secret_table, self.secret_layer = nn.Embedding(9, 32), nn.Linear(32, 32)

    def forward(self, ids):
        return self.secret_layer(self.secret_table(ids)).relu()


class Model(nn.Module):
    def __init__(self, has_state=False):
        super().__init__()
        self.secret_part, self.secret_head = Inner(), nn.Linear(32, 8)
        self.secret_total = nn.Buffer(torch.zeros(8)) if has_state else None
        self.eval()

    def forward(self, ids):
        y = self.secret_head(self.secret_part(ids))
        if self.secret_total is None:
            return y
        y = y.view(-1, 2, 8).sum(1) + self.secret_total.add_(y[0])
        return torch.cond(y.sum() > 0, lambda y: y.sin(), lambda y: y.cos(), (y,))


IDS = (torch.arange(6),)


def secrets_in(path):
    files = list(path.rglob("*.*")) if path.is_dir() else [path]
    return [x for x in SECRETS if any(x in file.read_bytes() for file in files)]


OPTIONS = {
    "quantised": lambda: {"quantize": "w8", "keep_float": ["secret_head"]},
    "delegated": lambda: {
        "delegates": [OnnxRuntime(keep_modules=["secret_head"], min_block_size=1)]
    },
}


@pytest.mark.parametrize("options", OPTIONS)
def test_options_that_name_modules_still_work(options, tmp_path):
    model = Model()
    castiron.compile(model, IDS, strip=True, **OPTIONS[options]()).save(path := tmp_path / "m")
    assert not secrets_in(path)
    assert castiron.verify(castiron.load(path), model, IDS)["output"] < 0.05


def test_a_stripped_file_keeps_its_self_test_and_its_errors(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    half = torch.export.Dim("half", min=2, max=20)
    exported = torch.export.export(Model(has_state=True), IDS, dynamic_shapes=({0: 2 * half},))
    castiron.compile(exported).save("plain.iron")
    assert secrets_in(tmp_path / "plain.iron") == list(SECRETS)
    torch.export.save(exported, "model.pt2")
    assert main(["compile", "model.pt2", "-o", "model.iron", "--strip"]) == 0
    assert not secrets_in(tmp_path / "model.iron")
    assert "passed" in output_of(runner(), "--self-test")
    with pytest.raises(castiron.RunError, match="out of range"):
        castiron.load("model.iron")(IDS[0] + 9)


def test_verify_names_the_wrong_layer_from_the_model():
    program = castiron.compile(model := Model(), IDS, strip=True)
    model.secret_head.bias.data += 1
    with pytest.raises(castiron.VerifyError, match="first layer that differs is secret_head"):
        castiron.verify(program, model, IDS)


@pytest.mark.parametrize("to", ["c", "onnx", pytest.param("pte", marks=pytest.mark.slow)])
def test_an_export_is_stripped(to, tmp_path):
    path = tmp_path / "out"
    castiron.export(Model(), IDS, to=to, path=path, dynamic_shapes=LENGTH, strip=True)
    assert not secrets_in(path)
