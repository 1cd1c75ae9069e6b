"""Ways to spare memory and its traffic, each of which must leave the answers as they were."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from checking import check, layers
from random_layers import check_cases, convolution, dice
from stages import TARGETS, captured
from steering import cramped, force_scheme
from torch import nn

import castiron
from castiron._backends.cpu.kernels import winograd
from castiron._backends.cpu.kernels.winograd_schemes import SCHEMES
from castiron._ir import ops
from castiron._passes.fold_channel_gates import fold_channel_gates
from castiron._runtime.program import describe


@pytest.mark.parametrize(
    ("place", "lanes"), [(0, 4), (1, 8), (0, 16), (1, 16)], ids=lambda number: str(number)
)
def test_winograd_with_the_filter_transform_in_each_call(place, lanes, monkeypatch):
    """With 16 lanes come enough registers for the taps to be transformed there."""
    force_scheme(monkeypatch, SCHEMES[place])
    monkeypatch.setattr(winograd, "_FEWEST_ON_THE_FLY", 1)
    monkeypatch.setattr(winograd, "_MANY_PATCHES", 1000)
    monkeypatch.setattr(winograd, "_MOST_ON_THE_FLY_PATCHES", 1000)
    dice("from taps", place)
    cases = [
        convolution("winograd", 39, 41, (9, 14), (3, 3), padding=1),
        convolution("winograd", 10, 18, (4, 5, 7), (3, 3, 3), padding=1, groups=2, batch=2),
        convolution("winograd", 6, 9, (8, 11), (2, 3 + 2 * place), dilation=(2, 1)),
    ]
    check_cases(cases, [x for x in cramped(monkeypatch, TARGETS) if x.lanes == lanes])


@pytest.mark.parametrize(
    ("channels", "side", "target"),
    [(256, 8, "native"), (256, 14, "x86_64-v3"), (192, 19, "native")],
)
def test_a_large_layer_on_a_small_image_keeps_the_size_of_its_weights(channels, side, target):
    model = nn.Conv2d(channels, channels, 3, padding=1).eval()
    program = check(model, torch.randn(1, channels, side, side), target=target)
    assert any("filter transform" in layer.kernel for layer in layers(program))
    assert describe(program).file_bytes < 1.1 * model.weight.nbytes


def test_split_k_slices_share_a_deep_gemms_arithmetic():
    wide, strided = nn.Linear(4100, 70), nn.Conv2d(1000, 40, 4, 4, 1, groups=2)

    def model(x, skip, image):
        return F.gelu(wide(x)) + skip, wide(x[:, :1]), F.silu(strided(image))

    program = check(model, torch.randn(2, 7, 4100), torch.randn(70), torch.randn(1, 1000, 7, 9))
    for kernel, pixels, weight in [("gemm", 16, wide.weight), ("direct", 4, strided.weight)]:
        steps = [layer for layer in layers(program) if layer.kernel.startswith(kernel)]
        assert len(steps) > 2
        assert sum(x.flops for x in steps) == pytest.approx(2 * pixels * weight.numel(), abs=9)
    assert describe(program).file_bytes < 2 * (wide.weight.nbytes + strided.weight.nbytes)


@pytest.mark.parametrize(("quantize", "share"), [(None, 1.1), ("int8-dynamic", 0.4)])
def test_a_deep_tied_table_is_stored_once(quantize, share):
    table, head = nn.Embedding(64, 4096), nn.Linear(4096, 64, bias=False)
    head.weight = table.weight
    whole = torch.export.export(nn.Sequential(table, head).eval(), (torch.arange(3),))
    methods = {"whole": whole}
    if not quantize:
        methods["head"] = torch.export.export(head.eval(), (torch.randn(9, 4096),))
    program = castiron.compile(methods, quantize=quantize)
    assert describe(program).file_bytes < share * table.weight.nbytes + 150_000


def test_dilated_taps_that_mostly_lie_in_the_padding(monkeypatch):
    force_scheme(monkeypatch, None)
    dice("wide dilation")
    cases = [
        convolution("direct", 9, 17, (9, 21), (3, 3), dilation=12, padding=12, batch=2),
        convolution("depthwise", 9, 9, (7, 27), (5, 5), groups=9, dilation=2, padding=4),
        convolution("depthwise", 9, 9, (7, 37), (3, 3), groups=9, dilation=2, stride=2, padding=3),
    ]
    check_cases(cases, TARGETS[:1])


def test_a_wide_max_pool_goes_axis_by_axis():
    def model(x, volume):
        uneven = F.max_pool2d(x, (9, 13), (1, 2), (4, 3), (1, 2), ceil_mode=True)
        return F.max_pool2d(x, 5, 1, 2), uneven, F.max_pool3d(volume, 3, 1, 1)

    x = torch.randn(2, 9, 11, 30)
    x[0, 3, 4, 5] = torch.nan
    program = check(model, x, torch.randn(1, 3, 4, 5, 6))
    assert sum(layer.operators == ("pool_rows",) for layer in layers(program)) == 4


@pytest.mark.parametrize(
    "keep",
    [lambda y: y, lambda y: y[3:].T, torch.from_numpy, memoryview],
    ids=["itself", "a view", "a tensor", "a buffer"],
)
def test_a_large_result_is_recycled_only_when_nothing_holds_it(keep):
    program = check(lambda x: x + 1, torch.zeros(300, 300))
    zeros = np.zeros((300, 300), np.float32)
    first = program(zeros)
    address, kept = first.ctypes.data, keep(first)
    del first
    later = [program(zeros + 5) for _ in range(3)]
    assert (np.asarray(kept) == 1).all()
    assert all((y == 6).all() for y in later)
    del kept
    assert program(zeros).ctypes.data == address


def test_a_gate_for_each_channel_scales_the_weights_of_a_large_image():
    project = nn.Conv2d(9, 5, 1)

    def model(*images):
        return [project(x.mean((2, 3), keepdim=True).sigmoid() * x) for x in images]

    images = torch.randn(1, 9, 8, 20), torch.randn(1, 9, 4, 4), torch.randn(2, 9, 8, 20)
    check(model, *images)
    graph = fold_channel_gates(captured(model, *images).graph)
    gated = [node.output.shape for node in graph.nodes if node.op == ops.Pointwise("mul")]
    assert gated == [(5, 9, 1, 1), (1, 9, 4, 4), (2, 9, 8, 20)]
