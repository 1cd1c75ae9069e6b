"""Cleans a Graph, and restates what ExecuTorch cannot run in operators that it can.

Its kernels and its XNNPACK backend know windows of one and two dimensions only.
"""

import math
from collections.abc import Callable
from dataclasses import replace

from castiron._ir import ops
from castiron._ir.dynamic import CheckFinite
from castiron._ir.graph import Graph, Node, Value
from castiron._ir.rewrite import Rewriter, drop_dead_code, rewrite_pass
from castiron._ir.sizes import Size
from castiron._passes.cse import cse
from castiron._passes.decompose_ffts import ffts_as_matmuls
from castiron._passes.expand_recurrent import expand_recurrent
from castiron._passes.flatten_embeddings import flatten_embeddings
from castiron._passes.fold_batch_norm import fold_batch_norm
from castiron._passes.fold_padding import fold_padding
from castiron._passes.optimise import run_passes
from castiron._passes.push_down_slices import push_down_slices
from castiron._passes.rejoin_slices import rejoin_slices
from castiron._passes.unroll_loops import unroll_loops
from castiron._passes.unstack_sums import unstack_sums
from castiron._reference.interpreter import fold_constants

# The other passes serve castiron's own kernels.
_PASSES = (
    drop_dead_code,
    # ExecuTorch's own folding gives a layer that several norms follow the weights of the first.
    fold_batch_norm,
    fold_padding,
    flatten_embeddings,
    rejoin_slices,
    unstack_sums,
    cse,
    push_down_slices,
)
_SWAP_DEPTH = (0, 2, 1, 3, 4)


def straight_line(graph: Graph) -> Graph:
    """With its loops unrolled, and without the checks on values, which a .pte cannot make."""
    graph = unroll_loops(expand_recurrent(graph))
    return replace(graph, nodes=tuple(x for x in graph.nodes if not isinstance(x.op, CheckFinite)))


def for_executorch(graph: Graph) -> Graph:
    return run_passes(graph, (straight_line, *_PASSES, ffts_as_matmuls, _in_planes, fold_constants))


@rewrite_pass
def _in_planes(b: Rewriter, node: Node) -> Value | None:
    match node.op:
        case ops.WindowOp() if node.op.pad_value is not None and node.output.rank == 5:
            return _window_by_depth(b, node, node.op.window)
        case ops.AvgPool() if node.output.rank == 5 and not node.op.divisor:
            return _average_by_depth(b, node.op, node.inputs[0])
        case ops.ConvTranspose() if node.output.rank == 5:
            return _transposed_by_depth(b, node, node.op.window)
        case ops.Resize() if node.op.mode != "nearest-exact" and node.output.rank != 4:
            return _resize(b, node.op, node.inputs[0])
    return None


def _window_by_depth(b: Rewriter, node: Node, w: ops.Window) -> Value:
    """Each tap in depth is a 2-D layer over the planes that it reads."""
    is_pool, depth = isinstance(node.op, ops.MaxPool), node.output.shape[2]
    x = b.permute(node.inputs[0], _SWAP_DEPTH)
    x = _pad_axis(b, x, 1, w.before[0], w.after[0], -math.inf if is_pool else 0)

    def term(tap: int) -> Value:
        planes = b.slice(x, 1, tap * w.dilation[0], depth, w.stride[0])
        return _layer_at_tap(b, node, w, planes, tap)

    return _join_taps(b, node, w, "maximum" if is_pool else "add", term)


def _transposed_by_depth(b: Rewriter, node: Node, w: ops.Window) -> Value:
    """Each tap in depth is a 2-D layer, whose planes are then spread out and shifted."""
    x = b.permute(node.inputs[0], _SWAP_DEPTH)
    (batch, own), (channels, depth, *plane) = x.shape[:2], node.output.shape[1:]
    size, spread = channels * plane[0] * plane[1], own * w.stride[0]

    def term(tap: int) -> Value:
        y = b.reshape(_layer_at_tap(b, node, w, x, tap), (batch * own, 1, size))
        y = b.reshape(_pad_axis(b, y, 1, 0, w.stride[0] - 1), (batch, spread, size))
        shift = tap * w.dilation[0] - w.before[0]
        y = _pad_axis(b, y, 1, shift, depth - spread - shift)
        return b.reshape(y, (batch * depth, channels, *plane))

    return _join_taps(b, node, w, "add", term)


def _average_by_depth(b: Rewriter, op: ops.AvgPool, x: Value) -> Value:
    """The mean of each plane's window, and then of those in depth."""
    batch, channels, depth, *plane = x.shape
    parts = list(vars(op.window).values())
    in_plane = ops.Window(*(part[1:] for part in parts))
    y = b.reshape(x, (batch, channels * depth, *plane))
    y = b.add(ops.AvgPool(in_plane, op.counted[1:], None), y)
    height, width = y.shape[2:]
    in_depth = ops.Window(*zip(next(zip(*parts, strict=True)), (1, 1, 1, 0, 0), strict=True))
    y = b.reshape(y, (batch, channels, depth, height * width))
    y = b.add(ops.AvgPool(in_depth, (op.counted[0], 0), None), y)
    return b.reshape(y, (*y.shape[:3], height, width))


def _layer_at_tap(b: Rewriter, node: Node, w: ops.Window, planes: Value, tap: int) -> Value:
    batch, depth, *image = planes.shape
    flat = {"window": ops.Window(*(part[1:] for part in vars(w).values()))}
    weights = [
        b.reshape(b.slice(weight, 2, tap, 1), weight.shape[:2] + weight.shape[3:])
        for weight in node.inputs[1:2]
    ]
    return b.add(replace(node.op, **flat), b.reshape(planes, (batch * depth, *image)), *weights)


def _join_taps(
    b: Rewriter, node: Node, w: ops.Window, function: str, term: Callable[[int], Value]
) -> Value:
    batch, channels, depth, *plane = node.output.shape
    y = b.combine(function, map(term, range(w.kernel[0])))
    for bias in node.inputs[2:]:
        y = b.apply("add", y, b.reshape(bias, (1, channels, 1, 1)))
    return b.permute(b.reshape(y, (batch, depth, channels, *plane)), _SWAP_DEPTH)


def _pad_axis(
    b: Rewriter, x: Value, axis: int, before: Size, after: Size, fill: float = 0
) -> Value:
    sides = (ops.with_axis((0,) * x.rank, axis, amount) for amount in (before, after))
    return b.add(ops.Pad(next(sides), next(sides), "constant", fill), x) if before or after else x


def _resize(b: Rewriter, op: ops.Resize, x: Value) -> Value:
    """A line is an image of one row. A volume is resized in its planes, and then in depth."""

    def image(x: Value, shape: list[Size], space: tuple[Size, ...], *scales: float) -> Value:
        return b.add(replace(op, space=space, scales=op.scales and scales), b.reshape(x, shape))

    batch, channels, first, *plane = x.shape
    scales = op.scales or (1.0,) * len(op.space)
    if not plane:
        y = image(x, [batch, channels, 1, first], (1, *op.space), 1.0, *scales)
    else:
        area = op.space[1] * op.space[2]
        y = image(x, [batch * channels, first, *plane], op.space[1:], *scales[1:])
        y = image(y, [batch, channels, first, area], (op.space[0], area), scales[0], 1.0)
    return b.reshape(y, (batch, channels, *op.space))
