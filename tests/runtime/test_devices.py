"""Other CPUs, under qemu, running the kept file of each format version.

`python tests/formats/make.py` made those files. Once a version is released, its file never changes.
"""

import dataclasses
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from backends.cpu.arm.errata import multiply_adds_after_memory, page_addresses_at_page_ends
from checking import Function

import castiron
from castiron._format import records
from castiron._format.bundle import GpuCode
from castiron._format.reader import read_bundle
from castiron._runtime.program import describe, from_bundle

from .native import arm_runner, finished, output_of, runner
from .sample import MACHINE

FORMATS = Path(__file__).parents[1] / "formats"
KEPT = FORMATS / "version-1.iron"

on_x86 = pytest.mark.skipif(MACHINE != "x86_64", reason="it emulates older CPUs of this machine")


def test_a_kept_file_that_packs_at_load_still_runs():
    path = FORMATS / "version-1-packer.iron"
    assert all(build.packer for build in read_bundle(memoryview(path.read_bytes())).builds)
    got = castiron.load(path)(np.ones((1, 32, 26, 26), np.float32))
    np.testing.assert_allclose(got[0, :, 5, 5], 32 * 9 * (np.arange(32) + 0.3), rtol=1e-5)


@pytest.mark.parametrize("version", range(1, records.VERSION + 1))
def test_a_file_of_each_version_still_runs(version):
    path = FORMATS / f"version-{version}.iron"
    assert records.HEADER.unpack_first(memoryview(path.read_bytes())).version == version
    program = castiron.load(path)
    x = np.arange(12, dtype=np.float32).reshape(3, 4)
    for calls in (1, 2):
        got = program(x, np.array([1, 0]))
        np.testing.assert_array_equal(got["sums"], x.cumsum(1) + calls)
        np.testing.assert_array_equal(got["picked"], x[:, [1, 0]])
    with pytest.raises(castiron.RunError, match=r"make\.py:\d+"):
        program(x, np.array([4, 0]))
    assert describe(program).bundle.builds[-1].target == "generic"
    assert "forward passed" in output_of(runner(), "--model_path", path, "--self-test")


@on_x86
@pytest.mark.parametrize(("cpu", "target"), [("Haswell", "x86_64-v3"), ("qemu64", "generic")])
def test_an_older_cpu_gets_the_best_code_that_it_can_run(cpu, target):
    command = ["qemu-x86_64", "-cpu", cpu, runner(sanitized=False), "--model_path", KEPT]
    assert f"its {target} code gives PyTorch's answers" in output_of(*command, "--self-test")


@on_x86
def test_an_older_cpu_is_told_which_features_it_lacks(tmp_path):
    targets = ["x86_64-v3", "x86_64-v4"]
    program = castiron.compile(
        Function(torch.relu), (torch.ones(99),), target=targets, verify=False
    )
    program.save(tmp_path / "model.iron")
    lacking = {
        "Nehalem": "avx, avx2, fma, f16c, bmi1, bmi2, movbe, abm",
        "IvyBridge": "avx2, fma, bmi1, bmi2, movbe, abm",
        "Haswell,-xsave": "avx, avx2, fma, f16c",  # the system does not save their registers
    }
    for cpu, features in lacking.items():
        done = finished("qemu-x86_64", "-cpu", cpu, runner(sanitized=False), cwd=tmp_path)
        assert done.returncode == 1
        assert f"target x86_64-v3 needs {features};" in done.stderr
        assert re.search("target x86_64-v4 needs [^;]*avx512f", done.stderr)


def test_the_static_runner_on_arm_at_any_page_size(tmp_path):
    built = arm_runner()
    assert multiply_adds_after_memory(built.read_bytes()) == 0
    assert page_addresses_at_page_ends(built.read_bytes()) == 0
    assert "no dynamic section" in output_of("readelf", "-d", built)
    assert built.stat().st_mode & 0o100
    for page in ("4096", "16384", "65536"):
        # Without -R, qemu at times finds no room for large pages when an address hint is taken.
        emulator = ["qemu-aarch64", "-cpu", "cortex-a53", "-R", "4G", "-p", page]
        command = [*emulator, built, "--cpu_threads=3"]
        printed = output_of(*command, "--model_path", KEPT, "--self-test", "--mmap")
        assert "its aarch64 code gives PyTorch's answers" in printed

    # Cortex-A53 predates both of these, and Cortex-A76 has the first.
    lacking = {"cortex-a53": "asimddp, i8mm;", "cortex-a76": "i8mm;"}
    bundle = describe(castiron.load(KEPT)).bundle
    arm = next(build for build in bundle.builds if build.target == "aarch64")
    demanding = (dataclasses.replace(arm, features=("asimddp", "i8mm")),)
    from_bundle(dataclasses.replace(bundle, builds=demanding)).save(tmp_path / "model.iron")
    for cpu, features in lacking.items():
        done = finished("qemu-aarch64", "-cpu", cpu, built, cwd=tmp_path)
        assert f"target aarch64 needs {features}" in done.stderr
    output_of("qemu-aarch64", "-cpu", "max", built, "--self-test", cwd=tmp_path)

    for_gpu = dataclasses.replace(arm, target="cuda-aarch64", gpu=GpuCode((), 0))
    from_bundle(dataclasses.replace(bundle, builds=(for_gpu, arm))).save(tmp_path / "model.iron")
    done = finished("qemu-aarch64", built, "--self-test", cwd=tmp_path)
    assert done.returncode == 0
    assert re.match("using the CPU, .* a static runner cannot load.*runner --gpu", done.stderr)
