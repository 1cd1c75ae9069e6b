"""The rotation of rows, as butterflies between whole vectors."""

from collections.abc import Sequence

from castiron._ir.graph import Node
from castiron._ir.quantised import Rotate
from castiron._ir.sizes import Shape
from castiron._lower.loops import Expr, apply
from castiron._lower.lowering.registry import lowers
from castiron._lower.scheduler import Scheduler


@lowers(Rotate)
def rotate(s: Scheduler, op: Rotate, node: Node) -> None:
    read, to = s.read(node.inputs[0]), s.destination(node.output)
    axis, length = node.output.rank - 1, node.output.shape[-1] // op.parts
    starts = [part * length for part in range(op.parts)]

    def elements(index: Shape) -> list[Expr]:
        parts = (read((*index[:-1], start + index[-1])) for start in starts)
        signed = zip(parts, op.signs, strict=True)
        return _butterflies([x if sign > 0 else apply("neg", x) for x, sign in signed])

    s.views[node.output] = to
    s.fill([to.slice(axis, start, length) for start in starts], elements)


def _butterflies(terms: Sequence[Expr]) -> list[Expr]:
    if not (half := len(terms) // 2):
        return list(terms)
    pairs = list(zip(_butterflies(terms[:half]), _butterflies(terms[half:]), strict=True))
    return [a + b for a, b in pairs] + [a - b for a, b in pairs]
