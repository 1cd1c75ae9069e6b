"""More for 32-bit Arm. It takes minutes, so only `scripts/test-arm` names this file."""

from interop.c.test_export import Application
from quantise.test_kernels import all_layers, assert_exact
from stages import runnable

from backends.cpu.arm.armv7 import COMPILERS, FLAGS, chosen_compiler
from castiron._backends.cpu.targets import ARMV7


def test_low_precision_sums_are_exact():
    g = all_layers()
    assert_exact(g, g.run(g.bundle(runnable(ARMV7)), [1]))


def test_an_application_with_state_branches_and_faults(tmp_path):
    app, (command, cpu) = Application(tmp_path, "armv7"), COMPILERS[chosen_compiler()]
    app.build(*command, *FLAGS, *app.sources, "-lm", "-o", "app")
    app.check("qemu-arm", "-cpu", cpu, "app")
