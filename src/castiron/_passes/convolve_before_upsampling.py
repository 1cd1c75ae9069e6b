"""Runs a 1x1 convolution on the small image, where a nearest upsampling would only repeat its work.

For a concat of an upsampled image and others, as in a detector's neck, the convolution splits into
one for that image and one for the rest. Rounding changes slightly.
"""

import numpy as np

from castiron._ir import ops
from castiron._ir.graph import Node, Value, constant
from castiron._ir.rewrite import Rewriter, rewrite_pass
from castiron._ir.sizes import product, upper
from castiron._support.dtypes import DType


@rewrite_pass
def convolve_before_upsampling(b: Rewriter, conv: Node) -> Value | None:
    if not isinstance(conv.op, ops.Conv) or not conv.op.is_pointwise:
        return None
    x, weight, *bias = conv.inputs
    concat = b.private_source(x)
    pieces = list(concat.inputs) if concat and concat.op == ops.Concat(1) else [x]
    if weight.data is None or x.dtype != DType.float32:
        return None
    for place, piece in enumerate(pieces):
        resize = b.private_source(piece)
        if not (resize and isinstance(resize.op, ops.Resize) and resize.op.selects_elements):
            continue
        (small,) = resize.inputs
        if 2 * upper(product(small.shape)) > upper(product(piece.shape)):
            continue
        start = upper(sum(earlier.shape[1] for earlier in pieces[:place]))
        own = slice(start, start + upper(piece.shape[1]))
        upsampled = b.add(resize.op, b.add(conv.op, small, constant(weight.data[:, own]), *bias))
        if not (others := pieces[:place] + pieces[place + 1 :]):
            return upsampled
        rest = b.add(conv.op, b.concat(others, 1), constant(np.delete(weight.data, own, axis=1)))
        return b.apply("add", rest, upsampled)
    return None
