"""Sorting: a loop nest turns any dtype into int64 keys, and one kernel orders those."""

from castiron._ir import ops
from castiron._ir.graph import Node
from castiron._ir.sizes import product, upper
from castiron._lower import loops
from castiron._lower.loops import Expr, apply
from castiron._lower.lowering.registry import lowers
from castiron._lower.memory import inverse, row_major, temporary, with_innermost
from castiron._lower.requests import Sort
from castiron._lower.scheduler import Scheduler
from castiron._support.dtypes import FLOATS, DType

_LARGEST_KEY = 2**63 - 1


@lowers(ops.Argsort)
def argsort(s: Scheduler, op: ops.Argsort, node: Node) -> None:
    (x,), read = node.inputs, s.read(node.inputs[0])
    order = with_innermost(row_major(x.rank), op.axis)
    keys = temporary(DType.int64, x.shape, order)
    if upper(product(node.output.shape)) <= 0:
        s.views[node.output] = temporary(DType.int64, node.output.shape, order)
        return
    flip = -1 if op.descending else 0
    s.fill([keys], lambda index: [apply("bitwise_xor", _key(read(index)), flip)], "sort keys")
    places = s.add_index_kernel(Sort(keys.permute(order), op.count))
    s.views[node.output] = places.permute(inverse(order))


def _key(x: Expr) -> Expr:
    """An integer that orders as `x` does, with NaN last and the two zeros equal."""
    if x.dtype not in FLOATS:
        return loops.cast(x, DType.int64)
    bits = loops.bitcast(loops.cast(x, DType.float64) + 0.0, DType.int64)
    key = apply("where", apply("lt", bits, 0), apply("bitwise_xor", bits, _LARGEST_KEY), bits)
    return apply("where", apply("ne", x, x), _LARGEST_KEY, key)
