"""Folds a batch norm into the weights of the layer before it. Rounding changes slightly."""

import numpy as np

from castiron._ir import ops
from castiron._ir.graph import Node, Value, constant
from castiron._ir.rewrite import Rewriter, rewrite_pass
from castiron._support.dtypes import DType


@rewrite_pass
def fold_batch_norm(b: Rewriter, norm: Node) -> Value | None:
    if not isinstance(norm.op, ops.BatchNorm) or norm.output.dtype != DType.float32:
        return None
    layer = b.private_source(norm.inputs[0])
    if not (layer and layer.op.has_weights and layer.op.channel_axis % layer.output.rank == 1):
        return None
    operands = (*norm.inputs[1:], *layer.inputs[1:])
    arrays = [value.data for value in operands if value.data is not None]
    if len(arrays) < len(operands) or layer.op.is_qdq:
        return None

    mean, variance, gain, shift, weight, *bias = arrays
    with np.errstate(all="ignore"):
        scale = gain / np.sqrt(variance.astype(np.float64) + norm.op.epsilon)
    if not np.isfinite(scale).all():
        return None
    shift = shift + scale * ((bias[0] if bias else 0) - mean.astype(np.float64))
    if isinstance(layer.op, ops.ConvTranspose):
        groups = layer.op.groups
        scale = np.repeat(scale.reshape(groups, -1), len(weight) // groups, axis=0)
    scale = scale.reshape(scale.shape + (1,) * (weight.ndim - scale.ndim))
    weight = np.multiply(weight, scale, out=np.empty(weight.shape, np.float32), casting="unsafe")
    b.origin = layer.origin
    return b.add(layer.op, layer.inputs[0], constant(weight), constant(shift.astype(np.float32)))
