"""Writes loop-form expressions for one thread of a GPU."""

import math
from collections import defaultdict
from collections.abc import Sequence

from castiron._backends.cpu.codegen import spelling
from castiron._backends.cpu.codegen.expressions import Scope, Writer
from castiron._backends.cpu.vectors import VECTOR_FUNCTIONS
from castiron._ir.ops import PREDICATES
from castiron._ir.sizes import Atom, Operation, Size, Symbol, bounds, lower, render, terms, upper
from castiron._lower.loops import Apply, Expr, Reduce, Require, Store, identity, walk
from castiron._support.dtypes import HALVES, DType

_IN_FLOAT32 = VECTOR_FUNCTIONS.keys() - PREDICATES - {"where"}
_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/"}
_BY_SPECIAL_UNITS = ("sigmoid", "silu")


def fits_32_bits(size: Size) -> bool:
    """Whether it does, and every sum and product on the way to it."""

    def magnitude(atom: Atom) -> int:
        return max(1, *map(abs, bounds(atom)))

    most = sum(abs(n) * math.prod(map(magnitude, atoms)) for atoms, n in terms(size))
    return most < 1 << 30


def index_type(count: Size) -> str:
    return "int32_t" if fits_32_bits(count) else "int64_t"


class ThreadWriter(Writer):
    """A team's threads, which are `pitch` apart, share the reductions of the outermost scope."""

    def __init__(
        self, stores: Sequence[Store], faults: list[str], team: int = 1, pitch: int = 1
    ) -> None:
        super().__init__(1, faults)
        self.may_fault = False
        self._team, self._pitch = team, pitch
        self._reductions: dict[Symbol, list[Reduce]] = defaultdict(list)
        for expr in walk(stores):
            if isinstance(expr, Reduce):
                self._reductions[expr.index].append(expr)

    def size(self, size: Size, scope: Scope) -> str:
        widening = "" if fits_32_bits(size) else "(int64_t)"
        return render(size, lambda atom: widening + self._atom(atom, scope))

    def stores(self, stores: Sequence[Store], scope: Scope) -> list[str]:
        """The statements that store. All loads come before them, so that neighbours can join."""
        lines = []
        for store in stores:
            self.written.add(store.memory)
            value = spelling.to_memory(self.value(store.value, scope), store.value.dtype)
            lines.append(
                f"{self.pointer(store.memory)}[{self.size(store.index, scope)}] = {value};"
            )
        return lines

    def _atom(self, atom: Atom, scope: Scope) -> str:
        if isinstance(atom, Operation) and all(map(fits_32_bits, (atom.left, atom.right))):
            is_natural = lower(atom.left) >= 0 and lower(atom.right) > 0
            function = "quotient" if atom.function == "floor_div" and is_natural else atom.function
            return f"{function}32({self.size(atom.left, scope)}, {self.size(atom.right, scope)})"
        text = super()._atom(atom, scope)
        is_index = atom in scope.outermost_with(atom.symbols).indices
        return f"(int32_t){text}" if fits_32_bits(atom) and not is_index else text

    def _text(self, expr: Expr, scope: Scope) -> str:
        if isinstance(expr, Require):
            self.may_fault, holds = True, self.value(expr.condition, scope)
            report = f"report_fault(flags, step, {self.fault(expr.fault)})"
            scope.lines.append(f"if (!{holds}) return {report};")
            return self.value(expr.value, scope)
        if isinstance(expr, Apply) and expr.function in _IN_FLOAT32:
            arguments = [self.value(x, scope) for x in expr.arguments]
            return _call(expr.function, arguments, expr.arguments[-1].dtype)
        return super()._text(expr, scope)

    def _defined(self, expr: Expr, scope: Scope) -> str:
        if not isinstance(expr, Reduce):
            return super()._defined(expr, scope)
        group = [x for x in self._reductions[expr.index] if scope.outermost_with(x.free) is scope]
        scope.known.update(zip(group, self._reduce(group, scope), strict=True))
        return scope.known[expr]

    def _reduce(self, group: Sequence[Reduce], scope: Scope) -> list[str]:
        count, k = group[0].count, self.fresh("k")
        team = self._team if scope.parent is None and upper(count) > 1 else 1
        body, totals = scope.inner(group[0].index, k), [self.fresh("total") for _ in group]
        turn, exchanges = [], []
        for x, total in zip(group, totals, strict=True):
            kind, start = spelling.value_type(x.dtype), identity(x.function, x.dtype)
            term = self.value(x.body, body)
            scope.lines.append(f"{kind} {total} = {self.value(start, scope)};")
            turn.append(f"{total} = {_call(x.function, [total, term], x.dtype)};")
            exchanges += spelling.block(
                "",
                [
                    f"{kind} other = {total};",
                    "exchange(&other, sizeof other, distance);",
                    f"{total} = {_call(x.function, [total, 'other'], x.dtype)};",
                ],
            )
        first, stop = "member" if team > 1 else 0, self.size(count, scope)
        head = f"BY_FOURS for ({index_type(count)} {k} = {first}; {k} < {stop}; {k} += {team})"
        scope.lines += spelling.block(head, body.lines + turn)
        if team > 1:
            distances = f"distance = {self._pitch}; distance < {team * self._pitch}; distance *= 2"
            scope.lines += spelling.block(f"UNROLL for (int {distances})", exchanges)
        return totals


def _call(function: str, arguments: Sequence[str], dtype: DType) -> str:
    """The CPU's scalar maths goes through float64, which most GPUs are slow at."""
    if dtype != DType.float32 and dtype not in HALVES:
        return spelling.scalar_call(function, arguments, dtype)
    if function in _OPERATORS:
        return f" {_OPERATORS[function]} ".join(arguments)
    if function in _BY_SPECIAL_UNITS:
        return f"fast_{function}({arguments[0]})"
    return f"vec_{function}({', '.join(f'splat({x})' for x in arguments)})[0]"
