"""Arm's matrix instructions, as plain C and under qemu. Whole numbers make every sum exact."""

import pytest
import torch
import torch.nn.functional as F
from quantise.graphs import Handmade
from quantise.test_kernels import add_convolution, assert_exact, block_quantised_layers, extremes
from sanitized import run_sanitized
from stages import plan_of

from backends.cpu.arm import emulation
from backends.cpu.arm.inner_loops import instructions, spilling, watch_product_loops
from castiron._backends.cpu import targets
from castiron._ir.quantised import LowPrecisionLinear
from castiron._support.dtypes import DType

(TARGET,) = targets.resolve("aarch64+i8mm+bf16")


def draws(dtype):
    if dtype == torch.bfloat16:
        return [lambda shape: extremes(shape, -100, 100, dtype)] * 2
    return lambda x: extremes(x, 0, 255, dtype), lambda x: extremes(x, -128, 127, torch.int8)


@pytest.fixture(scope="module")
def layers():
    """Rows and outputs lie below, at and above the tile of 6 by 16."""
    torch.manual_seed(0)
    g = Handmade()
    for dtype, words, zero in ((torch.uint8, 4, 77), (torch.bfloat16, 2, 0)):
        draw_input, draw_weight = draws(dtype)
        for rows, depth, outputs in ((1, 2, 15), (6, 10, 16), (17, 16, 35)):
            x, weight = draw_input((rows, depth * words)), draw_weight((outputs, depth * words))
            if dtype == torch.bfloat16 and rows == 17:  # neither may reach its partner's sums
                x[0, 3], x[16, 5] = torch.nan, torch.inf
            constants = weight, torch.zeros(outputs), torch.ones(outputs)
            want = F.linear(x.double() - zero, weight.double())
            g.layer(f"{rows} rows", LowPrecisionLinear(zero_point=zero), x, *constants, want=want)
        add_convolution(g, str(dtype), (4 * words, 36, 3, 1, 2), draw_input, draw_weight, zero)
        add_convolution(g, "odd", (3 * words, 5, 1, 1, 1), draw_input, draw_weight, zero)
    add_convolution(g, "a short word", (22, 9, 3, 2, 1), *draws(torch.uint8), 255)
    x = torch.cat([torch.arange(250.0, 300), torch.tensor([torch.nan, -torch.inf, 3.4e38, -0.1])])
    g.outputs.append(g.cast(g.cast(g.input(x), DType.bfloat16), DType.float32))
    g.wanted.append(("rounding", x.bfloat16().float()))
    return block_quantised_layers(g)


def test_the_twins_are_exact_and_stay_in_bounds(layers, tmp_path):
    given = [
        x.view(torch.uint16) if x.dtype == torch.bfloat16 else x for x in layers.given.values()
    ]
    assert_exact(layers, run_sanitized(plan_of(layers.graph, TARGET), 4, given, tmp_path))


def test_the_instructions_are_exact_and_never_spill(layers, monkeypatch):
    loops = watch_product_loops(monkeypatch)
    bundle = layers.bundle(TARGET)
    assert spilling(x for x in loops if "mmla" in x[1]) == []
    counts = [instructions(body) for _, body in loops]
    for name in ("usmmla", "bfmmla"):
        assert min(x.total() for x in counts if x[name] == 24) <= 44
    # A group of 4-bit weights, and one of 8-bit weights, whose inputs have two bytes.
    groups = {x["usmmla"]: x.total() for x in counts if x["smmla"] == 96}
    assert groups[0] <= 360 and groups[96] <= 560
    kernels = [layer.kernel for layer in bundle.builds[0].routines[0].layers]
    assert {"int8 mmla gemm 6x16", "bfloat16 mmla gemm 6x16"} <= set(kernels)
    assert sum("mmla" in kernel for kernel in kernels) == 9
    emulation.emulate(monkeypatch, "max")
    assert_exact(layers, layers.run(bundle, [2]))
