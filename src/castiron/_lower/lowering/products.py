"""Convolutions and matrix products: by a kernel in float32, and by plain loops otherwise."""

from dataclasses import replace

from castiron._backends.cpu.kernels import (
    attention,
    convolution,
    grouped,
    lone_query,
    matrix,
    narrow,
)
from castiron._ir import ops
from castiron._ir.attention import Attention
from castiron._ir.graph import Node
from castiron._ir.quantised import BlockQuantisedLinear, LowPrecisionConv, LowPrecisionLinear
from castiron._ir.sizes import Shape, Size
from castiron._lower import loops
from castiron._lower.fusion import has_kernel
from castiron._lower.loops import Expr, Reader
from castiron._lower.lowering.registry import lowers
from castiron._lower.lowering.windows import cells_inside, fold_cells
from castiron._lower.memory import View
from castiron._lower.scheduler import Finish, Launch, Scheduler


def _biased(s: Scheduler, node: Node, channel: Size, sums: Expr) -> Expr:
    return sums + s.read(node.inputs[2])((channel,)) if len(node.inputs) > 2 else sums


def _with_bias(s: Scheduler, node: Node, channel_axis: int, launch: Launch) -> Launch:
    def launch_with_bias(finish: Finish) -> View:
        def value(index: Shape, sums: Expr) -> Expr:
            return finish.value(index, _biased(s, node, index[channel_axis], sums))

        return launch(replace(finish, value=value))

    return launch_with_bias


def _define(s: Scheduler, node: Node, channel_axis: int, launch: Launch, plain: Reader) -> None:
    if has_kernel(node):
        s.define_by_kernel(node.output, _with_bias(s, node, channel_axis, launch))
    else:
        s.define(node.output, lambda index: _biased(s, node, index[channel_axis], plain(index)))


@lowers(ops.Conv)
def conv(s: Scheduler, op: ops.Conv, node: Node) -> None:
    x, weight = node.inputs[:2]
    w, inputs = op.window, weight.shape[1]

    def plain(index: Shape) -> Expr:
        image, channel, *positions = index
        first_input = channel // (weight.shape[0] // op.groups) * inputs

        def tap(axis: int, cell: Size) -> Size:
            return (cell + w.before[axis] - positions[axis] * w.stride[axis]) // w.dilation[axis]

        def term(place: Shape) -> Expr:
            *cells, c = place
            taps = map(tap, range(len(cells)), cells)
            return s.read(x)((image, first_input + c, *cells)) * s.read(weight)((channel, c, *taps))

        cells = [cells_inside(w, axis, at, x.shape[axis + 2]) for axis, at in enumerate(positions)]
        return fold_cells("add", [*cells, (0, inputs, 1)], term)

    _define(s, node, 1, lambda finish: convolution.launch(s, op, node, finish), plain)


@lowers(ops.Linear)
def linear(s: Scheduler, _: ops.Linear, node: Node) -> None:
    x, weight = node.inputs[:2]

    def plain(index: Shape) -> Expr:
        left, right = s.read(x), s.read(weight)
        return loops.fold(
            "add", x.shape[-1], lambda k: left((*index[:-1], k)) * right((index[-1], k))
        )

    _define(s, node, -1, lambda finish: matrix.linear(s, x, x.rank - 1, weight, finish), plain)


@lowers(ops.Matmul)
def matmul(s: Scheduler, _: ops.Matmul, node: Node) -> None:
    left, right = node.inputs

    def plain(index: Shape) -> Expr:
        *batch, m, n = index
        a, b = s.read(left), s.read(right)
        return loops.fold("add", left.shape[-1], lambda k: a((*batch, m, k)) * b((*batch, k, n)))

    _define(s, node, -1, lambda finish: matrix.batched(s, left, right, finish), plain)


@lowers(Attention)
def attend(s: Scheduler, op: Attention, node: Node) -> None:
    kernel = lone_query if lone_query.suits(s, op, node) else attention
    s.define_by_kernel(node.output, lambda finish: kernel.launch(s, op, node, finish))


@lowers(LowPrecisionConv, LowPrecisionLinear)
def narrow_layer(s: Scheduler, op: LowPrecisionConv | LowPrecisionLinear, node: Node) -> None:
    s.define_by_kernel(node.output, lambda finish: narrow.launch(s, op, node, finish))


@lowers(BlockQuantisedLinear)
def block_quantised_linear(s: Scheduler, op: BlockQuantisedLinear, node: Node) -> None:
    launch = _with_bias(s, node, -1, lambda finish: grouped.launch(s, op, node, finish))
    s.define_by_kernel(node.output, launch)
