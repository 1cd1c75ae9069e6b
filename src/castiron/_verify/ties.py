"""An integer or a boolean may differ from PyTorch's where the floats that decide it tie."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from castiron._ir import dynamic, ops, sampling
from castiron._ir.graph import Graph, Node, Value
from castiron._ir.sizes import upper
from castiron._reference.answers import TOLERANCE, scales
from castiron._reference.interpreter import interpret
from castiron._reference.operators import evaluate
from castiron._support.dtypes import FLOATS, DType

_ROUNDINGS = frozenset({"round", "floor", "ceil", "trunc"})
_STEP_FUNCTIONS = _ROUNDINGS | {"sign", "floor_divide", "remainder", "fmod"}
_CHOOSING = (dynamic.NMS, sampling.RoiOp, sampling.ResizedPeak)
_LAST_BITS = 1e-6


def decides(node: Node) -> bool:
    """Whether the least change in a float that it takes can make its result jump."""
    name = node.op.name
    is_discrete = name.startswith("arg") or name in ops.PREDICATES or name in _STEP_FUNCTIONS
    return is_discrete or isinstance(node.op, _CHOOSING) or _is_truncation(node)


def deciders(graph: Graph) -> list[Value]:
    """The computed floats that such nodes take."""
    operands = dict.fromkeys(x for node in graph.nodes if decides(node) for x in _deciding(node))
    return [x for x in operands if x.dtype == DType.float32 and x in graph.producers]


def _deciding(node: Node) -> tuple[Value, ...]:
    """Boxes decide which cells are pooled, and the cells' values decide nothing."""
    return node.inputs[1:] if isinstance(node.op, sampling.RoiOp) else node.inputs


def has_no_fixed_answer(graph: Graph, inputs: Sequence[torch.Tensor]) -> bool:
    """Whether PyTorch is free to choose on these inputs, or its last bits choose for it."""
    tensors = interpret(graph, inputs)
    return any(_is_open(node, [tensors[x] for x in node.inputs]) for node in graph.nodes)


def _is_open(node: Node, operands: Sequence[torch.Tensor]) -> bool:
    op = node.op
    if isinstance(op, ops.Scatter) and op.combine is None:
        base, updates, *indices = operands
        ones = [torch.zeros(base.shape), torch.ones(updates.shape)]
        return bool((evaluate(replace(op, combine="add"), [*ones, *indices])[0] > 1).any())
    if not decides(node) or isinstance(op, sampling.RoiOp) or not operands[0].numel():
        return False
    x = operands[0].double()
    if isinstance(op, ops.Argsort):  # topk puts equal values in no fixed order
        ranked = x.sort(op.axis, op.descending).values.movedim(op.axis, 0)[: upper(op.count) + 1]
        return bool(torch.isclose(ranked[1:], ranked[:-1], _LAST_BITS, 0).any())
    if isinstance(op, ops.Reduce):
        edge = (x.amax if op.kind == "argmax" else x.amin)(op.axes, keepdim=True)
    elif op.name in ops.PREDICATES:
        edge = operands[1].double()
    else:
        edge = (2 * x).round() / 2
    is_rounded = operands[0].is_floating_point()
    return is_rounded and bool((torch.isclose(x, edge, _LAST_BITS, 0) & (x != edge)).any())


def _is_truncation(node: Node) -> bool:
    is_cast = isinstance(node.op, ops.Cast)
    return is_cast and node.inputs[0].dtype in FLOATS and node.output.dtype not in FLOATS


def differs_only_at_ties(
    graph: Graph,
    inputs: Sequence[torch.Tensor],
    value: Value,
    got: np.ndarray,
    want: np.ndarray,
    tolerance: float = TOLERANCE,
) -> bool:
    """For a result that is the decision itself."""
    node = graph.producers.get(value)
    while node and (node.op.keeps_order(*node.types) or isinstance(node.op, ops.Cast)):
        node = graph.producers.get(node.inputs[0])
    if node is None:
        return False
    decided = node.outputs[0]
    if isinstance(node.op, ops.Slice):  # some of a sort's indices, as for kthvalue
        node = graph.producers.get(node.inputs[0], node)
        if not isinstance(node.op, ops.Argsort):
            return False
    # Floats that the program did not compute are exact, and leave no room for a tie. But PyTorch's
    # topk puts even equal values in no fixed order.
    is_rounded = any(x.dtype in FLOATS and x in graph.producers for x in node.inputs)
    if not (is_rounded or isinstance(node.op, ops.Argsort)):
        return False
    tensors = interpret(graph, inputs)
    deciders = [tensors[x].double().numpy(force=True) for x in node.inputs]
    shape = tensors[decided].shape
    got, want = got.reshape(shape), want.reshape(shape)
    if (axis := node.op.ranked_axis) is not None:
        (scores,) = deciders
        fits = ops.with_axis(shape, axis, scores.shape[axis]) == scores.shape
        if not fits or got.min() < 0 or got.max() >= scores.shape[axis]:
            return False
        if not np.diff(np.sort(got, axis), axis=axis).all():
            return False
        left, right = (np.take_along_axis(scores, x.astype(np.int64), axis) for x in (got, want))
        scale = np.take_along_axis(_scales(scores), want.astype(np.int64), axis)
    elif node.op.name in ops.PREDICATES:
        left, right = deciders
        scale = np.maximum(_scales(left), _scales(right))
    else:
        return False
    with np.errstate(invalid="ignore"):
        is_close = np.abs(left - right) <= tolerance * scale * is_rounded
        return bool(np.all((got == want) | (left == right) | is_close))


def _scales(x: np.ndarray) -> np.ndarray:
    return np.broadcast_to(scales(np.where(np.isfinite(x), x, 0)), x.shape)
