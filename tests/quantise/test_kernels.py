"""The low-precision kernels against sums in float64, which holds every one of them exactly."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from backends.cpu.arm import emulation
from sanitized import run_sanitized
from stages import name_of, plan_of, runnable

from castiron._backends.cpu import targets
from castiron._ir import ops
from castiron._ir.quantised import (
    GROUP,
    BlockQuantisedLinear,
    LowPrecisionConv,
    LowPrecisionLinear,
    rotation_for,
)
from castiron._reference.answers import error
from quantise.graphs import Handmade

TARGETS = targets.resolve(["x86_64-v4+vnni+bf16", "x86_64-v3", "aarch64+dotprod"])
(AVX_VNNI,) = targets.resolve("x86_64-v3+vnni")

# Channels, outputs, kernel, stride, groups.
CONVOLUTIONS = [(3, 17, 3, 2, 1), (24, 70, 3, 1, 1), (22, 9, 1, 1, 1), (16, 12, 3, 1, 2)]
DEPTHWISE = (19, 19, 3, 1, 19)


def extremes(shape, low, high, dtype):
    """Random numbers, a third of them at each end of the range."""
    ends = torch.randint(3, shape)
    numbers = torch.randint(low, high + 1, shape)
    return torch.where(ends == 0, low, torch.where(ends == 1, high, numbers)).to(dtype)


def add_convolution(g, name, sizes, draw_input, draw_weight, zero_point=0):
    channels, outputs, kernel, stride, groups = sizes
    x, weight = (
        draw_input((2, channels, 6, 11)),
        draw_weight((outputs, channels // groups, kernel, kernel)),
    )
    pad = (kernel // 2,) * 2
    op = LowPrecisionConv(
        ops.Window((kernel,) * 2, (stride,) * 2, (1, 1), pad, pad), groups, zero_point=zero_point
    )
    want = F.conv2d(x.double() - zero_point, weight.double(), None, stride, pad, 1, groups)
    g.layer(f"{name} {sizes}", op, x, weight, torch.zeros(outputs), torch.ones(outputs), want=want)


def integer_layers():
    """With all 8 bits, a pair of products overflows 16; with 64, four do; with 32, none."""
    g = Handmade()

    def unsigned(shape):
        return extremes(shape, 0, 255, torch.uint8)

    def signed(low, high):
        return lambda shape: extremes(shape, low, high, torch.int8)

    ranges = itertools.cycle([(-128, 127), (-64, 64), (-32, 32), (-64, 65), (-33, 32)])
    for sizes in [*CONVOLUTIONS, CONVOLUTIONS[3], CONVOLUTIONS[3], DEPTHWISE]:
        low, high = next(ranges)
        add_convolution(g, f"{low}..{high}", sizes, unsigned, signed(low, high), 77)
    x, weight = unsigned((13, 200)), signed(-32, 32)((35, 200))
    want = F.linear(x.double() - 255, weight.double())
    g.layer(
        "linear",
        LowPrecisionLinear(zero_point=255),
        x,
        weight,
        torch.zeros(35),
        torch.ones(35),
        want=want,
    )
    for sizes in (CONVOLUTIONS[0], CONVOLUTIONS[2], DEPTHWISE):
        shorts = lambda shape: extremes(shape, -32768, 32767, torch.int16)  # noqa: E731
        add_convolution(g, "nibbles", sizes, shorts, signed(-8, 7), -1000)
    return g


def block_quantised_layers(g):
    """Each group's largest input fills the integers' range, so that rounding changes nothing."""
    shapes = [(1, 96, 200), (7, 45, 21), (70, 90, 40)]
    for bits, (rows, channels, outputs) in itertools.product((4, 8), shapes):
        limit, groups = BlockQuantisedLinear(bits).input_limit, -(-channels // GROUP)
        x = extremes((rows, channels), -127, 127, torch.float32)
        x[:, ::GROUP] = limit
        weight = extremes((outputs, channels), -(2 ** (bits - 1)), 2 ** (bits - 1) - 1, torch.int8)
        weight[:, ::GROUP] //= 1 if bits == 4 else 64  # the sum must fit a float's 24 bits
        scales = torch.tensor([1.0, -1.0]).bfloat16()[torch.randint(2, (outputs, groups))]
        widened = weight * scales.double().repeat_interleave(GROUP, 1)[:, :channels]
        constants = weight, torch.zeros(outputs), scales
        name = f"{bits} bits, {rows} rows"
        g.layer(name, BlockQuantisedLinear(bits), x, *constants, want=F.linear(x.double(), widened))
    return g


def half_layers(g):
    """Small whole numbers are exact in both types."""

    def small(dtype):
        return lambda shape: extremes(shape, -100, 100, dtype)

    for sizes in CONVOLUTIONS[2:]:
        add_convolution(g, "float16", sizes, small(torch.float32), small(torch.float16))
        add_convolution(g, "bfloat16", sizes, small(torch.bfloat16), small(torch.bfloat16))
    return g


def rotations(g):
    """Into 2 parts of 9, 8 of 25 and 128 of 8."""
    for channels in (18, 200, 1024):
        op, x = rotation_for(channels), extremes((3, channels), -100, 100, torch.float32)
        matrix = torch.from_numpy(op.matrix).double()
        assert op.parts > 1 and torch.equal(matrix @ matrix.T, op.parts * torch.eye(op.parts))
        assert matrix.sum(1).square().max() <= 2 * op.parts  # a row's mean is spread too
        want = x.double() @ torch.kron(matrix, torch.eye(channels // op.parts)).T
        g.layer(f"rotation of {channels}", op, x, want=want)
    return g


def all_layers():
    return rotations(half_layers(block_quantised_layers(integer_layers())))


def assert_exact(g, got):
    for (name, want), found in zip(g.wanted, got, strict=True):
        np.testing.assert_array_equal(found, want, name)


@pytest.mark.parametrize("target", [*TARGETS, AVX_VNNI], ids=name_of)
def test_sums_are_exact(target):
    g = all_layers()
    bundle = g.bundle(runnable(target))
    assert_exact(g, g.run(bundle))
    kernels = " ".join(layer.kernel for layer in bundle.builds[0].routines[0].layers)
    kinds = ("widened int8", "int16 by int8", "int8 in pairs", "int8 in fours")
    assert [kind in kernels for kind in kinds] == [not target.extensions] * 4


def test_sums_are_exact_with_arms_dot_instruction(monkeypatch):
    g = block_quantised_layers(integer_layers())
    bundle = g.bundle(TARGETS[2])
    words = memoryview(bundle.builds[0].image + b"\0" * 3)[: len(bundle.builds[0].image) & -4]
    assert any(word & 0xFFE0FC00 == 0x4E809400 for word in words.cast("I"))  # sdot
    emulation.emulate(monkeypatch, "neoverse-n1")
    assert_exact(g, g.run(bundle, [2]))


@pytest.mark.parametrize(
    ("name", "opcodes"), [("x86_64-v4+vnni+bf16", (0x50, 0x52)), ("x86_64-v3+vnni", (0x50,))]
)
def test_real_dot_instructions_compile(name, opcodes):
    g = Handmade()
    for dtype, weight_dtype in ((torch.uint8, torch.int8), (torch.bfloat16, torch.bfloat16)):
        draws = (
            lambda shape, kind=kind: torch.ones(shape, dtype=kind) for kind in (dtype, weight_dtype)
        )
        add_convolution(g, str(dtype), CONVOLUTIONS[2], *draws)
    (target,) = targets.resolve(name)
    code = g.bundle(target).builds[0].image
    # The opcode follows an EVEX prefix of four bytes, or a VEX one of three, for the map 0F38.
    lead, length = (0x62, 4) if target.lanes == 16 else (0xC4, 3)
    starts = (i for i in range(len(code) - length) if code[i] == lead and code[i + 1] & 3 == 2)
    assert set(opcodes) <= {code[i + length] for i in starts}


def test_low_precision_kernels_stay_in_bounds(tmp_path):
    g, target = all_layers(), TARGETS[1]
    args = [x.view(torch.uint16) if x.dtype == torch.bfloat16 else x for x in g.given.values()]
    assert_exact(g, run_sanitized(plan_of(g.graph, target), target.lanes, args, tmp_path))


@pytest.mark.parametrize("bits", [4, 8])
def test_block_quantised_weights_lose_no_nan_and_no_tiny_input(bits):
    g, x = Handmade(), torch.randn(4, 64) * torch.tensor([1, 1, 1e-20, 0])[:, None]
    x[0, 5], x[1, 40] = torch.nan, torch.inf
    weight = torch.randint(1, 8, (16, 64), dtype=torch.int8)
    constants = weight, torch.zeros(16), torch.ones(16, 2).bfloat16()
    g.layer("", BlockQuantisedLinear(bits), x, *constants, want=None)
    (got,) = g.run(g.bundle(targets.native()))
    assert got[0].isnan().all() and not got[1].isfinite().any() and not got[3].any()
    assert error(got[2].numpy(), F.linear(x[2], weight.float()).numpy()) < 2 / 127
