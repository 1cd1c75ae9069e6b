"""A long filter runs as several Winograd steps, which add up to its result."""

import pytest
import torch
import torch.nn.functional as F
from checking import Function, assert_same, check, eager, layers
from torch import nn, randn
from torch.export import Dim

import castiron
from backends.cpu.test_winograd_precision import check_layer, uses_winograd


@pytest.mark.parametrize(
    "taps, shape, options, runs",
    [
        ((32, 32, 11), (1, 32, 333), {"padding": 15, "dilation": 3}, 2),
        ((40, 17, 16), (2, 34, 190), {"groups": 2}, 3),
        ((32, 32, 9, 1), (1, 32, 40, 21), {"padding": (4, 0)}, 2),
    ],
)
def test_odd_values_stay_in_their_own_windows(taps, shape, options, runs):
    assert uses_winograd(check_layer(randn(taps), shape, **options)) == runs


def test_a_residual_block_adds_its_bias_and_counts_its_work_once():
    conv, x = nn.Conv1d(32, 32, 7, padding=3), randn(1, 32, 300)
    program = check(Function(lambda x: F.leaky_relu(conv(x)) + x), x)
    assert uses_winograd(program) == 2
    assert sum(step.flops for step in layers(program)) == 2 * 300 * conv.weight.numel()


def test_a_causal_filter_that_is_longer_than_its_input():
    weight, length = randn(32, 32, 11) / 19, Dim.DYNAMIC(min=2, max=2000)
    model = Function(lambda x: F.conv1d(F.pad(x, (20, 0)), weight, dilation=2))
    program = castiron.compile(model, (randn(1, 32, 99),), dynamic_shapes=(({2: length},),))
    assert uses_winograd(program) == 2
    for size in (2, 3, 9, 10, 11, 21, 2000):
        x = torch.rand(1, 32, size)
        assert_same(program(x), eager(model, x))


def test_a_flat_signal_stays_flat_for_a_norm():
    model = nn.Sequential(nn.Conv1d(32, 32, 11), nn.InstanceNorm1d(32)).eval()
    program = check(model, randn(1, 32, 303))
    assert uses_winograd(program) == 2
    assert not program((255 * torch.rand(1, 32, 1)).repeat(1, 1, 303)).any()


def test_it_stays_whole_where_winograd_would_not_gain():
    program = check(nn.Conv1d(32, 32, 15).eval(), randn(64, 32, 15))
    assert [step.kernel.split()[0] for step in layers(program) if step.flops] == ["direct"]


@pytest.mark.parametrize("is_compared, strict_math", [(True, False), (False, True)])
def test_it_stays_whole_where_rounding_would_show(is_compared, strict_math):
    conv = nn.Conv1d(32, 32, 11)
    model = Function(lambda x: conv(x) > 9 if is_compared else conv(x))
    program = check(model, randn(1, 32, 300), strict_math=strict_math)
    assert [step.kernel.split()[0] for step in layers(program) if step.flops] == ["direct"]
