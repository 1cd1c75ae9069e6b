"""Where Winograd's rounding would show: which layers stay direct, and when a patch falls back."""

import numpy as np

from castiron._ir import ops
from castiron._ir.graph import Graph, Node, Value
from castiron._ir.quantised import Quantize
from castiron._support.dtypes import FLOATS

_STEPS = frozenset("floor ceil trunc round floor_divide remainder fmod copysign".split())
_STEEP_AT_ZERO = frozenset("reciprocal sqrt rsqrt log log2 log10 pow atan2".split())
_INTEGER_BITS = 12
_NEGLIGIBLE = 2.0**-6


def is_magnified(graph: Graph, result: Value) -> bool:
    """Whether `result` is compared, rounded or divided by before another layer mixes it."""
    derived, readers, pending = {result}, [], [result]
    while pending:
        for node in filter(None, graph.users[pending.pop()]):
            if not _hides_rounding(node) and derived.isdisjoint(node.outputs):
                readers.append(node)
                derived.update(node.outputs)
                pending += node.outputs
    return any(_magnifies(graph, node, derived) for node in readers)


def _hides_rounding(node: Node) -> bool:
    match node.op:
        case ops.Reduce(kind=kind):
            return kind in ("sum", "mean")
        case ops.Pointwise(function=function):
            return function == "exp"  # activations divide by it, but it is not near zero
    return node.op.is_matmul or isinstance(node.op, Quantize)


def _magnifies(graph: Graph, node: Node, derived: set[Value]) -> bool:
    if not isinstance(node.op, ops.Pointwise):  # a cast, an argmax or a sort
        return any(value.dtype not in FLOATS for value in node.outputs)
    if node.op.function in ops.PREDICATES:
        return not all(_joins_pieces(user, derived) for user in graph.users[node.output])
    if node.op.function == "div":
        return node.inputs[1] in derived
    return node.op.function in _STEPS | _STEEP_AT_ZERO


def _joins_pieces(node: Node | None, derived: set[Value]) -> bool:
    """Whether it chooses between two functions of the result, as a leaky ReLU does."""
    return node is not None and node.op.name == "where" and derived.issuperset(node.inputs)


def are_integers(weights: np.ndarray) -> bool:
    """Up to a power of two. Direct sums are then exact on masks and counts."""
    _, exponent = np.frexp(np.abs(weights).max())
    scaled = np.ldexp(weights, _INTEGER_BITS - exponent)
    return bool((scaled == np.rint(scaled)).all())


def swamped_lanes(weights: np.ndarray, lanes: int) -> int:
    """How many of a pixel's lanes must be small for its patch to fall back.

    `weights` is [group, output, channel, *taps]. A fill value in one channel shows only in the
    lanes that read it.
    """
    reads = weights.reshape(*weights.shape[:3], -1).any(-1)
    starts = np.arange(0, reads.shape[1], lanes)
    readers = np.add.reduceat(reads, starts, axis=1, dtype=int)
    live = np.add.reduceat(reads.any(-1, keepdims=True), starts, axis=1, dtype=int)
    unlikely = lanes // 4 + 2  # by chance, that many are small in one patch of 10,000
    usual = np.where(readers < live, np.ceil(0.75 * readers), unlikely)[readers > 0]
    return min(int(np.median(usual)), unlikely) if usual.size else unlikely


def has_lone_filter(weights: np.ndarray, lanes: int) -> bool:
    """Whether some vector has just one filter that is not zero. `weights` is as above."""
    live = weights.reshape(*weights.shape[:2], -1).any(-1)
    starts = np.arange(0, live.shape[1], lanes)
    return bool((np.add.reduceat(live, starts, axis=1, dtype=int) == 1).any())


def has_zero_taps(weights: np.ndarray) -> bool:
    """Whether a large input may round a filter's outputs without showing in any of them.

    So it is in a filter that skips much of what others read, or where most filters all but skip a
    place in the window, as a shift does.
    """
    sizes = np.abs(weights.reshape(*weights.shape[:2], -1))
    sizes = sizes[sizes.any((1, 2))]
    if not sizes.size:
        return False
    reads, places = sizes != 0, sizes.max(1)
    skips_channels = (~reads & reads.any(0)).mean((1, 2)) > 0.1
    skips_places = places.min(1) < places.max(1) * _NEGLIGIBLE
    return bool(skips_channels.any() or skips_places.mean() > 0.5)
