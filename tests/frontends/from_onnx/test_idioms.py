"""A model that went through ONNX gives the Graph that it gives directly."""

import collections
import io

import onnx
import pytest
import torch
import torch.nn.functional as F
from checking import assert_same, eager, net
from torch import nn

from castiron._frontends.onnx.capture import capture_onnx
from castiron._passes.optimise import optimise
from castiron._reference.interpreter import interpret
from castiron._support.dump import Dump
from frontends.from_onnx.models import expected, floats, model


def forward(self, image):
    x = F.hardswish(F.silu(self.group_norm(self.conv(image)))).roll(2, 3)
    x = self.layer_norm(x.flatten(2).transpose(1, 2))
    q, k, v = self.linear(x).reshape(-1, 24, 3, 2, 4).permute(2, 0, 3, 1, 4).unbind()
    x = F.gelu(F.scaled_dot_product_attention(q, k, v))
    x[:, :, 1::2] = F.gelu(x[:, :, ::2], approximate="tanh")
    return x


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("opset", [14, 20])
def test_layers_are_whole_again_at_any_batch_size(opset):
    parts = {"conv": nn.Conv2d(3, 8, 1), "linear": nn.Linear(8, 24)}
    module = net(forward, group_norm=nn.GroupNorm(2, 8), layer_norm=nn.LayerNorm(8), **parts)
    for parameter in module.parameters():
        nn.init.normal_(parameter)
    file, names = io.BytesIO(), {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}}
    torch.onnx.export(
        module, torch.rand(2, 3, 4, 6), file, dynamo=False, opset_version=opset, **names
    )
    source = onnx.load_from_string(file.getvalue())
    graph = optimise(capture_onnx(source, None, None, {"batch": (1, 8)}, None).graph, Dump())

    work = [node.op.name for node in graph.nodes if not node.op.is_view]
    assert collections.Counter(work) == collections.Counter(
        """conv group_norm silu hardswish gather layer_norm linear attention gelu gelu_tanh
        slice_scatter""".split()
    )
    x = torch.rand(5, 3, 4, 6)
    assert_same(interpret(graph, [x])[graph.outputs[0]], eager(module, x))


def test_near_misses_stay_as_they_are():
    source = model(
        "float[4, 4] x",
        """
        third = Div(x, three)
        erf = Erf(third)
        gate = Add(erf, one)
        gated = Mul(x, gate)
        y0 = Mul(gated, half)
        mean = ReduceMean<axes=[0]>(x)
        centred = Sub(x, mean)
        squares = Mul(centred, centred)
        variance = ReduceMean<axes=[0]>(squares)
        widened = Add(variance, half)
        root = Sqrt(widened)
        y1 = Div(centred, root)
        product = MatMul(x, weight)
        y2 = Add(product, column)
        y3 = ScatterND(x, diagonal, pair)
        """,
        opset=13,
        **{"three": 3.0, "one": 1.0, "half": 0.5, "diagonal": [[0, 0], [1, 1]]},
        **{"weight": floats(4, 4), "column": floats(4, 1), "pair": floats(2)},
    )
    graph, x = capture_onnx(source, None, None, None, None).graph, floats(4, 4)
    assert not {"gelu", "layer_norm", "slice_scatter"} & {node.op.name for node in graph.nodes}
    tensors = interpret(graph, [torch.from_numpy(x)])
    assert_same(
        [tensors[y] for y in graph.outputs], list(map(torch.from_numpy, expected(source, x)))
    )
