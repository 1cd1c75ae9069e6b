"""Resizing, sampling, pooling and recurrent layers."""

import itertools
import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from checking import Function, assert_same, check
from torch import nn
from torch.export import Dim

import castiron
from frontends.operators.together import check_all


def test_cubic_and_antialiased_resizing():
    ways = [{"size": (5, 30)}, {"size": (1, 17)}, {"scale_factor": (0.37, 1.6)}]
    functions = {
        f"{mode} {antialias} {corners} {way}": partial(
            F.interpolate, mode=mode, antialias=antialias, align_corners=corners, **way
        )
        for mode, antialias in (("bicubic", False), ("bicubic", True), ("bilinear", True))
        for corners, way in itertools.product((False, True), ways)
    }
    check_all(functions, torch.randn(2, 3, 23, 17))


def test_resizing_bytes_rounds_as_pytorch_does():
    ways = [{"size": (5, 30)}, {"size": (23, 1), "align_corners": True}, {"scale_factor": 1.6}]
    functions = {
        f"{mode} {antialias} {way}": partial(F.interpolate, mode=mode, antialias=antialias, **way)
        for mode, antialias, way in itertools.product(("bilinear", "bicubic"), (False, True), ways)
    }
    check_all(functions, torch.randint(256, (2, 3, 23, 17), dtype=torch.uint8))


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_grid_sample(padding):
    sample = partial(F.grid_sample, padding_mode=padding)
    functions = {
        "bilinear": lambda x, grid: sample(x[:, :, 0], grid[:, 0, ..., :2], align_corners=False),
        "bicubic": lambda x, grid: sample(
            x[:, :, 0], grid[:, 0, ..., :2], "bicubic", align_corners=True
        ),
        "nearest": lambda x, grid: sample(x, grid, "nearest", align_corners=False),
        "trilinear": lambda x, grid: sample(x, grid, align_corners=True),
    }
    check_all(functions, torch.randn(2, 3, 4, 6, 5), torch.randn(2, 2, 7, 9, 3) * 1.5)


def test_pooling_with_indices():
    x = torch.randint(0, 4, (2, 3, 9, 11)).float()
    x[0, 0, 2:4, 3:5], x[1, 1] = math.nan, -math.inf
    functions = {
        "max": lambda x: F.max_pool2d(x, 3, 2, 1, (1, 2), ceil_mode=True, return_indices=True),
        "1d": lambda x: F.max_pool1d(x[0], 2, return_indices=True),
        "3d": lambda x: F.max_pool3d(x, 2, return_indices=True),
        "adaptive": lambda x: F.adaptive_max_pool2d(x, (4, 7), return_indices=True),
        "unpool": lambda x: F.max_unpool2d(*F.max_pool2d(x[..., :10], 2, return_indices=True), 2),
        "fold": lambda x: F.fold(F.unfold(x, 3, stride=2), (9, 11), 3, stride=2),
    }
    check_all(functions, x)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_recurrent_layers(kind):
    model = kind(6, 10, num_layers=2, bidirectional=kind is nn.LSTM, batch_first=True)
    check(model.eval(), torch.randn(2, 3, 6))


def test_even_spacing_casts_its_ends_first():
    functions = {
        f"{space.__name__} {dtype} {steps}": partial(space, steps=steps, dtype=dtype)
        for space in (torch.linspace, torch.logspace)
        for dtype in (torch.int64, torch.float32)
        for steps in (0, 1, 50)
    }
    check_all(functions, torch.tensor(4.3), torch.tensor(-2.7))


def test_flash_attention_is_refused_its_second_result():
    attend = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    x = torch.randn(1, 2, 5, 8)
    check(lambda x: attend(x, x, x)[0], x)
    with pytest.raises(castiron.CompileError, match="result 1 is not supported"):
        castiron.compile(Function(lambda x: attend(x, x, x)[1]), (x,))


def test_dynamic_sizes():
    def model(x, rows):
        image = x[None, None]
        return (
            x.cumsum(0),
            *x.sort(0),
            x.topk(2, 1).values,
            x.median(0).values,
            x.index_add(0, rows, x[:2]),
            torch.searchsorted(x[:, 0].sort().values, x),
            x.unfold(1, 2, 1) + 1,
            F.interpolate(image, (5, 6), mode="bilinear", antialias=True),
            F.interpolate(image, scale_factor=2, mode="bicubic"),
            F.grid_sample(
                image, image[..., :2, None].expand(1, 1, -1, 2, 2)[0], align_corners=True
            ),
        )

    rows = torch.tensor([1, 1])
    sizes = {0: Dim("height", min=3, max=40), 1: Dim("width", min=4, max=40)}
    shapes = {"args": (sizes, None)}
    program = castiron.compile(Function(model), (torch.randn(9, 7), rows), dynamic_shapes=shapes)
    for x in (torch.randn(3, 40), torch.randn(33, 5)):
        assert_same(program(x, rows), model(x, rows))


def test_a_dtype_that_pytorch_only_traces_is_refused():
    with pytest.raises(castiron.CompileError, match="not defined for int64"):
        castiron.compile(Function(lambda x: x.hypot(x)), (torch.arange(3),))


def test_refusals_are_listed_together():
    def model(x):
        return torch.special.airy_ai(x), torch.fft.fft(x).asinh(), x.view(torch.int16), x.sin()

    with pytest.raises(castiron.CompileError, match=r"(?s)airy_ai.*asinh.*same size"):
        castiron.compile(Function(model), (torch.eye(4),))
