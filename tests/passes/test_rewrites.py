"""Each pass three ways: what it rewrites, near misses that it leaves, and equal results."""

import math

import pytest
import torch
import torch.nn.functional as F
from checking import Function, assert_same, check, eager, net
from random_layers import weights
from stages import captured
from torch import nn

import castiron
from castiron._ir.builder import Builder
from castiron._ir.graph import Graph, constant
from castiron._ir.rewrite import drop_dead_code
from castiron._passes.fold_batch_norm import fold_batch_norm
from castiron._passes.fold_padding import fold_padding
from castiron._passes.hoist_over_concats import hoist_over_concats
from castiron._passes.rejoin_slices import rejoin_slices
from castiron._passes.split_transposed_convs import split_transposed_convs
from castiron._passes.unstack_sums import unstack_sums
from castiron._passes.widen_norms import widen_norms
from castiron._reference.interpreter import fold_constants, interpret


def names(graph):
    return [node.op.name for node in graph.nodes]


def rewritten(transform, function, *args):
    """Return the graph before and after, having checked both against PyTorch."""
    before = captured(function, *args).graph
    text, after = str(before), transform(before)
    assert str(before) == text
    want = eager(function, *args)
    for graph in (before, after):
        values = interpret(graph, args)
        got = tuple(values[output] for output in graph.outputs)
        assert_same(got, want if isinstance(want, tuple) else (want,), tolerance=1e-5)
    return before, after


def assert_unchanged(transform, function, *args):
    before, after = rewritten(transform, function, *args)
    assert str(after) == str(before)


def batch_norm(channels, affine=True):
    mean, variance = torch.randn(channels), torch.rand(channels) + 0.5
    gain, shift = (torch.randn(channels) if affine else None for _ in range(2))
    return lambda x: F.batch_norm(x, mean, variance, gain, shift)


LAYERS = {
    "conv1d": (lambda bias: nn.Conv1d(4, 6, 3, bias=bias), (2, 4, 9)),
    "grouped conv2d": (lambda bias: nn.Conv2d(4, 6, 3, groups=2, bias=bias), (2, 4, 7, 8)),
    "conv3d": (lambda bias: nn.Conv3d(4, 6, 2, bias=bias), (1, 4, 4, 5, 6)),
    "transposed": (lambda bias: nn.ConvTranspose2d(4, 6, 2, groups=2, bias=bias), (1, 4, 5, 6)),
    "linear": (lambda bias: nn.Linear(4, 6, bias=bias), (5, 4)),
}


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("kind", LAYERS)
def test_batch_norm_folds_into_the_layer_before(kind, bias):
    make, shape = LAYERS[kind]
    layer, first, second = make(bias), batch_norm(6), batch_norm(6, affine=False)
    before, after = rewritten(
        fold_batch_norm, lambda x: second(first(layer(x))), torch.randn(shape)
    )
    assert names(before)[1:] == ["batch_norm"] * 2
    assert names(after) == names(before)[:1]


def test_batch_norm_folds_into_each_user_of_shared_weights():
    weight, first, second = weights(6, 4, 3, 3), batch_norm(6), batch_norm(6)

    def model(x):
        y = [F.conv2d(x + shift, weight) for shift in range(3)]
        return first(y[0]), second(y[1]), y[2], x.sum() * weight

    x = torch.randn(1, 4, 7, 8)
    assert "batch_norm" not in names(rewritten(fold_batch_norm, model, x)[1])
    check(model, x)


@pytest.mark.parametrize("other_user", [lambda y: y, torch.relu, batch_norm(6)])
def test_batch_norm_stays_where_the_output_has_another_user(other_user):
    layer, norm = nn.Conv2d(4, 6, 3), batch_norm(6)

    def model(x):
        y = layer(x)
        return norm(y), other_user(y)

    assert_unchanged(fold_batch_norm, model, x := torch.randn(1, 4, 7, 8))
    check(model, x)


@pytest.mark.parametrize("activation", [F.silu, F.relu6])
def test_a_norm_and_an_activation_behind_a_concat_join_each_convolution(activation):
    convs, norm = [nn.Conv2d(4, n, k, padding=k // 2) for n, k in ((3, 1), (5, 3))], batch_norm(8)

    def model(x):
        return activation(norm(torch.cat([conv(x) for conv in convs], 1)))

    after = rewritten(hoist_over_concats, model, x := torch.randn(2, 4, 7, 8))[1]
    assert names(after)[-1] == "concat"
    assert "batch_norm" not in names(fold_batch_norm(after))
    check(model, x)


def test_work_stays_behind_a_concat_that_it_cannot_join():
    first, second, norm = nn.Conv2d(4, 4, 1), nn.Conv2d(4, 4, 1), batch_norm(8)
    x, gain = torch.randn(1, 4, 7, 8), torch.randn(8, 1, 1)

    def joined(x, axis=1):
        return torch.cat([first(x), second(x)], axis)

    for model in (
        lambda x: (norm(y := joined(x)), y),
        lambda x: norm(torch.cat([first(x), x], 1)),
        net(lambda m, x: norm(torch.cat([m.tied(x), m.tied(-x)], 1)), tied=first),
        lambda x: joined(x) * gain,
        lambda x: joined(x) * torch.full((1, 1, 1, 1, 1), 2.0),
        lambda x: joined(x, 2).relu(),
    ):
        assert_unchanged(hoist_over_concats, model, x)


def test_batch_norm_stays_where_it_cannot_scale_the_weights():
    norm, linear, x = batch_norm(6), nn.Linear(6, 6), torch.randn(2, 6, 6)
    assert_unchanged(fold_batch_norm, lambda x: norm(linear(x)), x)  # another axis
    assert_unchanged(fold_batch_norm, lambda x: norm(linear(x[0]).relu()), x)
    assert_unchanged(fold_batch_norm, lambda x: norm(F.linear(x[0], x[1])), x)


@pytest.mark.parametrize(
    ("layer", "fill"), [(nn.Conv2d(3, 4, 3, 2, 1), 0), (nn.MaxPool2d(3, 2, 1), -math.inf)]
)
def test_padding_folds(layer, fill):
    x = torch.randn(1, 3, 9, 10)
    before, after = rewritten(fold_padding, lambda x: layer(F.pad(x, (0, 1, 1, 0), value=fill)), x)
    assert names(before) == ["pad", *names(after)]
    assert (after.nodes[0].op.window.before, after.nodes[0].op.window.after) == ((2, 1), (1, 2))


@pytest.mark.parametrize(
    ("layer", "padding"),
    [
        (nn.Conv2d(3, 4, 3), ((1, 1, 1, 1), "constant", 1.0)),
        (nn.Conv2d(3, 4, 3), ((1, 1, 1, 1), "reflect")),
        (nn.Conv2d(4, 4, 3), ((1, 1, 1, 1, 1, 0),)),
        (nn.Conv2d(3, 4, 3, padding=1), ((-1, 1, 1, 1),)),
        (nn.MaxPool2d(2), ((1, 1, 1, 1),)),
        (nn.AvgPool2d(2), ((1, 1, 1, 1),)),
    ],
)
def test_other_padding_stays(layer, padding):
    assert_unchanged(fold_padding, lambda x: layer(F.pad(x, *padding)), torch.randn(1, 3, 9, 10))


def test_neighbouring_slices_rejoin():
    def model(x):
        left, right = x.chunk(2, 1)
        return torch.cat([left, right, right.exp()], 1)

    before, after = rewritten(rejoin_slices, model, torch.randn(2, 6))
    assert len(before.nodes[-1].inputs) == 3
    assert names(after) == ["slice", "exp", "concat"]
    assert after.nodes[-1].inputs[0] is after.inputs[0]


@pytest.mark.parametrize(
    "pieces",
    [
        lambda x, y: [x[:, 3:], x[:, :3]],
        lambda x, y: [x[:, :2], x[:, 3:]],
        lambda x, y: [x[:, :3], y[:, 3:]],
        lambda x, y: [x[:, :4:2], x[:, 2:]],
        lambda x, y: [x[:3], x[3:]],
        lambda x, y: [x, x],
    ],
)
def test_other_slices_stay_apart(pieces):
    assert_unchanged(rejoin_slices, lambda *x: torch.cat(pieces(*x), 1), *torch.randn(2, 6, 6))


@pytest.mark.parametrize("axis", [0, -1])
def test_a_summed_stack_becomes_additions(axis):
    args = torch.randn(3, 4, 5)
    before, after = rewritten(unstack_sums, lambda *x: torch.stack(x, axis).sum(axis), *args)
    assert {"concat", "sum"} <= set(names(before))
    assert names(after) == ["add", "add"]


@pytest.mark.parametrize(
    "model",
    [
        lambda *x: torch.stack(x).sum(1, keepdim=True),
        lambda *x: torch.stack(x).sum((0, 1), keepdim=True),
        lambda *x: torch.stack(x).amax(0, keepdim=True),
        lambda *x: torch.cat(x).sum(0, keepdim=True),
    ],
)
def test_other_reductions_stay(model):
    assert_unchanged(unstack_sums, model, *torch.randn(3, 4, 5))


@pytest.mark.parametrize(
    ("layer", "convolutions"),
    [
        (nn.ConvTranspose2d(4, 6, 3, 2, 1, 1), 4),
        (nn.ConvTranspose2d(4, 6, (2, 3), 1, 1, groups=2, dilation=2, bias=False), 1),
        (nn.ConvTranspose2d(4, 6, (2, 1), (3, 1)), 2),
        (nn.ConvTranspose2d(8, 3, 4, 2, 1), 1),
    ],
)
def test_a_transposed_convolution_becomes_plain_ones(layer, convolutions):
    x = torch.randn(2, layer.in_channels, 5, 6)
    before, after = rewritten(split_transposed_convs, layer.eval(), x)
    assert names(before) == ["conv_transpose"] and "conv_transpose" not in names(after)
    assert names(after).count("conv") == convolutions


def test_a_plain_convolution_is_not_split():
    assert_unchanged(split_transposed_convs, nn.Conv1d(4, 4, 3, 2).eval(), torch.randn(1, 4, 9))


def test_constants_fold_and_dead_code_goes():
    (x,) = captured(torch.neg, example := torch.randn(3)).graph.inputs
    b, table = Builder(), torch.randn(3)
    b.apply("tanh", x)
    y = b.apply("add", b.apply("neg", x), b.apply("exp", constant(table.numpy())))
    graph = Graph((x,), tuple(b.nodes), (y,))
    assert names(drop_dead_code(graph)) == ["neg", "exp", "add"]
    folded = fold_constants(graph)
    assert names(folded) == ["neg", "add"]
    assert_same(interpret(folded, [example])[folded.outputs[0]], table.exp() - example)


def test_only_a_euclidean_norm_is_widened():
    x = torch.randn(4, 9)
    _, after = rewritten(widen_norms, lambda x: x.norm(dim=1), x)
    assert {n.output.dtype.name for n in after.nodes if n.op.name in ("mul", "sum")} == {"float64"}
    assert_unchanged(widen_norms, lambda x: (x * x.exp()).abs().sum(1).sqrt(), x)
    assert_unchanged(widen_norms, lambda x: (x.exp() * x.cosh()).sum(1).sqrt(), x)


def test_norms_of_values_whose_squares_are_denormal_or_overflow():
    def norms(x):
        return F.normalize(x, eps=1e-30), torch.cdist(x, x.flip(1)), x.norm()

    x = torch.randn(4, 32)
    program = castiron.compile(Function(norms), (x,))
    for scale in (1e-20, 1e20):
        torch.testing.assert_close(program(x * scale), norms(x * scale), rtol=1e-3, atol=0)
