"""Makes tests export C for 32-bit Arm, and sends their calls to an application under qemu.

As a plugin, `pytest -p backends.cpu.arm.armv7`, it does so for any test that takes its targets
from `stages`. `ARMV7_CC` names the compiler: gcc, or clang.
"""

import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest
import stages

from castiron._backends.cpu import targets
from castiron._backends.cpu.codegen.weights import WeightStore
from castiron._format.bundle import Build
from castiron._interop.c.files import files
from castiron._interop.c.folder import write_folder
from castiron._runtime.program import Program, describe

# With each compiler's command, the oldest CPU that can run its code.
COMPILERS = {
    "gcc": (["arm-linux-gnueabihf-gcc", *targets.ARMV7.flags], "cortex-a9"),
    "clang": (["clang", "--target=arm-linux-gnueabihf", "-mfpu=neon-vfpv4"], "cortex-a7"),
}
FLAGS = ["-O2", "-Wall", "-Wextra", "-Werror", "-Wno-psabi", "-static"]
_APP = Path(__file__).with_name("armv7_app.c")


class Exported:
    """Stands for a program's Instance. Each call is a fresh process, and sizes are static."""

    def __init__(self, code, method, compiler):
        self.method, self.ports = method, (*method.inputs, *method.outputs)
        command, self.cpu = COMPILERS[compiler]
        self.temporary = tempfile.TemporaryDirectory()
        self.app = Path(self.temporary.name, "app")
        folder = self.app.with_name("net")
        write_folder(folder, files("net", [method], code, targets.ARMV7))
        arguments = ",".join(f"at[{place}]" for place in range(len(self.ports)))
        sources = [f"-DARGUMENTS={arguments}", f"-I{folder.parent}", _APP, *folder.glob("src/*.c")]
        subprocess.run([*command, *FLAGS, *sources, "-lm", "-o", self.app], check=True)

    def poison(self):
        pass

    def run(self, index, inputs):
        outputs = [np.zeros(x.upper_shape, x.dtype.numpy) for x in self.method.outputs]
        arrays = [*map(np.asarray, inputs), *outputs]
        # Each tensor is aligned to its elements and no more.
        places = [str(number) for x in arrays for number in (x.nbytes, x.itemsize)]
        command = ["qemu-arm", "-cpu", self.cpu, self.app, *places]
        answer = subprocess.check_output(command, input=b"".join(x.tobytes() for x in arrays))
        ends = np.cumsum([x.nbytes for x in arrays])
        return [
            np.frombuffer(bytearray(answer[end - x.nbytes : end]), x.dtype).reshape(x.shape)
            for x, end in zip(outputs, ends[len(inputs) :], strict=True)
        ]


def emulate(monkeypatch, compiler):
    """Returns a dict that gets each application, by the number of its bundle."""
    codes, built = [], {}
    instance = Program._instance

    def link(code, options, report):
        codes.append(code)
        return Build("armv7", "arm", (), b"%d" % (len(codes) - 1), code.weights, code.routines)

    def either_instance(program):
        bundle = describe(program).bundle
        if bundle.builds[0].architecture != "arm":
            return instance(program)
        number = int(bytes(bundle.builds[0].image))
        if number not in built:
            built[number] = Exported(codes[number], bundle.methods[0], compiler)
        return built[number]

    monkeypatch.setattr(stages, "link", link)
    monkeypatch.setattr(stages, "WeightStore", lambda: WeightStore(packs_at_load=False))
    monkeypatch.setattr(Program, "_instance", either_instance)
    return built


def chosen_compiler():
    return os.environ.get("ARMV7_CC", "gcc")


def pytest_configure():
    emulate(pytest.MonkeyPatch(), chosen_compiler())
    stages.TARGETS[:] = [targets.ARMV7]
