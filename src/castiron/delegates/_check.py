"""Compares a delegate's results for a region with those of the same graph in PyTorch."""

from collections.abc import Sequence

import numpy as np

from castiron._ir import ops
from castiron._ir.graph import Graph, Node, Value
from castiron._ir.quantised import Dequantize, Quantize
from castiron._ir.rewrite import Rewriter, rewrite
from castiron._reference.answers import TOLERANCE, decibels, error, units
from castiron._reference.interpreter import interpret
from castiron._reference.tensors import comparable, to_array, to_tensor
from castiron.delegates._region import Region

# One value that rounds the other way changes all that follows, so two right implementations drift
# apart by what the graph's own rounding costs. A region that rounds may have one bit more noise.
# Below the least, a wrong answer would pass too; above enough, the difference does not matter.
_SLACK_DECIBELS, _LEAST_DECIBELS, _ENOUGH_DECIBELS = 6, 6, 30


def difference(region: Region, answers: Sequence[Sequence[np.ndarray]], is_exact: bool) -> str:
    """What is wrong with the answers for the region's examples, if anything."""
    graph = region._graph
    rounds = any(x.op.is_quantised or x.op.is_qdq for x in graph.nodes)
    for inputs, results in zip(region.examples, answers, strict=True):
        wanted = _results(graph, inputs)
        if [(x.dtype, x.shape) for x in results] != [(x.dtype, x.shape) for x in wanted]:
            return "its results have other types or shapes than PyTorch's"
        smooth = _results(rewrite(graph, _unrounded), inputs) if rounds else wanted
        for value, *arrays in zip(graph.outputs, results, wanted, smooth, strict=True):
            got, want, plain = (comparable(to_tensor(x, value.dtype)) for x in arrays)
            if isinstance(graph.producers[value].op, Quantize):  # a zero point is no signal
                got, want, plain = (np.ravel(x - want.mean()) for x in (got, want, plain))
            elif want.dtype.kind == "f":
                unit = units(want)
                got, want, plain = (np.ravel(x / unit) for x in (got, want, plain))
            if (found := error(got, want)) <= TOLERANCE:
                continue
            if (is_exact and not rounds) or not np.isfinite(found):
                return f"its answer differs from PyTorch's, with an error of {found:.1e}"
            own = decibels(plain, want)
            least = min(max(own - _SLACK_DECIBELS, _LEAST_DECIBELS), _ENOUGH_DECIBELS)
            if not (found := decibels(got, want)) >= least:
                return f"its answer is {found:.0f} dB above its error, and should be {least:.0f}"
    return ""


def _results(graph: Graph, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    tensors = list(map(to_tensor, inputs, (value.dtype for value in graph.inputs)))
    values = interpret(graph, tensors, keep=())
    return [to_array(values[value]) for value in graph.outputs]


def _unrounded(b: Rewriter, node: Node) -> Value | None:
    """Keeps the clamp of each rounding, which may stand for a ReLU."""
    source = b.source(node.inputs[0], Quantize) if isinstance(node.op, Dequantize) else None
    if not source or not isinstance(op := source.op, Quantize):
        return None
    x, scale, zero = source.inputs
    low, high = (b.apply("mul", b.apply("sub", end, zero), scale) for end in (op.low, op.high))
    return b.add(ops.Pointwise("minimum"), b.apply("maximum", x, low), high)
