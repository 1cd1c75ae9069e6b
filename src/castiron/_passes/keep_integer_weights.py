"""Keeps the integers of linear layers and embeddings that a model dequantises by itself.

Capture leaves that arithmetic unfolded. A layer whose input is integers too gets the form that
`fuse_qdq` takes, and any other dequantises inside its kernel. Only the order of sums changes.
What is left of the arithmetic is folded.
"""

import numpy as np

from castiron._ir import ops
from castiron._ir.dynamic import all_nodes
from castiron._ir.graph import Graph, Node, Origin, Value, constant
from castiron._ir.quantised import (
    Dequantize,
    Quantize,
    WeightOnlyLinear,
    fits_nibbles,
    sums_fit,
    widens_weights,
)
from castiron._ir.rewrite import Rewriter, rewrite
from castiron._ir.sizes import product
from castiron._passes.deduplicate_constants import deduplicate_constants
from castiron._passes.integer_weights import IntegerMatrix, integer_layers, integer_matrix, known
from castiron._reference.interpreter import fold
from castiron._reference.tensors import to_constant
from castiron._support.dtypes import FLOATS, DType

_BYTES = (DType.int8, DType.uint8)


def keep_integer_weights(graph: Graph) -> Graph:
    if not any(widens_weights(x) or isinstance(x.op, Dequantize) for x in graph.nodes):
        return graph
    layers = {layer.outputs[0] for layer in integer_layers(graph)}

    def keep(b: Rewriter, node: Node) -> Value | None:
        if isinstance(node.op, ops.Cast) and node.output.dtype in FLOATS:
            sums = _sums_as_floats(b, node.inputs[0])
            return sums and b.cast(sums, node.output.dtype)
        if node.outputs[0] not in layers or node.output.dtype not in FLOATS:
            return None
        if isinstance(node.op, ops.Gather):
            return _embedding(b, node)
        return _linear(b, node) if node.output.dtype == DType.float32 else None

    graph = rewrite(rewrite(graph, keep), _widen)
    return deduplicate_constants([graph])[0] if layers else graph  # layers may share weights


def widened_layers(captured: Graph, simplified: Graph) -> list[Origin]:
    """Those whose weights were integers, and will be stored as floats."""
    nodes = list(all_nodes(simplified))
    dequantised = {node.output for node in nodes if isinstance(node.op, Dequantize)}

    def keeps_integers(node: Node) -> bool:
        if isinstance(node.op, ops.Gather):
            return node.inputs[0].dtype in _BYTES
        return node.op.has_weights and (node.op.is_qdq or dequantised.issuperset(node.inputs[:2]))

    kept = {node.origin for node in nodes if keeps_integers(node)}
    return list(dict.fromkeys(x.origin for x in integer_layers(captured) if x.origin not in kept))


def _widen(_: Rewriter, node: Node) -> Value | None:
    folded = fold(node, always=node.op.folds) if len(node.outputs) == 1 else None
    return folded[0] if folded else None


def _sums_as_floats(b: Rewriter, value: Value) -> Value | None:
    """A product of integers that is wanted as floats can come from a kernel, which gives those."""
    if value.dtype != DType.int32 or not (node := b.private_source(value)):
        return None
    if isinstance(node.op, ops.Linear):
        return _linear(b, node)
    if not (node.op.is_view or node.op.name in ("add", "sub")):
        return None
    sums = _sums_as_floats(b, node.inputs[0])
    return sums and b.add(node.op, sums, *(b.cast(x, DType.float32) for x in node.inputs[1:]))


def _linear(b: Rewriter, layer: Node) -> Value | None:
    x, weight, *rest = layer.inputs
    is_fused_later = b.source(x, Dequantize) and b.source(weight, Dequantize)
    if type(layer.op) is not ops.Linear or 0 in x.shape or not (w := integer_matrix(b, weight)):
        return None
    is_by_row = w.scales.shape[1] == 1 and not w.shifts.any() and w.rounding == DType.float32
    if is_fused_later and is_by_row:
        return None
    b.origin = layer.origin
    whole, scales, shifts = map(to_constant, (w.whole, w.scales, w.shifts))
    zeros = constant(np.broadcast_to(np.float32(0), (len(w.whole),)))
    bias = b.cast(known(b, rest[0]) or rest[0], DType.float32) if rest else zeros
    rounded = _as_dequantised(b, x)
    if rounded and is_by_row and sums_fit(DType.uint8, w.whole.numpy()):
        weight = b.add(Dequantize(), whole, scales, _number(0))
        return b.reshape(b.add(layer.op, rounded, weight, bias), layer.output.shape)
    x = rounded or b.cast(x, DType.float32)
    y = b.add(WeightOnlyLinear(w.rounding), x, whole, bias, scales, shifts)
    return b.reshape(y, layer.output.shape)


def _as_dequantised(b: Rewriter, x: Value) -> Value | None:
    """With the same rows, if it is bytes with at most a scale and a zero point for each row."""
    if (view := b.source(x, ops.Reshape)) and view.inputs[0].shape[-1:] == x.shape[-1:]:
        x = view.inputs[0]
    if source := b.source(x, Dequantize):
        is_bytes = source.inputs[0].dtype in _BYTES
        return x if is_bytes and _is_by_row(*source.inputs, result=x) else None
    parameters = {"mul": _number(1), "sub": _number(0)}
    for function in parameters:
        node = b.source(x, ops.Pointwise)
        if node and node.op.name == function and _is_by_row(*node.inputs, result=x):
            x, parameters[function] = node.inputs[0], b.cast(node.inputs[1], DType.float32)
    if (parameters["sub"].number or 0) % 1:  # a kernel's zero point is whole
        return None
    if not (cast := b.source(x, ops.Cast)) or (whole := cast.inputs[0]).dtype not in _BYTES:
        return None
    # The kernels take unsigned bytes. It also tells the check that the model rounds here.
    shift = _number(128 * (whole.dtype == DType.int8))
    whole = b.add(Quantize(DType.uint8, 0, 255), b.cast(whole, DType.float32), _number(1), shift)
    zero = b.apply("add", parameters["sub"], shift)
    return b.add(Dequantize(), whole, parameters["mul"], zero)


def _is_by_row(x: Value, *parameters: Value, result: Value) -> bool:
    return x.shape == result.shape and {n for each in parameters for n in each.shape[-1:]} <= {1}


def _embedding(b: Rewriter, lookup: Node) -> Value | None:
    """Looks up the integers and the scales, and dequantises only those rows."""
    assert isinstance(lookup.op, ops.Gather)
    table, places, *_ = lookup.inputs
    is_matrix = table.rank >= 2 and set(table.shape[1:-1]) <= {1}
    if lookup.op.axes != (0,) or not is_matrix or places.shape[-1] != 1:
        return None
    if not (w := integer_matrix(b, table)):
        return None
    count, (_, columns), groups = product(places.shape), w.whole.shape, w.scales.shape[1]

    def rows_of(array: np.ndarray) -> Value:
        found = b.add(lookup.op, constant(array), b.reshape(places, (count, 1)))
        return b.cast(found, DType.float32)

    if columns % 2 == 0 and fits_nibbles(whole := w.whole.numpy()):
        first, second = np.split(whole, 2, axis=1)
        both = rows_of(second * 16 + (first + 8))
        high = b.apply("floor", b.apply("mul", both, 1 / 16))
        low = b.apply("sub", b.apply("sub", both, b.apply("mul", high, 16)), 8)
        rows = b.concat([low, high], 1)
    else:
        rows = rows_of(w.whole.numpy())
    rows = b.reshape(rows, (count, groups, columns // groups))
    for function, part in _steps(w):
        rows = b.apply(function, rows, b.reshape(rows_of(part), (count, groups, 1)))
    rows = b.cast(b.cast(rows, w.rounding), lookup.output.dtype)
    return b.reshape(rows, lookup.output.shape)


def _steps(w: IntegerMatrix) -> list[tuple[str, np.ndarray]]:
    scaling, shifts = ("mul", w.scales.numpy()), w.shifts.numpy()
    if not shifts.any():
        return [scaling]
    return [("sub", shifts), scaling] if shifts.dtype == np.int8 else [scaling, ("add", shifts)]


def _number(number: float) -> Value:
    return constant(np.array(number, np.float32))
