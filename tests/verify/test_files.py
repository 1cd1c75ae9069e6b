"""`castiron.verify` examines the file that the user has, and names the first layer that differs."""

import copy
import inspect
import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim, export

import castiron
from castiron._backends.cpu.toolchain import clang
from castiron._cli import main
from castiron._format.bundle import Blob
from castiron._ir import ops
from castiron._ir.rewrite import rewrite
from castiron._passes import optimise
from castiron._reference.answers import TOLERANCE, error
from castiron._runtime.opened import open_method
from castiron._runtime.program import from_bundle


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.act = nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8), nn.SiLU()
        self.norm.running_var.uniform_(0.5, 2)

    def forward(self, x):
        return x + self.act(self.norm(self.conv(x)))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 8, 1)
        self.blocks = nn.Sequential(Block(), Block(), Block())
        self.pool = nn.MaxPool2d(2)
        self.head = nn.Linear(16, 5)

    def forward(self, x):
        early = self.stem(x)
        both = torch.cat([early, self.blocks(early)], 1)
        return {"early": early, "scores": self.head(self.pool(both).mean((2, 3)))}


def place_of(function, text):
    lines, first = inspect.getsourcelines(function)
    [number] = [number for number, line in enumerate(lines, first) if text in line]
    return f"test_files.py:{number}"


IN_A_BLOCK = place_of(Block.forward, "self.conv")
X = torch.randn(2, 3, 6, 6, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return Net().eval()


@pytest.fixture(scope="module")
def program(model):
    sizes = {0: Dim("batch", max=4), 2: 2 * Dim("rows", min=2, max=8)}
    return castiron.compile(model, (X,), dynamic_shapes=(sizes,), verify=False)


def mismatch(check, *args, **kwargs):
    with pytest.raises(castiron.VerifyError) as caught:
        check(*args, **kwargs)
    return str(caught.value)


def blamed(message):
    return re.search(r"The first layer that differs is (.*), step \d+", message)[1]


def nudged(model, name):
    other = copy.deepcopy(model)
    other.get_parameter(name).data.view(-1)[1] += 0.5
    return other


def test_each_output_gets_its_error(program, model):
    x = torch.randn(3, 3, 10, 6)
    errors = castiron.verify(program, model, (x.numpy(),))
    with torch.no_grad():
        got, want = program(x), model(x)
    assert errors == {name: error(got[name].numpy(), want[name].numpy()) for name in want}
    assert 0 < max(errors.values()) < TOLERANCE


@pytest.mark.parametrize(
    ("parameter", "layer"),
    [
        ("stem.bias", f"stem ({place_of(Net.forward, 'self.stem')})"),
        ("blocks.1.conv.weight", f"blocks.1.conv ({IN_A_BLOCK})"),
        ("blocks.2.norm.weight", f"blocks.2.conv ({IN_A_BLOCK})"),
        ("head.weight", f"head ({place_of(Net.forward, 'self.head')})"),
    ],
)
def test_other_weights_are_traced_to_their_layer(program, model, parameter, layer):
    message = mismatch(
        castiron.verify, program, nudged(model, parameter), (torch.randn(3, 3, 10, 6),)
    )
    assert blamed(message) == layer
    assert re.search(r"scores: error \S+, where 1.0e-04 is allowed", message)
    assert bool(re.search(r"early: error \S+, which passes", message)) == (parameter != "stem.bias")


def test_an_edited_model_is_traced_to_the_edit(program, model):
    edited = copy.deepcopy(model)
    edited.blocks[1].act = nn.Tanh().eval()
    assert (
        blamed(mismatch(castiron.verify, program, edited, (X,))) == f"blocks.1.conv ({IN_A_BLOCK})"
    )


def test_a_weight_changed_in_the_file_is_found(program, model):
    opened = open_method(program)
    weights = opened.build.weights.pieces[0][1].copy()
    floats = weights.view(np.float32)
    floats[floats == model.head.weight[2, 3].item()] += 1
    build = replace(opened.build, weights=Blob(weights.size, ((0, weights),)))
    changed = from_bundle(replace(opened.bundle, builds=(build,)))
    assert blamed(mismatch(castiron.verify, changed, model, (X,))).startswith("head (")


def miscompile_silu(monkeypatch):
    def build_image(sources, *rest, real=clang.build_image):
        wrong = {name: c.replace("silu", "sigmoid") for name, c in sources.items()}
        assert wrong != sources
        return real(wrong, *rest)

    monkeypatch.setattr(clang, "build_image", build_image)


def test_a_miscompiled_kernel_is_found_by_compile_and_later_by_a_sound_compiler(model, monkeypatch):
    with monkeypatch.context() as faulty:
        miscompile_silu(faulty)
        at_once = mismatch(castiron.compile, model, (X,), strict_math=True)
        unchecked = castiron.compile(model, (X,), strict_math=True, verify=False)
    later = mismatch(castiron.verify, unchecked, model, (X,))
    assert blamed(at_once) == blamed(later) == f"blocks.0.conv ({IN_A_BLOCK})"


def test_a_faulty_pass_is_found(model, monkeypatch):
    def rule(b, node):
        if isinstance(node.op, ops.Conv) and node.origin.module == "blocks.1.conv":
            return b.add(node.op, *node.inputs[:2])
        return None

    def lose_a_bias(graph):
        return rewrite(graph, rule)

    monkeypatch.setattr(optimise, "PASSES", (*optimise.PASSES, lose_a_bias))
    message = mismatch(castiron.compile, model, (X,), strict_math=True)
    assert blamed(message) == f"blocks.1.conv ({IN_A_BLOCK})"


def test_a_value_with_no_twin_is_skipped_and_said_to_be(program, model):
    edited = nudged(model, "blocks.2.conv.bias")
    edited.blocks = nn.Sequential(*edited.blocks[:2], nn.Sequential(edited.blocks[2])).eval()
    message = mismatch(castiron.verify, program, edited, (X,))
    assert blamed(message) == f"forward ({place_of(Net.forward, 'self.pool')})"
    assert f"could not be compared: blocks.2.conv ({IN_A_BLOCK})" in message


def test_a_file_without_its_step_map_is_still_compared(program, model):
    bare = from_bundle(replace(open_method(program).bundle, attachments={}))
    message = mismatch(castiron.verify, bare, nudged(model, "head.bias"), (X,))
    assert "scores: error" in message
    assert "no layer can be named" in message


def test_layers_that_were_merged_are_told_apart():
    class Attends(nn.Module):
        def __init__(self):
            super().__init__()
            self.query, self.key, self.value = (nn.Linear(16, 16) for _ in range(3))

        def forward(self, x):
            return self.query(x) @ self.key(x).T @ self.value(x)

    model, x = Attends().eval(), torch.randn(5, 16)
    program = castiron.compile(model, (x,), verify=False)
    assert "key" not in [layer.module for layer in open_method(program).routine.layers]
    for name in ("query", "key", "value"):
        message = mismatch(castiron.verify, program, nudged(model, f"{name}.weight"), (x,))
        assert blamed(message).startswith(f"{name} (")


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.take, self.keep, self.give = (nn.Linear(4, 4, bias=False) for _ in range(3))
        self.memory = nn.Buffer(torch.zeros(1, 4))

    def forward(self, x):
        self.memory.copy_(self.take(x).tanh() + self.keep(self.memory * x).sin())
        return self.give(self.memory)


def test_methods_and_state():
    """The state is zero in the first call, so only a second can show a fault in `keep`."""
    torch.manual_seed(0)
    model, x = Recurrent().eval(), torch.randn(1, 4)
    methods = {"plain": export(model.give, (x,)), "step": export(model, (x,))}
    program = castiron.compile(methods, verify=False)
    step, undisturbed = program.method("step"), program.clone().method("step")
    assert step(x).equal(undisturbed(x))

    assert castiron.verify(program, methods)["output"] < TOLERANCE
    assert castiron.verify(step, model, (x,))["output"] < TOLERANCE
    message = mismatch(castiron.verify, step, nudged(model, "keep.weight"), (x,))
    assert "in a second call" in message
    assert blamed(message).startswith("keep (")
    assert step(x).equal(undisturbed(x))
    assert not model.memory.any()
    with pytest.raises(castiron.InputError, match="no method 'step'"):
        castiron.verify(step, {"plain": model}, (x,))


def test_a_parameter_that_the_model_writes_is_left_as_it_was():
    class Drifts(nn.Module):
        def __init__(self):
            super().__init__()
            self.total = nn.Parameter(torch.zeros(2), requires_grad=False)

        def forward(self, x):
            return self.total.add_(x) * 2

    model, x = Drifts().eval(), torch.ones(2)
    assert castiron.verify(castiron.compile(model, (x,)), model, (x,)) == {"output": 0}
    assert not model.total.any()


class Selects(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(4, 4), nn.Linear(4, 3)

    def forward(self, *, rows, scores):
        rows.mul_(2)
        turned = torch.cond(scores.sum() > 0, torch.sin, torch.cos, (self.first(rows),))
        return scores + 1, self.last(turned[scores > 0])


def test_keywords_chosen_outputs_branches_and_sizes_from_data():
    torch.manual_seed(0)
    model, rows, scores = Selects().eval(), torch.randn(6, 4), torch.tensor([1.0, -1, 2, 3, -2, 1])
    given = {"rows": rows, "scores": scores}
    program = castiron.compile(model, kwargs=given, outputs=["1"], verify=False)
    before, reordered = rows.clone(), {"scores": scores, "rows": rows}
    assert set(castiron.verify(program, model, kwargs=reordered)) == {"1", "rows (changed input)"}
    message = mismatch(castiron.verify, program, nudged(model, "last.bias"), kwargs=reordered)
    assert blamed(message).startswith("last (")
    assert rows.equal(before)


def test_wrong_arguments_are_refused(program, model):
    with pytest.raises(castiron.InputError, match=r"input 'x' needs shape"):
        castiron.verify(program, model, (torch.randn(5, 3, 6, 6),))
    with pytest.raises(castiron.InputError, match="needs a Program"):
        castiron.verify("model.iron", model, (X,))
    with pytest.raises(castiron.Error, match="no output named early, scores"):
        castiron.verify(program, model.stem, (X,))


def test_the_command(program, model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    program.save("model.iron")
    torch.export.save(export(model, (X,)), "model.pt2")
    torch.export.save(export(nudged(model, "blocks.1.conv.bias"), (X,)), "other.pt2")
    np.save("x.npy", np.asfortranarray(torch.randn_like(X)))
    np.save("ints.npy", X.int())

    assert main(["verify", "model.iron", "model.pt2"]) == 0
    assert re.search(r"early +error \S+\n +scores +error \S+\n", capsys.readouterr().out)
    assert main(["verify", "model.iron", "other.pt2", "x.npy"]) == 1
    assert blamed(capsys.readouterr().err) == f"blocks.1.conv ({IN_A_BLOCK})"
    assert main(["verify", "model.iron", "model.pt2", "ints.npy"]) == 1
    assert "input 'x' needs" in capsys.readouterr().err
    assert main(["verify", "model.iron", "gone.pt2"]) == 1
    assert "gone.pt2: No such file" in capsys.readouterr().err
