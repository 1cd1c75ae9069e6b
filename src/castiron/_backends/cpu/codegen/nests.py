"""Writes the loops of one task of a nest."""

from collections.abc import Callable

from castiron._backends.cpu.codegen.expressions import Scope, Writer
from castiron._backends.cpu.codegen.reductions import ReducingWriter
from castiron._backends.cpu.codegen.spelling import block
from castiron._backends.cpu.vectors import transposed_loads
from castiron._backends.cpu.work import Loop, TiledNest
from castiron._ir.sizes import Size, Symbol, ceil_div, minimum, unflatten, upper
from castiron._lower.loops import Reduce, walk


def write_nest(nest: TiledNest, writer: ReducingWriter) -> list[str]:
    for expr in walk(nest.stores):
        if isinstance(expr, Reduce):
            writer.reductions.setdefault(expr.index, []).append(expr)
    task = Symbol("task", 0, max(upper(nest.tasks) - 1, 0))
    scope = Scope(indices={task: "task"})
    chunks = unflatten(task, [ceil_div(loop.count, loop.chunk) for loop in nest.loops])
    spans = [
        _Span(loop, chunk, writer, scope) for loop, chunk in zip(nest.loops, chunks, strict=True)
    ]
    _NestWriter(nest, writer).loops(spans, scope)
    return scope.lines


class _Span:
    """The part of a loop that this task runs."""

    def __init__(self, loop: Loop, chunk: Size, writer: Writer, scope: Scope) -> None:
        self.loop = loop
        self.name = writer.fresh("i")
        start = chunk * loop.chunk
        is_even = loop.count % loop.chunk == 0
        self.start = writer.size(start, scope)
        self.stop = writer.size(
            start + loop.chunk if is_even else minimum(start + loop.chunk, loop.count), scope
        )


class _NestWriter:
    def __init__(self, nest: TiledNest, writer: Writer) -> None:
        self.nest, self.writer = nest, writer

    def loops(self, spans: list[_Span], scope: Scope) -> None:
        if not spans:
            for store in self.nest.stores:
                self.writer.store(store, scope)
        elif self.nest.transposing and len(spans) == 2:
            self._squares(spans[0], spans[1], scope)
        elif self.nest.vectorised and len(spans) == 1:
            self._by_vectors(spans[0], scope, lambda body: self.loops([], body))
        else:
            span, body = spans[0], scope.inner(spans[0].loop.index, spans[0].name)
            self.loops(spans[1:], body)
            i = span.name
            head = f"for (int64_t {i} = {span.start}; {i} < {span.stop}; {i}++)"
            scope.lines += block(head, body.lines)

    def _by_vectors(self, span: _Span, scope: Scope, fill: Callable[[Scope], None]) -> None:
        i, spare = span.name, span.loop.count % self.writer.lanes
        parts = [(f"ROLLED for (; {i} + LANES <= {span.stop}; {i} += LANES)", "LANES")]
        if spare != 0:
            parts.append((f"if ({i} < {span.stop})", self.writer.size(spare, scope)))
        lines = [f"int64_t {i} = {span.start};"]
        for head, lanes in parts:
            body = scope.inner(span.loop.index, i, lanes)
            fill(body)
            lines += block(head, body.lines)
        scope.lines += lines

    def _squares(self, partner: _Span, span: _Span, scope: Scope) -> None:
        """Load a square of each operand that runs the other way, and then work through its rows."""
        writer, index, row = self.writer, partner.loop.index, partner.name
        top = writer.fresh("top")
        is_even = partner.loop.count % writer.lanes == 0
        height = "LANES" if is_even else f"min({partner.stop} - {top}, LANES)"

        def fill(outer: Scope) -> None:
            corner, body = outer.inner(index, top), outer.inner(index, f"({top} + {row})")
            for load in transposed_loads(self.nest.stores, span.loop.index, index):
                square = writer.fresh("square")
                first = f"{writer.pointer(load.memory)} + ({writer.size(load.index, corner)})"
                pitch = writer.pitch(load.index, span.loop.index, corner)
                corner.lines.append(f"vec {square}[LANES];")
                corner.lines.append(
                    f"load_transposed({square}, {first}, {pitch}, {outer.lanes}, {height});"
                )
                body.known[load] = f"{square}[{row}]"
            self.loops([], body)
            rows = block(f"for (int64_t {row} = 0; {row} < {height}; {row}++)", body.lines)
            outer.lines += [*corner.lines, *rows]

        strip = Scope(scope)
        self._by_vectors(span, strip, fill)
        scope.lines += block(
            f"for (int64_t {top} = {partner.start}; {top} < {partner.stop}; {top} += LANES)",
            strip.lines,
        )
