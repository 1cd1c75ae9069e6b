"""Writes loop-form expressions as C statements, each in the outermost loop that can hold it."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field

from castiron._backends.cpu.codegen import spelling
from castiron._backends.cpu.vectors import has_vector_form
from castiron._ir.sizes import Atom, Operation, Size, Symbol, lower, render, slope
from castiron._lower import loops
from castiron._lower.loops import Expr
from castiron._lower.memory import Memory
from castiron._support.dtypes import HALVES, DType

_REALS = (DType.float32, DType.float64)


@dataclass(eq=False)
class Scope:
    """The body of a function or loop. In one that steps by vectors, `lanes` of them count."""

    parent: Scope | None = None
    indices: dict[Symbol, str] = field(default_factory=dict)
    vector: Symbol | None = None
    lanes: str = "LANES"
    lane: str | None = None  # the counter, if this is a loop over its parent's lanes
    lines: list[str] = field(default_factory=list)
    known: dict[Expr | str, str] = field(default_factory=dict)

    def inner(self, index: Symbol, name: str, lanes: str | None = None) -> Scope:
        if lanes is None:
            return Scope(self, {index: name}, self.vector, self.lanes)
        return Scope(self, {index: name}, index, lanes)

    def outermost_with(self, symbols: frozenset[Symbol]) -> Scope:
        is_here = self.parent is None or not symbols.isdisjoint(self.indices)
        return self if is_here or self.parent is None else self.parent.outermost_with(symbols)

    def is_vector(self, expr: Expr) -> bool:
        return self.vector in expr.free


class Writer:
    """Writes one step's code, and gathers the pointers and sizes that must be passed to it."""

    def __init__(self, lanes: int, faults: list[str]) -> None:
        self.lanes = lanes
        self.memories: dict[Memory, str] = {}
        self.written: set[Memory] = set()
        self.sizes: dict[Symbol, str] = {}
        self.prefix = ""  # put before each of those, where they come in a struct
        self._faults = faults
        self._numbers = itertools.count()

    def fresh(self, stem: str) -> str:
        return f"{stem}{next(self._numbers)}"

    def pointer(self, memory: Memory) -> str:
        return self.prefix + self.memories.setdefault(memory, f"m{len(self.memories)}")

    def fault(self, message: str) -> int:
        if message not in self._faults:
            self._faults.append(message)
        return self._faults.index(message) + 1

    def size(self, size: Size, scope: Scope) -> str:
        return render(size, lambda atom: self._atom(atom, scope))

    def value(self, expr: Expr, scope: Scope) -> str:
        if isinstance(expr, loops.Literal):
            return spelling.literal(expr.value, expr.dtype)
        scope = scope.outermost_with(expr.free)
        if expr not in scope.known:
            scope.known[expr] = self._computed(expr, scope)
        return scope.known[expr]

    def vector(self, expr: Expr, scope: Scope) -> str:
        name = self.value(expr, scope)
        return name if scope.is_vector(expr) else spelling.splat(name, expr.dtype)

    def store(self, store: loops.Store, scope: Scope) -> None:
        self.written.add(store.memory)
        place = loops.Load(store.value.dtype, store.memory, store.index)
        if scope.vector and not has_vector_form(place, scope.vector):
            return self._for_each_lane(scope, lambda body: self.store(store, body))
        pointer, index = self.pointer(store.memory), self.size(store.index, scope)
        if scope.vector is None:
            value = spelling.to_memory(self.value(store.value, scope), store.value.dtype)
            scope.lines.append(f"{pointer}[{index}] = {value};")
            return
        value = self.vector(_unrounded(store.value), scope)
        pitch = self.pitch(store.index, scope.vector, scope)
        place_text = f"{pointer} + ({index})"
        call = spelling.vector_access("store", place.dtype, place_text, pitch, value, scope.lanes)
        scope.lines.append(f"{call};")

    def pitch(self, index: Size, along: Symbol, scope: Scope) -> str:
        step = slope(index, along)
        assert step is not None
        return self.size(step, scope)

    def _atom(self, atom: Atom, scope: Scope) -> str:
        if isinstance(atom, loops.Computed):
            return self.value(atom.value, scope)
        if isinstance(atom, Operation):
            function = atom.function
            if function == "floor_div" and lower(atom.left) >= 0 and lower(atom.right) > 0:
                function = "quotient"
            return f"{function}({self.size(atom.left, scope)}, {self.size(atom.right, scope)})"
        assert isinstance(atom, Symbol)
        if name := scope.outermost_with(atom.symbols).indices.get(atom):
            return name
        return self.prefix + self.sizes.setdefault(atom, f"s{len(self.sizes)}")

    def _type(self, expr: Expr, scope: Scope) -> str:
        if scope.is_vector(expr):
            return spelling.vector_type(expr.dtype)
        return spelling.value_type(expr.dtype)

    def _computed(self, expr: Expr, scope: Scope) -> str:
        if scope.vector and scope.is_vector(expr) and not has_vector_form(expr, scope.vector):
            return self._lane_by_lane(expr, scope)
        if scope.lane and scope.parent and scope.parent.vector:
            is_arithmetic = expr.dtype in _REALS and not isinstance(expr, loops.Load)
            if is_arithmetic and has_vector_form(expr, scope.parent.vector):
                return f"{self.value(expr, scope.parent)}[{scope.lane}]"
        return self._defined(expr, scope)

    def _lane_by_lane(self, expr: Expr, scope: Scope) -> str:
        """A vector or a mask from scalar code, so that one such operation spares the others."""
        lanes = self.fresh("lanes")

        def fill(body: Scope) -> None:
            value = self.value(expr, body)
            body.lines.append(f"{lanes}[{body.lane}] = {value};")

        is_wide = expr.dtype == DType.float64
        scope.lines.append(f"{'double' if is_wide else 'float'} {lanes}[LANES] = {{0}};")
        self._for_each_lane(scope, fill)
        if is_wide:
            return f"load_float64({lanes}, 1, LANES)"
        return f"vec_to_bool(load({lanes}))" if expr.dtype == DType.bool else f"load({lanes})"

    def _for_each_lane(self, scope: Scope, fill: Callable[[Scope], None]) -> None:
        assert scope.vector
        lane, first = self.fresh("lane"), self.size(scope.vector, scope)
        body = Scope(scope, {scope.vector: f"({first} + {lane})"}, lane=lane)
        fill(body)
        head = f"LANEWISE for (int64_t {lane} = 0; {lane} < min({scope.lanes}, LANES); {lane}++)"
        scope.lines += spelling.block(head, body.lines)

    def _defined(self, expr: Expr, scope: Scope) -> str:
        declaration = f"const {self._type(expr, scope)} {{}} = {self._text(expr, scope)};"
        if declaration not in scope.known:
            scope.known[declaration] = self.fresh("v")
            scope.lines.append(declaration.format(scope.known[declaration]))
        return scope.known[declaration]

    def _text(self, expr: Expr, scope: Scope) -> str:
        match expr:
            case loops.Number():
                return self.size(expr.size, scope)
            case loops.Accumulator():
                return "sums[i]"
            case loops.Load():
                return self._load(expr, scope)
            case loops.Require():
                holds = self.value(expr.condition, scope)
                scope.lines.append(f"if (!{holds}) return {self.fault(expr.fault)};")
                return self.value(expr.value, scope)
            case loops.Apply(function="bitcast", arguments=(x,)):
                return spelling.bitcast(self.value(x, scope), x.dtype, expr.dtype)
            case loops.Apply(function="cast" | "exact_cast", arguments=(x,)) if scope.is_vector(
                expr
            ):
                return spelling.vector_cast(self.vector(x, scope), x.dtype, expr.dtype)
            case loops.Apply(function="cast" | "exact_cast", arguments=(x,)):
                return spelling.cast(self.value(x, scope), x.dtype, expr.dtype)
            case loops.Apply() if scope.is_vector(expr):
                vectors = (self.vector(x, scope) for x in expr.arguments)
                return spelling.vector_call(expr.function, vectors, expr.dtype)
            case loops.Apply():
                arguments = [self.value(x, scope) for x in expr.arguments]
                return spelling.scalar_call(expr.function, arguments, expr.arguments[-1].dtype)
        raise NotImplementedError(expr)

    def _load(self, load: loops.Load, scope: Scope) -> str:
        pointer, index = self.pointer(load.memory), self.size(load.index, scope)
        if not (scope.vector and scope.is_vector(load)):
            return spelling.from_memory(f"{pointer}[{index}]", load.dtype)
        pitch = self.pitch(load.index, scope.vector, scope)
        place = f"{pointer} + ({index})"
        return spelling.vector_access("load", load.dtype, place, pitch, scope.lanes)


def _unrounded(stored: Expr) -> Expr:
    """A vector's store rounds to half precision by itself."""
    match stored:
        case loops.Apply(dtype, "cast", (x,)) if dtype in HALVES and x.dtype == DType.float32:
            return x
    return stored
