"""A batch whose tensors are large goes through its layers in parts."""

import pytest
import torch
import torch.nn.functional as F
from checking import check, layers
from torch import nn

from castiron._passes import split_batches


@pytest.fixture(autouse=True)
def small_tensors_count_as_large(monkeypatch):
    monkeypatch.setattr(split_batches, "_LARGE_BYTES", 4096)


def count(program, operator):
    return sum(operator in layer.operators for layer in layers(program))


def test_images_take_turns_until_their_tensors_are_small():
    first, second, last = nn.Conv2d(3, 4, 1), nn.Conv2d(8, 4, 1), nn.Linear(4, 4)

    def model(x, shift):
        y = first(x) + shift
        y = second(torch.cat([y, F.max_pool2d(y, 3, 1, 1).softmax(1)], 1))
        return y.flatten(2).mT, last(y.mean((2, 3)))

    program = check(model, torch.randn(4, 3, 16, 16), torch.randn(4, 1, 16, 1))
    assert (count(program, "conv"), count(program, "linear")) == (8, 1)


@pytest.mark.parametrize(
    "mix",
    [
        lambda y: y.softmax(0),
        lambda y: y.transpose(0, 1),
        lambda y: y + y.amax((2, 3)),
        lambda y: y - y.mean(0),
        lambda y: F.linear(y, y[:, 0, 0]),
        lambda y: F.layer_norm(y, y.shape),
        lambda y: F.pad(y, (0, 0, 0, 0, 0, 0, 1, -1)),
    ],
    ids=["softmax", "transpose", "broadcast", "mean", "weight", "norm", "shift"],
)
def test_what_mixes_the_images_gets_them_all(mix, monkeypatch):
    monkeypatch.setattr(split_batches, "_LARGE_BYTES", 512)
    before, after = (nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)) for _ in range(2))
    program = check(lambda x: after(mix(before(x))), torch.randn(4, 4, 4, 4))
    assert count(program, "linear") > 8


def test_an_activation_stays_with_its_layer_and_dynamic_sizes_keep_the_batch():
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.Conv2d(4, 4, 1, 8), nn.ReLU()).eval()
    x = torch.randn(4, 3, 24, 16)
    assert [x.operators for x in layers(check(model, x))].count(("conv", "relu")) == 4
    height = 8 * torch.export.Dim("eighths", min=2, max=9)
    assert count(check(model, x, dynamic_shapes=({2: height},)), "conv") == 2
