"""The loop form: scalar expressions over loop indices. Whatever has no kernel is written in it.

Expressions form a DAG and compare by identity. Code generation computes each one in the outermost
loop that binds its indices, so sharing a node is all it takes to share its work.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from castiron._ir import sizes
from castiron._ir.ops import PREDICATES
from castiron._ir.sizes import Shape, Size, Symbol
from castiron._lower.memory import Memory, View
from castiron._support.dtypes import FLOATS, DType


@dataclass(frozen=True, eq=False)
class Expr:
    dtype: DType

    @property
    def operands(self) -> tuple[Expr, ...]:
        return ()

    @property
    def indices(self) -> tuple[Size, ...]:
        return ()

    @cached_property
    def free(self) -> frozenset[Symbol]:
        """The symbols that its value depends on."""
        parts = (*(x.free for x in self.operands), *map(sizes.symbols, self.indices))
        return frozenset().union(*parts)

    def __add__(self, other: Expr | float) -> Expr:
        return apply("add", self, other)

    def __sub__(self, other: Expr | float) -> Expr:
        return apply("sub", self, other)

    def __mul__(self, other: Expr | float) -> Expr:
        return apply("mul", self, other)

    def __truediv__(self, other: Expr | float) -> Expr:
        return apply("div", self, other)


@dataclass(frozen=True, eq=False)
class Literal(Expr):
    value: float


@dataclass(frozen=True, eq=False)
class Number(Expr):
    """An index or a size, as an int64."""

    size: Size

    @property
    def indices(self) -> tuple[Size, ...]:
        return (self.size,)


@dataclass(frozen=True, eq=False)
class Load(Expr):
    memory: Memory
    index: Size

    @property
    def indices(self) -> tuple[Size, ...]:
        return (self.index,)


@dataclass(frozen=True, eq=False)
class Reload(Load):
    """A load of what earlier iterations of the loops `after` may have stored. It stays in them."""

    after: tuple[Symbol, ...]

    @property
    def indices(self) -> tuple[Size, ...]:
        return (self.index, *self.after)


@dataclass(frozen=True, eq=False)
class Apply(Expr):
    """A Graph function, `cast`, `bitcast`, `mul_add`, or `exact_cast`, which loses nothing.

    `quantize(x, zero_point, low, high)` is the operator Quantize at a scale of one, as a float.
    """

    function: str
    arguments: tuple[Expr, ...]

    @property
    def operands(self) -> tuple[Expr, ...]:
        return self.arguments


@dataclass(frozen=True, eq=False)
class Require(Expr):
    """`value`, but only after `condition` is found to hold. If not, the step fails."""

    value: Expr
    condition: Expr
    fault: str

    @property
    def operands(self) -> tuple[Expr, ...]:
        return (self.value, self.condition)


@dataclass(frozen=True, eq=False)
class Reduce(Expr):
    """Combines `body` over `0 <= index < count` with `add`, `mul`, `maximum` or `minimum`.

    Those that have one index share a loop. A float64 sum may have float32 terms: it then adds a few
    of them in pairs before it widens, which is exact for equal terms, and as fast as a float32 sum.
    """

    function: str
    index: Symbol
    count: Size
    body: Expr

    @property
    def operands(self) -> tuple[Expr, ...]:
        return (self.body,)

    @property
    def indices(self) -> tuple[Size, ...]:
        return (self.count,)

    @cached_property
    def free(self) -> frozenset[Symbol]:
        outer = frozenset(symbol for symbol in self.body.free if self.index not in symbol.symbols)
        return outer | sizes.symbols(self.count)


@dataclass(frozen=True, eq=False)
class Accumulator(Expr):
    """What a kernel hands to its epilogue."""

    channel: Symbol

    @property
    def indices(self) -> tuple[Size, ...]:
        return (self.channel,)


@dataclass(frozen=True, eq=False, repr=False)
class Computed(Symbol):
    """An index that comes from data."""

    value: Expr = field(kw_only=True)

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        return self.value.free | {self}


@dataclass(frozen=True)
class Store:
    memory: Memory
    index: Size
    value: Expr


Reader = Callable[[Shape], Expr]  # gives a tensor's element at an index
Loops = list[tuple[Symbol, Size]]  # each one's index and count, outermost first


def loop_index(count: Size) -> Symbol:
    return Symbol("i", 0, max(sizes.upper(count) - 1, 0))


def load(view: View, index: Shape) -> Load:
    return Load(view.dtype, view.memory, sizes.dot(index, view.pitches))


def reload(view: View, index: Shape, after: Iterable[Size]) -> Reload:
    """The only way for a nest to read what it stores: a plain load may be hoisted out of a loop."""
    indices = tuple(i for i in after if isinstance(i, Symbol))
    return Reload(view.dtype, view.memory, load(view, index).index, indices)


def store(view: View, index: Shape, value: Expr) -> Store:
    assert value.dtype == view.dtype
    return Store(view.memory, load(view, index).index, value)


def number(size: Size, dtype: DType = DType.int64) -> Expr:
    return Literal(dtype, size) if isinstance(size, int) else cast(Number(DType.int64, size), dtype)


def cast(x: Expr, dtype: DType) -> Expr:
    return x if x.dtype == dtype else Apply(dtype, "cast", (x,))


def bitcast(x: Expr, dtype: DType) -> Expr:
    return Apply(dtype, "bitcast", (x,))


def require(value: Expr, condition: Expr, fault: str) -> Expr:
    return Require(value.dtype, value, condition, fault)


def apply(function: str, *operands: Expr | float) -> Expr:
    """Numbers take the dtype of the last expression."""
    dtype = [x for x in operands if isinstance(x, Expr)][-1].dtype
    arguments = tuple(x if isinstance(x, Expr) else Literal(dtype, x) for x in operands)
    return Apply(DType.bool if function in PREDICATES else dtype, function, arguments)


def as_index(value: Expr, count: Size) -> Size:
    """`value`, which must lie in `range(count)`, as an index."""
    return Computed("c", 0, max(sizes.upper(count) - 1, 0), value=cast(value, DType.int64))


def if_within(index: Size, count: Size, inside: Expr, outside: Expr) -> Expr:
    """Both sides are computed, so `inside` must be safe to read at any index."""
    if sizes.upper(index - count) >= 0:
        inside = apply("where", apply("lt", number(index), number(count)), inside, outside)
    if sizes.lower(index) < 0:
        inside = apply("where", apply("ge", number(index), 0), inside, outside)
    return inside


def reduce(function: str, count: Size, body: Callable[[Size], Expr]) -> Expr:
    return reduce_each(function, count, lambda index: [body(index)])[0]


def reduce_each(
    function: str, count: Size, bodies: Callable[[Size], Sequence[Expr]], dtype: DType | None = None
) -> list[Expr]:
    """Several in one loop. The bodies must depend on the same indices."""
    if count == 1:
        return [cast(body, dtype or body.dtype) for body in bodies(0)]
    index = loop_index(count)
    return [Reduce(dtype or body.dtype, function, index, count, body) for body in bodies(index)]


def identity(function: str, dtype: DType) -> Literal:
    """The element that a reduction starts from."""
    if function in ("add", "mul"):
        return Literal(dtype, int(function == "mul"))
    if dtype in FLOATS:
        low, high = -float("inf"), float("inf")
    elif dtype == DType.bool:
        low, high = 0, 1
    else:
        high = 2 ** (8 * dtype.itemsize - (dtype != DType.uint8)) - 1
        low = 0 if dtype == DType.uint8 else -high - 1
    return Literal(dtype, low if function == "maximum" else high)


def walk(stores: Iterable[Store | Expr]) -> Iterator[Expr]:
    """Every expression once, those inside indices too. A store's place counts as a load."""
    pending = [
        part
        for root in stores
        for part in (
            (root.value, Load(root.value.dtype, root.memory, root.index))
            if isinstance(root, Store)
            else (root,)
        )
    ]
    seen = set()
    while pending:
        if (expr := pending.pop()) in seen:
            continue
        seen.add(expr)
        yield expr
        pending += expr.operands
        for index in expr.indices:
            computed = (s for s in sizes.symbols(index) if isinstance(s, Computed))
            pending += (s.value for s in sorted(computed, key=lambda s: s.serial))


def substitute(
    stores: Iterable[Store], values: Mapping[Symbol, Size], swaps: Mapping[Expr, Expr] | None = None
) -> tuple[Store, ...]:
    """Replace indices with `values`, and whole expressions with their `swaps`."""
    done, known = dict(swaps or {}), dict(values)

    def visit(expr: Expr) -> Expr:
        if expr not in done:
            is_kept = not swaps and expr.free.isdisjoint(values)
            done[expr] = expr if is_kept else rebuild(expr)
        return done[expr]

    def place(size: Size) -> Size:
        computed = (s for s in sizes.symbols(size) if isinstance(s, Computed) and s not in known)
        for old in sorted(computed, key=lambda s: s.serial):
            if (new := visit(old.value)) is not old.value:
                known.setdefault(old, Computed(old.name, old.lower, old.upper, value=new))
            known.setdefault(old, old)
        return sizes.substitute(size, known)

    def rebuild(expr: Expr) -> Expr:
        operands, indices = tuple(map(visit, expr.operands)), tuple(map(place, expr.indices))
        if (operands, indices) == (expr.operands, expr.indices):
            return expr
        match expr:
            case Load():
                return replace(expr, index=indices[0])
            case Number():
                return replace(expr, size=indices[0])
            case Apply():
                return replace(expr, arguments=operands)
            case Require():
                return replace(expr, value=operands[0], condition=operands[1])
            case Reduce():
                return replace(expr, count=indices[0], body=operands[0])
        raise NotImplementedError(expr)

    return tuple(Store(s.memory, place(s.index), visit(s.value)) for s in stores)


def merge_loops(loops: Loops, stores: Sequence[Store]) -> tuple[Loops, Sequence[Store]]:
    """Join neighbouring loops that every address walks through as one."""
    merged: Loops = []
    for inner, count in loops:
        if merged and _walk_as_one(stores, merged[-1][0], inner, count):
            outer, outer_count = merged.pop()
            count *= outer_count
            whole = loop_index(count)
            stores, inner = substitute(stores, {outer: 0, inner: whole}), whole
        merged.append((inner, count))
    return merged, stores


def _walk_as_one(stores: Sequence[Store], outer: Symbol, inner: Symbol, count: Size) -> bool:
    for expr in walk(stores):
        for index in expr.indices:
            far, near = sizes.slope(index, outer), sizes.slope(index, inner)
            if near is None or far != near * count or (near and not isinstance(expr, Load)):
                return False
    return True
