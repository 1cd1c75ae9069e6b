"""What each operator needs of its operands' sizes.

PyTorch traces as if no dynamic size were 0 or 1, and records no guard for what follows from that:
`x[:2]` gets two rows however few `x` has. So nothing that a kernel relies on is taken on trust.
"""

from collections.abc import Iterable, Iterator

from castiron._ir import ops
from castiron._ir.attention import Attention
from castiron._ir.conditions import at_most, either, equal
from castiron._ir.graph import Node
from castiron._ir.sizes import Shape, Size, dot, product
from castiron._support.dtypes import DType

Requirement = tuple[Size, str]  # a condition, and how to say it


def same(left: Size, right: Size) -> Requirement:
    return equal(left, right), f"{left} == {right}"


def fits(part: Size, whole: Size) -> Requirement:
    return at_most(part, whole), f"{part} <= {whole}"


def requirements(node: Node) -> Iterator[Requirement]:
    op, shapes, result = node.op, [x.shape for x in node.inputs], node.outputs[0].shape
    yield from (fits(0, size) for size in result)
    match op:
        case ops.Pointwise() | ops.Expand():
            for shape in shapes:
                yield from _broadcasts(shape, result)
        case ops.Reshape():
            yield same(product(shapes[0]), product(result))
        case ops.Slice():
            yield from _inside(op.start, op.length, op.step, shapes[0][op.axis])
        case ops.SliceScatter():
            yield from _inside(op.start, shapes[1][op.axis], op.step, result[op.axis])
            yield from _alike(shapes[1], result, but=op.axis)
        case ops.Concat():
            for shape in shapes:
                yield from _alike(shape, result, but=op.axis)
        case ops.Gather():
            for shape in shapes[1:]:
                yield from _broadcasts(shape, result)
        case ops.Scatter():
            for axis, size in enumerate(shapes[1]):
                if axis not in op.axes and result[axis] != 1:  # which broadcasts, as in a gather
                    yield fits(size, result[axis])
            for shape in shapes[2:]:
                yield from _broadcasts(shape, shapes[1])
        case ops.Argsort():
            yield fits(op.count, shapes[0][op.axis])
        case ops.AsStrided():
            last = op.start + dot((size - 1 for size in op.shape), op.strides)
            holds, text = fits(last + 1, shapes[0][0])
            yield either(equal(product(op.shape), 0), holds), text
        case Attention():
            (*_, rows, width), keys, values, *masks = shapes
            yield from (same(width, keys[-1]), same(keys[-2], values[-2]))
            for shape in shapes:
                yield from _broadcasts(shape[:-2], result[:-2])
            for shape in masks:
                yield from _broadcasts(shape[-2:], (rows, keys[-2]))
        case ops.Pad():
            for before, size, after in zip(op.before, shapes[0], op.after, strict=True):
                if op.mode == "reflect" and (before or after):
                    yield from (fits(before + 1, size), fits(after + 1, size))
                elif op.mode != "constant" and (before or after):
                    yield fits(1, size)
        case ops.Reduce() if op.kind not in ("sum", "mean", "prod", "var", "std"):
            if node.output.dtype != DType.bool:
                yield from (fits(1, shapes[0][axis]) for axis in op.axes)
        case ops.Conv() | ops.ConvTranspose() | ops.Pool() | ops.Resample():
            yield from (fits(1, size) for size in (*shapes[0][2:], *result[2:]))
        case ops.Linear():
            yield same(shapes[0][-1], shapes[1][1])
        case ops.Matmul():
            yield same(shapes[0][-1], shapes[1][-2])


def _inside(start: Size, length: Size, step: int, size: Size) -> Iterator[Requirement]:
    first, last = (start, start + (length - 1) * step)[:: 1 if step > 0 else -1]
    for holds, text in (fits(0, first), fits(last + 1, size)):
        yield either(equal(length, 0), holds), text


def _broadcasts(shape: Shape, result: Shape) -> Iterator[Requirement]:
    pairs = zip(reversed(shape), reversed(result), strict=False)
    return (same(size, wanted) for size, wanted in pairs if size != 1)


def _alike(left: Iterable[Size], right: Iterable[Size], but: int) -> Iterator[Requirement]:
    return (same(*pair) for axis, pair in enumerate(zip(left, right, strict=True)) if axis != but)
