"""float16 on Arm: halves where they gain, with the noise of operands rounded to halves."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from checking import eager, net
from quantise.test_int16 import Layers
from sanitized import run_sanitized
from stages import captured, plan_of, runnable
from torch import nn
from torch.export import Dim

import castiron
from backends.cpu.arm import emulation
from backends.cpu.arm.inner_loops import instructions, spilling, watch_product_loops
from castiron._backends.cpu import targets
from castiron._backends.cpu.kernels import half_sums, low_precision
from castiron._ir.graph import Graph, constant
from castiron._lower.loops import apply
from castiron._quantise.exact_halves import halve_exact_weights
from castiron._reference.answers import decibels
from castiron._runtime.program import describe, from_bundle

(TARGET,) = targets.resolve("aarch64+fp16fml")


class InHalves(Layers):
    @property
    def graph(self):
        nodes = (replace(x, op=replace(x.op, sums_in_halves=True)) for x in self.nodes)
        return Graph(tuple(self.given), tuple(nodes), tuple(self.outputs))


@pytest.fixture(scope="module")
def hard():
    """Rows and outputs lie below, at and above the tile of 4 by 16."""
    torch.manual_seed(0)
    g, x, weight = InHalves(), torch.randn(11, 136), torch.randn(531, 136) / 10
    x[0], x[1], x[2], x[3] = x[0] * 1e-33, x[1] * 1e36, x[2].abs() + 100, x[3].relu()
    x[4, 8], x[5, -1], x[6] = 1e6, -1e6, x[6] * torch.logspace(-4, 4, 136)
    g.product("hard rows", x, weight)
    g.product("deep", torch.randn(1, 4000), torch.randn(540, 4000) * 1e-3)
    g.product(
        "window", torch.randn(2, 72, 5, 12) * torch.logspace(-3, 3, 12), torch.randn(70, 72, 3, 3)
    )

    x, weight = torch.randn(4, 64), torch.rand(1024, 64) * 250 - 125
    x[0], weight[0] = 1.9995, 126.9  # the largest sums that there can be
    g.product("large", x, weight)

    x, weight = torch.randn(4, 64), torch.randn(1024, 64)
    x[:, 7], weight[:, 7] = 6e4, 0
    g.product("an outlier that is ignored", x, weight)

    x = torch.randn(7, 64) * 1e5
    x[0], x[1, 5], x[2, 63], x[3, 20] = 0, torch.nan, torch.inf, -torch.inf
    x[4, 3], x[4, 9], x[5, 3], x[5, 4] = torch.inf, torch.nan, torch.inf, -torch.inf
    g.product("not finite", x, torch.randn(1024, 64))
    return g


def assert_within_six_decibels(g, got):
    for (name, (want, rounded)), found in zip(g.wanted, got, strict=True):
        first = 6 * (name == "not finite")
        torch.testing.assert_close(found[:first], want[:first].float(), equal_nan=True)
        for row in range(first, len(want)):
            ours, theirs = (
                decibels(x[row].double().numpy(), want[row].numpy()) for x in (found, rounded)
            )
            assert ours > theirs - 6, (name, row)


def test_the_twins_are_near_halves_and_stay_in_bounds(hard, tmp_path):
    got = run_sanitized(plan_of(hard.graph, TARGET), 4, list(hard.given.values()), tmp_path)
    assert_within_six_decibels(hard, got)


def test_a_layer_leaves_room_for_chance_in_a_whole_model():
    """Where a few outliers decide a result, it may lose 3 dB more than layers usually do."""
    g = InHalves()
    g.product("", torch.randn(64, 512), torch.randn(128, 512))
    (got,), ((_, (want, rounded)),) = g.run(g.bundle(runnable(TARGET))), g.wanted
    ours, theirs = (decibels(x.double().numpy(), want.numpy()) for x in (got, rounded))
    assert ours > theirs - 3.8


def test_the_instructions_are_near_halves_and_never_spill(hard, monkeypatch):
    loops = watch_product_loops(monkeypatch)
    bundle = hard.bundle(TARGET)
    products = [(kernel, body) for kernel, body in loops if "fmlal" in body]
    assert spilling(products) == []
    counts = [instructions(body) for _, body in products]
    assert min(x.total() for x in counts if x["fmla"] == 48) <= 124  # floats take 128 products
    emulation.emulate(monkeypatch, "max")
    assert_within_six_decibels(hard, hard.run(bundle, [2]))


def test_layers_that_would_lose_stay_on_floats_and_so_do_older_cpus(monkeypatch, caplog):
    def forward(m, x):
        return m.dense(x), m.positive(x.abs()), m.exact(-x), m.large(2 * x), m.few(3 * x)

    names = ("dense", "positive", "exact", "large")
    model = net(forward, few=nn.Linear(256, 48), **{x: nn.Linear(256, 128) for x in names})
    model.positive.weight.data.abs_()
    model.exact.weight.data = model.exact.weight.data.half().float()
    model.large.weight.data[0, 0] = 1000
    options = {"precision": "float16", "dynamic_shapes": [{0: Dim("rows", min=1, max=200)}]}
    names = ["aarch64+dotprod+fp16fml+i8mm", "aarch64"]
    program = castiron.compile(model, (torch.randn(3, 256),), target=names, **options)
    assert "+fp16fml also rounds" in caplog.text
    builds = describe(program).bundle.builds
    assert [x.features for x in builds] == [("asimdfhm",), ()]
    in_halves = [
        {x.module for x in b.routines[0].layers if "half sums" in x.kernel} for b in builds
    ]
    assert in_halves == [{"dense"}, set()]

    x = torch.randn(50, 256) * 1e6
    for cpu, least in (("max", 65), ("cortex-a76", 72)):
        emulation.emulate(monkeypatch, cpu)
        got = from_bundle(describe(program).bundle)(x)[0]
        assert decibels(got.numpy(), eager(model, x)[0].numpy()) > least


def test_the_check_finds_halves_that_lose_digits(monkeypatch):
    monkeypatch.setattr(half_sums, "_top", lambda request: -19)  # an input keeps five bits
    model, x = nn.Linear(256, 128).eval(), torch.randn(4, 256)
    with pytest.raises(castiron.VerifyError, match="differs from the quantised graph"):
        castiron.compile(model, (x,), precision="float16", target=TARGET.name)


def enlarge_results(monkeypatch, suits):
    """On some targets, by as much as sums of halves may be off, and floats may not."""
    scaled = low_precision._scaled

    def enlarged(s, request, axis, zero_point, epilogue):
        factor = s.read(constant(np.array([1.0015], np.float32)), (0,))((0,))
        spoilt = epilogue.after(lambda _, x: apply("mul", x, factor))
        return scaled(s, request, axis, zero_point, spoilt if suits(s.target) else epilogue)

    monkeypatch.setattr(low_precision, "_scaled", enlarged)


def test_only_a_build_that_sums_in_halves_is_allowed_their_error(monkeypatch):
    model = torch.export.export(nn.Linear(256, 128).eval(), (torch.randn(40, 256),))
    enlarge_results(monkeypatch, lambda target: True)
    castiron.compile(model, precision="float16", target=TARGET.name)
    with pytest.raises(castiron.VerifyError, match="differs from the quantised graph"):
        castiron.compile(model, precision="float16", target=[TARGET.name, "aarch64"])


def test_it_is_allowed_that_where_only_an_earlier_build_stores_the_sums(monkeypatch):
    model = nn.Sequential(nn.Conv2d(128, 256, 1), nn.Conv2d(256, 256, 3, padding=1, groups=256))
    enlarge_results(monkeypatch, lambda target: target.name == TARGET.name)
    x, names = torch.randn(1, 128, 64, 48), ["x86_64-v3", TARGET.name]
    program = castiron.compile(model.eval(), (x,), precision="float16", target=names)
    steps = (build.routines[0].layers for build in describe(program).bundle.builds)
    assert [any("line-buffered" in x.kernel for x in each) for each in steps] == [False, True]


def test_float32_keeps_its_bits_though_its_weights_are_halves():
    model = nn.Linear(256, 256).half().float().eval()
    graph = halve_exact_weights(captured(model, torch.randn(64, 256)).graph)
    (kernel,) = (step.layer.kernel for step in plan_of(graph, TARGET).steps)
    assert "float16" in kernel
