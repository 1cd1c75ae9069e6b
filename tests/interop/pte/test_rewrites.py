"""The graph that ExecuTorch is given computes the model, in operators that its runtime has."""

import pytest
import torch
import torch.nn.functional as F
from checking import Function, assert_same, eager
from torch import nn

from castiron._frontends.torch.capture import capture
from castiron._frontends.torch.sources import open_source
from castiron._interop.pte.calls import Calls
from castiron._interop.pte.rewrites import for_executorch
from castiron._ir import ops


def cleaned_and_checked(model, *args):
    model = model.eval() if isinstance(model, nn.Module) else Function(model)
    (captured,) = capture([open_source(model, args, None)], None)
    graph = for_executorch(captured.graph)
    assert_same(Calls(graph)(*args), eager(model, *args))
    return graph


class Each(nn.ModuleList):
    def forward(self, x):
        return tuple(layer(x) for layer in self)


def test_volumes_and_lines_become_images():
    layers = [
        nn.Conv3d(4, 6, (3, 2, 1), (2, 1, 2), (2, 1, 0), (2, 1, 1), groups=2),
        nn.Conv3d(4, 2, (2, 3, 4), padding="same", bias=False),
        nn.ConvTranspose3d(4, 6, (3, 2, 3), (2, 1, 3), (1, 0, 2), (1, 0, 1), 2, dilation=(2, 1, 1)),
        nn.ConvTranspose3d(4, 2, 2, 2),
        nn.MaxPool3d(3, 2, 1, ceil_mode=True),
        nn.AvgPool3d((3, 2, 3), 2, (1, 0, 1), ceil_mode=True),
        nn.AvgPool3d(3, (2, 1, 3), 1, count_include_pad=False),
        nn.Upsample(scale_factor=(1.7, 2, 0.6), mode="trilinear"),
        nn.Upsample((3, 9, 4), mode="trilinear", align_corners=True),
        nn.Upsample(scale_factor=(2, 1.5, 3)),
        nn.Sequential(nn.Flatten(2), nn.Upsample(scale_factor=1.3, mode="linear")),
    ]
    graph = cleaned_and_checked(Each(layers), torch.randn(2, 4, 6, 5, 7))
    kinds = ops.Conv | ops.ConvTranspose | ops.Pool | ops.Resize
    assert {node.output.rank for node in graph.nodes if isinstance(node.op, kinds)} == {4}


def test_windows_with_and_without_a_form_of_their_own():
    layers = [
        nn.Conv2d(4, 4, 2, padding="same"),
        nn.ConvTranspose2d(4, 2, 3, 2, 1, 1),
        nn.ConvTranspose2d(4, 2, 3, 1, 1, 1, dilation=2),
        nn.MaxPool2d(3, 2, 1),
        nn.MaxPool2d(2, ceil_mode=True),
        nn.AvgPool2d(3, 2, 1),
        nn.AvgPool2d(3, 2, 1, count_include_pad=False),
        nn.AvgPool2d(2, divisor_override=3),
        nn.Upsample(scale_factor=(1.1, 2.3), mode="bilinear"),
        nn.Hardtanh(-0.5, 0.25),
        nn.GroupNorm(2, 4),
    ]
    for parameter in layers[-1].parameters():
        nn.init.normal_(parameter)
    cleaned_and_checked(Each(layers), torch.randn(2, 4, 7, 5))


@pytest.mark.parametrize("causal", [False, True])
def test_attention_and_indexing(causal):
    table, mask = torch.randn(5, 4), torch.rand(6, 6) > 0.4
    mask[2] = False

    def model(x, places):
        written = x.clone()
        written[:, 1::2] = x[:, :3] ** 2
        attended = F.scaled_dot_product_attention(x, x, x, None if causal else mask, 0, causal)
        picked = F.embedding(places, table), x[:, places - 2], x.flip(1)[:, 1::2], x[:, :0:2]
        return attended, written, *picked, *x.topk(2, largest=causal), x.clamp(1, -1)

    cleaned_and_checked(model, torch.randn(2, 6, 4), torch.tensor([[4, 0], [1, 1]]))
