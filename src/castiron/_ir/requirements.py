"""Conditions that operators put on their operands' sizes.

PyTorch traces as if no dynamic size were 0 or 1, and records no guard for what follows from that:
`x[:2]` gets two rows however few `x` has. So nothing that a kernel relies on is taken on trust.
"""

from collections.abc import Iterable, Iterator

from castiron._ir.conditions import at_most, either, equal
from castiron._ir.sizes import Shape, Size

Requirement = tuple[Size, str]  # a condition, and how to say it


def same(left: Size, right: Size) -> Requirement:
    return equal(left, right), f"{left} == {right}"


def fits(part: Size, whole: Size) -> Requirement:
    return at_most(part, whole), f"{part} <= {whole}"


def inside(start: Size, length: Size, step: int, size: Size) -> Iterator[Requirement]:
    first, last = (start, start + (length - 1) * step)[:: 1 if step > 0 else -1]
    for holds, text in (fits(0, first), fits(last + 1, size)):
        yield either(equal(length, 0), holds), text


def broadcasts(shape: Shape, result: Shape) -> Iterator[Requirement]:
    pairs = zip(reversed(shape), reversed(result), strict=False)
    return (same(size, wanted) for size, wanted in pairs if size != 1)


def alike(left: Iterable[Size], right: Iterable[Size], but: int) -> Iterator[Requirement]:
    return (same(*pair) for axis, pair in enumerate(zip(left, right, strict=True)) if axis != but)
