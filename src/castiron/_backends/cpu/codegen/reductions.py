"""Writes the loops of reductions."""

from collections.abc import Sequence

from castiron._backends.cpu.codegen import spelling
from castiron._backends.cpu.codegen.expressions import Scope, Writer
from castiron._backends.cpu.vectors import reduces_by_vectors
from castiron._ir.sizes import Size, Symbol, upper
from castiron._lower.loops import Expr, Reduce, identity
from castiron._support.dtypes import DType

_FEWEST_TURNS = 2  # of an unrolled loop


class ReducingWriter(Writer):
    def __init__(self, lanes: int, faults: list[str]) -> None:
        super().__init__(lanes, faults)
        self.reductions: dict[Symbol, list[Reduce]] = {}  # those that share each loop

    def _defined(self, expr: Expr, scope: Scope) -> str:
        if not isinstance(expr, Reduce):
            return super()._defined(expr, scope)
        together = self.reductions.get(expr.index, [expr])
        scope.known.update(zip(together, _write_loop(self, together, scope), strict=True))
        return scope.known[expr]


def _write_loop(writer: Writer, group: Sequence[Reduce], scope: Scope) -> list[str]:
    """Returns the names of the results."""
    if scope.is_vector(group[0]):
        return _VectorLoop(writer, group, scope, across_lanes=False).write()
    if reduces_by_vectors(group[0], writer.lanes):
        return _VectorLoop(writer, group, scope, across_lanes=True).write()
    totals, index, steps = [writer.fresh("total") for _ in group], writer.fresh("k"), []
    body = scope.inner(group[0].index, index)
    for x, total in zip(group, totals, strict=True):
        term = writer.value(x.body, body)
        steps.append(f"{total} = {spelling.scalar_call(x.function, [total, term], x.dtype)};")
        start = writer.value(identity(x.function, x.dtype), scope)
        scope.lines.append(f"{spelling.value_type(x.dtype)} {total} = {start};")
    head = f"for (int64_t {index} = 0; {index} < {writer.size(group[0].count, scope)}; {index}++)"
    scope.lines += spelling.block(head, body.lines + steps)
    return totals


class _VectorLoop:
    """Either each lane has a result of its own, or else the lanes share the terms of one."""

    def __init__(
        self, writer: Writer, group: Sequence[Reduce], scope: Scope, across_lanes: bool
    ) -> None:
        self.writer, self.group, self.scope, self.across_lanes = writer, group, scope, across_lanes
        self.totals, self.index = [writer.fresh("total") for _ in group], writer.fresh("k")
        self.first, self.step = group[0], writer.lanes if across_lanes else 1
        self.type = spelling.vector_type(self.first.dtype)
        self.start = writer.vector(identity(self.first.function, self.first.dtype), scope)

    def write(self) -> list[str]:
        first, k = self.first, self.index
        count = self.writer.size(first.count, self.scope)
        lines = [f"{self.type} {total} = {self.start};" for total in self.totals]
        lines += [f"int64_t {k} = 0;"] if upper(first.count) else []
        left = first.count
        # Each addition waits for the one before it, so a long sum takes several terms in a turn.
        ways = 2 if first.body.dtype == DType.float64 else 4
        if first.function == "add" and upper(left) >= _FEWEST_TURNS * ways * self.step:
            lines += self._unrolled(ways, count)
            left %= ways * self.step
        if upper(left) >= self.step:
            head = f"for (; {k} + {self.step} <= {count}; {k} += {self.step})"
            lines += spelling.block(head, self._turn())
        if (spare := first.count % self.step) != 0:
            lines += spelling.block(f"if ({k} < {count})", self._turn(spare))
        self.scope.lines += lines
        return list(map(self._combined, self.totals)) if self.across_lanes else self.totals

    def _body(self, index: str, lanes: str = "LANES") -> Scope:
        return self.scope.inner(self.first.index, index, lanes if self.across_lanes else None)

    def _call(self, function: str, *arguments: str) -> str:
        return spelling.vector_call(function, arguments, self.first.dtype)

    def _turn(self, spare: Size | None = None) -> list[str]:
        lanes = "LANES" if spare is None else self.writer.size(spare, self.scope)
        body, steps = self._body(self.index, lanes), []
        for x, total in zip(self.group, self.totals, strict=True):
            term = self.writer.vector(x.body, body)
            term = spelling.vector_cast(term, x.body.dtype, x.dtype)
            if spare is not None and x.dtype == DType.float64:
                term = f"wide_first_lanes({term}, {lanes})"
            elif spare is not None:
                term = f"vec_where(first_lanes({lanes}), {term}, {self.start})"
            steps.append(f"{total} = {self._call(x.function, total, term)};")
        return body.lines + steps

    def _unrolled(self, ways: int, count: str) -> list[str]:
        """Terms go to chains of their own, or else are added in pairs and then widened."""
        k, way = self.index, self.writer.fresh("way")
        body = self._body(f"({k} + {way} * {self.step})")
        before, inside, each_turn, after = [], [], [], []
        for x, total in zip(self.group, self.totals, strict=True):
            parts, term = self.writer.fresh("parts"), self.writer.vector(x.body, body)
            names = [f"{parts}[{n}]" for n in range(ways)]
            while len(names) > 1:
                names = [*names[2:], spelling.vector_call("add", names[:2], x.body.dtype)]
            if x.dtype == x.body.dtype:
                before.append(f"{self.type} {parts}[] = {{{', '.join([self.start] * ways)}}};")
                inside.append(f"{parts}[{way}] = {self._call('add', f'{parts}[{way}]', term)};")
                after.append(f"{total} = {names[0]};")
            else:
                before.append(f"vec {parts}[{ways}];")
                inside.append(f"{parts}[{way}] = {term};")
                each_turn.append(f"{total} = wide_add({total}, WIDE({names[0]}));")
        turn = spelling.block(
            f"UNROLL for (int {way} = 0; {way} < {ways}; {way}++)", body.lines + inside
        )
        head = f"for (; {k} + {ways * self.step} <= {count}; {k} += {ways * self.step})"
        return [*before, *spelling.block(head, turn + each_turn), *after]

    def _combined(self, total: str) -> str:
        name = self.writer.fresh("v")
        if self.first.dtype == DType.float64:
            self.scope.lines.append(f"const double {name} = wide_total({total});")
        else:
            function = f"vec_{self.first.function}"
            self.scope.lines.append(f"const float {name} = across_lanes({total}, {function});")
        return name
