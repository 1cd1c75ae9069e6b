"""The target that a refusal names runs on the CPU that refused, here under qemu."""

import dataclasses
import functools
import re
import sys

import pytest
import torch
from torch import nn

import castiron
from castiron._backends.cpu import targets
from castiron._format.bundle import GpuCode
from castiron._runtime.program import describe, from_bundle

from . import sample
from .native import arm_runner, complaint_of, finished, output_of, runner
from .test_devices import on_x86

PYTHON = """
import castiron, numpy
try:
    castiron.load("refused.iron")
except castiron.LoadError as error:
    print(error)
program = castiron.load("model.iron")
print(program.target, program(numpy.ones((4, 64), "f")).shape)
"""


@functools.cache
def compiled(target):
    """It is quantised, and so uses whatever dot products the target has."""
    torch.manual_seed(0)
    model, x = nn.Linear(64, 16).eval(), torch.rand(4, 64)
    return castiron.compile(model, (x,), target=target, quantize="int8-dynamic")


def with_builds(*changes):
    bundle = describe(compiled("generic")).bundle
    builds = tuple(dataclasses.replace(bundle.builds[0], **each) for each in changes)
    return from_bundle(dataclasses.replace(bundle, builds=builds))


def for_gpu(architecture):
    return with_builds({"target": "cuda", "architecture": architecture, "gpu": GpuCode((), 0)})


def remedy_in(refusal):
    return re.search("compile the model again with --target (.*)", refusal)[1]


@on_x86
@pytest.mark.parametrize(
    ("cpu", "target"),
    [
        ("qemu64", "generic"),
        ("Haswell,-xsave", "generic"),
        ("Haswell", "x86_64-v3"),
        ("cortex-a53", "aarch64"),
        ("cortex-a76", "aarch64+dotprod"),
        ("max", "aarch64+dotprod+fp16fml+i8mm+bf16"),
    ],
)
def test_the_runner_names_a_target_that_runs(cpu, target, tmp_path):
    is_arm = target.startswith("aarch64")
    ours, other = ("aarch64", "x86_64") if is_arm else ("x86_64", "aarch64")
    command = [f"qemu-{ours}", "-cpu", cpu, arm_runner() if is_arm else runner(sanitized=False)]

    def remedy(program):
        program.save(tmp_path / "model.iron")
        return remedy_in(finished(*command, cwd=tmp_path).stderr)

    abroad = target + " on an x86_64 machine" * (target == "generic")
    assert remedy(compiled("x86_64-v3+vnni")) == target
    assert remedy(with_builds({"architecture": other})) == abroad
    assert remedy(for_gpu(other)) == f"{abroad} (or cuda-{ours}, for a GPU)"
    if is_arm:  # a static runner, which finds no GPU on any machine
        assert remedy(for_gpu(ours)) == target

    compiled(target).save(tmp_path / "model.iron")
    used = target.replace("+fp16fml", "").replace("+bf16", "")
    assert f"its {used} code gives" in output_of(*command, "--self-test", cwd=tmp_path)


@on_x86
@pytest.mark.parametrize(
    ("cpu", "target"),  # NumPy needs more than qemu64 has
    [("Haswell", "x86_64-v3"), pytest.param("Nehalem", "generic", marks=pytest.mark.slow)],
)
def test_python_names_a_target_that_runs(cpu, target, tmp_path, monkeypatch):
    monkeypatch.delenv("OPENBLAS_CORETYPE", raising=False)  # NumPy would assume the real CPU
    compiled("x86_64-v3+vnni").save(tmp_path / "refused.iron")
    compiled(target).save(tmp_path / "model.iron")
    printed = output_of("qemu-x86_64", "-cpu", cpu, sys.executable, "-c", PYTHON, cwd=tmp_path)
    assert remedy_in(printed) == target
    assert printed.endswith(f"{target} (4, 16)\n")


@on_x86
def test_a_native_file_runs_on_a_cpu_with_only_avx2(every_native_build, tmp_path):
    model, x = nn.Conv2d(32, 80, 3, padding=1).eval(), torch.rand(1, 32, 12, 12)
    program = castiron.compile(model, (x,))
    assert program.target == targets.native().extended([]).name
    program.save(tmp_path / "model.iron")
    command = ["qemu-x86_64", "-cpu", "Haswell", runner(sanitized=False), "--self-test"]
    assert "its x86_64-v3 code gives" in output_of(*command, cwd=tmp_path)


def test_it_is_the_native_target_and_outlasts_long_lists_and_paths(tmp_path):
    lacking = tuple(f"feature_{n}" for n in range(200))
    (path := tmp_path / ("a" * 250) / ("b" * 250)).parent.mkdir()
    from_bundle(sample.bundle(features=lacking)).save(path)
    assert remedy_in(complaint_of("--model_path", path)) == targets.native().name
