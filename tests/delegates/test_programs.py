"""Files in which delegates run some of the steps."""

import pickle
import runpy
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from checking import Function, assert_same, eager, layers
from quantise.models import Detector, images
from runtime import native
from torch import nn

import castiron
from castiron._cli import main
from castiron._reference.answers import decibels
from castiron._runtime.program import describe, from_bundle
from castiron.delegates import Delegate, Region, TensorRT, Xnnpack, _tensorrt
from delegates.crashing import Crashing
from delegates.models import BiFPN, level_sizes, levels
from delegates.test_partition import in_this_process

EXAMPLE = Path(__file__).parents[2] / "examples" / "delegate"


def delegated(program):
    return [layer.operators for layer in layers(program) if layer.kernel.startswith("delegate")]


@pytest.mark.slow
def test_onnx_runtime_beside_castiron_at_dynamic_sizes(tmp_path):
    model, delegate = BiFPN(), 'onnxruntime={"keep_modules": ["fuse.1.2"]}'
    program = castiron.compile(model, levels(), dynamic_shapes=level_sizes(), delegates=[delegate])
    assert len(delegated(program)) == 2
    assert [x.module for x in layers(program) if x.operators == ("conv",)] == ["fuse.1.2"]
    inputs = levels(7)
    for each in (program.clone(), pickle.loads(pickle.dumps(program))):
        assert_same(each(*inputs), eager(model, *inputs))

    program.save(tmp_path / "model.iron")
    script = """import sys, numpy as np, castiron
y = castiron.load(sys.argv[1])(*(np.ones((1, 8, 3 * n, 2 * n), "f") for n in (4, 2, 1)))
print(y[2].shape, "torch" in sys.modules)"""
    printed = subprocess.check_output([sys.executable, "-c", script, tmp_path / "model.iron"])
    assert printed == b"(1, 8, 3, 2) False\n"


def test_a_size_that_no_input_of_a_region_shows():
    model = Function(lambda x: x[::2].exp().sin() * x.shape[0])
    delegate = in_this_process(keep_operators=["slice"], min_block_size=1)
    sizes = (({0: torch.export.Dim("n", min=3, max=9)},),)
    program = castiron.compile(model, (torch.randn(6),), dynamic_shapes=sizes, delegates=[delegate])
    assert len(delegated(program)) == 1
    for x in map(torch.randn, (5, 6)):
        assert_same(program(x), model(x))


def test_float16_is_checked_and_its_loss_told(caplog):
    model, inputs = BiFPN(), levels()
    delegate = in_this_process(precision="float16", require_full=True)
    program = castiron.compile(model, inputs, delegates=[delegate])
    assert 40 < decibels(program(*inputs)[2].numpy(), eager(model, *inputs)[2].numpy()) < 90
    assert "Signal-to-noise against float32" in caplog.text


def test_integers_pass_between_a_quantised_region_and_castiron():
    model, (x,) = Detector(), images(1)[0]
    options = {"quantize": "int8", "calibration": images(4)}
    delegate = in_this_process(keep_modules=["block.2"])
    program = castiron.compile(model, (x,), delegates=[delegate], **options)
    assert len(delegated(program)) == 2
    assert decibels(program(x).numpy(), eager(model, x).numpy()) > 20


@pytest.mark.slow
def test_xnnpack():
    model, inputs = BiFPN(), levels()

    class Local(Xnnpack):
        pass

    program = castiron.compile(model, inputs, delegates=[Local(require_full=True)])
    ((_, payload),) = describe(program).bundle.regions
    assert b"XnnpackBackend" in bytes(payload)
    assert_same(program(*inputs), eager(model, *inputs))


def test_tensorrt_without_a_gpu(monkeypatch):
    monkeypatch.setattr(_tensorrt, "_DRIVER", "libabsent.so")
    monkeypatch.setattr(_tensorrt, "_gpu", _tensorrt._Gpu)
    with pytest.raises(castiron.CompileError, match="needs an NVIDIA GPU, and this machine has no"):
        castiron.compile(BiFPN(), levels(), delegates=[TensorRT()])


def test_a_profile_spans_the_examples():
    examples = [[np.empty((2, width)), np.empty(())] for width in (4, 1, 9)]
    ranges = list(_tensorrt.size_ranges(Region(None, examples)))
    assert ranges == [[[2, 1], [2, 4], [2, 9]], [[], [], []]]


def test_a_clones_delegates_get_its_thread_count():
    counts = []

    class Counting(Crashing):
        name = "counting"

        def compile(self, region):
            return b""  # in this process, Crashing's thread would keep pytest from ending

        @staticmethod
        def load(payload, threads):
            counts.append(threads)
            return Crashing.load(payload, threads)

    x = torch.linspace(-2, 2, 5)
    program = castiron.compile(Function(torch.tanh), (x,), delegates=[Counting(min_block_size=1)])
    clone = program.clone(threads=5).clone()
    assert counts[-2:] == [5, 5]
    assert_same(clone(x), x.tanh())


def test_a_crash_a_hang_and_a_wrong_answer_fall_back(caplog):
    class Wrong(Delegate):
        name = "wrong"

        def refusal(self, layer):
            return None if layer.operators == ["exp"] else "no"

        def compile(self, region):
            return b""

        load = staticmethod(lambda payload, threads: lambda inputs: [np.exp(inputs[0]) * 1.001])

    model, x = Function(lambda x: x.sigmoid().exp().sin().neg().tanh()), torch.randn(5)
    delegates = [Crashing(min_block_size=1), Wrong(min_block_size=1)]
    program = castiron.compile(model, (x,), delegates=delegates)
    assert delegated(program) == [("tanh",)]
    assert "sigmoid: its region fell back: crashing crashed (Killed)" in caplog.text
    assert "sin: its region fell back: crashing hung (no result in 60 minutes)" in caplog.text
    assert "exp: its region fell back: its answer differs from PyTorch's" in caplog.text
    assert_same(program(x), model(x))


@torch.library.custom_op("castiron_tests::spread", mutates_args=())
def spread(
    x: torch.Tensor, weights: list[torch.Tensor], power: float, rows: int
) -> tuple[torch.Tensor, torch.Tensor]:
    if x.isnan().any():
        raise KeyboardInterrupt if x.isnan().all() else ValueError("it takes no NaN")
    return (x * weights[0]).abs() ** power + rows, x.T.to(torch.bfloat16)


@spread.register_fake
def _(x, weights, power, rows):
    return torch.empty_like(x), torch.empty_like(x.T, dtype=torch.bfloat16)


def test_pytorch_runs_a_custom_operator_on_request(tmp_path, capsys):
    class Custom(nn.Linear):
        def forward(self, x):
            y, z = spread(super().forward(x).flip(1), [self.bias], 1.5, x.shape[0])
            return y.tanh(), z

    model, x = nn.Sequential(Custom(4, 3)).eval(), torch.randn(2, 4)
    with pytest.raises(castiron.CompileError, match=r"castiron_tests\.spread"):
        castiron.compile(model, (x,))
    sizes = ({0: torch.export.Dim("rows", max=5)},)
    program = castiron.compile(model, (x,), dynamic_shapes=sizes, delegates=["torch"])
    assert castiron.verify(program, model, (torch.randn(4, 4),)).keys() == {"0", "1"}
    assert program(x[:0])[1].shape == (3, 0)

    with pytest.raises(KeyboardInterrupt):
        program(x * torch.nan)
    with pytest.raises(
        castiron.RunError, match=r"0 \(test_programs.py:\d+\): ValueError: it takes"
    ):
        program(torch.cat([x, x * torch.nan]))
    assert_same(program(x), eager(model, x))

    program.save(path := tmp_path / "custom.iron")
    assert not main(["inspect", str(path)])
    assert "needs the delegate torch, and so torch" in capsys.readouterr().out
    bundle = describe(program).bundle
    for region, message in [
        (("torch", b'["nowhere.none.default", [], {}]'), "PyTorch has no operator nowhere"),
        (("unheard-of", b""), "'unheard-of' cannot load its region: no delegate has that name"),
    ]:
        from_bundle(replace(bundle, regions=(region,))).save(path)
        with pytest.raises(castiron.LoadError, match=message):
            castiron.load(path)
    with pytest.raises(castiron.LoadError, match="its regions are not valid"):
        from_bundle(replace(bundle, regions=(("x" * 64, b""),)))


@pytest.mark.slow
def test_the_example_in_python_and_in_c(tmp_path, monkeypatch):
    path, built = tmp_path / "model.iron", tmp_path / "run"
    monkeypatch.setattr(sys, "argv", ["compile.py", str(path)])
    runpy.run_path(str(EXAMPLE / "compile.py"), run_name="__main__")
    assert delegated(castiron.load(path)) == [("relu", "tanh")]
    runner = [x for x in native.RUNTIME.glob("runner/*.c") if x.name != "main.c"]
    sanitizers = ["-O0", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    native.gcc(*sanitizers, EXAMPLE / "run.c", *native.SOURCES, *runner, "-lm", "-o", built)
    flags = ("--model_path", path, "--self-test")
    assert " passed: " in native.output_of(built, *flags)
    assert "the file needs the delegate 'activations'" in native.complaint_of(*flags)
