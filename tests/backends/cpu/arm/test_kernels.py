"""A share of the kernels on Arm. `scripts/test-arm` runs them all."""

import kernel_families as families
import pytest
import torch
import torch.nn.functional as F
from checking import assert_same, eager
from random_layers import Case, Together, check_cases, convolution, linear
from stages import bundled, captured, run_poisoned
from steering import force_scheme, force_tile

from backends.cpu.arm.emulation import AARCH64, emulate
from backends.cpu.arm.inner_loops import spilling, watch_product_loops
from castiron._backends.cpu.kernels.winograd_schemes import SCHEMES


def attention(queries, channels):
    operands = tuple(torch.randn(1, 2, queries, channels) for _ in range(3))
    return Case("attention", F.scaled_dot_product_attention, operands, "attention")


def test_products_under_qemu(monkeypatch):
    emulate(monkeypatch)
    force_scheme(monkeypatch, None)
    cases = [*families.special_direct()[:4:3], *families.depthwise()[:1], linear((23,), 31, 29)]
    cases += [families.narrow_groups(AARCH64.lanes)[0], families.stems()[2]]
    check_cases([*cases, attention(13, 9)], [AARCH64])


@pytest.mark.slow
def test_recurrent_layers_under_qemu(monkeypatch):
    emulate(monkeypatch)
    check_cases(families.recurrent_layers(), [AARCH64])


def test_winograd_under_qemu(monkeypatch):
    emulate(monkeypatch)
    force_scheme(monkeypatch, SCHEMES[1])
    check_cases(families.winograd(1)[:1], [AARCH64])


def test_clamps_keep_nan_under_qemu(monkeypatch):
    def clamps(x):
        return x.relu(), F.relu6(x), x.sigmoid(), x.maximum(x.flip(0)), x.minimum(x.flip(0))

    emulate(monkeypatch)
    x = torch.tensor([torch.nan, torch.inf, -torch.inf, 0, -1, 7, 3, 100, -100])
    assert_same(run_poisoned(bundled(captured(clamps, x), AARCH64), (x,)), eager(clamps, x))


def loops_of(cases, monkeypatch):
    model, loops = Together(cases), watch_product_loops(monkeypatch)
    bundled(captured(model, *model.args), AARCH64)
    return loops


def test_no_product_loop_spills(monkeypatch):
    loops = loops_of(
        [
            convolution("direct", 3, 32, (40, 40), (3, 3), stride=2, padding=1, planar=True),
            convolution("direct", 48, 48, (14, 28), (3, 3), stride=3, padding=1),
            convolution("winograd", 32, 32, (40, 40), (3, 3), padding=1),
            convolution("depthwise", 240, 240, (8, 64), (5, 5), groups=240, padding=2),
            *(linear((140,), 64, outputs) for outputs in (16, 20, 96)),
            attention(40, 32),
        ],
        monkeypatch,
    )
    assert {kernel for kernel, _ in loops} == {"conv", "winograd", "depthwise", "attention"}
    assert spilling(loops) == []


def test_a_tile_that_is_too_large_is_seen_to_spill(monkeypatch):
    force_tile(monkeypatch, 9, 3, AARCH64)
    assert spilling(loops_of([linear((18,), 64, 24)], monkeypatch))
