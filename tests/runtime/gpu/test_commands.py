"""The `castiron` command and the runner, given a GPU's build."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

from castiron._backends.cuda import emulator
from castiron._cli import main
from castiron._runtime import building
from castiron._runtime.program import from_bundle

from .. import sample as cpu_sample
from ..native import complaint_of, finished
from ..sample import MACHINE
from .sample import PTX, X


@pytest.fixture(autouse=True)
def in_folder(path, path_for_both, monkeypatch):
    monkeypatch.chdir(path.parent)
    np.save("x.npy", X)


@pytest.fixture
def said(capsys):
    def run(command):
        assert main(command.split()) == 0
        return capsys.readouterr().out

    return run


def test_run_bench_and_profile(said):
    with emulator.running(emulator.Gpu(devices=2)):
        said("run gpu.iron x.npy -o y.npy")
        assert "for cuda, on cuda:1 (" in said("bench both.iron x.npy --seconds 0 --device 1")
        report = json.loads(said("profile gpu.iron x.npy --seconds 0 --json"))
    np.testing.assert_array_equal(np.load("y.npy"), X * 5)
    assert report["target"] == "cuda"
    assert all(layer["ms"] > 0 for layer in report["layers"])


def test_inspect_shows_the_ptx_the_hosts_steps_and_what_would_run(said):
    with emulator.running():
        assert "runs here as cuda\n" in said("inspect both.iron")
    with emulator.running(emulator.Gpu(devices=0)):
        text, report = said("inspect both.iron"), json.loads(said("inspect gpu.iron --json"))
    assert "runs here as baseline, since the GPU code needs an NVIDIA GPU" in text
    assert f"PTX {len(PTX)} B" in text
    assert "steps that run on the host: 1, 3\n" in text
    assert "the driver finds none" in report["cannot_run_because"]
    [target] = report["targets"]
    assert target["ptx_bytes"] == len(PTX)
    assert [x["host_steps"] for x in target["methods"][:3]] == [[], [], [1]]


@pytest.mark.parametrize(
    ("arguments", "machine"),
    [
        ("", (MACHINE, False)),
        ("cpu.iron", (MACHINE, False)),
        ("--gpu", (MACHINE, True)),
        ("both.iron", (MACHINE, True)),
        ("--target cuda-aarch64", ("aarch64", True)),
    ],
)
def test_which_runner_is_built(said, monkeypatch, arguments, machine):
    from_bundle(cpu_sample.bundle()).save("cpu.iron")
    monkeypatch.setattr(building, "build_runner", lambda *wanted: repr(wanted).encode())
    said(f"runner {arguments}")
    assert Path("castiron-run").read_text() == repr((*machine, "linux"))


def test_the_runner_for_a_gpu_finds_libcuda_or_says_why_not(said):
    said("runner gpu.iron")

    def run(file, gpu):
        flags = ("--model_path", file, "--inputs", "x.npy", "--output_file", "y.npy")
        return finished("./castiron-run", *flags, env=os.environ | emulator.environment(gpu))

    assert "as cuda code on GPU 0" in run("gpu.iron", emulator.Gpu()).stderr
    np.testing.assert_array_equal(np.load("y-0.npy"), X * 5)
    refused = run("gpu.iron", emulator.Gpu(capability=75))
    assert refused.returncode == 1
    assert "has 7.5" in refused.stderr


def test_the_runners_flags_choose_the_driver_and_the_device(driver):
    flags = ("--model_path", "both.iron", "--gpu_driver", driver, "--gpu_device", "3")
    complaint = complaint_of(*flags, env=os.environ | emulator.environment())
    assert "--gpu_device was given, and the GPU code needs GPU 3" in complaint
