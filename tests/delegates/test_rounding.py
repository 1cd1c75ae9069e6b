"""Regions that round: what their check lets through, and the form that the HTP is given."""

import numpy as np
import pytest
import torch
from stages import captured
from torch import nn

from castiron._ir import ops
from castiron._ir.quantised import Quantize
from castiron._quantise.quantise import quantise
from castiron._quantise.recipe import Recipe
from castiron._quantise.schemes import SHORTS, Schemes
from castiron._reference.answers import decibels
from castiron._reference.interpreter import interpret
from castiron.delegates import Region
from castiron.delegates._check import difference
from castiron.delegates._htp import with_integer_results


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


@pytest.fixture(scope="module")
def region():
    """MobileNetV2 in small: two of its layers feed an add, one a mean, and one is the last."""
    torch.manual_seed(0)
    blocks = (Residual(nn.Conv2d(16, 64, 1), nn.ReLU6(), nn.Conv2d(64, 16, 1)) for _ in range(2))
    head = nn.Conv2d(16, 32, 1), nn.ReLU6(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    model = nn.Sequential(nn.Conv2d(4, 16, 3), *blocks, *head, nn.Linear(32, 10, bias=False)).eval()
    data = [(x,) for x in 8 * torch.randn(4, 2, 4, 5, 5)]
    recipe, schemes = Recipe("int8", "float32", data, ()), Schemes(needs_headroom=False)
    graph, _ = quantise(captured(model, *data[0]).graph, recipe, schemes, data)
    return Region(graph, [[data[0][0].numpy()]])


def answers(graph, x, adjust=lambda _, tensor: tensor):
    return [interpret(graph, [torch.from_numpy(x)], adjust)[graph.outputs[0]].numpy()]


def test_drift_passes_and_any_one_wrong_layer_does_not(region):
    graph, ((x,),) = region._graph, region.examples

    def drifting(value, tensor):
        """Like the HTP, which gives one level in thirty a step too low."""
        if not isinstance(graph.producers[value].op, Quantize):
            return tensor
        return tensor - ((torch.rand(tensor.shape) < 1 / 30) & (tensor > 0)).to(tensor.dtype)

    assert not np.array_equal(drifted := answers(graph, x, drifting), answers(graph, x))
    assert not difference(region, [drifted], is_exact=False)
    layers = [node.output for node in graph.nodes if isinstance(node.op, ops.Conv | ops.Linear)]
    assert len(layers) == 7
    for layer in layers:
        wrong = answers(graph, x, lambda value, y, at=layer: y.roll(1, 1) if value is at else y)
        assert "dB above its error" in difference(region, [wrong], is_exact=False)


def test_boxes_do_not_hide_wrong_scores_and_a_faint_channel_does_not_decide():
    x = torch.rand(1, 12, 40) * torch.tensor([600.0] * 4 + [1] * 7 + [1e-4])[:, None]
    region = Region(captured(torch.abs, x).graph, [[x.numpy()]])
    noisy = (x.half().float() + 1e-4).numpy()
    assert not difference(region, [[noisy]], is_exact=False)
    assert difference(region, [[noisy]], is_exact=True)
    noisy[:, 4:] = 0.5
    assert decibels(noisy, x.numpy()) > 50
    assert difference(region, [[noisy]], is_exact=False)


def test_the_htps_ranges_are_narrow_and_clip_nothing_that_counts(region):
    graph, ((x,),) = region._graph, region.examples
    wide = with_integer_results(graph)
    results = [wide.users[node.output][0] for node in wide.nodes if isinstance(node.op, ops.Conv)]
    spans = [65535 * float(node.inputs[1].data) for node in results if node and node.op == SHORTS]
    bytes_span = max(255 * float(n.inputs[1].data) for n in graph.nodes if n.op.name == "quantize")
    assert len(spans) == 3 and max(spans[:2]) <= 2.01 * bytes_span and spans[2] == pytest.approx(6)
    for scale in (1, 100):  # far past the calibration data too
        assert decibels(*answers(wide, scale * x), *answers(graph, scale * x)) > 40
