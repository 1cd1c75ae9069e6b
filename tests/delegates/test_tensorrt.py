"""What the TensorRT delegate claims, and how it starts, with no TensorRT."""

import functools
import sys
from unittest import mock

import numpy as np
import pytest
import torch
from stages import captured
from torch.nn import functional

import castiron
from castiron._ir.graph import Graph, Node, Origin, TensorType, Value, constant
from castiron._ir.ops import FilteredResize
from castiron._ir.quantised import Dequantize
from castiron._support.dtypes import DType
from castiron.delegates import Region, TensorRT, _tensorrt
from castiron.delegates._placing import place

IMAGE, INTEGERS, LONG = torch.rand(1, 4, 8, 8), torch.arange(9).reshape(3, 3), torch.rand(4000)


def dry_run(function, x):
    capture = captured(function, x)
    return place(capture.graph, capture, TensorRT(dry_run=True, min_block_size=1))[1]


@pytest.mark.parametrize(
    ("function", "x", "reason"),
    [
        (lambda x: x & 5, INTEGERS, "has no BitwiseAnd"),
        (lambda x: x | 5, INTEGERS, "has no BitwiseOr"),
        (lambda x: ~x, INTEGERS, "has no BitwiseXor"),
        (lambda x: x.cumsum(0), INTEGERS, "CumSum takes no int64"),
        (lambda x: x @ x, INTEGERS, "MatMul takes no int64"),
        (lambda x: x + 1, INTEGERS.to(torch.int8), "takes no int8"),
        (lambda x: x.to(torch.uint8), IMAGE, "gives no uint8"),
        (lambda x: x.exp(), IMAGE.double(), "takes no float64"),
        (lambda x: x.hypot(x), IMAGE, "gives no float64"),  # only between its ports
        (lambda x: functional.pad(x, (1, 1)), IMAGE > 0.5, "Pad takes no bool"),
        (lambda x: functional.max_pool2d(x, 2, dilation=2), IMAGE, "dilated"),
        (lambda x: functional.max_pool2d(x, 2, return_indices=True), IMAGE, "no indices"),
        (lambda x: x.topk(3840)[1], LONG, "fewer than 3840"),
        (lambda x: x.argsort(), LONG, "fewer than 3840"),
        (lambda x: x.exp(), torch.rand([2] * 9), "at most 8 axes"),
    ],
)
def test_it_refuses_what_the_parser_lacks(function, x, reason):
    assert reason in dry_run(function, x).partition("castiron keeps:")[2]


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (lambda x: (x > 2) & ~(x > 5), INTEGERS),
        (lambda x: x @ x, IMAGE),
        (lambda x: functional.interpolate(x, 5, mode="bilinear", antialias=True), IMAGE),  # gathers
        (lambda x: functional.interpolate(x, 5, mode="bicubic"), IMAGE),
        (lambda x: functional.max_pool2d(x, 2), IMAGE),
        (lambda x: x.topk(3839), LONG),
        (lambda x: x.scatter_add(0, x % 3, x), INTEGERS),
        (lambda x: functional.scaled_dot_product_attention(x, x, x, is_causal=True), IMAGE),
        (lambda x: functional.gelu(functional.group_norm(x, 2)).mean(1).argmax(1), IMAGE),
    ],
)
def test_it_takes_the_near_misses(function, x):
    assert "castiron keeps" not in dry_run(function, x)


def one_layer(op, *inputs):
    y = Value(op.result(*(x.type for x in inputs)))
    return Region(Graph(inputs[:1], (Node(op, inputs, (y,), Origin()),), (y,)))


@pytest.mark.parametrize("antialias", [False, True])
def test_a_whole_resize_is_taken_only_without_antialiasing(antialias):
    op = FilteredResize((5, 5), "cubic", False, None, antialias)
    reason = TensorRT().refusal(one_layer(op, Value(TensorType(DType.float32, (1, 4, 8, 8)))))
    assert reason == ("its Resize has no antialiasing" if antialias else None)


@pytest.mark.parametrize(("zero", "is_taken"), [(0, True), (3, False)])
def test_it_quantises_only_about_zero(zero, is_taken):
    levels = Value(TensorType(DType.int8, (4,)))
    parameters = (constant(np.array(x, np.float32)) for x in (0.5, zero))
    assert (TensorRT().refusal(one_layer(Dequantize(), levels, *parameters)) is None) == is_taken


@pytest.fixture
def trt(monkeypatch):
    trt = mock.MagicMock(ILogger=object)
    trt.Builder().build_serialized_network.return_value = b"engine"
    trt.Runtime().deserialize_cuda_engine().num_io_tensors = 0
    trt.reset_mock()
    monkeypatch.setitem(sys.modules, "tensorrt", trt)
    monkeypatch.setattr(_tensorrt, "_gpu", mock.MagicMock())
    for name in ("_logger", "_with_plugins"):
        monkeypatch.setattr(_tensorrt, name, functools.cache(getattr(_tensorrt, name).__wrapped__))
    return trt


def test_plugins_are_registered_before_building(trt):
    TensorRT().compile(Region(captured(torch.exp, LONG).graph, [[LONG.numpy()]]))
    assert [name for name, *_ in trt.method_calls[:2]] == ["init_libnvinfer_plugins", "Builder"]


def test_plugins_are_registered_before_loading(trt):
    TensorRT.load(b"engine", 1)
    assert [name for name, *_ in trt.method_calls[:2]] == ["init_libnvinfer_plugins", "Runtime"]


def test_plugins_that_fail_are_an_error(trt):
    trt.init_libnvinfer_plugins.return_value = False
    with pytest.raises(castiron.LoadError, match="cannot register its plugins"):
        TensorRT.load(b"engine", 1)
