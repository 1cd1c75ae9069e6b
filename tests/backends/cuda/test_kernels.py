"""Each GPU kernel against PyTorch in the emulator, whose memory is poisoned, and through ptxas."""

import itertools
import re
from pathlib import Path

import kernel_families
import pytest
import random_layers
import torch
import torch.nn.functional as F
from checking import Function, check, eager
from random_layers import convolution, dice, linear, with_each_ending

import castiron
from backends.cuda.running import assert_assembles, check_cases, emulated, kernels  # noqa: F401
from castiron._backends.cuda.codegen.launcher import Launcher
from castiron._backends.cuda.kernels import gemm, tiles
from castiron._reference.answers import decibels

attend = F.scaled_dot_product_attention
both_precisions = pytest.mark.parametrize("precision", ["float32", "float16"])


@pytest.fixture(autouse=True)
def weights_that_halves_hold(monkeypatch):
    draw = random_layers.weights
    for module in (random_layers, kernel_families):
        monkeypatch.setattr(module, "weights", lambda *shape: draw(*shape).half().float())


def use_tiles(monkeypatch, chosen):
    turns = iter(chosen)
    monkeypatch.setattr(gemm, "choose_tile", lambda *_: next(turns))


@both_precisions
def test_convolutions(precision):
    cases = [case for rank in (1, 2, 3) for case in kernel_families.random_direct(rank)]
    program = check_cases(cases + kernel_families.special_direct(), precision)
    assert any(name.startswith(f"{precision} implicit gemm") for name in kernels(program))


@both_precisions
def test_gemms_and_depthwise_convolutions(precision):
    wide = convolution("", 64, 64, (66, 130), (3, 3), groups=64, padding=1)
    program = check_cases(
        [*kernel_families.matrices(), *kernel_families.depthwise(), wide], precision
    )
    assert {"depthwise", precision} <= {name.split()[0] for name in kernels(program)}


@both_precisions
def test_every_tile_with_remainders_and_no_spills(precision, monkeypatch):
    d, chosen, cases = dice("tiles"), [], []
    pipelines = itertools.cycle([(8, 2, 1), (4, 4, 3), (2, 3, 1), (8, 2, 2)])
    for shape, pipeline in zip(tiles.SHAPES, pipelines, strict=False):
        chosen.append(tiles.Tile(*shape, *pipeline))
        rows, columns = (size + d.randint(1, size - 1) for size in shape[:2])
        space = (3, rows // 3 + 1)
        cases.append(convolution("", d.randint(9, 40), columns, space, (3, 3), padding=1))
    use_tiles(monkeypatch, chosen)
    assert_assembles(check_cases(with_each_ending(cases), precision))


def test_a_small_deep_layer_is_split_and_a_large_one_is_not():
    assert tiles.choose_tile(1, 49, 512, 576, True).splits > 1
    assert tiles.choose_tile(1, 50176, 256, 72, True).splits == 1


def heads(queries, keys, channels, outputs, batch=(2, 3)):
    shapes = [(queries, channels), (keys, channels), (keys, outputs)]
    return [torch.randn(*batch, *shape).half().float() for shape in shapes]


@both_precisions
def test_attention(precision):
    sizes = [(1, 1, 1, 1), (7, 5, 3, 19), (70, 131, 64, 64), (17, 33, 128, 128), (9, 20, 130, 8)]
    visible = torch.rand(70, 131) > 0.5
    visible[4], visible[5, :100] = False, False

    def model(bias, visible, *xs):
        each = [xs[i : i + 3] for i in range(0, len(xs), 3)]
        q, k, v = each[2]
        return [
            *(attend(*operands, is_causal=i % 2 == 0) for i, operands in enumerate(each)),
            attend(q, k, v, visible),
            attend(q, k[:, :1], v[:, :1], bias, enable_gqa=True).transpose(1, 2).flatten(2),
        ]

    args = (torch.randn(2, 1, 1, 131), visible, *(x for size in sizes for x in heads(*size)))
    if precision == "float32":
        program = check(model, *args, target="cuda")
    else:  # the softmax's weights are rounded to 11 bits
        program = castiron.compile(Function(model), args, target="cuda", precision=precision)
        for got, want in zip(program(*args), eager(model, *args), strict=True):
            assert decibels(got.numpy(), want.numpy()) > 66
    assert sum(name.startswith(f"{precision} attention") for name in kernels(program)) == 6
    assert_assembles(program)


def test_norms_and_reductions_of_every_length():
    def model(rows, long, image):
        image = image.permute(0, 3, 1, 2)
        return [
            F.layer_norm(rows + 1000, rows.shape[-1:]),
            rows.softmax(0),
            rows[:, :19].log_softmax(1),
            rows.argmax(1),
            (rows > 0).sum(1),
            long.amax(1),
            long.std(),
            long.softmax(1),
            image.mean((2, 3)),
            F.group_norm(image + 101325, 3),
            F.max_pool2d(image, 3, 2, 1),
            F.interpolate(image, scale_factor=2, mode="bilinear"),
        ]

    args = torch.randn(37, 385), torch.randn(3, 20001), torch.randn(2, 45, 51, 12)
    assert_assembles(castiron.compile(Function(model), args, target="cuda"))


def test_a_norm_or_a_softmax_is_one_launch():
    def model(x):
        normal = F.layer_norm(x, (96,))
        return normal, x.softmax(-1), x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()

    assert len(kernels(check(model, torch.randn(2, 9, 96), target="cuda"))) == 3


def test_sorting_keeps_the_order_of_equal_keys_on_either_side():
    def model(short, long):
        return *short.sort(stable=True, descending=True), *long.sort(stable=True), short.topk(3)[0]

    args = torch.randint(9, (3, 301)).float(), torch.randint(99, (20000,))
    assert kernels(check(model, *args, target="cuda")).count("host heap sort") == 1


def planted(header, statement):
    """The header's text, without each of those statements in turn."""
    text = Path(gemm.__file__).with_name(header).read_text().replace("#pragma once", "")
    for n, found in enumerate(re.finditer(rf"(?<!_){statement}", text)):
        yield pytest.param(header, text[: found.start()] + text[found.end() :], id=f"{header}-{n}")


@pytest.mark.parametrize(
    ("header", "text"),
    [
        fault
        for header in ("gemm.h", "attention.h")
        # Not that before split-K's counter: it guards against blocks that interleave.
        for fault in planted(header, r"(barrier|cp_async_wait)\([^;]*\);(?!\s*if \(thread_index)")
    ],
)
def test_the_emulator_sees_each_missing_barrier_and_wait(header, text, monkeypatch):
    dice("planted")
    if header == "gemm.h":
        use_tiles(monkeypatch, [tiles.Tile(32, 32, 2, 2, 2, 3, 2)])
        case = linear((200,), 200, 63)
        model, args = case.function, case.args
    else:
        model, args = attend, heads(64, 70, 16, 16)
    modules = Launcher.modules

    def faulty(launcher):
        return (x.replace(f'#include "{header}"', text) for x in modules(launcher))

    monkeypatch.setattr(Launcher, "modules", faulty)
    with pytest.raises((AssertionError, castiron.RunError)):
        check(model, *args, target="cuda")
