"""Winograd on bytes gives exactly the sums of direct convolution."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from checking import layers
from sanitized import run_sanitized
from stages import name_of, plan_of, runnable
from torch import nn
from torch.export import Dim

import castiron
from castiron._backends.cpu import targets
from castiron._backends.cpu.kernels import winograd_bytes
from castiron._ir import ops
from castiron._ir.quantised import LowPrecisionConv
from castiron._reference.answers import decibels
from quantise.graphs import Handmade
from quantise.test_kernels import assert_exact, extremes

VNNI, AVX2 = targets.resolve(["x86_64-v4+vnni", "x86_64-v3"])
DEEPEST = 114  # channels: the most whose sum fits, when each product is 255 * -128


def add_layer(g, x, weight, zero_point, before=(1, 1), after=(1, 1), stride=(1, 1)):
    window = ops.Window(tuple(weight.shape[2:]), stride, (1,) * len(stride), before, after)
    padding = [size for pair in zip(before[::-1], after[::-1], strict=True) for size in pair]
    convolve = getattr(F, f"conv{len(stride)}d")
    want = convolve(F.pad(x.double() - zero_point, padding), weight.double(), None, stride)
    constants = weight, torch.zeros(len(weight)), torch.ones(len(weight))
    op = LowPrecisionConv(window, 1, zero_point=zero_point)
    g.layer(f"{x.shape} by {weight.shape}", op, x, *constants, want=want.float())


def drawn(shape, outputs, *depth):
    weight = extremes((outputs, shape[1], *depth, 3, 3), -128, 127, torch.int8)
    return extremes(shape, 0, 255, torch.uint8), weight


def at_the_ends(channels):
    """A flat image gives the largest sums, and a checked one the largest transformed inputs."""
    signs = torch.tensor([1, -1, -1, 1, 1, 1])
    checked = signs[:, None] * signs > 0
    x = 255 * torch.stack([checked, ~checked, checked | True, checked & False]).byte()
    weight = torch.tensor([-128, 127, 0, 0]).char()[:, None, None, None].repeat(1, channels, 3, 3)
    weight[2:, :, ::2, 1] = weight[2:, :, 1, ::2] = -128
    return x[:, None].repeat(1, channels, 1, 1), weight


@pytest.fixture
def hard(monkeypatch):
    """Each layer but the last is Winograd's, however slow that is."""
    monkeypatch.setattr(winograd_bytes, "_gain", lambda *_: 2)
    g = Handmade()
    add_layer(g, *drawn((2, 35, 14, 19), 85), 77, before=(2, 0), after=(0, 1))
    add_layer(g, *drawn((1, 6, 9, 16, 20), 24, 3), 255, (2, 1, 1), (1, 1, 1), (2, 1, 1))
    add_layer(g, *drawn((1, 5, 3, 4, 7), 20, 2), 3, (1, 1, 1), (0, 1, 1), (1, 1, 1))
    for channels in (DEEPEST, DEEPEST + 1):
        add_layer(g, *at_the_ends(channels), 0, before=(0, 0), after=(0, 0))
    return g


def with_small_cache(target):
    """So that it prefetches, and transforms the filters of layers with few patches in each call."""
    return replace(target, l2_bytes=1 << 11)


@pytest.mark.parametrize("target", [VNNI, AVX2], ids=name_of)
def test_sums_are_exact(hard, target):
    for plans in (target, with_small_cache(target)):
        bundle = hard.bundle(runnable(plans))
        assert_exact(hard, hard.run(bundle))
        kernels = [x.kernel for x in bundle.builds[0].routines[0].layers if x.flops]
        assert ["winograd" in kernel for kernel in kernels] == [True] * 4 + [False]
        on_the_fly = ["filter transform" in kernel for kernel in kernels[:4]]
        assert on_the_fly == [False, False] + [plans is not target] * 2


def test_plain_c_is_exact_and_stays_in_bounds(hard, tmp_path):
    plan = plan_of(hard.graph, with_small_cache(AVX2))
    assert_exact(hard, run_sanitized(plan, AVX2.lanes, list(hard.given.values()), tmp_path))


def test_any_size_of_image():
    torch.manual_seed(0)
    model, x = nn.Conv2d(32, 32, 3, padding=1).eval(), torch.rand(1, 32, 16, 16)
    sizes = [{2: Dim("height", min=2, max=64), 3: Dim("width", min=2, max=64)}]
    options = {"quantize": "int8", "calibration": [(x,)], "target": "x86_64-v3"}
    program = castiron.compile(model, (x,), dynamic_shapes=sizes, **options)
    assert any("winograd" in layer.kernel for layer in layers(program))
    for height, width in ((2, 3), (7, 30), (64, 61)):
        x = torch.rand(1, 32, height, width)
        assert decibels(program(x).numpy(), model(x).detach().numpy()) > 35
