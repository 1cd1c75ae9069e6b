"""Keeps ONNX Runtime's 16-bit sums of bytes from saturating on a CPU with no dot instruction."""

import math

import numpy as np

from castiron._ir import ops
from castiron._ir.graph import Node, Value, constant
from castiron._ir.ops import is_depthwise
from castiron._ir.quantised import MOST_IN_16_BITS, Dequantize
from castiron._ir.rewrite import Rewriter, rewrite_pass
from castiron._support.dtypes import DType


@rewrite_pass
def with_safe_pairs(b: Rewriter, node: Node) -> Value | None:
    """Weights leave room for the sum of two neighbouring channels at one tap.

    Where the channels are odd, as in an image, ONNX Runtime pairs weights of two taps. It sums
    unsigned weights in 32 bits, so such a layer's become that, with the same values.
    """
    source = b.source(node.inputs[1], Dequantize) if isinstance(node.op, ops.Conv) else None
    if not source or is_depthwise(node.op, node.inputs[1]):
        return None
    whole, scale, zero = source.inputs
    if whole.data is None or zero.data is None or whole.dtype != DType.int8:
        return None
    levels = whole.data.astype(np.int16)
    crosses_taps = levels.shape[1] % 2 and math.prod(levels.shape[2:]) > 1
    if not crosses_taps or 2 * np.abs(levels).max() <= MOST_IN_16_BITS:
        return None
    shifted = constant((levels + 128).astype(np.uint8))
    weight = b.add(source.op, shifted, scale, constant(np.asarray(zero.data + 128)))
    return b.add(node.op, node.inputs[0], weight, *node.inputs[2:])
