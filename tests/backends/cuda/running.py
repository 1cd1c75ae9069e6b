"""Compiles for cuda inside the emulator, and assembles what it has compiled."""

import pytest
import torch
from checking import eager, layers
from random_layers import Together
from stages import assert_each_same

import castiron
from backends.cuda.ptxas import assemble
from castiron._backends.cuda import emulator
from castiron._runtime.program import describe


@pytest.fixture(autouse=True)
def emulated():
    with emulator.running():
        yield


def kernels(program):
    return [layer.kernel for layer in layers(program)]


def assert_assembles(program):
    """With no spills, and no arrays in local memory."""
    for module in describe(program).bundle.builds[0].gpu.modules:
        for architecture in ("sm_80", "sm_90"):
            for name, usage in assemble(module, architecture).items():
                assert usage.spill_bytes == usage.stack_bytes == 0, (name, architecture, usage)


def check_cases(cases, precision):
    """Operands are rounded first, so float16 must match as closely as float32 does."""
    model = Together(cases)
    args = tuple(x.half().float() if x.is_floating_point() else x for x in model.args)
    program = castiron.compile(model, args, target="cuda", precision=precision, verify=False)
    got = program(*args)
    assert_each_same(got, eager(model, *args), [case.name for case in cases])
    assert all(map(torch.equal, got, program(*args)))  # split-K has left its counters at zero
    return program
