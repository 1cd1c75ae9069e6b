"""Each operator as the torch call that ExecuTorch's kernels, partitioners and quantisers match.

One with no form here is its reference, from the interpreter.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from castiron._ir import ops
from castiron._ir.attention import Attention
from castiron._ir.conditions import equal
from castiron._ir.graph import Graph, Node, Value
from castiron._reference.operators import evaluate
from castiron._support.dtypes import DType


def call(op: Any, node: Node, *xs: Tensor) -> Any:
    """`op` is the node's, with the tracer's sizes."""
    match node.op:
        case ops.Pointwise("clamp_min" | "clamp_max" | "pow") if _is_number(node.inputs[1]):
            return getattr(torch, op.function)(xs[0], _number(node.inputs[1]))
        case ops.Slice():
            return _slice(op, *xs)
        case ops.SliceScatter() if op.step > 0:
            stop = op.start + (xs[1].shape[op.axis] - 1) * op.step + 1
            return torch.slice_scatter(xs[0], xs[1], op.axis, op.start, stop, op.step)
        case ops.Gather((0,), False) if xs[0].ndim == 2 and node.inputs[1].shape[1] == 1:
            return F.embedding(xs[1].flatten(), xs[0])
        case ops.Indexing():  # the reference looks at its indices' values otherwise
            op = replace(op, wraps=True)
        case ops.Argsort(axis, count) if count != node.inputs[0].shape[axis]:  # ties in any order
            return xs[0].topk(op.count, op.axis, op.descending).indices
        case ops.Softmax(3, False) if xs[0].ndim == 4:
            return _softmax(xs[0])
        case ops.GroupNorm():
            return _group_norm(op, *xs)
        case Attention():
            return _attention(op, node, *xs)
        case ops.Conv(w) if _pads_evenly(w):
            convolve = getattr(F, f"conv{len(w.kernel)}d")
            return convolve(*(*xs, None)[:3], w.stride, w.before, w.dilation, op.groups)
        case ops.ConvTranspose(w) if _crops_as_torch_can(w):
            convolve = getattr(F, f"conv_transpose{len(w.kernel)}d")
            extra = [before - after for before, after in zip(w.before, w.after, strict=True)]
            return convolve(*(*xs, None)[:3], w.stride, w.before, extra, op.groups, w.dilation)
        case ops.MaxPool(w) if _pools_evenly(w):
            return F.max_pool2d(xs[0], w.kernel, w.stride, op.window.before, w.dilation)
        case ops.AvgPool(w, counted, None) if _pools_evenly(w) and counted in ((0, 0), w.before):
            return F.avg_pool2d(xs[0], w.kernel, w.stride, op.window.before, False, any(counted))
        case ops.Resize(space, "linear", False, tuple(scales)) if len(scales) == 2:
            return _bilinear(op, xs[0], node.inputs[0].shape[2:], space)
    return evaluate(op, xs)[0]


def clamp_from_both_sides(graph: Graph, node: Node) -> tuple[Value, float, float] | None:
    """The operand and the bounds, if `node` ends such a clamp. Backends fuse that into a layer."""
    if node.op != ops.Pointwise("clamp_max") or not _is_number(node.inputs[1]):
        return None
    first = graph.producers.get(node.inputs[0])
    if not first or first.op != ops.Pointwise("clamp_min") or not _is_number(first.inputs[1]):
        return None
    low, high = _number(first.inputs[1]), _number(node.inputs[1])
    return (first.inputs[0], low, high) if low < high else None


def _is_number(value: Value) -> bool:
    return value.data is not None and not value.rank and value.dtype == DType.float32


def _number(value: Value) -> float:
    return float(np.asarray(value.data))


def _slice(op: Any, x: Tensor) -> Any:
    start, step = op.start, abs(op.step)
    if op.step < 0:
        x, start = x.flip(op.axis), x.shape[op.axis] - 1 - start
    is_empty = isinstance(op.length, int) and not op.length
    stop = start if is_empty else start + (op.length - 1) * step + 1
    return torch.ops.aten.slice(x, op.axis, start, stop, step)


def _softmax(x: Tensor) -> Tensor:
    """After a convolution, XNNPACK's last axis is the channels. A reshape restores the order."""
    return x.flatten(0, 1).softmax(-1).reshape(x.shape)


def _group_norm(op: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Its own kernel adds one float after another, which loses a large group's last digits."""
    groups = x.reshape(x.shape[0], op.groups, -1)
    y = F.layer_norm(groups, groups.shape[2:], eps=op.epsilon).reshape(*x.shape[:2], -1)
    return (y * weight.reshape(-1, 1) + bias.reshape(-1, 1)).reshape(x.shape)


def _attention(op: Any, node: Node, q: Tensor, k: Tensor, v: Tensor, *masks: Tensor) -> Tensor:
    scores = sum(masks, q @ k.mT * op.scale)
    if op.causal:
        query, key = (torch.arange(size) for size in scores.shape[-2:])
        scores = torch.where(key <= query[:, None] + op.past, scores, -math.inf)
    weights = scores.softmax(-1)
    may_hide = (x.data is None or not np.isfinite(x.data).all() for x in node.inputs[3:])
    if op.zero_masked_rows and any(may_hide):
        weights = torch.where((scores != -math.inf).any(-1, keepdim=True), weights, 0)
    return weights @ v


def _pads_evenly(w: Any) -> bool:
    return w.before == w.after and all(isinstance(x, int) and x >= 0 for x in w.before)


def _pools_evenly(w: Any) -> bool:
    sides = zip(w.before, w.kernel, strict=True)
    return len(w.kernel) == 2 and _pads_evenly(w) and all(2 * x <= size for x, size in sides)


def _crops_as_torch_can(w: Any) -> bool:
    return all(isinstance(x, int) for x in w.before + w.after) and all(
        before >= 0 and 0 <= before - after < stride
        for before, after, stride in zip(w.before, w.after, w.stride, strict=True)
    )


def _bilinear(op: Any, x: Tensor, before: Any, after: Any) -> Any:
    """XNNPACK samples by the ratio of the sizes, which a factor that was rounded is not."""
    ratios = (scale.as_integer_ratio() for scale in map(float, op.scales))
    if all(a * n == b * d for a, b, (n, d) in zip(before, after, ratios, strict=True)):
        return evaluate(op, [x])[0]
    for axis, size, scale in zip((2, 3), op.space, op.scales, strict=True):
        if before[axis - 2] == after[axis - 2]:  # PyTorch then copies, whatever the factor
            continue
        places = ((torch.arange(size) + 0.5) * (1 / scale) - 0.5).clamp_min(0)
        if equal(before[axis - 2], after[axis - 2]) != 0:  # only at some dynamic sizes
            is_kept = torch.full((1,), size - x.shape[axis]) == 0
            places = torch.where(is_kept, torch.arange(size, dtype=places.dtype), places)
        near = places.long()
        far = (near + 1).clamp_max(x.shape[axis] - 1)
        share = (places - near).to(x.dtype).reshape(-1, *[1] * (3 - axis))
        x = x.index_select(axis, near) * (1 - share) + x.index_select(axis, far) * share
    return x
