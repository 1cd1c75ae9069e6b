"""If, Loop and Scan, as nodes that hold graphs."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from castiron._frontends.onnx.context import Context
from castiron._frontends.onnx.converters.registry import axis_of, moves
from castiron._frontends.onnx.converters.sequences import (
    Appended,
    Stacked,
    concat_from_sequence,
    known,
)
from castiron._frontends.onnx.converters.views import slice_, squeeze, unsqueeze
from castiron._frontends.onnx.intervals import interval
from castiron._frontends.torch.control_flow import add_branch
from castiron._ir import dynamic, ops
from castiron._ir.conditions import at_most, evaluate, less
from castiron._ir.graph import Graph, TensorType, Value
from castiron._ir.requirements import same
from castiron._ir.rewrite import drop_dead_code, map_values
from castiron._ir.sizes import Size, product, substitute, symbols, upper
from castiron._reference.tensors import Unsupported
from castiron._support.dtypes import DType

# Converts a nested graph into this context, and gives its results for these operands.
Body = Callable[[Context, Sequence[Any]], list[Any]]

Limits = dict[tuple[int, int], int]  # for a carried tensor's place and an axis, the greatest size

_MOST_UNROLLED = 1024
_MOST_TURNS = 1 << 30  # exporters write the largest int64 where there is no limit


def _graph(inner: Context, inputs: Sequence[Value], outputs: Sequence[Any]) -> Graph:
    if not all(isinstance(x, Value) for x in outputs):
        raise Unsupported("it can give a sequence only if constants decide the way through it")
    return drop_dead_code(Graph(tuple(inputs), tuple(inner.nodes), tuple(outputs)))


def _closed(*graphs: Graph) -> tuple[list[Graph], list[Value]]:
    """Each takes, after its own inputs, all that any of them reads from outside. Those come too."""
    outer = {
        value: None
        for graph in graphs
        for value in graph.users
        if value.data is None and value not in graph.producers and value not in graph.inputs
    }

    def closed(graph: Graph) -> Graph:
        own = {value: Value(value.type) for value in outer}
        whole = replace(graph, inputs=(*graph.inputs, *outer))
        return map_values(whole, lambda value: own.get(value, value))

    return list(map(closed, graphs)), list(outer)


@moves("If")
def if_(c: Context, test: Value, then_branch: Body, else_branch: Body) -> list[Any]:
    test = c.reshape(test, ())
    if test.data is not None:
        return (then_branch if test.data else else_branch)(c, [])
    inners = c.nested(), c.nested()
    with c.switched_by(test):
        left, right = then_branch(inners[0], []), else_branch(inners[1], [])
    pairs = list(zip(left, right, strict=True))
    if any(a.rank != b.rank for a, b in pairs if isinstance(a, Value) and isinstance(b, Value)):
        return (then_branch if _settled(c, test) else else_branch)(c, [])
    if any(a.dtype != b.dtype for a, b in pairs if isinstance(a, Value) and isinstance(b, Value)):
        raise Unsupported("its branches give different types")
    graphs, arguments = _closed(_graph(inners[0], [], left), _graph(inners[1], [], right))
    return list(add_branch(c, test, graphs, arguments))


def _settled(c: Context, test: Value) -> bool:
    """A Graph's ranks are fixed. So the way that the largest sizes take is the only one allowed."""
    if c.elements(test) is None:
        c.want_inputs_of(test)
        raise Unsupported("its branches give results of different ranks")
    holds = c.size(test)
    way = bool(evaluate(holds, {symbol: symbol.upper for symbol in symbols(holds)}))
    c.require(holds if way else 1 - holds, "these sizes would change the rank of a result")
    return way


@moves("Loop")
def loop(
    c: Context, count: Value | None = None, test: Value | None = None, *carried: Any, body: Body
) -> list[Any]:
    """The body can end it even if there is no `test`, as in ONNX Runtime."""
    count = count and c.reshape(count, ())
    starts = c.reshape(test, ()) if test else c.scalar(True, DType.bool)

    def step(inner: Context, turn: Value, values: Sequence[Any]) -> list[Any]:
        goes_on, *results = body(inner, [turn, c.scalar(True, DType.bool), *values])
        return [inner.reshape(goes_on, ()), *results]

    return _Loop(c, count, starts, carried, step).results()


@moves("Scan")
def scan(
    c: Context,
    *operands: Value,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> list[Value]:
    def backwards(x: Value, directions: Sequence[int], place: int) -> Value:
        return slice_(c, x, [-1], [-(2**62)], [0], [-1]) if directions and directions[place] else x

    carried, scanned = operands[:-num_scan_inputs], list(operands[-num_scan_inputs:])
    for place, x in enumerate(scanned):
        axis = axis_of(x.rank, scan_input_axes[place]) if scan_input_axes else 0
        x = c.permute(x, (axis, *(other for other in range(x.rank) if other != axis)))
        scanned[place] = backwards(x, scan_input_directions, place)
        c.need(same(x.shape[0], scanned[0].shape[0]))
    true = c.scalar(True, DType.bool)

    def step(inner: Context, turn: Value, values: Sequence[Any]) -> list[Any]:
        rows = [squeeze(inner, inner.slice(x, 0, inner.size(turn), 1), [0]) for x in scanned]
        return [true, *body(inner, [*values, *rows])]

    results = _Loop(c, c.scalar(scanned[0].shape[0], DType.int64), true, carried, step).results()
    for place, y in enumerate(results[len(carried) :]):
        order = list(range(1, y.rank))
        order.insert(axis_of(y.rank, scan_output_axes[place]) if scan_output_axes else 0, 0)
        results[len(carried) + place] = c.permute(
            backwards(y, scan_output_directions, place), order
        )
    return results


@dataclass(frozen=True)
class _Turn:
    """A loop's body, converted."""

    c: Context
    number: Value
    turn: Size  # that number
    inputs: Sequence[Value]  # what is carried, as `_packed` gives it
    outputs: Sequence[Value]
    rows: Sequence[Value]
    goes_on: Value


@dataclass
class _Loop:
    """`step` takes the turn's number and what is carried.

    It gives whether to go on, what is carried next, and a row of each stacked result.
    """

    c: Context
    count: Value | None
    test: Value
    carried: Sequence[Any]
    step: Callable[[Context, Value, Sequence[Any]], list[Any]]

    def results(self) -> list[Any]:
        if not all(isinstance(x, Value) for x in self.carried):
            if not self.count or self.count.data is not None:
                return self._unrolled()
            with self.c.switched_by(self.count):
                return self._appending()
        limits: Limits = {}
        while not (body := self._turn(limits)):
            pass
        runs_out = self.test.number and body.goes_on.number
        if runs_out and not self.count:
            raise Unsupported("it never ends")
        if self.count and runs_out and (body.rows or self.c.elements(self.count) is not None):
            return self._as_for(body, limits, self.count)
        return self._as_while(body, limits)

    def _unrolled(self) -> list[Any]:
        """Each sequence then has a known length in every turn."""
        c, carried, test, rows = self.c, self.carried, self.test, list[Any]()
        what = "number of turns, since it carries a sequence,"
        count = c.numbers(self.count, what)[0] if self.count else _MOST_UNROLLED + 1
        while len(rows) < count and c.numbers(test, what)[0]:
            if len(rows) == _MOST_UNROLLED:
                raise Unsupported(f"it can carry a sequence for {_MOST_UNROLLED} turns at most")
            test, *results = self.step(c, c.scalar(len(rows), DType.int64), carried)
            carried = results[: len(carried)]
            rows.append(results[len(carried) :])
        return [*carried, *(concat_from_sequence(c, xs, 0, 1) for xs in zip(*rows, strict=True))]

    def _appending(self) -> list[Any]:
        """A scripted loop appends to a list in each turn. Here those tensors are stacked rows."""
        c, count = self.c, len(self.carried)
        plain = [place for place, x in enumerate(self.carried) if isinstance(x, Value)]
        lists = [place for place in range(count) if place not in plain]

        def step(inner: Context, turn: Value, values: Sequence[Any]) -> list[Any]:
            tensors = dict(zip(plain, values, strict=True))
            given = [tensors.get(place) or Appended(place) for place in range(count)]
            goes_on, *results = self.step(inner, turn, given)
            for place in lists:
                x = results[place]
                if not isinstance(x, Appended) or x.place != place or len(x.tensors) != 1:
                    raise Unsupported(
                        "with no constant count, each turn must append one tensor to each sequence"
                    )
            rows = [*results[count:], *(results[place].tensors[0] for place in lists)]
            return [goes_on, *(results[place] for place in plain), *rows]

        ends = _Loop(c, self.count, self.test, [self.carried[i] for i in plain], step).results()
        carried: dict[int, Any] = dict(zip(plain, ends, strict=False))
        for place, rows in zip(lists, ends[-len(lists) :], strict=True):
            earlier = [unsqueeze(c, x, [0]) for x in known(self.carried[place])]
            carried[place] = Stacked(c.concat([*earlier, rows], 0))
        return [*(carried[place] for place in range(count)), *ends[len(plain) : -len(lists)]]

    @functools.cached_property
    def _count_bound(self) -> int:
        most = interval(self.count, self.c.producer)[1] if self.count else math.inf
        return int(min(max(most, 0), _MOST_TURNS + 1))

    @functools.cached_property
    def _most_turns(self) -> int:
        """For a loop whose memory grows with them."""
        is_bounded = self._count_bound <= _MOST_TURNS
        return self._count_bound if is_bounded else self.c.declared_range()[1][-1]

    def _as_while(self, body: _Turn, limits: Limits) -> list[Value]:
        """It carries the turn, whether to go on, the model's tensors, and room for the rows."""
        c, inner = self.c, body.c
        state = [c.scalar(0, DType.int64), self.test, *_packed(c, self.carried, limits)]
        inputs = [body.number, Value(self.test.type), *body.inputs]
        outputs = [inner.apply("add", body.number, 1), body.goes_on, *body.outputs]
        first_stack = len(state)
        for row in body.rows:
            state.append(c.expand(c.scalar(0, row.dtype), (self._most_turns, *row.shape)))
            inputs.append(Value(state[-1].type))
            inner.require(
                less(body.turn, self._most_turns), f"it may turn {self._most_turns} times"
            )
            new = inner.reshape(row, (1, *row.shape))
            outputs.append(inner.add(ops.SliceScatter(0, body.turn, 1), inputs[-1], new))

        head, heads = c.nested(), [Value(x.type) for x in inputs]
        holds = heads[1]
        if self.count:
            holds = head.apply("bitwise_and", holds, head.apply("lt", heads[0], self.count))
        graphs, arguments = _closed(_graph(head, heads, [holds]), _graph(inner, inputs, outputs))
        ends = c.add_many(dynamic.While(*graphs), *state, *arguments)
        turns = c.bind(ends[0], 0, self._most_turns) if body.rows else 0
        stacks = (c.slice(stack, 0, 0, turns) for stack in ends[first_stack:])
        return [*_unpacked(c, ends[2:first_stack], limits), *stacks]

    def _as_for(self, body: _Turn, limits: Limits, count: Value) -> list[Value]:
        c, state = self.c, _packed(self.c, self.carried, limits)
        graph = _graph(body.c, [*body.inputs, body.number], [*body.outputs, *body.rows])
        (graph,), arguments = _closed(graph)
        turns = c.counting(c.greatest(c.size(count), 0))
        ends = c.add_many(dynamic.For(graph, len(state), 1), *state, turns, *arguments)
        return [*_unpacked(c, ends[: len(state)], limits), *ends[len(state) :]]

    def _turn(self, limits: Limits) -> _Turn | None:
        """None if another axis of what is carried turns out to vary. `limits` then has its bound.

        Such a tensor is carried with padding up to that bound, and with its present size.
        """
        inner, number = self.c.nested(), Value(TensorType(DType.int64, ()))
        inputs = [Value(x.type) for x in _packed(self.c.nested(), self.carried, limits)]
        values = _unpacked(inner, inputs, limits)
        turn = inner.bind(number, 0, max(self._count_bound - 1, 1))
        named = inner.findings.data_sizes
        earlier = len(named)
        goes_on, *results = self.step(inner, inner.scalar(turn, DType.int64), values)
        names = list(named)[earlier:]
        results = [_steady(inner, x, turn) if isinstance(x, Value) else x for x in results]
        following, rows = results[: len(values)], results[len(values) :]
        if growing := dict(self._growing(values, following, limits)):
            limits |= growing
            for name in names:  # so that the next attempt's sizes get them
                del named[name]
            return None
        own = {symbol for node in inner.nodes for symbol in node.op.binds}
        if not all(
            isinstance(x, Value) and own.isdisjoint(symbols(product(x.shape))) for x in rows
        ):
            raise Unsupported("the rows that it stacks must have one shape in every turn")
        return _Turn(inner, number, turn, inputs, _packed(inner, following, limits), rows, goes_on)

    def _growing(
        self, before: Sequence[Value], after: Sequence[Any], limits: Limits
    ) -> Iterable[tuple[tuple[int, int], int]]:
        for place, (old, new) in enumerate(zip(before, after, strict=True)):
            if not isinstance(new, Value) or (old.dtype, old.rank) != (new.dtype, new.rank):
                raise Unsupported("what it carries must keep its type and its rank")
            for axis, (size, grown) in enumerate(zip(old.shape, new.shape, strict=True)):
                if size != grown and (place, axis) not in limits:
                    growth = max(upper(grown - size), 0)
                    yield (place, axis), upper(size) + (growth and growth * self._most_turns)


def _steady(c: Context, x: Value, turn: Any) -> Value:
    """A size such as that of `y[turn : turn + 1]` is taken to stay as it starts. A call checks."""
    for axis, size in enumerate(x.shape):
        if turn in symbols(size):
            first, second = (substitute(size, {turn: number}) for number in (0, 1))
            if first == second and isinstance(first, int):
                x = c.conformed(x, axis, first)
    return x


def _packed(c: Context, values: Sequence[Value], limits: Limits) -> list[Value]:
    padded, sizes = list(values), []
    for (place, axis), limit in limits.items():
        x = padded[place]
        c.require(at_most(x.shape[axis], limit), f"a tensor in the loop grows past {limit}")
        sizes.append(c.scalar(x.shape[axis], DType.int64))
        blank = c.expand(c.scalar(0, x.dtype), ops.with_axis(x.shape, axis, limit))
        padded[place] = c.add(ops.SliceScatter(axis, 0, 1), blank, x)
    return padded + sizes


def _unpacked(c: Context, state: Sequence[Value], limits: Limits) -> list[Value]:
    values, sizes = list(state[: len(state) - len(limits)]), state[len(state) - len(limits) :]
    for ((place, axis), limit), size in zip(limits.items(), sizes, strict=True):
        values[place] = c.slice(values[place], axis, 0, c.bind(size, 0, limit))
    return values
