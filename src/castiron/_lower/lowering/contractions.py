"""Convolutions, GEMMs and attention: by a kernel where there is one, or else by plain loops."""

from castiron._ir import ops
from castiron._ir.attention import Attention, Bfloat16Attention
from castiron._ir.graph import Node
from castiron._ir.int16 import Int16Conv, Int16Layer, Int16Linear
from castiron._ir.quantised import (
    BlockQuantisedLinear,
    LowPrecisionConv,
    LowPrecisionLinear,
    WeightOnlyLinear,
)
from castiron._ir.sizes import Shape, Size
from castiron._lower import loops, requests
from castiron._lower.fusion import has_kernel
from castiron._lower.loops import Expr, Reader
from castiron._lower.lowering.registry import lowers
from castiron._lower.lowering.windows import cells_inside, reduce_cells
from castiron._lower.scheduler import Bias, Scheduler


def _bias(s: Scheduler, node: Node, axis: int) -> Bias:
    if len(node.inputs) < 3:
        return lambda _, x: x
    return lambda index, x: x + s.read(node.inputs[2])((index[axis],))


def _define(s: Scheduler, node: Node, axis: int, request: requests.Request, plain: Reader) -> None:
    bias = _bias(s, node, axis)
    if has_kernel(node):
        s.define_by_kernel(node.output, request, bias)
    else:
        s.define(node.output, lambda index: bias(index, plain(index)))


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
        return reduce_cells("add", [*cells, (0, inputs, 1)], term)

    windowed = requests.Convolution(op, x, weight, node.output)
    _define(s, node, 1, requests.Gemm(x, 1, weight) if op.is_pointwise else windowed, plain)


@lowers(ops.Linear)
def linear(s: Scheduler, _: ops.Linear, node: Node) -> None:
    x, weight = node.inputs[:2]

    def plain(index: Shape) -> Expr:
        left, right = s.read(x), s.read(weight)
        return loops.reduce(
            "add", x.shape[-1], lambda k: left((*index[:-1], k)) * right((index[-1], k))
        )

    _define(s, node, -1, requests.Gemm(x, x.rank - 1, weight), plain)


@lowers(ops.Matmul)
def matmul(s: Scheduler, _: ops.Matmul, node: Node) -> None:
    left, right = node.inputs

    def plain(index: Shape) -> Expr:
        *batch, m, n = index
        a, b = s.read(left), s.read(right)
        return loops.reduce("add", left.shape[-1], lambda k: a((*batch, m, k)) * b((*batch, k, n)))

    _define(s, node, -1, requests.BatchedGemm(left, right), plain)


@lowers(Attention, Bfloat16Attention)
def attend(s: Scheduler, op: Attention, node: Node) -> None:
    s.define_by_kernel(node.output, requests.FusedAttention(op, node.inputs))


@lowers(LowPrecisionConv, LowPrecisionLinear)
def low_precision(s: Scheduler, op: LowPrecisionConv | LowPrecisionLinear, node: Node) -> None:
    x, weight, bias, scale = node.inputs
    request = requests.LowPrecisionLayer(op, x, weight, bias, scale, node.output)
    s.define_by_kernel(node.output, request)


@lowers(Int16Conv, Int16Linear)
def int16_layer(s: Scheduler, op: Int16Layer, node: Node) -> None:
    x, weight, _, scales, gains = node.inputs
    request = requests.Int16Gemm(op, x, weight, scales, gains)
    s.define_by_kernel(node.output, request, _bias(s, node, op.channel_axis))


@lowers(BlockQuantisedLinear)
def block_quantised_linear(s: Scheduler, op: BlockQuantisedLinear, node: Node) -> None:
    x, weight, _, scales = node.inputs
    request = requests.BlockQuantisedGemm(op, x, weight, scales)
    s.define_by_kernel(node.output, request, _bias(s, node, -1))


@lowers(WeightOnlyLinear)
def weight_only_linear(s: Scheduler, op: WeightOnlyLinear, node: Node) -> None:
    x, weight, _, scales, shifts = node.inputs
    request = requests.WeightOnlyGemm(op, x, weight, scales, shifts)
    s.define_by_kernel(node.output, request, _bias(s, node, -1))
