"""Resizing, where PyTorch's answer depends on which of its kernels takes the call."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from checking import Function, assert_same, check, eager
from torch import nn
from torch.export import Dim

import castiron
from castiron._frontends.torch.capture import capture
from castiron._frontends.torch.sources import open_source
from castiron._reference.torch_private import RELEASE


def image(*shape, channels_last=False, dtype=torch.float32):
    x = (torch.rand(shape) * 255).to(dtype)
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else x


def resizer(*ways):
    return Function(lambda *xs: [F.interpolate(x, **way) for x in xs for way in ways])


def check_widths(model, make, widths):
    sizes = (({3: Dim.DYNAMIC(min=min(widths), max=max(widths))},),)
    program = castiron.compile(model, (make(widths[1]),), dynamic_shapes=sizes)
    for x in map(make, widths):
        assert_same(program(x), eager(model, x))


def test_a_factor_that_keeps_or_doubles_the_size_on_each_kernel():
    check(
        resizer({"scale_factor": 2.03}, {"scale_factor": 1.01}),
        image(1, 4, 9),
        *(image(1, 2, 32, width) for width in (32, 33)),
        *(image(1, channels, 9, 130, channels_last=True) for channels in (3, 4)),
        *(image(1, 4, 3, 4, 5, channels_last=last) for last in (False, True)),
    )


def test_a_layer_hands_on_its_layout_even_from_a_batch_of_one():
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.ReLU(), nn.Upsample(scale_factor=2.03)).eval()
    x, sizes = image(1, 3, 9, 70, channels_last=True), ({0: Dim("batch", min=1, max=3)},)
    assert_same(castiron.compile(model, (x,), dynamic_shapes=sizes)(x), eager(model, x))


def test_a_layout_that_the_tracer_loses_is_refused_only_where_it_matters():
    def model(factor, prepare=lambda x: x):
        return lambda x: F.interpolate(F.group_norm(prepare(x), 2).relu(), scale_factor=factor)

    x = image(1, 4, 5, 70, channels_last=True)
    refusal = pytest.raises(castiron.CompileError, match=r"call \.contiguous\(\) before that norm")
    with refusal if RELEASE >= (2, 14) else contextlib.nullcontext():  # earlier ones keep it
        check(model(2.03), x)
    check(lambda x: (model(2.03, torch.Tensor.contiguous)(x), model(2)(x)), x)


def test_a_dynamic_size_takes_each_kernel_in_turn():
    model = resizer({"scale_factor": 2.03}, {"scale_factor": 1.1})
    check_widths(model, lambda width: image(1, 2, 9, width), [2, 9, 10, 33, 34, 54, 55, 109, 110])


def test_each_kernel_rounds_in_its_own_way():
    ways = ({"size": 41, "mode": "nearest-exact"}, {"size": 82}, {"scale_factor": 1.7})
    images = (image(1, 2, 2), image(1, 2, 2, 2), image(1, 2, 2, dtype=torch.float64))
    check(resizer(*ways, {"scale_factor": 20.5, "mode": "nearest-exact"}), *images)
    model = resizer({"size": (100, 41), "mode": "nearest-exact"})
    check_widths(model, lambda width: image(1, 2, 3, width), [2, 3, 4])


@pytest.mark.parametrize(
    ("dtype", "antialias"), [(torch.float32, False), (torch.float32, True), (torch.uint8, False)]
)
def test_blending_ignores_a_factor_that_keeps_a_dynamic_size(dtype, antialias):
    options = {"scale_factor": (1.0, 1.1), "antialias": antialias}
    model = resizer(*({"mode": mode, **options} for mode in ("bilinear", "bicubic")))
    check_widths(model, lambda width: image(1, 2, 3, width, dtype=dtype), [2, 9, 10])


def test_a_nan_stays_in_its_place_where_a_dynamic_size_is_kept():
    def make(width):
        return image(1, 2, 3, width).index_fill(3, torch.tensor(3), torch.nan)

    check_widths(resizer({"size": (3, 6), "mode": "bilinear"}), make, [5, 7, 6])


def with_infinities(*shape):
    x = image(*shape)
    x.view(-1)[::23], x.view(-1)[5::61] = torch.inf, -torch.inf
    return x


def test_an_infinity_times_a_weight_of_zero_is_nan_as_in_pytorch():
    sizes = [(9, 12), (9, 24), (27, 12), (45, 36), (17, 23), (3, 5)]
    ways = [
        {"size": size, "mode": mode, "align_corners": corners, "antialias": antialias}
        for size in sizes
        for mode, corners, antialias in [
            ("bilinear", False, False),
            ("bilinear", True, False),
            ("bilinear", False, True),
            ("bicubic", True, True),
        ]
    ]
    check(resizer(*ways), with_infinities(1, 2, 9, 12))
    ways = [{"size": (9, 12), "mode": "bilinear", "antialias": flag} for flag in (False, True)]
    check_widths(resizer(*ways), lambda width: with_infinities(1, 2, 9, width), [6, 13, 12])


def test_ordinary_resizes_need_no_gather():
    ways = [{"scale_factor": factor} for factor in (0.5, 1.5, 2, 3)] + [{"size": (7, 20)}]
    model = resizer(*ways, *({**way, "mode": "nearest-exact"} for way in ways))
    sizes = (({3: Dim.DYNAMIC(min=4, max=2000)},),)
    exported = torch.export.export(model, (image(1, 4, 6, 10),), dynamic_shapes=sizes)
    (found,) = capture([open_source(exported, None, None)], None)
    assert [node.op.name for node in found.graph.nodes] == ["resize"] * 10
