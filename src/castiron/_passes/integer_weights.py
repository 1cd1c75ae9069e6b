"""Reads the arithmetic by which a model dequantises its own weights."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from castiron._ir import ops
from castiron._ir.builder import Builder
from castiron._ir.dynamic import all_nodes
from castiron._ir.graph import Graph, Node, Value
from castiron._ir.quantised import Dequantize, is_quantised, widens_weights
from castiron._ir.sizes import upper
from castiron._ir.symbols import is_static
from castiron._reference.interpreter import fold
from castiron._reference.operators import evaluate
from castiron._reference.tensors import to_tensor
from castiron._support.dtypes import FLOATS, HALVES, DType

_SMALLEST_GROUP = 4  # with fewer, the scales would take more room than floats


@dataclass(frozen=True)
class IntegerMatrix:
    """(whole - shifts) * scales, or whole * scales + shifts if those are floats, then rounded."""

    whole: Tensor  # int8 [rows, columns]
    scales: Tensor  # float32 [rows, groups], where the groups divide the columns evenly
    shifts: Tensor  # int8 or float32, of the same shape
    rounding: DType


@dataclass(frozen=True)
class _Affine:
    """(whole - zero) * scale + offset. Each element of those three serves a block of `whole`."""

    whole: Tensor
    zero: Tensor | None = None
    scale: Tensor | None = None
    offset: Tensor | None = None
    rounding: DType = DType.float32

    def moved(self, whole: Tensor, move: Callable[[Tensor], Tensor]) -> "_Affine":
        parts = (x if x is None else move(x) for x in (self.zero, self.scale, self.offset))
        return _Affine(whole, *parts, self.rounding)  # type: ignore[call-arg, arg-type]


def integer_layers(graph: Graph) -> list[Node]:
    """The layers and lookups whose weights are computed from constant integers alone."""
    pending: set[Value] = set()
    layers = []
    for node in all_nodes(graph):
        if all(x in pending or x.data is not None for x in node.inputs):
            widens = isinstance(node.op, Dequantize) or widens_weights(node)
            if widens or not pending.isdisjoint(node.inputs):
                pending.update(node.outputs)
        elif node.op.has_weights or isinstance(node.op, ops.Gather):
            layers += [node] * (node.inputs[node.op.has_weights] in pending)
    return layers


def is_quantised_already(graph: Graph) -> bool:
    return is_quantised(graph) or any(layer.op.has_weights for layer in integer_layers(graph))


def known(b: Builder, value: Value) -> Value | None:
    """As a constant, if only constants go into it."""
    if value.data is not None:
        return value
    if not (node := b.producers.get(value)) or len(node.outputs) != 1:
        return None
    inputs = []
    for operand in node.inputs:
        if not (found := known(b, operand)):
            return None
        inputs.append(found)
    folded = fold(replace(node, inputs=tuple(inputs)), always=True)
    return folded[0] if folded else None


def integer_matrix(b: Builder, value: Value) -> IntegerMatrix | None:
    """`value` as a matrix with the same rows, if it is integers that are scaled in groups."""
    if not (found := _affine(b, value)) or not found.whole.numel():
        return None
    found = _reshaped(found, (len(found.whole), found.whole[0].numel()))
    (rows, columns), whole = found.whole.shape, found.whole
    scale, zero, offset = (
        torch.full((1, 1), neutral) if x is None else x.float()
        for x, neutral in ((found.scale, 1.0), (found.zero, 0.0), (found.offset, 0.0))
    )
    group = math.gcd(*(_run_length(x, columns) for x in (scale, zero, offset)))
    if group < min(_SMALLEST_GROUP, columns):
        return None
    scale, zero, offset = (_resampled(x, (rows, columns // group)) for x in (scale, zero, offset))
    if whole.dtype == torch.uint8:
        middle = 8 if whole.max() < 16 else 128
        whole, zero = (whole - middle).view(torch.int8), zero - middle
    if not torch.equal(zero.to(torch.int8).float(), zero) or (offset.any() and zero.any()):
        return None
    shifts = offset if offset.any() else zero.to(torch.int8)
    return IntegerMatrix(whole, scale, shifts, found.rounding)


def _affine(b: Builder, value: Value) -> _Affine | None:
    if value.data is not None:
        is_bytes = value.dtype in (DType.int8, DType.uint8)
        return _Affine(to_tensor(value.data, value.dtype)) if is_bytes else None
    node = b.producers.get(value)
    if not node or not (node.op.is_view or node.op.is_elementwise) or not is_static(node.op):
        return None
    source, *others = node.inputs
    if node.op.name in ("mul", "add") and source.shape != value.shape:
        source, *others = reversed(node.inputs)
    if not (inner := _affine(b, source)):
        return None
    if node.op.is_view:
        return _viewed(inner, node)
    constants = [x for x in (known(b, other) for other in others) if x]
    if len(constants) < len(others) or source.shape != value.shape:
        return None
    given = (b.with_rank(x, value.rank) for x in constants)
    return _computed(inner, node, *(_tensor(b, x) for x in given))


def _tensor(b: Builder, value: Value) -> Tensor:
    found = known(b, value)
    assert found and found.data is not None
    return to_tensor(found.data, found.dtype)


def _computed(inner: _Affine, node: Node, *operands: Tensor) -> _Affine | None:
    dtype, is_scaled = node.output.dtype, inner.scale is not None
    is_shifted = is_scaled or inner.zero is not None
    if isinstance(node.op, Dequantize):
        return None if is_shifted else replace(inner, scale=operands[0], zero=operands[1])
    if isinstance(node.op, ops.Cast):
        if not is_scaled:  # the difference of two bytes fits any of these
            return inner if dtype.itemsize > 1 else None
        if dtype in HALVES and inner.rounding in (dtype, DType.float32):
            return replace(inner, rounding=dtype)
        return inner if dtype in FLOATS - HALVES else None
    match node.op.name:
        case "sub" if not is_shifted and dtype.itemsize > 1:  # in bytes, it would wrap around
            return replace(inner, zero=operands[0])
        case "mul" if not is_scaled and dtype == DType.float32:
            return replace(inner, scale=operands[0])
        case "add" if is_scaled and inner.offset is None and inner.rounding == DType.float32:
            return replace(inner, offset=operands[0])
    return None


def _viewed(inner: _Affine, node: Node) -> _Affine:
    if isinstance(node.op, ops.Reshape):
        return _reshaped(inner, tuple(map(upper, node.output.shape)))

    def view(x: Tensor) -> Tensor:
        keeps_blocks = isinstance(node.op, ops.Permute)
        return evaluate(node.op, [x if keeps_blocks else _resampled(x, inner.whole.shape)])[0]

    return inner.moved(view(inner.whole), view)


def _reshaped(inner: _Affine, shape: tuple[int, ...]) -> _Affine:
    """Blocks along the last axis stay blocks, so that no scale is written out for each weight."""
    *before, columns = inner.whole.shape

    def reshape(x: Tensor) -> Tensor:
        run = math.gcd(columns // x.shape[-1], shape[-1])
        return _resampled(x, (*before, columns // run)).reshape(*shape[:-1], -1)

    return inner.moved(inner.whole.reshape(shape), reshape)


def _resampled(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    """With its blocks cut or joined to give `shape`."""
    for axis, size in enumerate(shape):
        if size != x.shape[axis]:
            x = x.index_select(axis, torch.arange(size) * x.shape[axis] // size)
    return x


def _run_length(x: Tensor, columns: int) -> int:
    """Of the longest equal groups into which all of its rows divide."""
    changes = (x[:, 1:] != x[:, :-1]).any(0).nonzero().flatten() + 1
    return math.gcd(x.shape[1], *changes.tolist()) * (columns // x.shape[1])
