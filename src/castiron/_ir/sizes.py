"""Integer expressions over bounded symbols. Tensor sizes, strides and loop indices all use them.

An expression is kept as a polynomial in atoms, so equal ones compare equal and terms cancel.
There is no remainder atom: `a % b` is `a - b * (a // b)`, which makes an index that was split
and joined again collapse to the original. Whatever is constant is a plain `int`.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeAlias

_serials = itertools.count()


class Symbolic:
    """An integer that is not known until the program runs."""

    @property
    def bounds(self) -> tuple[int, int]:
        raise NotImplementedError

    @property
    def symbols(self) -> frozenset[Symbol]:
        raise NotImplementedError

    def __add__(self, other: Size) -> Size:
        return _collect((*terms(self), *terms(other)))

    def __mul__(self, other: Size) -> Size:
        return _collect(
            (tuple(sorted(left + right, key=_atom_key)), a * b)
            for left, a in terms(self)
            for right, b in terms(other)
        )

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return _floor_divide(self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return _floor_divide(other, self)

    def __mod__(self, other: Size) -> Size:
        return self - other * (self // other)

    def __rmod__(self, other: Size) -> Size:
        return other - self * (other // self)

    def __repr__(self) -> str:
        return render(self, str)


class Atom(Symbolic):
    """A factor that the polynomial cannot look into."""

    @property
    def key(self) -> tuple[Any, ...]:
        """Orders atoms the same way in every process, so that generated code is reproducible."""
        raise NotImplementedError


Size: TypeAlias = int | Symbolic
Shape: TypeAlias = tuple[Size, ...]
Monomial: TypeAlias = tuple[Atom, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Symbol(Atom):
    name: str
    lower: int
    upper: int
    serial: int = field(default_factory=lambda: next(_serials), init=False)

    @property
    def bounds(self) -> tuple[int, int]:
        return self.lower, self.upper

    @property
    def symbols(self) -> frozenset[Symbol]:
        return frozenset((self,))

    @property
    def key(self) -> tuple[Any, ...]:
        return (0, self.serial)

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True, repr=False)
class Operation(Atom):
    """`floor_div`, whose right side is positive, `min` or `max`."""

    function: str
    left: Size
    right: Size

    @cached_property
    def bounds(self) -> tuple[int, int]:
        left, right = bounds(self.left), bounds(self.right)
        if self.function == "floor_div":
            corners = [a // max(b, 1) for a in left for b in right]
            return min(corners), max(corners)
        pick = min if self.function == "min" else max
        return pick(left[0], right[0]), pick(left[1], right[1])

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        return symbols(self.left) | symbols(self.right)

    @cached_property
    def key(self) -> tuple[Any, ...]:
        return (1, self.function, _size_key(self.left), _size_key(self.right))

    def __str__(self) -> str:
        return f"{self.function}({self.left}, {self.right})"


@dataclass(frozen=True, repr=False)
class Polynomial(Symbolic):
    terms: tuple[tuple[Monomial, int], ...]

    @cached_property
    def bounds(self) -> tuple[int, int]:
        lowest = highest = 0
        for monomial, factor in self.terms:
            low = high = factor
            for atom in monomial:
                corners = [a * b for a in (low, high) for b in atom.bounds]
                low, high = min(corners), max(corners)
            lowest, highest = lowest + low, highest + high
        return lowest, highest

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        return frozenset().union(*(atom.symbols for atom in atoms(self)))


def terms(size: Size) -> tuple[tuple[Monomial, int], ...]:
    if isinstance(size, Polynomial):
        return size.terms
    if isinstance(size, Atom):
        return (((size,), 1),)
    if not isinstance(size, int):
        raise TypeError(f"{size!r} is not a size")
    return (((), size),) if size else ()


def atoms(size: Size) -> Iterator[Atom]:
    return (atom for monomial, _ in terms(size) for atom in monomial)


def symbols(size: Size) -> frozenset[Symbol]:
    return frozenset() if isinstance(size, int) else size.symbols


def bounds(size: Size) -> tuple[int, int]:
    """The least and greatest value. Never too tight, but may be loose where terms are related."""
    return (size, size) if isinstance(size, int) else size.bounds


def lower(size: Size) -> int:
    return bounds(size)[0]


def upper(size: Size) -> int:
    return bounds(size)[1]


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def dot(left: Iterable[Size], right: Iterable[Size]) -> Size:
    return _collect(term for a, b in zip(left, right, strict=True) for term in terms(a * b))


def ceil_div(size: Size, divisor: Size) -> Size:
    return (size + divisor - 1) // divisor


def round_up(size: Size, multiple: int) -> Size:
    return ceil_div(size, multiple) * multiple


def minimum(left: Size, right: Size) -> Size:
    low, high = bounds(left - right)
    return left if high <= 0 else right if low >= 0 else Operation("min", left, right)


def maximum(left: Size, right: Size) -> Size:
    low, high = bounds(left - right)
    return left if low >= 0 else right if high <= 0 else Operation("max", left, right)


def clamp(size: Size, low: Size, high: Size) -> Size:
    return minimum(maximum(size, low), high)


def unflatten(flat: Size, shape: Sequence[Size]) -> Shape:
    """The row-major index of the element that comes `flat`-th in `shape`."""
    index: list[Size] = [0] * len(shape)
    moving = [axis for axis, extent in enumerate(shape) if extent != 1]
    for axis in reversed(moving[1:]):
        flat, index[axis] = flat // shape[axis], flat % shape[axis]
    if moving:
        index[moving[0]] = flat
    return tuple(index)


def slope(size: Size, symbol: Symbol) -> Size | None:
    """How much `size` grows when `symbol` grows by one, or None where that is not steady."""
    found = []
    for monomial, factor in terms(size):
        moving = [atom for atom in monomial if symbol in atom.symbols]
        if moving == [symbol]:
            found.append((tuple(atom for atom in monomial if atom is not symbol), factor))
        elif moving:
            return None
    return _collect(found)


def substitute(size: Size, values: Mapping[Symbol, Size]) -> Size:
    if symbols(size).isdisjoint(values):
        return size
    if isinstance(size, Symbol):
        return values[size]
    if isinstance(size, Operation):
        left, right = substitute(size.left, values), substitute(size.right, values)
        if size.function == "floor_div":
            return left // right
        return minimum(left, right) if size.function == "min" else maximum(left, right)
    return dot(
        (product(substitute(atom, values) for atom in monomial) for monomial, _ in terms(size)),
        (factor for _, factor in terms(size)),
    )


def render(size: Size, spell: Callable[[Atom], str]) -> str:
    """Write `size` as arithmetic, with each atom as `spell` gives it."""
    text = ""
    for monomial, factor in sorted(terms(size), key=lambda term: not term[0]):
        factors = [spell(atom) for atom in monomial]
        if abs(factor) != 1 or not factors:
            factors.append(str(abs(factor)))
        sign = (" - " if factor < 0 else " + ") if text else ("-" if factor < 0 else "")
        text += sign + " * ".join(factors)
    return text or "0"


def _atom_key(atom: Atom) -> tuple[Any, ...]:
    return atom.key


def _size_key(size: Size) -> tuple[Any, ...]:
    return tuple((tuple(map(_atom_key, monomial)), factor) for monomial, factor in terms(size))


def _collect(addends: Iterable[tuple[Monomial, int]]) -> Size:
    sums: dict[Monomial, int] = {}
    for monomial, factor in addends:
        sums[monomial] = sums.get(monomial, 0) + factor
    kept = [(monomial, factor) for monomial, factor in sums.items() if factor]
    match kept:
        case []:
            return 0
        case [((), constant)]:
            return constant
        case [((atom,), 1)]:
            return atom
    return Polynomial(tuple(sorted(kept, key=lambda term: tuple(map(_atom_key, term[0])))))


def _floor_divide(size: Size, divisor: Size) -> Size:
    if divisor == 0:  # only an index into an empty tensor, which is never used
        return 0
    assert upper(divisor) > 0, f"{size} // {divisor}"
    whole, rest = _split_multiple(size, divisor)
    if isinstance(divisor, int):
        common = math.gcd(divisor, *(factor for monomial, factor in terms(rest) if monomial))
        rest = _collect((monomial, factor // common) for monomial, factor in terms(rest))
        divisor //= common
    if isinstance(rest, Operation) and rest.function == "floor_div":
        return whole + rest.left // (rest.right * divisor)
    quotient = Operation("floor_div", rest, divisor)
    low, high = quotient.bounds
    return whole + (low if low == high else quotient)


def _split_multiple(size: Size, divisor: Size) -> tuple[Size, Size]:
    """Return `whole` and `rest` such that `size == whole * divisor + rest`."""
    leading, leading_factor = max(terms(divisor), key=lambda term: len(term[0]))
    multiples = []
    for monomial, factor in terms(size):
        others = list(monomial)
        for atom in leading:
            if atom in others:
                others.remove(atom)
        divides = len(others) == len(monomial) - len(leading)
        if divides and (factor % leading_factor == 0 or not monomial):
            multiples.append((tuple(others), factor // leading_factor))
    whole = _collect(multiples)
    return whole, size - whole * divisor
