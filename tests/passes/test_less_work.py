"""The passes that spare work: each does so, leaves its near misses alone, and keeps the answers."""

import pytest
import torch
import torch.nn.functional as F
from checking import Function, assert_same, check, eager, layers
from stages import captured
from torch import nn

from castiron._passes.convolve_before_upsampling import convolve_before_upsampling
from castiron._passes.cse import cse
from castiron._passes.fuse_horizontally import fuse_horizontally
from castiron._passes.hoist_epilogues import hoist_epilogues
from castiron._passes.push_down_slices import push_down_slices
from castiron._reference.interpreter import interpret


def before_and_after(transform, function, *args):
    model = Function(function)
    before = captured(model, *args).graph
    after = transform(before)
    values = interpret(after, args)
    assert_same(tuple(values[output] for output in after.outputs), eager(model, *args))
    check(model, *args)
    return before, after


def work(graph):
    return sum(node.flops for node in graph.nodes)


def count(graph, name):
    return sum(node.op.name == name for node in graph.nodes)


def frozen(module):
    return module.eval().requires_grad_(False)


@pytest.mark.parametrize("place", [0, 1, 2])
def test_a_1x1_convolution_runs_before_the_upsampling(place):
    conv = frozen(nn.Conv2d(11, 6, 1))

    def neck(small, a, b):
        pieces = [a, b]
        pieces.insert(place, F.interpolate(small, size=(9, 7)))
        return (F.silu(conv(torch.cat(pieces, 1))),)

    args = torch.randn(2, 6, 4, 3), torch.randn(2, 2, 9, 7), torch.randn(2, 3, 9, 7)
    before, after = before_and_after(convolve_before_upsampling, neck, *args)
    assert work(after) < 0.6 * work(before)


@pytest.mark.parametrize(("kernel", "factor"), [(3, 2), (1, 0.5)])
def test_a_window_or_a_downsampling_keeps_its_place(kernel, factor):
    conv = frozen(nn.Conv2d(4, 6, kernel))
    before, after = before_and_after(
        convolve_before_upsampling,
        lambda x: (conv(F.interpolate(x, scale_factor=factor)),),
        torch.randn(1, 4, 6, 6),
    )
    assert str(after) == str(before)


@pytest.mark.parametrize(("second", "merged"), [(F.silu, True), (F.relu, False)])
def test_siblings_merge_if_their_activations_agree(second, merged):
    a, b, c, d = (frozen(nn.Conv2d(i, o, 3)) for i, o in [(4, 5), (4, 16), (5, 2), (16, 2)])
    _, after = before_and_after(
        fuse_horizontally, lambda x: (c(F.silu(a(x))), d(second(b(x)))), torch.randn(2, 4, 7, 8)
    )
    assert count(after, "conv") == (3 if merged else 4)


def test_siblings_that_meet_in_an_epilogue_stay_apart():
    gate, up = frozen(nn.Linear(6, 9)), frozen(nn.Linear(6, 9))
    _, after = before_and_after(
        fuse_horizontally, lambda x: (F.silu(gate(x)) * up(x),), torch.randn(3, 6)
    )
    assert count(after, "linear") == 2


def test_repeats_are_shared_but_zeros_keep_their_sign():
    def repeats(x):
        return (x * 2).exp(), (x * 2).exp() + 1, 1 / (x * 0.0), 1 / (x * -0.0)

    _, after = before_and_after(cse, repeats, torch.rand(5) + 1)
    assert count(after, "exp") == 1


@pytest.mark.parametrize(("causal", "most"), [(False, 0.3), (True, 0.65)])
def test_only_the_token_that_is_read_goes_through_the_last_block(causal, most):
    q, k, v, up, down = (frozen(nn.Linear(i, o)) for i, o in [(8, 8)] * 3 + [(8, 32), (32, 8)])

    def block(x, bias):
        heads = (f(x).unflatten(-1, (2, 4)).transpose(1, 2) for f in (q, k, v))
        mixed = F.scaled_dot_product_attention(*heads, None if causal else bias, is_causal=causal)
        x = x + mixed.transpose(1, 2).flatten(2)
        return ((x + down(F.gelu(up(F.layer_norm(x, (8,))))))[:, 3],)

    before, after = before_and_after(
        push_down_slices, block, torch.randn(2, 20, 8), torch.randn(20, 20)
    )
    assert work(after) < most * work(before)


def test_unread_rows_are_skipped_through_a_mean_of_each_row():
    linear = frozen(nn.Linear(8, 8))

    def model(x):
        y = linear(x)
        return (y * y.square().mean(-1, keepdim=True).rsqrt())[:, -1], x.exp().mean(1)[:, :2]

    before, after = before_and_after(push_down_slices, model, torch.randn(2, 20, 8))
    assert work(after) < work(before) / 5


def test_rows_that_a_norm_or_another_reader_needs_are_kept():
    linear = frozen(nn.Linear(8, 8))

    def model(x):
        y = linear(x)
        return F.layer_norm(linear(x + 1), (20, 8))[:, 0], y[:, 0], y[:, 1]

    before, after = before_and_after(push_down_slices, model, torch.randn(2, 20, 8))
    assert work(after) == work(before)


def test_pointwise_work_behind_a_view_joins_the_kernel():
    linear, gain, bias = frozen(nn.Linear(8, 12)), torch.randn(12, 1, 1), torch.randn(12)

    def model(x, skip):
        flat = linear(x.flatten(0, 2)).view(2, 3, 5, 12) + bias
        turned = linear(x + 1).permute(0, 3, 1, 2) * gain + skip
        return flat * flat.sigmoid(), turned.permute(0, 2, 3, 1)

    args = torch.randn(2, 3, 5, 8), torch.randn(2, 12, 3, 5)
    before_and_after(hoist_epilogues, model, *args)
    kernels = [layer.operators for layer in layers(check(model, *args)) if "gemm" in layer.kernel]
    assert sorted(kernels) == [("linear", "add", "sigmoid", "mul"), ("linear", "mul", "add")]


def test_an_operand_that_a_reshape_would_scramble_keeps_its_place():
    linear, per_row = frozen(nn.Linear(8, 12)), torch.randn(4, 1)
    before, after = before_and_after(
        hoist_epilogues, lambda x: (linear(x).view(5, 4, 3) * per_row,), torch.randn(5, 8)
    )
    assert str(after) == str(before)


@pytest.mark.parametrize(("inputs", "outputs", "depthwise"), [(9, 27, 3), (9, 72, 0), (18, 18, 0)])
def test_a_few_filters_for_each_channel_are_depthwise_convolutions(inputs, outputs, depthwise):
    conv = frozen(nn.Conv2d(inputs, outputs, 5, stride=2, padding=2, groups=9))
    program = check(conv, torch.randn(2, inputs, 8, 11))
    assert [layer.kernel for layer in layers(program)].count("depthwise") == depthwise


def test_an_empty_slice_of_a_single_row_is_not_taken_for_a_broadcast():
    check(lambda x: (x + 1)[:0], torch.randn(1, 4))


def test_a_row_chosen_by_data_is_not_read_before_it_is_known():
    linear = frozen(nn.Linear(4, 4))

    def model(x, mask):
        hidden = linear(x).relu()
        return hidden[x[mask].shape[0]]

    x = torch.randn(8, 4)
    program = check(model, x, torch.arange(8) < 2)
    assert_same(program(x, torch.arange(8) < 5), model(x, torch.arange(8) < 5))
