"""Decides which values never reach memory, because the step that reads them computes them."""

from collections import Counter
from dataclasses import dataclass

from castiron._ir import ops
from castiron._ir.graph import Graph, Node, Value
from castiron._support.dtypes import FLOATS, DType

INTEGER_DIVISIONS = frozenset({"floor_divide", "trunc_divide", "remainder", "fmod"})

_MOST_FUSED = 40  # nodes in one step; this bounds the size of its code


@dataclass(frozen=True)
class _Use:
    root: Value  # the stored value whose step reads it
    # The nearest reader that moves elements about, if any. Uses that agree on both read the same
    # element at the same time, and so share one computation.
    through: Node | None = None


def has_kernel(node: Node) -> bool:
    empty = any(0 in value.shape for value in (*node.inputs, *node.outputs))
    return node.op.is_matmul and node.output.dtype == DType.float32 and not empty


def find_roots(graph: Graph) -> dict[Value, Value]:
    """Map each fused value to the stored value in whose step it is computed.

    A step holds at most one kernel. The rest of the step is then that kernel's epilogue.
    """
    fused: dict[Value, _Use] = {}
    members: Counter[Value] = Counter()
    with_kernel: set[Value] = set()
    unfit_for_kernel: set[Value] = set()

    for node in reversed(graph.nodes):
        value = node.outputs[0]
        uses = {user and _use(user, value, fused) for user in graph.users[value]}
        use = uses.pop() if len(uses) == 1 and len(node.outputs) == 1 else None
        if use and members[use.root] < _MOST_FUSED:
            if has_kernel(node):
                joins = not (use.through or use.root in with_kernel or use.root in unfit_for_kernel)
            else:
                joins = _suits_epilogue(node) or (
                    node.op.is_fusible and use.root not in with_kernel
                )
            if joins:
                fused[value] = use
                members[use.root] += 1
        root = fused[value].root if value in fused else value
        if has_kernel(node):
            with_kernel.add(root)
        elif not _suits_epilogue(node):
            unfit_for_kernel.add(root)
    return {value: use.root for value, use in fused.items()}


def _use(user: Node, value: Value, fused: dict[Value, _Use]) -> _Use | None:
    """How `user` reads `value`; None if it reads elements more than once, or needs memory."""
    op, result = user.op, user.outputs[0]
    own = fused.get(result, _Use(result))
    if op.is_elementwise:
        return own if value.shape == result.shape else None
    if isinstance(op, ops.BatchNorm):
        return own if value not in user.inputs[1:] else None
    if isinstance(op, ops.Reduce) and op.ranked_axis is None:
        return _Use(own.root, user)
    if result in fused and op.source_index((0,) * result.rank, *user.types) is not None:
        return None if isinstance(op, ops.Expand) else _Use(own.root, user)
    return None


def _suits_epilogue(node: Node) -> bool:
    """Whether it is cheap for one element, and cannot fail."""
    may_fail = node.op.name in INTEGER_DIVISIONS and node.output.dtype not in FLOATS
    return node.op.is_cheap and not may_fail
