"""An integer or a boolean may differ from PyTorch's where the floats that decide it tie."""

from collections.abc import Sequence

import numpy as np
import torch

from castiron._answers import TOLERANCE
from castiron._capture.interpreter import interpret
from castiron._dtypes import FLOATS
from castiron._graph import ops
from castiron._graph.graph import Graph, Value


def differs_only_at_ties(
    graph: Graph, inputs: Sequence[torch.Tensor], value: Value, got: np.ndarray, want: np.ndarray
) -> bool:
    node = graph.producers.get(value)
    while node and isinstance(node.op, ops.Reshape | ops.Cast):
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
    if isinstance(node.op, ops.Argsort | ops.Reduce) and node.op.name.startswith("arg"):
        (scores,) = deciders
        axis = node.op.axis if isinstance(node.op, ops.Argsort) else node.op.axes[0]
        fits = ops.with_axis(shape, axis, scores.shape[axis]) == scores.shape
        if not fits or got.min() < 0 or got.max() >= scores.shape[axis]:
            return False
        if not np.diff(np.sort(got, axis), axis=axis).all():
            return False
        left, right = (np.take_along_axis(scores, x.astype(np.int64), axis) for x in (got, want))
    elif node.op.name in ops.PREDICATES:
        left, right = deciders
    else:
        return False
    scale = max(np.abs(x[np.isfinite(x)]).max(initial=0) for x in deciders)
    with np.errstate(invalid="ignore"):
        is_close = np.abs(left - right) <= TOLERANCE * scale * is_rounded
        return bool(np.all((got == want) | (left == right) | is_close))
