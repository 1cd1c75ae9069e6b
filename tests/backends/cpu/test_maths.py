"""Vector maths at the edges of float32, and what `strict_math` promises."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from checking import assert_same, check, layers
from random_layers import weights
from stages import TARGETS, bundled, captured, name_of, run_poisoned, runnable

from castiron._runtime.program import from_bundle

FUNCTIONS = {
    "exp": torch.exp,
    "sigmoid": torch.sigmoid,
    "silu": F.silu,
    "tanh": torch.tanh,
    "erf": torch.erf,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "relu": F.relu,
    "relu6": F.relu6,
    "leaky_relu": F.leaky_relu,
    "hardswish": F.hardswish,
    "hardsigmoid": F.hardsigmoid,
    "sqrt": torch.sqrt,
    "rsqrt": torch.rsqrt,
    "reciprocal": torch.reciprocal,
    "abs": torch.abs,
    "neg": torch.neg,
    "maximum": lambda x: torch.maximum(x, x.flip(0)),
    "minimum": lambda x: torch.minimum(x.flip(0), x),
}
# These add a term to a constant, and PyTorch loses as much where the sum cancels.
CANCELLING = {"gelu", "gelu_tanh", "hardswish", "hardsigmoid"}

EDGES = [math.nan, math.inf, 0, 1e-30, 1e-6, 87, 87.5, 88, 88.5, 88.7, 88.8, 89, 103, 104, 1e30]
SMALLEST_NORMAL = 1.18e-38


def all_functions(x):
    return tuple(function(x) for function in FUNCTIONS.values())


@pytest.mark.parametrize("target", TARGETS, ids=name_of)
def test_vector_maths(target):
    edges, sweeps = torch.tensor(EDGES), [torch.linspace(-n, n, 20_001) for n in (1, 10, 110)]
    x = torch.cat([edges, -edges, *sweeps, edges])
    bundle = bundled(captured(all_functions, x), runnable(target))
    assert all("vector" in layer.kernel for layer in layers(from_bundle(bundle)))

    results = zip(FUNCTIONS, run_poisoned(bundle, (x,)), all_functions(x.double()), strict=True)
    for name, got, exact in results:
        got, want = got.numpy(), exact.float().numpy()
        # Each value on its own: to a few dozen ulps, or as good as flushed to zero.
        floor = 1e-6 if name in CANCELLING else 100 * SMALLEST_NORMAL
        wrong = ~np.isclose(got, want, rtol=3e-6, atol=floor, equal_nan=True)
        assert not wrong.any(), (name, x[wrong][:5], got[wrong][:5], want[wrong][:5])


def test_zero_keeps_its_sign():
    def odd_functions(x):
        return -x, x.abs(), x.tanh(), x.erf(), x.sqrt(), F.silu(x), 1 / x, x.rsqrt()

    x = torch.tensor([0.0, -0.0] * 16)
    for got, want in zip(check(odd_functions, x)(x), odd_functions(x), strict=True):
        assert got.signbit().equal(want.signbit())


@pytest.fixture
def wide_convolution():
    weight = weights(32, 32, 3, 3)
    return lambda x: F.conv2d(x, weight, padding=1)


def uses_winograd(program):
    return any("winograd" in layer.kernel for layer in layers(program))


def test_a_convolution_keeps_a_nan_where_pytorch_has_it(wide_convolution):
    x = torch.randn(1, 32, 32, 32)
    fast, strict = (check(wide_convolution, x, strict_math=flag) for flag in (False, True))
    assert uses_winograd(fast) and not uses_winograd(strict)

    x[0, 3, 9, 13], x[0, 0, 20, 0] = math.nan, math.inf
    want = wide_convolution(x)
    assert_same(strict(x), want)
    assert_same(fast(x), want)


def test_strict_math_keeps_denormals():
    def halve(x):
        return x * 0.5, x @ (0.5 * torch.eye(20))

    x = torch.full((3, 20), 2.0**-130)
    for got in check(halve, x, strict_math=True)(x):
        assert got.double().equal(x.double() / 2)


def test_a_call_leaves_the_callers_denormals_alone():
    check(torch.neg, torch.ones(3))
    assert np.float32(2.0**-130) * np.float32(0.5) > 0
