"""Gives a quantised region the form that Qualcomm's HTP takes."""

from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from castiron._graph import ops
from castiron._graph.graph import Graph, Node, Value
from castiron._graph.quantised import Dequantize, Quantize
from castiron._graph.sizes import product
from castiron._passes.rewrite import Rewriter, rewrite
from castiron._quantise.schemes import SHORTS, simulate


def with_integer_results(graph: Graph) -> Graph:
    """Its integer layers cannot give floats, so one that would gets 16 bits in and out.

    The result's range is the widest that any input could give, so nothing is ever clipped.
    """

    def is_rounded(value: Value) -> bool:
        match graph.users[value]:
            case [Node() as user] if user.op.name in ("relu", "clamp_min", "clamp_max"):
                return is_rounded(user.output)
            case [Node() as user]:
                return isinstance(user.op, Quantize)
        return False

    def widen(b: Rewriter, node: Node) -> Value | None:
        is_conv = isinstance(node.op, ops.Conv)
        if not (is_conv or type(node.op) is ops.Linear) or (is_conv and is_rounded(node.output)):
            return None
        x, weight, *bias = node.inputs
        given, whole = _parts(b, x), _parts(b, weight)
        if not given or not whole or given[1].size > 1 or given[0].dtype.itemsize > 2:
            return None
        (integers, scale, zero), limits = given, np.iinfo(given[0].dtype.numpy)
        if whole[0].data is None or any(each.data is None for each in bias):
            return None
        rows = np.abs((whole[0].data - whole[2]) * whole[1]).reshape(len(whole[0].data), -1).sum(1)
        reach = rows * max(limits.max - zero.item(), zero.item() - limits.min) * scale.item()
        largest = float(np.max(reach + sum(np.abs(np.asarray(each.data)) for each in bias)))

        finer = 1 if integers.dtype == SHORTS.dtype else 256
        x = x if is_conv else b.reshape(x, (product(x.shape[:-1]), x.shape[-1]))
        if finer != 1 or x is not node.inputs[0]:
            shifted = SHORTS.low + (int(zero.item()) - limits.min) * finer
            x = simulate(b, SHORTS, x, scale.item() / finer, shifted)
        y = simulate(b, SHORTS, b.add(node.op, x, weight, *bias), (largest or 1) / SHORTS.high, 0)
        return b.reshape(y, node.output.shape)

    return rewrite(graph, widen)


def with_powers(graph: Graph) -> Graph:
    """Its compiler fails on ONNX's Reciprocal of a Sqrt."""

    def as_power(b: Rewriter, node: Node) -> Value | None:
        return b.apply("pow", node.inputs[0], -0.5) if node.op.name == "rsqrt" else None

    return rewrite(graph, as_power)


def _parts(b: Rewriter, x: Value) -> tuple[Value, Any, Any] | None:
    """The integers that `x` is widened from, and their scale and zero point, if those are known."""
    source = b.source(x, Dequantize)
    if not source or any(value.data is None for value in source.inputs[1:]):
        return None
    return source.inputs[0], source.inputs[1].data, source.inputs[2].data


def with_unsigned_shorts(serialised: bytes) -> bytes:
    """Every int16 in the model must be a quantised activation, or its zero point."""
    model = onnx.load_from_string(serialised)
    for tensor in model.graph.initializer:
        if tensor.data_type == TensorProto.INT16:
            unsigned = numpy_helper.to_array(tensor).view(np.uint16) ^ np.uint16(0x8000)
            tensor.data_type, tensor.raw_data = TensorProto.UINT16, unsigned.tobytes()
    for port in (*model.graph.input, *model.graph.output):
        if port.type.tensor_type.elem_type == TensorProto.INT16:
            port.type.tensor_type.elem_type = TensorProto.UINT16
    return bytes(model.SerializeToString())
