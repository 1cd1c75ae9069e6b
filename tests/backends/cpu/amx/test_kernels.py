"""amx.h against sums in float64: with its twins, under the sanitizers, and as real instructions."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from quantise.graphs import Handmade
from quantise.test_int16 import Layers, assert_as_good_as_halves, hard_rows
from quantise.test_kernels import assert_exact, extremes
from runtime.test_devices import on_x86
from sanitized import run_sanitized
from stages import plan_of

from castiron._backends.cpu import targets
from castiron._backends.cpu.kernels import amx, amx_costs
from castiron._ir import ops
from castiron._ir.quantised import LowPrecisionConv, LowPrecisionLinear
from castiron._reference.tensors import to_array
from castiron._runtime.program import from_bundle

from . import emulation
from .emulation import AMX

# A small layer is then cut into blocks, as a large one is.
CRAMPED = replace(AMX, l2_bytes=1 << 14)

# The input's and the weight's type and range, and the zero point. All sums are exact in float32,
# and in the last two, one operand needs both of its parts.
BYTES = (torch.uint8, 0, 255), (torch.int8, -128, 127), 77
BFLOATS = (torch.bfloat16, -100, 100), (torch.bfloat16, -100, 100), 0
LONG_INPUTS = (torch.float32, -9999, 9999), (torch.float16, -3, 3), 0
LONG_WEIGHTS = (torch.float32, -9, 9), (torch.float16, -2047, 2047), 0

# The numbers, the input's shape, the weight's, and a window's stride, dilation and padding.
LAYERS = [
    (BYTES, (3, 47, 192), (83, 192)),
    (BYTES, (2, 22, 6, 11), (9, 22, 3, 3), (1, 1), (1, 1), (1, 1)),
    (BYTES, (1, 128, 9, 13), (80, 64, 3, 2), (2, 3), (1, 2), (2, 1)),
    (BFLOATS, (1, 10, 3, 7, 5), (40, 10, 2, 3, 3), (1, 1, 1), (2, 2, 1), (1, 2, 1)),
    (BFLOATS, (2, 32, 50), (17, 32, 5), (2,), (1,), (2,)),
    (LONG_INPUTS, (72, 83), (50, 83)),
    (LONG_WEIGHTS, (1, 40, 10, 9), (33, 40, 2, 3), (3, 1), (1, 1), (0, 1)),
]


@pytest.fixture(autouse=True)
def small_layers_on_amx(monkeypatch):
    monkeypatch.setattr(amx_costs, "_LEAST_GAIN", 0)
    monkeypatch.setattr(amx, "TASK_CYCLES", 2000)


def exact_layers():
    g = Handmade()
    for (*kinds, zero), x_shape, weight_shape, *window in LAYERS:
        shapes = x_shape, weight_shape
        x, weight = (
            extremes(shape, low, high, dtype)
            for shape, (dtype, low, high) in zip(shapes, kinds, strict=True)
        )
        operands = x.double() - zero, weight.double()
        if window:
            (stride, dilation, pad), groups = window, x.shape[1] // weight.shape[1]
            window = ops.Window(tuple(weight.shape[2:]), stride, dilation, pad, pad)
            op = LowPrecisionConv(window, groups, zero_point=zero)
            want = getattr(F, f"conv{len(pad)}d")(*operands, None, stride, pad, dilation, groups)
        else:
            op, want = LowPrecisionLinear(zero_point=zero), F.linear(*operands)
        constants = weight, torch.zeros(len(weight)), torch.ones(len(weight))
        g.layer(f"{x.dtype} {shapes}", op, x, *constants, want=want)
    return g


def count_on_amx(bundle):
    return sum("AMX" in layer.kernel for layer in bundle.builds[0].routines[0].layers)


def test_sums_are_exact():
    g = exact_layers()
    bundle = g.bundle(emulation.with_twins(CRAMPED))
    assert count_on_amx(bundle) == len(LAYERS)
    assert_exact(g, g.run(bundle))


def test_it_stays_in_bounds(tmp_path):
    g = exact_layers()
    args = [x.view(torch.uint16) if x.dtype == torch.bfloat16 else x for x in g.given.values()]
    assert_exact(g, run_sanitized(plan_of(g.graph, CRAMPED), AMX.lanes, args, tmp_path))


class Halves(Layers):
    graph = Handmade.graph


@pytest.fixture
def hard():
    g, sizes = Halves(), 10 ** (3 * torch.rand(600) - 2)
    weight = torch.randn(20, 600) * sizes
    g.product("hard rows", hard_rows(weight, sizes), weight)
    x = torch.randn(13, 600)
    x[0], x[1, 5], x[2, 599], x[3, 300] = 0, torch.nan, torch.inf, -torch.inf
    x[4, 3], x[4, 9], x[5, 3], x[6, 1] = torch.inf, -torch.inf, torch.nan, 3.4e38
    x[5:6, 3:4].view(torch.int32).fill_(0x7F800001)  # a NaN whose high part is an infinity
    g.product("not finite", x, (weight / 64).bfloat16().float())  # its low parts are zero
    return g


def test_split_floats_are_as_good_as_halves(hard):
    bundle = hard.bundle(emulation.with_twins(AMX))
    assert count_on_amx(bundle) == 2
    assert_as_good_as_halves(hard, hard.run(bundle))


def run_real_instructions(g, target, folder, pretend=""):
    from_bundle(g.bundle(emulation.with_real_tiles(target))).save(folder / "model.iron")
    for place, x in enumerate(g.given.values()):
        to_array(x).tofile(folder / str(place))
    inputs = ",".join(map(str, range(len(g.given))))
    flags = "--inputs", inputs, "--output_file", "out.npy", "--cpu_threads", "2"
    done, counts = emulation.run(*flags, pretend=pretend, cwd=folder)
    assert done.returncode == 0, done.stderr
    if not targets.runs_here(AMX):
        assert counts.products and 1 <= counts.configurations <= 2  # once for each thread
    return [np.load(folder / f"out-{place}.npy") for place in range(len(g.outputs))]


@on_x86
def test_the_real_instructions_are_exact(tmp_path):
    g = exact_layers()
    assert_exact(g, run_real_instructions(g, CRAMPED, tmp_path))


@on_x86
def test_the_twins_give_the_real_instructions_bits(hard, tmp_path):
    got = run_real_instructions(hard, AMX, tmp_path, pretend="neighbour")
    for ours, twins in zip(got, hard.run(hard.bundle(emulation.with_twins(AMX))), strict=True):
        np.testing.assert_array_equal(ours, twins)
