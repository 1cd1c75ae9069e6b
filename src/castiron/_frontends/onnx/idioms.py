"""Puts together again the layers that exporters write as several nodes. Rounding changes slightly.

The Graph is then the one that the PyTorch model gives, and the same passes and kernels apply.
"""

import math
from collections.abc import Sequence

import numpy as np

from castiron._ir import ops
from castiron._ir.dynamic import map_nested
from castiron._ir.graph import Graph, Node, Value, constant
from castiron._ir.quantised import Dequantize
from castiron._ir.rewrite import Rewriter, drop_dead_code, rewrite
from castiron._ir.sizes import maximum, product
from castiron._reference.interpreter import fold_constants
from castiron._support.dtypes import DType

_GATES = {"sigmoid": "silu", "hardsigmoid": "hardswish"}


def fuse_idioms(graph: Graph) -> Graph:
    def first_that_fits(b: Rewriter, node: Node) -> Value | None:
        if len(node.outputs) != 1 or node.output.dtype != DType.float32:
            return None
        found = next(filter(None, (rule(b, node) for rule in _RULES)), None)
        return found if found and found.type == node.output.type else None

    graph = rewrite(drop_dead_code(map_nested(graph, fuse_idioms)), first_that_fits)
    return fold_constants(rewrite(graph, _symmetric_weights))


def _operands(b: Rewriter, x: Value, function: str) -> Sequence[Value]:
    """Those of the pointwise function that makes `x`, if it is this one."""
    node = b.producers.get(x)
    return node.inputs if node and node.op == ops.Pointwise(function) else ()


def _product(b: Rewriter, node: Node | None, value: Value) -> tuple[list[Value], float]:
    """The tensors and the number whose product is `value`, which `node` makes."""
    if value.number is not None:
        return [], value.number
    if node and node.op == ops.Pointwise("div") and (divisor := node.inputs[1].number):
        tensors, number = _factors(b, node.inputs[0])
        return tensors, number / divisor
    if node and node.op == ops.Pointwise("mul"):
        (left, a), (right, c) = (_factors(b, x) for x in node.inputs)
        return left + right, a * c
    return [value], 1.0


def _factors(b: Rewriter, x: Value) -> tuple[list[Value], float]:
    return _product(b, b.private_source(x), x)


def _is_product(b: Rewriter, x: Value, tensors: list[Value], number: float) -> bool:
    found, coefficient = _factors(b, x)
    return found == tensors and math.isclose(coefficient, number, rel_tol=1e-6)


def _gated(b: Rewriter, node: Node) -> Value | None:
    for x, gate in (node.inputs, node.inputs[::-1]) if node.op == ops.Pointwise("mul") else ():
        source = b.private_source(gate)
        if source and source.op.name in _GATES and source.inputs == (x,):
            return b.apply(_GATES[source.op.name], x)
    return None


def _gelu(b: Rewriter, node: Node) -> Value | None:
    tensors, number = _product(b, node, node.output)
    for x, gate in (tensors, tensors[::-1]) if len(tensors) == 2 and number == 0.5 else ():
        if not (terms := _operands(b, gate, "add")) or terms[1].number != 1:
            continue
        if (inner := _operands(b, terms[0], "erf")) and _is_product(b, inner[0], [x], 0.5**0.5):
            return b.apply("gelu", x)
        if inner := _operands(b, terms[0], "tanh"):
            sums, _ = _factors(b, inner[0])
            addends = _operands(b, sums[0], "add") if len(sums) == 1 else ()
            cubes = [term for term in addends if term is not x]
            is_cubic = len(cubes) == 1 and _is_product(b, cubes[0], [x] * 3, 0.044715)
            if is_cubic and _is_product(b, inner[0], sums, math.sqrt(2 / math.pi)):
                return b.apply("gelu_tanh", x)
    return None


def _rsqrt(b: Rewriter, node: Node) -> Value | None:
    is_inverse = node.op.name == "reciprocal" or (
        node.op.name == "div" and node.inputs[0].number == 1
    )
    root = _operands(b, node.inputs[-1], "sqrt") if is_inverse else ()
    return b.apply("rsqrt", root[0]) if root else None


def _layer_norm(b: Rewriter, node: Node) -> Value | None:
    """(x - mean(x)) / sqrt(mean((x - mean(x)) ** 2) + epsilon), over the last axes."""
    if node.op != ops.Pointwise("div") or not (centred := _operands(b, node.inputs[0], "sub")):
        return None
    x, mean = centred[0], b.producers.get(centred[1])
    if not (mean and isinstance(op := mean.op, ops.Reduce) and mean.inputs == (x,)):
        return None
    root = _operands(b, node.inputs[1], "sqrt")
    terms = _operands(b, root[0], "add") if root else ()
    variance = b.producers.get(terms[0]) if terms else None
    if not variance or variance.op != op or (epsilon := terms[1].number) is None:
        return None
    squares = _operands(b, variance.inputs[0], "mul")
    if not squares or any(_operands(b, each, "sub") != centred for each in squares):
        return None
    shape = x.shape[-len(op.axes) :]
    is_fixed = all(isinstance(size, int) for size in shape)
    if op != ops.Reduce("mean", tuple(range(x.rank - len(shape), x.rank))) or not is_fixed:
        return None
    parameters = (constant(np.full(shape, fill, np.float32)) for fill in (1, 0))  # type: ignore[type-var]
    return b.add(ops.LayerNorm(epsilon), x, *parameters)


def _group_norm(b: Rewriter, node: Node) -> Value | None:
    """An instance norm of the input as [batch, groups, rest], reshaped back."""
    norm = b.private_source(node.inputs[0]) if isinstance(node.op, ops.Reshape) else None
    if not norm or not isinstance(op := norm.op, ops.GroupNorm) or node.output.rank < 2:
        return None
    (batch, channels, *_), grouped = node.output.shape, norm.inputs[0]
    arrays = [x.data for x in norm.inputs[1:] if x.data is not None]
    if grouped.shape[:2] != (batch, op.groups) or not isinstance(channels, int):
        return None
    if len(arrays) < 2 or channels % op.groups:
        return None
    parameters = (constant(array.repeat(channels // op.groups)) for array in arrays)
    return b.add(op, b.reshape(grouped, node.output.shape), *parameters)


def _per_channel(
    parameter: Value, like: Value, first_axis: int, count: int = 1
) -> np.ndarray | None:
    """A constant that varies along just these axes of `like`, with only those."""
    shape = (1,) * (like.rank - parameter.rank) + parameter.shape
    own = like.shape[first_axis : first_axis + count]
    fits = shape[first_axis : first_axis + count] == own and product(shape) == product(own)
    return parameter.data.reshape(own) if fits and parameter.data is not None else None  # type: ignore[arg-type]


def _affine(b: Rewriter, node: Node) -> Value | None:
    """The weight or the bias of a norm that has none yet."""
    norm = b.private_source(node.inputs[0]) if node.op.name in ("mul", "add") else None
    if not norm or not isinstance(norm.op, ops.LayerNorm | ops.GroupNorm):
        return None
    x, weight, bias = norm.inputs
    first = 1 if isinstance(norm.op, ops.GroupNorm) else x.rank - weight.rank
    found = _per_channel(node.inputs[1], x, first, weight.rank)
    if found is None or weight.data is None or bias.data is None or bias.data.any():
        return None
    b.origin = norm.origin
    if node.op.name == "add":
        return b.add(norm.op, x, weight, constant(found))
    return b.add(norm.op, x, constant(found), bias) if (weight.data == 1).all() else None


def _bias(b: Rewriter, node: Node) -> Value | None:
    layer = b.private_source(node.inputs[0]) if node.op == ops.Pointwise("add") else None
    if not layer or not layer.op.has_weights or len(layer.inputs) != 2:
        return None
    y = layer.output
    if (bias := _per_channel(node.inputs[1], y, layer.op.channel_axis % y.rank)) is None:
        return None
    b.origin = layer.origin
    return b.add(layer.op, *layer.inputs, constant(bias))


def _symmetric_weights(b: Rewriter, node: Node) -> Value | None:
    """The int8 kernels' weights have no zero point. Its share is a multiple of the inputs' sum."""
    sources = [b.source(x, Dequantize) for x in node.inputs[:2]] if node.op.is_quantisable else []
    if not sources or not sources[0] or not (source := sources[1]):
        return None
    (x, weight, *bias), (whole, scale, zero) = node.inputs, source.inputs
    if whole.data is None or scale.data is None or zero.data is None or not zero.data.any():
        return None
    groups, outputs = getattr(node.op, "groups", 1), len(whole.data)
    shares = np.broadcast_to(zero.data * scale.data, whole.data.shape).reshape(outputs, -1)
    if groups not in (1, outputs) or (shares != shares[:, :1]).any():
        return None
    one, none = (constant(np.array(number, np.float32)) for number in (1, 0))
    y = b.add(node.op, x, b.add(source.op, whole, scale, none), *bias)
    if isinstance(node.op, ops.Linear):
        sums = b.add(ops.Reduce("sum", (x.rank - 1,)), x)
    else:
        ones = constant(np.ones((groups, *whole.data.shape[1:]), np.int8))
        sums = b.add(node.op, x, b.add(source.op, ones, one, none))
    by_output = constant(shares[:, 0].reshape(-1, *[1] * (weight.rank - 2)).copy())
    return b.apply("sub", y, b.apply("mul", sums, by_output))


def _batched_transpose(b: Rewriter, node: Node) -> Value | None:
    """Of the last two axes, with the others joined before it and parted after it."""
    turn = b.source(node.inputs[0], ops.Permute) if isinstance(node.op, ops.Reshape) else None
    joined = b.source(turn.inputs[0], ops.Reshape) if turn else None
    if not turn or not joined or turn.op != ops.Permute((0, 2, 1)):
        return None
    x = joined.inputs[0]
    if x.shape[-2:] != joined.output.shape[-2:] or x.shape[:-2] != node.output.shape[:-2]:
        return None
    return b.transpose(x, x.rank - 2, x.rank - 1)


def _roll(b: Rewriter, node: Node) -> Value | None:
    """A tensor's end joined to its start. As a gather, it is read in place by the next step."""
    pieces = [b.private_source(x) for x in node.inputs] if isinstance(node.op, ops.Concat) else []
    if len(pieces) != 2 or not (end := pieces[0]) or not (start := pieces[1]):
        return None
    if not isinstance(cut := end.op, ops.Slice) or end.inputs != start.inputs:
        return None
    x, size = end.inputs[0], end.inputs[0].shape[cut.axis]
    halves = ops.Slice(cut.axis, cut.start, size - cut.start), ops.Slice(cut.axis, 0, cut.start)
    if (cut, start.op, node.op) != (*halves, ops.Concat(cut.axis)):
        return None
    places = b.apply("fmod", b.add(ops.Arange(cut.start, size, 1)), maximum(size, 1))
    places = b.reshape(places, ops.with_axis((1,) * x.rank, cut.axis, size))
    return b.add(ops.Gather((cut.axis,), False), x, places)


_RULES = (
    _gated,
    _gelu,
    _rsqrt,
    _layer_norm,
    _group_norm,
    _affine,
    _bias,
    _batched_transpose,
    _roll,
)
