"""Files from ONNX Runtime's quantiser keep their integers, and run on the int8 kernels."""

import types

import numpy as np
import onnx
import pytest

import castiron
from castiron._frontends.onnx.capture import capture_onnx
from castiron._passes.optimise import optimise
from castiron._reference.answers import decibels
from castiron._support.dump import Dump
from castiron._support.onnx_packages import onnx_runtime
from frontends.from_onnx.models import expected, floats, model


def network():
    source = model(
        "float[1, 8, 9, 9] x",
        """
        a = Conv<pads=[1, 1, 1, 1]>(x, dense, bias)
        b = Relu(a)
        c = Conv<group=8, pads=[1, 0, 1, 2]>(b, depthwise)
        d = Add(c, x)
        e = Concat<axis=1>(d, b)
        f = GlobalAveragePool(e)
        g = Flatten(f)
        h = Gemm<transB=1>(g, first, bias)
        y = MatMul(h, second)
        """,
        **{"dense": floats(8, 8, 3, 3) / 8 + 0.02, "depthwise": floats(8, 1, 3, 3) / 3},
        **{"bias": floats(8), "first": floats(8, 16) + 0.5, "second": floats(8, 40) - 0.5},
    )
    source.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("y", 1, [1, 40]))
    del source.opset_import[1:]
    return source


@pytest.mark.parametrize(
    ("form", "activations", "weights"),
    [("QDQ", "QInt8", "QInt8"), ("QOperator", "QUInt8", "QUInt8"), ("dynamic", "", "QUInt8")],
)
def test_every_layer_multiplies_integers(tmp_path, form, activations, weights):
    onnx_runtime()
    from onnxruntime import quantization as tools

    source, path = network(), tmp_path / "quantised.onnx"
    samples = [floats(1, 8, 9, 9) for _ in range(8)]
    if form == "dynamic":
        tools.quantize_dynamic(source, path, weight_type=tools.QuantType[weights])
    else:
        feeds = iter([{"x": x} for x in samples])
        tools.quantize_static(
            source,
            path,
            types.SimpleNamespace(get_next=lambda: next(feeds, None)),
            tools.QuantFormat[form],
            per_channel=True,
            activation_type=tools.QuantType[activations],
            weight_type=tools.QuantType[weights],
        )
    program = castiron.compile(path)
    assert decibels(program(samples[0]), expected(path, samples[0])[0]) > 35
    graph = optimise(capture_onnx(path, None, None, None, None).graph, Dump())
    products = [node.op for node in graph.nodes if node.op.is_matmul]
    assert len(products) >= 4 and all(op.is_quantised for op in products)


def test_blocks_of_four_bits():
    source = model(
        "float[3, 8] x",
        """
        whole = Constant<value = int4[4, 2] {-8, 7, 3, -1, 0, 5, -4, 2}>()
        weight = DequantizeLinear<axis=0, block_size=2>(whole, steps)
        rows = Reshape(x, shape)
        y = MatMul(rows, weight)
        """,
        opset=21,
        steps=[[0.5, 2.0], [0.25, 3.0]],
        shape=[6, 4],
    )
    packed = onnx.helper.make_tensor("", onnx.TensorProto.INT4, [4, 2], [-8, 7, 3, -1, 0, 5, -4, 2])
    source.graph.node[0].attribute[0].t.CopyFrom(packed)
    weight, x = np.float32([[-4, 14], [1.5, -2], [0, 15], [-1, 6]]), floats(3, 8)
    np.testing.assert_allclose(castiron.compile(source)(x), x.reshape(6, 4) @ weight, atol=1e-5)


def test_a_tie_may_round_either_way_in_an_output_that_fills_little_of_its_range():
    source = model(
        "float[1, 4, 8, 8] x",
        """
        a = QuantizeLinear(x, scale, zero)
        b = DequantizeLinear(a, scale, zero)
        c = Resize<mode="linear">(b, "", by)
        d = QuantizeLinear(c, scale, zero)
        y = DequantizeLinear(d, scale, zero)
        """,
        **{"scale": 0.07, "zero": np.uint8(128), "by": [1, 1, 2, 2.0]},
    )
    x = floats(1, 4, 8, 8)
    assert np.abs(castiron.compile(source)(x) - expected(source, x)[0]).max() < 0.071
