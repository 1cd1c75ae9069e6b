"""Makes tests compile for aarch64, and sends their calls to the runner under qemu.

As a plugin, `pytest -p backends.cpu.arm.emulation`, it does so for any test whose model keeps
no state.
"""

import functools
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest
import stages

from castiron._backends.cpu import targets
from castiron._runtime.building import build_runner
from castiron._runtime.program import Program

(AARCH64,) = targets.resolve("aarch64")

_runner = functools.cache(lambda: build_runner("aarch64"))


class _Emulated:
    """Stands for a program's Instance. Each call is a fresh process."""

    def __init__(self, program, cpu):
        self.program, self.cpu = program, cpu

    def poison(self):
        pass

    def run(self, index, inputs):
        method = self.program._method
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            (folder / "castiron-run").write_bytes(_runner())
            (folder / "castiron-run").chmod(0o700)
            self.program.save(folder / "model.iron")
            for place, array in enumerate(inputs):
                np.save(folder / f"{place}.npy", array)
            command = [
                *("qemu-aarch64", "-cpu", self.cpu, "castiron-run"),
                *("--method_name", method.name, "--cpu_threads", str(self.program._threads or 2)),
                *("--inputs", ",".join(f"{place}.npy" for place in range(len(inputs)))),
                *("--output_file", "out.npy", "--print_output", "none"),
            ]
            subprocess.run(command, cwd=folder, check=True)
            return [np.load(folder / f"out-{place}.npy") for place in range(len(method.outputs))]


def emulate(monkeypatch, cpu="cortex-a53"):
    """That CPU has no optional instructions, and `max` has all."""
    monkeypatch.setattr(targets, "native", lambda: AARCH64)
    monkeypatch.setattr(targets, "runs_here", lambda target: target.architecture == "aarch64")
    monkeypatch.setattr(Program, "_instance", lambda program: _Emulated(program, cpu))


def pytest_configure():
    emulate(pytest.MonkeyPatch())
    stages.TARGETS[:] = [AARCH64]
