"""`castiron.compile` as a user meets it: its options, its promises and its messages."""

import copy
import inspect
import logging
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from checking import Function, assert_same, check, eager, layers
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

import castiron
from castiron._backends.cpu import targets
from castiron._format.reader import read_bundle


def small_network():
    return nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.SiLU(), nn.Conv2d(8, 4, 1)
    ).eval()


def image():
    return torch.randn(1, 3, 9, 10)


@torch.library.custom_op("castiron_tests::mystery", mutates_args=())
def mystery(x: torch.Tensor) -> torch.Tensor:
    return x + 1


mystery.register_fake(torch.empty_like)


class Mysterious(nn.Module):
    def forward(self, x):
        return mystery(x)


class Noisy(nn.Module):
    def forward(self, x):
        return torch.poisson(x)


def last_line(module):
    lines, first = inspect.getsourcelines(module.forward)
    return f"test_compile.py:{first + len(lines) - 1}"


def test_all_unsupported_operators_are_listed_with_their_places(tmp_path):
    model = nn.Sequential(Mysterious(), nn.ReLU(), nn.Sequential(Noisy(), Mysterious())).eval()
    torch.export.save(torch.export.export(model, (torch.ones(3),)), tmp_path / "model.pt2")
    for source in [(model, (torch.ones(3),)), (tmp_path / "model.pt2",)]:
        with pytest.raises(castiron.CompileError) as raised:
            castiron.compile(*source)
        expected = [
            "castiron_tests.mystery",
            f"in 0 ({last_line(Mysterious)})",
            f"in 2.1 ({last_line(Mysterious)})",
            "aten.poisson",
            f"in 2.0 ({last_line(Noisy)})",
        ]
        listed = str(raised.value).splitlines()[1:-1]
        assert len(listed) == len(expected)
        assert all(part in line for part, line in zip(expected, listed, strict=True)), listed


def test_an_unsupported_operator_can_be_left_out_with_its_output():
    program = castiron.compile(
        Function(lambda x: (mystery(x), -x)), (torch.ones(3),), outputs=["1"]
    )
    assert program(torch.ones(3)).tolist() == [-1] * 3


def test_training_mode_is_refused():
    with pytest.raises(castiron.CompileError, match=r"eval\(\)"):
        castiron.compile(small_network().train(), (image(),))


@pytest.mark.parametrize("layer", [nn.BatchNorm2d(3), nn.Dropout()], ids=["norm", "dropout"])
def test_a_part_or_an_export_in_training_mode_is_refused(layer):
    model = nn.Sequential(layer).eval()
    layer.train()
    for source in [model, torch.export.export(copy.deepcopy(model), (image(),))]:
        with pytest.raises(castiron.CompileError, match=r"eval\(\)"):
            castiron.compile(source, (image(),))


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((torch.neg, (image(),)), {}, "give an nn.Module"),
        ((small_network(),), {}, "needs example inputs"),
        ((small_network(), image()), {}, "as a tuple"),
        (
            (small_network(), (torch.ones(2),)),
            {},
            "PyTorch itself fails to run the model in the layer",
        ),
        ((Function(lambda x: x if x.sum() > 0 else -x), (image(),)), {}, "test_compile.py"),
        ((small_network(), (image(),)), {"target": "z80"}, "x86_64-v3"),
        ((small_network(), (image(),)), {"outputs": ["boxes"]}, "no output named boxes"),
    ],
)
def test_a_mistake_is_a_compile_error(arguments, options, message):
    with pytest.raises(castiron.CompileError, match=message):
        castiron.compile(*arguments, **options)


class Scaled(nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.scale = scale
        self.eval()

    def forward(self, x):
        return x * self.scale


def fake_tensor():
    with FakeTensorMode():
        return torch.ones(3)


@pytest.mark.parametrize("wrap", [nn.Parameter, nn.Buffer, lambda x: x])
@pytest.mark.parametrize("make", [fake_tensor, lambda: torch.ones(3, device="meta")])
def test_a_constant_without_data_is_named(make, wrap):
    model = nn.Sequential(Scaled(wrap(make()))).eval()
    with pytest.raises(castiron.CompileError, match=r"0\.scale.*no data"):
        castiron.compile(model, (torch.ones(3),))


def test_an_unused_constant_may_lack_data():
    model = Scaled(2)
    model.leftover, model.placeholder = fake_tensor(), nn.Buffer(torch.ones(3, device="meta"))
    assert castiron.compile(model, (torch.ones(3),))(torch.ones(3)).tolist() == [2] * 3


class Forgetful(nn.Module):
    """It changes all that it can: a buffer, a plain attribute and its input."""

    def __init__(self):
        super().__init__()
        self.network, self.calls, self.cache = small_network(), nn.Buffer(torch.zeros(())), None
        self.eval()

    def forward(self, x):
        self.calls += 1
        if self.cache is None:
            self.cache = torch.arange(8.0)
        return self.network(x.mul_(2)) * self.calls + self.cache


@pytest.mark.parametrize("export_first", [False, True])
def test_the_model_and_its_inputs_are_left_as_they_were(export_first):
    model, x = Forgetful(), image()
    source = torch.export.export(Forgetful(), (image(),)) if export_first else model
    tensors = {**(source.state_dict if export_first else model.state_dict(keep_vars=True)), "x": x}
    before = {name: (tensor.detach().clone(), tensor._version) for name, tensor in tensors.items()}
    random_state = torch.get_rng_state()

    castiron.compile(source, (x,))
    for name, (value, version) in before.items():
        assert tensors[name].equal(value) and tensors[name]._version == version, name
    assert model.cache is None and torch.get_rng_state().equal(random_state)


def test_a_program_keeps_the_weights_that_it_was_compiled_with():
    model, x = small_network(), image()
    program, want = check(model, x), eager(model, x)
    for parameter in model.parameters():
        parameter.data.zero_()
    assert_same(program(x), want)


def test_outputs_keeps_the_named_results_and_only_their_work():
    model = Function(lambda x: (x.exp(), {"boxes": x + 1, "scores": [x.tanh(), -x]}))
    x = torch.randn(5)
    one = castiron.compile(model, (x,), outputs=["1.boxes"])
    assert_same(one(x), x + 1)
    assert [layer.operators for layer in layers(one)] == [("add",)]
    several = castiron.compile(model, (x,), outputs=["1.scores", "0"])
    assert_same(several(x), ([x.tanh(), -x], x.exp()))


class WithOptions(nn.Module):
    def forward(self, x, mode, *, shift, gain=1.0, mask=None):
        return (x.relu() if mode == "relu" else x) * gain + shift["by"]


def test_keyword_and_fixed_arguments():
    model, (x, y, shift) = WithOptions().eval(), torch.randn(3, 5)
    program = castiron.compile(model, (x, "relu"), {"gain": 2.5, "shift": {"by": x}, "mask": None})
    given = {"shift": {"by": shift}, "mask": None, "gain": 2.5}
    assert_same(program(y, "relu", **given), model(y, "relu", **given))
    assert_same(program(mode="relu", x=y, **given), model(y, "relu", **given))
    with pytest.raises(castiron.InputError, match=r"gain.*2\.5.*3"):
        program(y, "relu", **given | {"gain": 3.0})
    with pytest.raises(castiron.InputError, match=r"shift\.by"):
        program(y, "relu", **given | {"shift": {"by": torch.ones(6)}})


def test_one_tensor_given_twice_as_the_example_is_two_inputs():
    x, y = torch.randn(2, 5)
    assert_same(castiron.compile(Function(lambda a, b: a - 2 * b), (x, x))(x, y), x - 2 * y)


def test_numpy_examples_and_inputs():
    model, x = small_network(), image()
    got = castiron.compile(model, (x.numpy(),))(x.numpy())
    assert isinstance(got, np.ndarray)
    assert_same(torch.from_numpy(got), eager(model, x))


def test_several_targets_share_a_file_and_a_foreign_one_is_checked_here(tmp_path, caplog):
    model, x, names = small_network(), image(), ["x86_64-v4", "x86_64-v3", "aarch64", "generic"]
    with caplog.at_level(logging.WARNING, "castiron"):
        castiron.compile(model, (x,), target=names[::-1]).save(tmp_path / "model.iron")
    builds = read_bundle(memoryview((tmp_path / "model.iron").read_bytes())).builds
    assert [build.target for build in builds] == names
    foreign = [target.name for target in targets.resolve(names) if not targets.runs_here(target)]
    assert foreign == [name for name in names if f"cannot run {name} " in caplog.text]
    assert_same(castiron.load(tmp_path / "model.iron")(x), eager(model, x))


def test_the_same_model_gives_the_same_bytes_in_another_process(every_native_build, tmp_path):
    left, right = nn.Conv2d(16, 16, 3, padding=1), nn.Conv2d(16, 16, 3, padding=1, groups=16)
    model = Function(lambda x: torch.cat([left(x).relu(), right(x)], 1).softmax(1).mean((2, 3)))
    torch.export.save(torch.export.export(model, (torch.randn(1, 16, 24, 24),)), tmp_path / "m.pt2")
    castiron.compile(tmp_path / "m.pt2").save(tmp_path / "here.iron")

    elsewhere = {**os.environ, "PYTHONHASHSEED": "1", "CASTIRON_CACHE": str(tmp_path / "cache")}
    command = [sys.executable, "-m", "castiron", "compile", "m.pt2", "-o", "there.iron"]
    subprocess.run(command, cwd=tmp_path, env=elsewhere, check=True)
    assert (tmp_path / "here.iron").read_bytes() == (tmp_path / "there.iron").read_bytes()


@pytest.mark.parametrize(
    "damage", [lambda data: data[:50], lambda data: data[:-9] + bytes(8) + b"x"]
)
def test_a_damaged_cache_changes_nothing(damage, tmp_path, monkeypatch):
    monkeypatch.setenv("CASTIRON_CACHE", str(tmp_path))
    model, x = small_network(), image()
    check(model, x)
    objects = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert objects
    for path in objects:
        path.write_bytes(damage(path.read_bytes()))
    check(model, x)


def test_every_stage_is_dumped(tmp_path, monkeypatch):
    monkeypatch.setenv("CASTIRON_DUMP", str(tmp_path / "dump"))
    castiron.compile(small_network(), (image(),), target="generic")
    stages = {path.stem[3:]: path.read_text() for path in sorted(tmp_path.glob("dump/*.txt"))}
    assert [*stages][:2] == ["exported", "captured"] and [*stages][-1] == "plan-generic"
    assert "batch_norm" in stages["captured"] and "batch_norm" not in stages["fold_batch_norm"]
    assert "conv + silu" in stages["plan-generic"]
    assert "clang" in (tmp_path / "dump/generic/command.txt").read_text()
    assert "entry(" in (tmp_path / "dump/generic/entry.c").read_text()


def test_a_dump_that_cannot_be_written_is_a_compile_error(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("CASTIRON_DUMP", str(tmp_path / "file"))
    with pytest.raises(castiron.CompileError, match="CASTIRON_DUMP"):
        castiron.compile(small_network(), (image(),))
