"""The ways in which layers on bytes spare work, against sums in float64."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sanitized import run_sanitized
from stages import name_of, plan_of, runnable

from castiron._backends.cpu import targets
from castiron._backends.cpu.build import generate
from castiron._backends.cpu.targets import Options
from castiron._ir import ops
from castiron._ir.graph import constant
from castiron._ir.quantised import LowPrecisionConv, Quantize
from castiron._reference.tensors import to_constant
from castiron._support.dtypes import DType
from castiron._support.dump import Dump
from quantise.graphs import Handmade
from quantise.test_kernels import AVX_VNNI, assert_exact, extremes

VNNI, AVX2, PLAIN = targets.resolve(["x86_64-v4+vnni", "x86_64-v3", "generic"])


def add_layer(g, shape, outputs, kernel, stride=1, dilation=1, ends=None, groups=1, most=127):
    rank, zero_point = len(kernel), 77 * (outputs % 2)
    x = extremes(shape, 0, 255, torch.uint8)
    weight = extremes((outputs, shape[1] // groups, *kernel), -most - most % 2, most, torch.int8)
    before, after = ends or [tuple(size // 2 * dilation for size in kernel)] * 2
    window = ops.Window(kernel, (stride,) * rank, (dilation,) * rank, before, after)
    padding = [size for pair in zip(before[::-1], after[::-1], strict=True) for size in pair]
    convolve = getattr(F, f"conv{rank}d")
    padded = F.pad(x.double() - zero_point, padding)
    want = convolve(padded, weight.double(), None, stride, 0, dilation, groups)
    op, name = LowPrecisionConv(window, groups, zero_point=zero_point), f"{shape} by {kernel}"
    g.layer(name, op, x, weight, torch.zeros(outputs), torch.ones(outputs), want=want)


def add_sliding_layers(g):
    add_layer(g, (2, 6, 3, 4, 24), 15, (3, 3, 3))
    add_layer(g, (1, 3, 6, 30), 20, (3, 3), stride=2, ends=[(0, 0), (1, 1)])
    add_layer(g, (2, 16, 27), 10, (5,), ends=[(4,), (0,)], groups=2)


def add_depthwise_layers(g):
    add_layer(g, (2, 17, 6, 7), 17, (5, 5), stride=2, groups=17)
    add_layer(g, (1, 16, 2, 3, 4), 16, (3, 3, 3), groups=16)
    add_layer(g, (1, 5, 3, 6), 5, (2, 3), dilation=5, groups=5)


def add_planar_layers(g):
    for outputs, most in ((7, 32), (8, 127)):
        add_layer(g, (2, 8, 5, 7), outputs, (1, 1), most=most)


def add_with_epilogue(g, name, values, finish, want):
    """The layer's results are `values`, at each of seven pixels."""
    count, window = len(values), ops.Window((1, 1), (1, 1), (1, 1), (0, 0), (0, 0))
    x, weight = torch.zeros(1, 4, 1, 7, dtype=torch.uint8), torch.ones(count, 4, 1, 1).char()
    g.layer(name, LowPrecisionConv(window, 1), x, weight, values, torch.ones(count), want=None)
    g.outputs[-1] = g.add(ops.Permute((0, 2, 3, 1)), finish(g.outputs[-1]))
    g.wanted[-1] = name, want.expand(1, 1, 7, count)


def to_bytes(g, x, scale, zero):
    parameters = (constant(np.array(number, np.float32)) for number in (scale, zero))
    return g.add(Quantize(DType.uint8, 0, 255), x, *parameters)


def add_roundings(g):
    far = [1e5, -1e5, 3e9, -3e9, torch.inf, -torch.inf]
    values = torch.cat([torch.arange(-260, 260, 6.5), torch.tensor([0.49, -0.51, *far])])
    for zero in (0, 131):
        rounded = partial(to_bytes, g, scale=1, zero=zero)
        want = (values.round() + zero).clamp(0, 255)
        add_with_epilogue(g, f"rounding around {zero}", values, rounded, want)


def all_layers():
    g = Handmade()
    for add in (add_sliding_layers, add_depthwise_layers, add_planar_layers, add_roundings):
        add(g)
    return g


def test_sums_are_exact_with_vnni():
    """By the real instructions, where this CPU has them."""
    g, target = all_layers(), runnable(VNNI)
    assert ("-mavx512vnni" in target.flags) == targets.runs_here(VNNI)
    assert_exact(g, g.run(g.bundle(target)))
    text = "".join(generate([g.graph], Options(target), Dump(), len).sources.values())
    assert [text.count(x) for x in (".slides = 1", ".by_dots = 1", "SWAPPED")] == [3, 3, 2]


def test_sums_are_exact_with_avx_vnni():
    g = all_layers()
    assert_exact(g, g.run(g.bundle(runnable(AVX_VNNI))))


def test_the_plain_twins_are_exact_and_stay_in_bounds(tmp_path):
    g = all_layers()
    assert_exact(g, run_sanitized(plan_of(g.graph, VNNI), 16, list(g.given.values()), tmp_path))


@pytest.mark.parametrize("before_depthwise", [True, False])
def test_sums_are_exact_row_by_row(before_depthwise):
    """A depthwise layer takes whole rows. Before a 1x1 layer, half a row splits a sliding tile."""
    g = Handmade()
    add_layer(g, (1, 4, 9, 48) if before_depthwise else (1, 4, 4, 2050), 16, (3, 3))
    x, whole = to_bytes(g, g.outputs.pop(), 512, 100), g.wanted.pop()[1]
    size, groups = (3, 16) if before_depthwise else (1, 1)
    weight = extremes((16, 16 // groups, size, size), -128, 127, torch.int8)
    window = ops.Window((size,) * 2, (1, 1), (1, 1), *[(size // 2,) * 2] * 2)
    constants = map(to_constant, (weight, torch.zeros(16), torch.ones(16)))
    y = g.add(LowPrecisionConv(window, groups, zero_point=100), x, *constants)
    g.outputs.append(g.add(ops.Permute((0, 2, 3, 1)), y))
    rounded = (whole / 512).round().clamp(-100, 155)
    want = F.conv2d(rounded, weight.double(), padding="same", groups=groups)
    g.wanted.append(("", want.permute(0, 2, 3, 1)))
    bundle = g.bundle(replace(runnable(VNNI), l2_bytes=6000 if before_depthwise else 1 << 16))
    assert_exact(g, g.run(bundle))
    kernels = " ".join(layer.kernel for layer in bundle.builds[0].routines[0].layers)
    assert f"line-buffered int8 direct {16 if before_depthwise else 10}x16" in kernels


def test_sums_are_exact_with_avx2():
    add_planar_layers(g := Handmade())
    add_roundings(g)
    bundle = g.bundle(runnable(AVX2))
    assert_exact(g, g.run(bundle))
    kernels = " ".join(layer.kernel for layer in bundle.builds[0].routines[0].layers)
    assert "int8 in fours transposed" in kernels and "widened int8 transposed" in kernels


@pytest.mark.parametrize("target", [VNNI, AVX2, PLAIN], ids=name_of)
def test_silu_keeps_twelve_bits_at_any_size(target):
    sizes = torch.cat([torch.linspace(0, 20, 400), torch.logspace(-20, 20, 100)])
    values = torch.cat([sizes, -sizes, torch.tensor([torch.inf, -torch.inf, torch.nan])])
    g = Handmade()
    add_with_epilogue(g, "silu", values, lambda x: g.apply("silu", x), F.silu(values.double()))
    (got,) = g.run(g.bundle(runnable(target)))
    np.testing.assert_allclose(got, g.wanted[0][1], rtol=1.5e-4, atol=1e-30)


@pytest.mark.parametrize(("strict_math", "rough"), [(False, [False, True]), (True, [False, False])])
def test_silu_is_exact_where_the_check_cannot_see_what_a_gemm_reads(strict_math, rough):
    g, window = Handmade(), ops.Window((1, 1), (1, 1), (1, 1), (0, 0), (0, 0))
    x = g.add(ops.Permute((0, 3, 1, 2)), g.input(torch.zeros(1, 128, 128, 16, dtype=torch.uint8)))
    constants = torch.ones(16, 16, 1, 1).char(), torch.zeros(16), torch.ones(16)
    for _ in rough:
        y = g.apply("silu", g.add(LowPrecisionConv(window, 1), x, *map(to_constant, constants)))
        x = to_bytes(g, y, 1, 3)
    g.outputs.append(g.add(ops.Permute((0, 2, 3, 1)), x))
    plan = plan_of(g.graph, replace(VNNI, l2_bytes=1 << 16), strict_math)
    assert [stage.epilogue.is_rough for stage in plan.steps[-1].work.after[-2:]] == rough
