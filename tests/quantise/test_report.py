"""What a quantised compile says about its cost."""

import torch
from torch import nn

import castiron
from castiron._ir import ops
from castiron._ir.builder import Builder
from castiron._ir.graph import Graph, TensorType, Value
from castiron._quantise.noise import noise_of_outputs
from castiron._support.dtypes import DType


def test_only_floats_of_one_shape_get_decibels():
    got = [torch.ones(31, 4), torch.tensor([1, 2, 3]), torch.tensor([1.5]), torch.tensor([1.01])]
    want = [torch.ones(30, 4), torch.tensor([1, 3, 2]), torch.ones(1), torch.ones(1)]
    ports = tuple(Value(TensorType(DType[x.numpy().dtype.name], tuple(x.shape))) for x in got)
    assert [loss.text for loss in noise_of_outputs(Graph(ports, (), ports), got, want)] == [
        "shape [31, 4], where float32 gives [30, 4]",
        "2 of 3 differ",
        "6.0 dB, so much of it is noise",
        "40.0 dB",
    ]


def test_layers_in_branches_are_counted(caplog):
    class Branching(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.left, self.right = (nn.Linear(64, 64) for _ in range(3))

        def forward(self, x):
            return torch.cond(x.sum() > 0, self.left, self.right, (self.first(x),))

    model, x = Branching().eval(), torch.randn(2, 64)
    castiron.compile(model, (x,), quantize="w8")
    assert "1 of 3 layers are quantised" in caplog.text and "would take 49.9 kB" in caplog.text


def test_a_precision_that_suits_no_layer_is_only_a_note(caplog):
    model = nn.Conv2d(4, 4, 3, groups=4).eval()
    castiron.compile(model, (torch.randn(1, 4, 8, 8),), precision="bfloat16")
    assert "No layer gains by it" in caplog.text


def test_rows_that_change_places_are_not_called_noise():
    b = Builder()
    scores, boxes = (Value(TensorType(DType.float32, (2,))) for _ in range(2))
    best = b.add(ops.Gather((0,), False), boxes, b.add(ops.Argsort(0, 2, True), scores))
    graph, given = Graph((scores, boxes), tuple(b.nodes), (best,)), torch.tensor([1.0, 9])
    (loss,) = noise_of_outputs(graph, [torch.tensor([0.5, 0.501]), given], [given])
    assert "changed places" in loss.text
