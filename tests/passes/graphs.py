"""Graphs built by hand, which spares each test an export."""

import numpy as np
import torch
from checking import assert_same

from castiron._ir import ops
from castiron._ir.builder import Builder
from castiron._ir.graph import Graph, TensorType, Value
from castiron._passes.optimise import run_passes
from castiron._reference.interpreter import interpret
from castiron._reference.tensors import to_constant, torch_dtype
from castiron._support.dtypes import DType


def built(body, *shapes, dtype=DType.float32):
    """`body` takes a Builder and an input of each shape, or of each type, and gives one result."""
    b = Builder()
    inputs = tuple(Value(x if isinstance(x, TensorType) else TensorType(dtype, x)) for x in shapes)
    output = body(b, *inputs)
    return Graph(inputs, tuple(b.nodes), (output,))


def random(*shape):
    return to_constant(torch.randn(shape))


def number(value):
    return to_constant(torch.tensor(float(value)))


def window(size, stride=1):
    return ops.Window((size, size), (stride, stride), (1, 1), (0, 0), (0, 0))


def names(graph):
    return [node.op.name for node in graph.nodes]


def answer(graph, inputs):
    return interpret(graph, inputs)[graph.outputs[0]]


def rewritten(transform, graph, tolerance=0):
    """The graph after the pass, having checked that it gives the same answer."""
    after = run_passes(graph, [transform])
    inputs = [(torch.rand(x.shape) * 8 - 2).to(torch_dtype(x.dtype)) for x in graph.inputs]
    inputs = [x if x.is_floating_point() else x.abs() for x in inputs]
    assert_same(answer(after, inputs), answer(graph, inputs), tolerance)
    return after


def assert_unchanged(transform, graph):
    after = run_passes(graph, [transform])
    assert str(after) == str(graph)
    for old, new in zip(graph.nodes, after.nodes, strict=True):
        for left, right in zip(old.inputs, new.inputs, strict=True):
            np.testing.assert_array_equal(left.data, right.data)
