"""Gives a quantised region the form that Qualcomm's HTP takes."""

import math
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from castiron._ir import ops
from castiron._ir.graph import Graph, Node, Value
from castiron._ir.quantised import Dequantize, Quantize
from castiron._ir.rewrite import Rewriter, rewrite
from castiron._ir.sizes import product
from castiron._quantise.schemes import SHORTS, simulate

Range = tuple[float, float]

_ANY = -math.inf, math.inf


def with_integer_results(graph: Graph) -> Graph:
    """Its integer layers cannot give floats, so one that would gets 16 bits in and out.

    Only about 11 of those are right, so the result's range is the narrowest that is sure to
    change no answer: what any input could give, less what later nodes would clip anyway.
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
        given, whole = _parts(b.producers.get(x)), _parts(b.producers.get(weight))
        if not given or not whole or given[1].size > 1 or given[0].dtype.itemsize > 2:
            return None
        if whole[0].data is None or any(each.data is None for each in bias):
            return None
        integers, scale, zero = given
        rows = ((whole[0].data - whole[2]) * whole[1]).reshape(len(whole[0].data), -1)
        ends = np.multiply.outer(_range_of(*given), rows)
        offset = sum(np.asarray(each.data) for each in bias)
        reach = (ends.min(0).sum(1) + offset).min(), (ends.max(0).sum(1) + offset).max()
        low, high = np.clip(reach, *_felt(graph, node.output))

        finer = 1 if integers.dtype == SHORTS.dtype else 256
        x = x if is_conv else b.reshape(x, (product(x.shape[:-1]), x.shape[-1]))
        if finer != 1 or x is not node.inputs[0]:
            shifted = SHORTS.low + (int(zero.item()) - np.iinfo(integers.dtype.numpy).min) * finer
            x = simulate(b, SHORTS, x, scale.item() / finer, shifted)
        low, high = min(low, 0), max(high, 0)
        step = (high - low) / (SHORTS.high - SHORTS.low) or 1
        y = simulate(
            b, SHORTS, b.add(node.op, x, weight, *bias), step, SHORTS.low - round(low / step)
        )
        return b.reshape(y, node.output.shape)

    return rewrite(graph, widen)


def _felt(graph: Graph, value: Value) -> Range:
    """The range to which `value` could be clipped with no effect on the graph's results."""

    def by(user: Node | None) -> Range:
        if user is None or len(user.outputs) != 1:
            return _ANY
        others = [x for x in user.inputs if x is not value]
        known = [x.data for x in others if x.data is not None]
        if isinstance(user.op, Quantize) and len(known) == 2:
            return _range_of(user.output, *known)
        if user.op.selects_elements:
            return _felt(graph, user.output)
        match user.op.name, known:
            case "relu", _:
                limits: Range = 0, math.inf
            case "clamp_min", [limit]:
                limits = limit.min(), math.inf
            case "clamp_max", [limit]:
                limits = -math.inf, limit.max()
            case "add", _ if others and (term := _parts(graph.producers.get(others[0]))):
                (low, high), (least, most) = _felt(graph, user.output), _range_of(*term)
                return low - most, high - least
            case _:
                return _ANY
        low, high = np.clip(_felt(graph, user.output), *limits)
        return low, high

    lows, highs = zip(*map(by, graph.users[value]), strict=True)
    return min(lows), max(highs)


def _range_of(integers: Value, scale: Any, zero: Any) -> Range:
    limits = np.iinfo(integers.dtype.numpy)
    return np.min((limits.min - zero) * scale), np.max((limits.max - zero) * scale)


def with_powers(graph: Graph) -> Graph:
    """Its compiler fails on ONNX's Reciprocal of a Sqrt."""

    def as_power(b: Rewriter, node: Node) -> Value | None:
        return b.apply("pow", node.inputs[0], -0.5) if node.op.name == "rsqrt" else None

    return rewrite(graph, as_power)


def _parts(source: Node | None) -> tuple[Value, Any, Any] | None:
    """The integers that a Dequantize widens, and their scale and zero point, if those are known."""
    if not source or not isinstance(source.op, Dequantize):
        return None
    if any(value.data is None for value in source.inputs[1:]):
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
