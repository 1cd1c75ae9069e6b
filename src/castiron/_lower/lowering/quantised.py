"""Quantisation, and lookups in block-quantised tables."""

from castiron._ir.graph import Node
from castiron._ir.quantised import BlockQuantisedGather, Dequantize, Quantize
from castiron._ir.sizes import Shape
from castiron._lower import loops
from castiron._lower.loops import Expr, Literal, apply
from castiron._lower.lowering.elements import broadcast_reader
from castiron._lower.lowering.indexing import Places
from castiron._lower.lowering.registry import lowers
from castiron._lower.scheduler import Scheduler
from castiron._support.dtypes import DType


@lowers(Quantize)
def quantize(s: Scheduler, op: Quantize, node: Node) -> None:
    readers = [broadcast_reader(s, operand, node.output) for operand in node.inputs]

    def element(index: Shape) -> Expr:
        x, scale, zero = (read(index) for read in readers)
        whole = apply("quantize", x * apply("reciprocal", scale), zero, op.low, op.high)
        return loops.Apply(op.dtype, "exact_cast", (whole,))

    s.define(node.output, element)


@lowers(Dequantize)
def dequantize(s: Scheduler, _: Dequantize, node: Node) -> None:
    readers = [broadcast_reader(s, operand, node.output) for operand in node.inputs]

    def element(index: Shape) -> Expr:
        q, scale, zero = (read(index) for read in readers)
        whole = loops.cast(q, DType.float32)
        return (whole if isinstance(zero, Literal) and zero.value == 0 else whole - zero) * scale

    s.define(node.output, element)


@lowers(BlockQuantisedGather)
def block_quantised_gather(s: Scheduler, op: BlockQuantisedGather, node: Node) -> None:
    table, indices, scales = node.inputs
    read, places = s.read_table(table, scales), Places(s, op, table, [indices], node.output)

    def element(index: Shape) -> Expr:
        place, checked = places.at(index)
        value = read(place)
        return checked(value, value)

    s.define(node.output, element)
