"""Keeps activations quantised between layers. It changes no value.

Rounding moves back through concats, views and max pooling, to the layer that makes the value or to
a `Dequantize` that it undoes. Each reader then dequantises for itself, so that no float is stored.
"""

from dataclasses import replace

import numpy as np

from castiron._ir import ops
from castiron._ir.graph import Graph, Node, Op, Value, constant
from castiron._ir.quantised import Dequantize, Quantize
from castiron._ir.rewrite import Rewriter, rewrite
from castiron._passes.cse import cse
from castiron._support.dtypes import DType

_FURTHEST = 32  # operators that one rounding moves through


def propagate_quantisation(graph: Graph) -> Graph:
    if not any(map(_rounds, graph.nodes)):
        return graph
    graph = cse(rewrite(graph, _canonical_integers))
    return _duplicate_dequantize(cse(rewrite(graph, _hoist_quantize)))


def _rounds(node: Node) -> bool:
    if node.op == ops.Cast(DType.bfloat16):
        return node.inputs[0].dtype == DType.float32
    return isinstance(node.op, Quantize)


def _canonical_integers(b: Rewriter, node: Node) -> Value | None:
    """Integers that only a Dequantize sees can be shifted into uint8 or int16."""
    source = b.source(node.inputs[0], Quantize) if isinstance(node.op, Dequantize) else None
    if not source or not isinstance(op := source.op, Quantize):
        return None
    dtype, lowest = (DType.uint8, 0) if op.high - op.low < 256 else (DType.int16, -32768)
    if dtype == op.dtype or op.high - op.low >= 65536:
        return None
    shift = lowest - op.low

    def shifted(zero: Value) -> Value:
        if zero.data is None:
            return b.apply("add", zero, constant(np.array(shift, np.float32)))
        return constant(np.asarray(zero.data + shift, np.float32))

    x, scale, zero = source.inputs
    q = b.add(Quantize(dtype, lowest, op.high + shift), x, scale, shifted(zero))
    return b.add(node.op, q, node.inputs[1], shifted(node.inputs[2]))


def _hoist_quantize(b: Rewriter, node: Node) -> Value | None:
    numbers = [x.number for x in node.inputs[1:]]
    if not _rounds(node) or None in numbers:
        return None
    parameters = [constant(np.array(number, np.float32)) for number in numbers]

    def undone(x: Value) -> Value | None:
        source = b.source(x, Dequantize)
        first = source and b.producers.get(source.inputs[0])
        if not source or not first or [x.number for x in source.inputs[1:]] != numbers:
            return None
        return first.output if _range(first) == node.op else None

    def rounded(x: Value, reach: int) -> Value:
        if same := undone(x):
            return same
        if reach and (source := b.private_source(x)):
            if source.op.selects_elements:
                inputs = [rounded(operand, reach - 1) for operand in source.inputs]
                b.origin = source.origin
                return b.add(source.op, *inputs)
            if _is_redundant_clamp(source, node.op, numbers):
                return rounded(source.inputs[0], reach - 1)
        b.origin = b.producers[x].origin if x in b.producers else node.origin
        return b.add(node.op, x, *parameters)

    return rounded(node.inputs[0], _FURTHEST)


def _range(node: Node) -> Op:
    """The rounding that bounds the integers which `node` gives."""
    if isinstance(node.op, Quantize):
        return node.op
    info = np.iinfo(node.output.dtype.numpy)
    return Quantize(node.output.dtype, info.min, info.max)


def _is_redundant_clamp(node: Node, op: Op, numbers: list[float | None]) -> bool:
    """Whether rounding saturates before this ReLU or clamp matters."""
    if not isinstance(op, Quantize) or not isinstance(node.op, ops.Pointwise):
        return False
    function, (scale, zero) = node.op.function, np.array(numbers, np.float32)
    bound = 0 if function == "relu" else node.inputs[-1].number
    if bound is None or node.inputs[0].shape != node.output.shape:
        return False
    whole = np.round(np.float32(bound) * (1 / scale)) + zero
    if function in ("relu", "clamp_min"):
        return bool(whole <= op.low)
    return function == "clamp_max" and bool(whole >= op.high)


def _duplicate_dequantize(graph: Graph) -> Graph:
    def duplicate(b: Rewriter, node: Node) -> Value | None:
        if len(node.outputs) != 1 or node.op.has_effect:
            return None
        sources = {x: b.source(x, Dequantize) for x in node.inputs}
        own = {
            x: b.append(replace(source, outputs=(Value(x.type),), origin=node.origin))[0]
            for x, source in sources.items()
            if source and source.inputs[0].data is None
        }
        return b.add(node.op, *(own.get(x, x) for x in node.inputs)) if own else None

    return rewrite(graph, duplicate)
