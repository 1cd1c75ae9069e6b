"""bfloat16 on x86: by the real instructions where this CPU has them, and by their plain twins."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from checking import eager, layers, net
from sanitized import run_sanitized
from stages import plan_of, runnable
from torch import nn
from torch.export import Dim

import castiron
from castiron._backends.cpu import targets
from castiron._ir import ops
from castiron._ir.attention import Attention, Bfloat16Attention
from castiron._ir.quantised import LowPrecisionLinear
from castiron._reference.answers import decibels
from castiron._reference.operators import evaluate
from castiron._reference.tensors import to_constant
from castiron._support.dtypes import DType
from quantise.graphs import Handmade
from quantise.test_kernels import add_convolution, assert_exact, extremes

BF16, V3 = targets.resolve(["x86_64-v4+bf16", "x86_64-v3"])


def by_instruction_and_twin(g):
    found = [g.run(g.bundle(x)) for x in (runnable(BF16), BF16.emulated_on(runnable(V3)))]
    for real, twin in zip(*found, strict=True):
        np.testing.assert_array_equal(real, twin)
    return found[0]


def test_rounding_is_pytorchs_for_every_normal_number_and_tie():
    high = torch.arange(1 << 16, dtype=torch.int32) << 16
    x = (high[:, None] | torch.tensor([0, 1, 0x7FFF, 0x8000, 0x8001]).int()).view(torch.float32)
    x = torch.where(x.abs() < torch.finfo().tiny, 0, x).flatten()[3:]
    g = Handmade()
    stored = g.cast(g.input(x), DType.bfloat16)
    g.outputs += [g.cast(stored, DType.float32), g.apply("neg", g.cast(stored, DType.float32))]
    got, _ = by_instruction_and_twin(g)
    np.testing.assert_array_equal(got, x.bfloat16().float())


def test_products_keep_nan_and_infinity_in_their_own_rows():
    x = torch.randn(15, 70) * torch.logspace(-30, 30, 15)[:, None]
    x[0, 1], x[1, 69], x[2, 4], x[3, 4:6], x[4] = torch.nan, torch.inf, -torch.inf, torch.inf, 1e-39
    x, weight = x.bfloat16(), torch.randn(35, 70).bfloat16()
    weight[3] = 0
    g, constants = Handmade(), map(to_constant, (weight, torch.zeros(35), torch.ones(35)))
    g.outputs.append(g.add(LowPrecisionLinear(), g.input(x), *constants))
    (got,) = by_instruction_and_twin(g)
    want = F.linear(x.double(), weight.double())
    np.testing.assert_array_equal(got[:4], want[:4])
    assert not got[4].any()  # denormals are zeros
    assert all(decibels(got[i].numpy(), want[i].numpy()) > 120 for i in range(5, 15))


def test_a_planar_result_needs_no_copy():
    def small(shape):
        return extremes(shape, -100, 100, torch.bfloat16)

    add_convolution(g := Handmade(), "planes", (22, 13, 1, 1, 1), small, small)
    bundle = g.bundle(runnable(BF16))
    assert_exact(g, g.run(bundle))
    assert bundle.builds[0].routines[0].layers[-1].kernel.startswith("bfloat16 transposed gemm")


@pytest.fixture(scope="module")
def attentions():
    """Each is wanted from its reference, and from float32's."""
    torch.manual_seed(0)
    g = Handmade()

    def add(queries, keys, channels, outputs, mask=(), turns_keys=False, **settings):
        sizes = ((queries, channels), (keys, channels), (keys, outputs))
        q, k, v = (torch.randn(2, *size) for size in sizes)
        q[1, 3, 0], v[1, 0, 2] = torch.nan, torch.inf
        settings = {"scale": 0.3, "causal": False, "zero_masked_rows": True} | settings
        op, operands = Bfloat16Attention(**settings), list(map(g.input, (q, k, v, *mask)))
        if turns_keys:
            operands[1] = g.add(ops.Permute((0, 2, 1)), g.input(k.mT.contiguous()))
        g.outputs.append(g.add(op, *operands))
        g.wanted.append([evaluate(x, (q, k, v, *mask))[0] for x in (op, Attention(**settings))])

    mask = torch.randn(1, 19, 33)
    mask[0, 5], mask[0, 6, 1:] = -torch.inf, -torch.inf
    add(19, 33, 17, 35, [mask], turns_keys=True)
    add(70, 80, 32, 16, causal=True, past=3, sinks=(0.5, 4.0))
    return g


def assert_attends(g, got):
    for (rounded, exact), found in zip(g.wanted, map(torch.as_tensor, got), strict=True):
        assert torch.equal(found.isnan(), exact.isnan())
        assert torch.equal(found.isinf(), exact.isinf())
        assert decibels(found[0].numpy(), rounded[0].numpy()) > 70
        assert 42 < decibels(found[0].numpy(), exact[0].numpy()) < 60


def test_attention(attentions):
    assert_attends(attentions, attentions.run(attentions.bundle(runnable(BF16))))


def test_attention_stays_in_bounds(attentions, tmp_path):
    plan, args = plan_of(attentions.graph, V3), list(attentions.given.values())
    assert_attends(attentions, run_sanitized(plan, V3.lanes, args, tmp_path))


@pytest.mark.parametrize(
    ("options", "is_rounded"),
    [({}, True), ({"keep_float": ["attention"]}, False), ({"target": "x86_64-v3"}, False)],
)
def test_attention_is_rounded_only_where_that_is_wanted_and_faster(options, is_rounded):
    def forward(m, x):
        return m.attention(x, x, x, need_weights=False)[0]

    model = net(forward, attention=nn.MultiheadAttention(36, 2))
    options = {"target": BF16.name, "dynamic_shapes": [{0: Dim("n", min=2, max=40)}]} | options
    program = castiron.compile(model, (torch.randn(9, 36),), precision="bfloat16", **options)
    assert any("bfloat16 attention" in layer.kernel for layer in layers(program)) == is_rounded
    if targets.runs_here(BF16):
        x = torch.rand(37, 36)
        assert decibels(program(x).numpy(), eager(model, x).numpy()) > 42
