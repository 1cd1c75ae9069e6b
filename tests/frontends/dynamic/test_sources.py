"""TorchScript, and what is said when torch.export fails."""

import math
import subprocess
import sys
from typing import NamedTuple

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchvision
from checking import assert_same, eager
from torch import nn
from torch.export import Dim

import castiron
from benchmarks.seeding import seed_weights
from castiron import CompileError
from castiron._cli import main
from frontends.dynamic.sizing import agrees, compiled, saved


def pad_same(x: torch.Tensor, kernel: int, stride: int, value: float = 0.0) -> torch.Tensor:
    """TensorFlow's padding, computed from the shape."""
    height, width = x.shape[-2:]
    down = max((math.ceil(height / stride) - 1) * stride + kernel - height, 0)
    across = max((math.ceil(width / stride) - 1) * stride + kernel - width, 0)
    sides = [across // 2, across - across // 2, down // 2, down - down // 2]
    return F.pad(x, sides, value=value)


class Fusion(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.weights = nn.Parameter(torch.rand(count))
        self.depthwise, self.pointwise = nn.Conv2d(8, 8, 3, groups=8), nn.Conv2d(8, 8, 1)
        self.norm = nn.BatchNorm2d(8)

    def forward(self, parts: list[torch.Tensor]):
        weights = self.weights.relu()
        x = torch.stack([x * weights[i] for i, x in enumerate(parts)], -1).sum(-1)
        x = F.silu(x / (weights.sum() + 1e-4))
        return self.norm(self.pointwise(self.depthwise(pad_same(x, 3, 1))))


class BiFPN(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 8, 3, 2)
        self.middle, self.fine, self.rising, self.coarse = map(Fusion, (2, 2, 3, 2))

    def shrink(self, x):
        return F.max_pool2d(pad_same(x, 3, 2, -math.inf), 3, 2)

    def forward(self, image):
        p3 = self.stem(pad_same(image, 3, 2))
        p4 = self.shrink(p3)
        p5 = self.shrink(p4)
        middle = self.middle([p4, F.interpolate(p5, size=p4.shape[-2:])])
        p3 = self.fine([p3, F.interpolate(middle, size=p3.shape[-2:])])
        p4 = self.rising([p4, middle, self.shrink(p3)])
        return p3, p4, self.coarse([p5, self.shrink(p4)])


@pytest.mark.parametrize("how", ["scripted", "traced"])
@pytest.mark.parametrize(
    "build", [pytest.param(torchvision.models.resnet18, marks=pytest.mark.slow), BiFPN]
)
def test_a_torchscript_file(build, how, tmp_path):
    x = torch.randn(1, 3, 38, 45)
    model = seed_weights(build(), [torch.randn(8, 3, 38, 45)])
    (torch.jit.script(model) if how == "scripted" else torch.jit.trace(model, x)).save(
        tmp_path / "m.pt"
    )
    agrees(castiron.compile(tmp_path / "m.pt", (x,)), model, torch.randn_like(x))


class Flattening(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(6, 4)

    def forward(self, rows):
        if rows.size(1) > 2:
            rows = rows.relu()
        return self.layer(rows.view(rows.size(0), rows.size(1) * 2))


@pytest.mark.parametrize("how", ["scripted", "frozen", "traced"])
def test_a_torchscript_module_with_a_dynamic_batch(how):
    model, x = Flattening().eval(), torch.randn(1, 3, 2)
    script = torch.jit.trace(model, x) if how == "traced" else torch.jit.script(model)
    script = torch.jit.freeze(script) if how == "frozen" else script
    program = castiron.compile(script, (x,), dynamic_shapes={"rows": {0: Dim("batch", max=5)}})
    agrees(program, model, torch.randn(5, 3, 2))
    assert "forward(rows: " in repr(program)


class Change(NamedTuple):
    before: torch.Tensor
    both: tuple[torch.Tensor, list[torch.Tensor]]


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("last", torch.zeros(3))

    def forward(self, x):
        before = self.last
        self.last = x * 2
        return Change(before, (self.last - before, [x + 1]))


def test_a_script_keeps_its_nesting_and_its_assignments():
    model = Remembering().eval()
    program = castiron.compile(torch.jit.script(model), (torch.ones(3),))
    for x in torch.randn(3, 3):
        got, want = program(x), model(x)
        assert_same((got.before, got.both), tuple(want))


@pytest.mark.slow
def test_a_pt2_needs_none_of_its_models_packages_imported(tmp_path):
    from transformers.modeling_outputs import BaseModelOutput

    def function(boxes):
        return BaseModelOutput(boxes[torchvision.ops.nms(boxes, boxes[:, 0], 0.5)] * 2)

    saved(function, tmp_path / "m.pt2", torch.rand(5, 4), dims=({0: Dim("n", min=2, max=9)},))
    code = "import castiron, sys; castiron.compile('m.pt2').save('m.iron'); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    assert "transformers" not in modules.split()
    boxes = torch.rand(9, 4)
    assert_same(castiron.load(tmp_path / "m.iron")(boxes), dict(function(boxes)))


def test_torchscript_on_the_command_line(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    model = nn.Linear(3, 4).eval()
    torch.jit.script(model).save("m.pt")
    np.save("x.npy", np.ones((2, 3), np.float32))
    assert main(["compile", "m.pt", "-o", "m.iron"]) != 0
    assert "--example" in capsys.readouterr().err
    assert main(["compile", "m.pt", "--example", "x.npy", "-o", "m.iron"]) == 0
    agrees(castiron.load("m.iron"), model, torch.randn(2, 3))


def branches(x):
    return x if x.sum() > 0 else -x


def counts(x):
    return sum(x for _ in range(int(x.sum().long())))


def leaves_torch(x):
    return torch.from_numpy(np.sort(x.numpy()))


def returns_an_object(x):
    return x, object()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (branches, r"test_sources.py:\d+\n    return x if x.sum\(\) > 0 else -x\n.*torch.cond"),
        (counts, r"test_sources.py:\d+\n    return sum.*torch.while_loop"),
        (leaves_torch, r"np.sort\(x.numpy\(\)\)\)\n.*in place of NumPy"),
        (returns_an_object, "Return tensors"),
        (lambda x, y: x, "must be the arguments"),
    ],
)
def test_a_failed_export_gives_the_line_and_the_fix(function, message, capfd):
    with pytest.raises(CompileError, match=f"(?s){message}") as failure:
        compiled(function, torch.ones(3))
    assert len(str(failure.value).splitlines()) <= 4
    assert capfd.readouterr() == ("", "")


def test_a_size_that_the_model_cannot_take_is_refused_as_in_pytorch():
    dims = ({0: Dim("n", min=8, max=64)},)
    program = compiled(lambda x: x.view(-1, 4), torch.ones(12), dims=dims)
    assert program(torch.ones(64)).shape == (16, 4)
    with pytest.raises(castiron.InputError, match=r"needs n == .* 4"):
        program(torch.ones(13))


def test_a_plain_causal_model_is_told_to_drop_its_cache():
    from transformers import GPT2Config, GPT2Model

    model = GPT2Model(GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=9, n_positions=8))
    with pytest.raises(CompileError, match="use_cache=False"):
        castiron.compile(model.eval(), (torch.tensor([[1, 2]]),))


def test_a_bfloat16_causal_model_with_a_tied_embedding():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 32, "vocab_size": 50, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    config = LlamaConfig(**sizes, **heads, tie_word_embeddings=True, use_cache=False)
    model = LlamaForCausalLM(config).bfloat16().eval()
    program = castiron.compile(model, (torch.randint(50, (1, 5)),))
    tokens = torch.randint(50, (1, 5))
    # One step of bfloat16 is up to 2 ** -7 of the value.
    assert_same(program(tokens)["logits"], eager(model, tokens).logits, tolerance=2**-7)
