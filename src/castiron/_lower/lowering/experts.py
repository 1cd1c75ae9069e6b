"""A product indexed by expert: by a kernel where there is one, or else by plain loops."""

from castiron._ir.experts import (
    BlockQuantisedIndexedLinear,
    IndexedLinear,
    LowPrecisionIndexedLinear,
)
from castiron._ir.graph import Node
from castiron._ir.sizes import Shape, Size
from castiron._lower import loops
from castiron._lower.loops import Expr
from castiron._lower.lowering.indexing import checked_index
from castiron._lower.lowering.registry import lowers
from castiron._lower.memory import temporary
from castiron._lower.requests import IndexedGemm
from castiron._lower.scheduler import Scheduler
from castiron._support.dtypes import DType


@lowers(IndexedLinear, LowPrecisionIndexedLinear, BlockQuantisedIndexedLinear)
def indexed_linear(s: Scheduler, op: IndexedLinear, node: Node) -> None:
    x, weights, given, *scales = node.inputs
    count, experts = weights.shape[0], temporary(DType.int32, given.shape)

    def expert(index: Shape) -> list[Expr]:
        found, fits, fault = checked_index(s.read(given)(index), count, op.wraps)
        return [loops.cast(loops.require(found, fits, fault), DType.int32)]

    def plain(index: Shape) -> Expr:
        row, column = index
        own = loops.as_index(loops.load(experts, (row,)), count)

        def term(k: Size) -> Expr:
            return s.read(x)((row, k)) * loops.cast(s.read(weights)((own, column, k)), x.dtype)

        return loops.reduce("add", x.shape[1], term)

    s.fill([experts], expert, "check experts")  # a kernel cannot fail
    request = IndexedGemm(op, x, (weights, *scales), experts, s.destination(node.output))
    if result := s.add_indexed_gemm(request):
        s.views[node.output] = result
    else:
        s.define(node.output, plain)
