"""float16 on x86: 16-bit integers where they gain, with the noise of operands rounded to halves."""

from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F
from checking import eager, layers, net
from sanitized import run_sanitized
from stages import name_of, plan_of, runnable
from torch import nn
from torch.export import Dim

import castiron
from castiron._backends.cpu import targets
from castiron._ir import ops
from castiron._ir.int16 import Int16Linear
from castiron._ir.quantised import LowPrecisionConv, LowPrecisionLinear
from castiron._quantise import int16
from castiron._quantise.int16 import multiply_in_int16
from castiron._quantise.schemes import Schemes
from castiron._reference.answers import decibels
from castiron._reference.interpreter import interpret
from quantise.graphs import Handmade

V4_VNNI, V4, V3_VNNI, V3 = targets.resolve(
    ["x86_64-v4+vnni", "x86_64-v4", "x86_64-v3+vnni", "x86_64-v3"]
)


class Layers(Handmade):
    """Each is wanted in float64, and with its operands rounded to 11 bits, at any magnitude."""

    graph = property(lambda self: multiply_in_int16(super().graph, Schemes(False)))

    def product(self, name, x, weight, stride=1):
        op, function, outputs = LowPrecisionLinear(), F.linear, len(weight)
        if weight.ndim == 4:
            kernel, pad = weight.shape[2:], (weight.shape[2] // 2,) * 2
            window = ops.Window(tuple(kernel), (stride,) * 2, (1, 1), pad, pad)
            op = LowPrecisionConv(window, x.shape[1] // weight.shape[1])
            function = lambda x, w: F.conv2d(x, w, None, stride, pad, 1, op.groups)  # noqa: E731
        fraction, exponent = x.double().frexp()
        rounded = function(fraction.half().double().ldexp(exponent), weight.half().double())
        want = function(x.double(), weight.double()), rounded
        self.layer(name, op, x, weight.half(), torch.zeros(outputs), torch.ones(outputs), want=want)


def hard_rows(weight, sizes):
    """For weights whose columns have these sizes. No row is like another."""
    x = torch.randn(13, len(sizes)) / sizes
    x[0] = weight[7] / sizes**2  # Cauchy and Schwarz's bound is reached
    x[1], x[2], x[3] = -x[0], x[2] * 1e-28, x[3] * 1e30
    x[4, 5], x[5, -1] = 1e6, -1e6
    x[6, :512], x[7] = 0, x[7].abs() + 100 / sizes
    return x


@pytest.fixture(scope="module")
def hard():
    torch.manual_seed(0)
    g, sizes = Layers(), 10 ** (3 * torch.rand(1027) - 2)
    weight = torch.randn(70, 1027) * sizes
    g.product("hard rows", hard_rows(weight, sizes), weight)
    g.product("deep", torch.randn(1, 13000), torch.randn(64, 13000))
    g.product("window", torch.randn(2, 520, 5, 12), torch.randn(65, 520, 3, 3), stride=2)
    g.product("widened", torch.randn(2, 12, 25, 31), torch.randn(140, 6, 3, 3), stride=3)
    g.product("winograd", torch.randn(2, 12, 9, 11), torch.randn(140, 6, 3, 3))
    x = torch.randn(13, 1027)
    x[0], x[1, 5], x[2, 1026], x[3, 600] = 0, torch.nan, torch.inf, -torch.inf
    x[4, 3], x[4, 9], x[5, 3], x[5, 9] = torch.inf, torch.nan, torch.inf, -torch.inf
    g.product("not finite", x, weight)
    return g


def assert_as_good_as_halves(g, got):
    for (name, (want, rounded)), found in zip(g.wanted, got, strict=True):
        found = torch.as_tensor(found)
        if name == "not finite":
            torch.testing.assert_close(found[:5], rounded[:5].float(), equal_nan=True)
            assert found[5].isnan().all()
            want, rounded, found = want[6:], rounded[6:], found[6:]
        for row, (exact, *others) in enumerate(zip(want, found.double(), rounded, strict=True)):
            ours, theirs = (decibels(x.numpy(), exact.numpy()) for x in others)
            assert ours > theirs - 6, (name, row)


@pytest.mark.parametrize("target", [V4_VNNI, V4, V3_VNNI, V3], ids=name_of)
def test_every_row_is_within_six_decibels_of_halves(hard, target):
    bundle = hard.bundle(runnable(target))
    assert_as_good_as_halves(hard, hard.run(bundle))
    kernels = [layer.kernel.rsplit(maxsplit=1)[0] for layer in bundle.builds[0].routines[0].layers]
    assert kernels.count("int16 gemm") > 3  # the deep one is cut
    assert {"int16 direct", "widened float16 direct"} <= set(kernels)
    assert any("winograd" in kernel for kernel in kernels)


def test_equal_windows_give_equal_results_where_those_are_rounded():
    """Winograd would round each place in a patch differently."""
    g = Layers()
    g.product("", torch.randn(1, 32, 3, 3).repeat(1, 1, 7, 7), torch.randn(32, 32, 3, 3))
    y = g.outputs.pop()
    g.outputs.append(g.apply("floor", g.apply("mul", y, g.input(torch.tensor(2.0**24)))))
    (got,) = g.run(g.bundle(runnable(V3)))
    assert torch.equal(got[..., 1:-4], got[..., 4:-1])


def test_the_reference_agrees(hard):
    graph = hard.graph
    tensors = interpret(graph, list(hard.given.values()))
    assert_as_good_as_halves(hard, [tensors[x] for x in graph.outputs])


def test_plain_c_stays_in_bounds(hard, tmp_path):
    got = run_sanitized(plan_of(hard.graph, V3), V3.lanes, list(hard.given.values()), tmp_path)
    assert_as_good_as_halves(hard, got)


@pytest.mark.parametrize(("target", "prefix"), [(V4_VNNI, 0x62), (V3_VNNI, 0xC4)], ids=["v4", "v3"])
def test_vnni_compiles(target, prefix):
    g = Layers()
    g.product("", torch.randn(1, 512), torch.randn(64, 512))
    code, length = g.bundle(target).builds[0].image, 4 if prefix == 0x62 else 3
    starts = (i for i in range(len(code) - length) if code[i] == prefix and code[i + 1] & 3 == 2)
    assert 0x52 in {code[i + length] for i in starts}  # vpdpwssd, in the map 0F38


def kernels(program):
    found = {}
    for layer in layers(program):
        found[layer.module] = found.get(layer.module, "") + layer.kernel
    return found


def test_layers_that_would_lose_stay_on_floats():
    def forward(m, x):
        return m.dense(x), m.bank(x.square()).log(), m.counts(x.round())

    model = net(forward, **{x: nn.Linear(256, 128, False) for x in ("dense", "bank", "counts")})
    distance = torch.arange(256) - 2 * torch.arange(128)[:, None]
    model.bank.weight.data = (1 - distance.abs() / 3).relu()
    model.counts.weight.data = torch.randn(128, 256).sign()
    options = {"precision": "float16", "dynamic_shapes": [{0: Dim("rows", min=1, max=200)}]}
    program = castiron.compile(model, (torch.randn(3, 256),), target="x86_64-v3", **options)
    assert [name for name, x in kernels(program).items() if "int16" in x] == ["dense"]
    x = torch.randn(50, 256) * torch.logspace(2, -3, 256)
    got, want = program(x), eager(model, x)
    assert decibels(got[0].numpy(), want[0].numpy()) > 66
    assert (got[1] - want[1]).abs().max() < 1e-3 and torch.equal(got[2], want[2])


@pytest.mark.parametrize(
    ("shape", "outputs", "share"),
    [
        ((130, 300), slice(64, None), 1e-3),
        ((130, 300), slice(128, None), 0),
        ((70, 520, 3, 3), slice(21, 37), 1e-3),
    ],
    ids=["a joined layer", "a mask", "a convolution"],
)
def test_an_outlier_spares_the_outputs_that_ignore_it(shape, outputs, share):
    torch.manual_seed(0)
    g, x, weight = Layers(), torch.randn(4, *shape[1:]), torch.randn(shape)
    x[:, 7] = 6e4
    weight[outputs, 7] *= share
    g.product("", x, weight)
    graph, ((_, (want, rounded)),) = g.graph, g.wanted
    got = interpret(graph, [x])[graph.outputs[0]]
    ours, theirs = (
        decibels(y[:, outputs].numpy(), want[:, outputs].numpy()) for y in (got, rounded)
    )
    assert ours > theirs - 6


def test_dead_rows_and_columns_keep_no_layer_from_integers():
    g, weight = Layers(), torch.randn(130, 300)
    weight[16:40], weight[:, 5:9], weight[50, 100] = 0, 0, 0
    g.product("", torch.randn(1, 300), weight)
    assert [type(node.op) for node in g.graph.nodes] == [Int16Linear]


def test_methods_that_share_a_weight_round_it_once(monkeypatch):
    """Each copy would stay in memory until all methods are ready."""
    monkeypatch.setattr(int16, "_rounded", rounded := Mock(wraps=int16._rounded))
    model, inputs = (
        nn.Linear(256, 128).eval(),
        {"one": torch.rand(1, 256), "many": torch.rand(9, 256)},
    )
    methods = {name: torch.export.export(model, (x,)) for name, x in inputs.items()}
    program = castiron.compile(methods, precision="float16", target="x86_64-v3")
    assert rounded.call_count == 1
    for name, x in inputs.items():
        assert decibels(program.method(name)(x).numpy(), eager(model, x).numpy()) > 66


def test_convolutions_keep_winograd_and_other_cpus_keep_halves():
    model = nn.Sequential(
        nn.Conv2d(3, 48, 3, 2, 1), nn.Conv2d(48, 128, 3, padding=1), nn.Conv2d(128, 256, 1)
    ).eval()
    x = torch.randn(1, 3, 48, 48)
    found = kernels(castiron.compile(model, (x,), precision="float16", target="x86_64-v3"))
    assert "16" not in found["0"].split()[0] and "winograd" in found["1"] and "int16" in found["2"]
    mixed = {"precision": "float16", "target": ["x86_64-v3", "aarch64"]}
    found = kernels(castiron.compile(model[2], (torch.randn(1, 128, 6, 6),), **mixed))
    assert "widened float16" in "".join(found.values())
