"""Winograd gives each pixel an answer as good as its own inputs allow, whatever lies beside it."""

import math

import pytest
import torch
import torch.nn.functional as F
from checking import Function, assert_same, check, eager, layers, net
from stages import TARGETS, bundled, captured, runnable
from steering import force_scheme, pair_small_slices
from torch import nn, randn
from torch.export import Dim

import castiron
from castiron._backends.cpu.kernels import winograd
from castiron._backends.cpu.kernels.winograd_schemes import SCHEMES
from castiron._runtime.program import from_bundle

SMALL, USUAL, STRIDED, LONG = SCHEMES


def uses_winograd(program):
    return [layer.kernel.startswith("winograd") for layer in layers(program)].count(True)


def hard_inputs(shape):
    """Odd values lie 37 pixels apart, and so fall on every row and column of a patch."""

    def scattered(value, channels=slice(None), scale=1):
        x = scale * randn(shape)
        x.flatten(2)[:, channels, ::37] = value
        return x

    yield "plain", randn(shape)
    for value in (300, -9999, 1e20, 3e38, math.nan, math.inf, -math.inf):
        yield f"{value} in all channels", scattered(value)
        yield f"{value} in one channel", scattered(value, 1)
    yield "dots on a blank", scattered(1, 2, scale=0)
    yield "dots on a faint ground", scattered(1e-8, scale=1e-20)
    for name, factor in {"blank": 0, "faint": 1e-6}.items():
        x = randn(shape)
        x[..., 5:-6] *= factor
        yield f"{name} band", x
    for value in (0, -9999, math.nan) if len(shape) == 5 else ():
        x = randn(shape)
        x[:, :, :3] = value
        yield f"slices of {value}", x


def assert_right_at_each_pixel(program, weight, options, shape):
    """The error is measured against the absolute sum of each output's own terms.

    Transformed weights hold a tap to within the rounding of a typical one, unless it is zero.
    """
    sizes = weight.double().abs() + weight.abs().mean() * (weight != 0)
    convolve = getattr(F, f"conv{weight.ndim - 2}d")
    for name, x in hard_inputs(shape):
        got, want = program(x).double(), convolve(x.double(), weight.double(), **options)
        terms = convolve(x.double().abs(), sizes, **options)
        odd = ~want.isfinite()
        torch.testing.assert_close(got[odd], want[odd], equal_nan=True, msg=name)
        wrong = ~((got - want).abs() <= 1e-4 * terms) & (terms < 3e38)
        assert not wrong.any(), f"{name}: {got[wrong][:3]} for {want[wrong][:3]}"


def check_layer(weight, shape, target=TARGETS[1], **options):
    weight = weight / weight[0].numel() ** 0.5
    convolve = getattr(F, f"conv{weight.ndim - 2}d")
    capture = captured(lambda x: convolve(x, weight, **options), randn(shape))
    program = from_bundle(bundled(capture, runnable(target)), 2)
    assert uses_winograd(program)
    assert_right_at_each_pixel(program, weight, options, shape)
    return program


@pytest.mark.parametrize(
    "scheme, taps, shape, options",
    [
        (SMALL, (16, 12, 3, 3), (1, 12, 19, 22), {"padding": 1}),
        (USUAL, (43, 35, 3, 3), (2, 35, 23, 26), {}),
        (USUAL, (1, 12, 3, 3), (1, 12, 23, 26), {"padding": 1}),
        (USUAL, (16, 9, 2, 5), (1, 9, 25, 30), {"dilation": 2, "padding": 2}),
        (USUAL, (16, 5, 3, 3), (1, 20, 21, 26), {"groups": 4, "padding": 1}),
        (USUAL, (24, 5, 3, 3, 3), (1, 10, 4, 13, 21), {"groups": 2, "padding": 1}),
        (STRIDED, (16, 10, 3, 3), (1, 10, 31, 34), {"stride": 2, "padding": 1}),
        (LONG, (16, 10, 3), (1, 10, 333), {"padding": 1}),
    ],
)
def test_odd_values_stay_in_their_own_windows(scheme, taps, shape, options, monkeypatch):
    force_scheme(monkeypatch, scheme)
    check_layer(randn(taps), shape, **options)


def test_odd_values_stay_in_their_own_slices(monkeypatch):
    force_scheme(monkeypatch, USUAL)
    pair_small_slices(monkeypatch)
    program = check_layer(randn(16, 9, 3, 3, 3), (1, 9, 7, 9, 14), padding=1)
    assert any("by two slices" in step.kernel for step in layers(program))


@pytest.mark.parametrize("lanes", [4, 16])
def test_with_taps_kept_and_at_other_widths(lanes, monkeypatch):
    force_scheme(monkeypatch, USUAL)
    monkeypatch.setattr(winograd, "_FEWEST_ON_THE_FLY", 1)
    monkeypatch.setattr(winograd, "_MANY_PATCHES", 1000)
    target = next(x for x in TARGETS if x.lanes == lanes)
    check_layer(randn(32, 20, 3, 3), (1, 20, 16, 22), target, padding=1)


@pytest.mark.parametrize("kind", ["pruned", "shift"])
def test_taps_of_zero_hide_a_fill_value(kind, monkeypatch):
    force_scheme(monkeypatch, USUAL)
    kept = torch.rand(16, 16, 3, 3) < 0.3 if kind == "pruned" else torch.arange(9).view(3, 3) == 8
    check_layer(randn(16, 16, 3, 3) * kept, (1, 16, 23, 26), padding=1)


def test_the_corner_of_a_filled_area_leaves_its_neighbours_precise():
    model = nn.Sequential(nn.Conv2d(32, 32, 3, padding=1), nn.Tanh()).eval()
    program = check(model, randn(1, 32, 40, 40))
    assert uses_winograd(program)
    for value in (-99, -300, -999, -9999):
        for place in range(16):
            filled = torch.zeros(1, 32, 40, 40)
            filled[0, place, 8 + place // 4 : 21 + place % 4, 8 + place % 4 : 21 + place // 4] = 1
            x = randn(filled.shape).masked_fill(filled > 0, value)
            clear = F.max_pool2d(filled.amax(1, keepdim=True), 3, 1, 1) == 0
            assert ((program(x) - eager(model, x)) * clear).abs().max() < 3e-5  # of tanh's range


def test_dynamic_sizes():
    weight, side = randn(32, 32, 3, 3) / 17, Dim.DYNAMIC(min=8, max=64)
    model = Function(lambda x: F.conv2d(x, weight, padding=1))
    program = castiron.compile(
        model, (randn(1, 32, 30, 30),), dynamic_shapes=(({2: side, 3: side},),), verify=False
    )
    assert uses_winograd(program)
    assert_right_at_each_pixel(program, weight, {"padding": 1}, (1, 32, 17, 27))


def test_a_flat_image_stays_flat_for_a_norm():
    def block(stride):
        return nn.ReflectionPad2d(1), nn.Conv2d(32, 32, 3, stride), nn.InstanceNorm2d(32)

    model = nn.Sequential(*block(1), *block(2), *block(1)).eval()
    program = check(model, randn(1, 32, 53, 50))
    assert uses_winograd(program) >= 2
    assert not program((255 * torch.rand(1, 32, 1, 1)).repeat(1, 1, 53, 50)).any()


def test_a_layer_is_direct_only_where_its_rounding_would_show():
    def kernels(after, weight=None):
        conv = nn.Conv2d(32, 32, 3, padding=1, bias=False)
        conv.weight.data = conv.weight.data if weight is None else weight
        model = net(lambda self, x: after(self.conv(x)), conv=conv)
        program = castiron.compile(model, (randn(1, 32, 32, 32),), verify=False)
        masks = torch.ones(1, 32, 32, 32)
        masks[..., 5:22, 7:26] = 0
        assert_same(program(masks), eager(model, masks))
        return uses_winograd(program)

    assert not kernels(lambda y: y.relu() > 0)
    assert not kernels(lambda y: y / (y.abs() + 1e-3))
    kernels(F.normalize)
    assert not kernels(torch.relu, torch.randint(-2, 3, (32, 32, 3, 3)) / 4)
    assert kernels(lambda y: F.leaky_relu(y).softmax(1) + torch.where(y > 0, y, 0.1 * y))


@pytest.mark.parametrize(("is_whole", "kernel"), [(False, "winograd"), (True, "bfloat16")])
def test_bfloat16_spares_only_the_layers_that_winograd_takes(is_whole, kernel):
    model = torch.nn.Conv2d(32, 32, 3, padding=1).eval()
    model.weight.data = (model.weight * 99).round() if is_whole else model.weight
    program = castiron.compile(model, (randn(1, 32, 24, 24),), precision="bfloat16")
    assert [x.kernel.split()[0] for x in layers(program) if x.flops] == [kernel]
