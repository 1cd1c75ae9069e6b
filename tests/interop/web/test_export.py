import json
import struct
from dataclasses import replace

import pytest
import torch
from torch import nn

import castiron
from castiron._backends.cpu import build
from castiron._cli import main
from castiron._interop.web.declarations import declarations
from castiron._reference.answers import decibels
from interop.web.exported import ODD, RELAXED, in_node


class Scale(nn.Module):
    def forward(self, x):
        return x * 1234.5


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(64, 12)

    def forward(self, x, cache):
        cache["last"] = self.linear(x)
        return cache["last"].relu()


def test_int8_in_both_builds_and_a_tensor_that_replaces_an_input(tmp_path):
    model, x = Remembering().eval(), torch.rand(7, 64)
    given = (x, {"last": torch.zeros(7, 12)})
    options = {"quantize": "int8", "calibration": [given]}
    castiron.export(model, given, to="web", path=tmp_path / "net", **options)
    body = """
        return Promise.all([false, true].map(async (relaxedSimd) => {
          const [model, cache] = [await load({ relaxedSimd, threads: 1 }), {}];
          cache.last = new Float32Array(7 * 12);
          await model.run({ x: given, cache });
          return cache.last;
        }));
    """
    other = x.flip(1).round()  # the extremes, where sums of bytes would overflow
    plain, relaxed = in_node(tmp_path / "net", body, other, [RELAXED])
    assert decibels(plain.numpy(), model.linear(other).detach().numpy()) > 30
    torch.testing.assert_close(plain, relaxed)


def test_the_loader_knows_of_products_that_are_added_a_word_at_a_time(tmp_path):
    """The export checks their answers in node."""
    model, given = nn.Conv2d(4, 8, 3).eval(), (torch.randn(1, 4, 7, 9),)
    folder = tmp_path / "net"
    castiron.export(model, given, to="web", path=folder, quantize="int8", calibration=[given])
    assert '"hasRelaxedDots":true' in (folder / "model.js").read_text()
    assert b"\xfd\x93\x02" not in (folder / "model.relaxed.wasm").read_bytes()  # dot and add


@pytest.mark.parametrize("target", ["wasm32", "wasm32+relaxed"])
def test_a_wrong_build_is_caught_and_nothing_is_written(tmp_path, monkeypatch, target):
    def link(*arguments, link=build.link):
        made = link(*arguments)
        wrong = made.image.replace(struct.pack("<f", 1234.5), struct.pack("<f", 1244.5))
        return replace(made, image=wrong) if made.target == target else made

    monkeypatch.setattr(build, "link", link)
    with pytest.raises(castiron.VerifyError, match=r"(?s)WebAssembly.*answers differ"):
        castiron.export(Scale().eval(), (torch.rand(8),), to="web", path=tmp_path / "net")
    assert not list(tmp_path.iterdir())


def test_the_command_without_node(tmp_path, monkeypatch, capsys, caplog):
    torch.export.save(torch.export.export(Scale(), (torch.rand(8),)), tmp_path / "model.pt2")
    command = ["export", str(tmp_path / "model.pt2"), "--to", "web", "-o", str(tmp_path / "net")]
    with monkeypatch.context() as patched:
        patched.setenv("PATH", str(tmp_path))
        assert main(command) == 0
    assert "There is no node" in caplog.text
    y = in_node(tmp_path / "net", "return (await load()).run({ x: given })", torch.arange(8.0))
    assert torch.equal(y, torch.arange(8) * 1234.5)

    package = json.loads((tmp_path / "net" / "package.json").read_text())
    assert (package["name"], package["version"]) == ("castiron-net", "0.0.0")  # npm needs both

    (tmp_path / "net" / "index.html").write_text("mine")
    assert main(command) != 0
    assert "index.html is not as an export left it" in capsys.readouterr().err


def test_what_cannot_be_exported_is_refused(tmp_path):
    given = (Scale().eval(), (torch.rand(2, 8),))
    with pytest.raises(castiron.CompileError, match="Drop the target 'aarch64'"):
        castiron.export(*given, to="web", path=tmp_path / "net", target="aarch64")
    huge = {"dynamic_shapes": [{0: torch.export.Dim("rows", max=1 << 27)}], "verify": False}
    with pytest.raises(castiron.CompileError, match=r"needs 819\d MiB .* WebAssembly has 4096"):
        castiron.export(*given, to="web", path=tmp_path / "net", **huge)
    assert not list(tmp_path.iterdir())


def test_types_spell_names_as_strings():
    port = {"dtype": "int8", "shape": [{"min": 1, "max": 4}, {"min": 3, "max": 3}]}
    method = {
        "name": ODD,
        "inputs": [port],
        "outputs": [port],
        "parameters": {"object": [["a-b", {"tensor": 0}], ["mode", {"fixed": "$first"}]]},
        "result": {"array": [{"tensor": 0}, {"fixed": None}]},
    }
    text = declarations({"methods": [method], "preprocessing": None})
    assert r'"a\"b`${c}*/\u003c/script>\\\n\u2028\u00e9": {' in text
    assert 'inputs: { "a-b": Input<"int8">; "mode"?: "$first" };' in text
    assert 'result: [Tensor<"int8", [number, 3]>, null];' in text
