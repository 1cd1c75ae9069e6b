"""Captures a model for every size in its declared ranges, or refuses it.

One export is right only where its guards hold. Where they leave out sizes at which the model works,
it is exported again at such a size, and the graphs are merged.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import nn

from castiron._frontends.torch.capture import capture
from castiron._frontends.torch.decisions import recording_decisions
from castiron._frontends.torch.dimensions import Axis
from castiron._frontends.torch.idle_decisions import without_idle_decisions
from castiron._frontends.torch.model import TorchModel
from castiron._frontends.torch.ranges import Ranges, declared_ranges
from castiron._frontends.torch.shared_state import (
    Merged,
    SharedState,
    with_own_weights,
    with_shared_state,
)
from castiron._frontends.torch.sources import Arguments, Source, open_source
from castiron._ir.conditions import Points, at_most, evaluate, holds_at, points_of, select, spread
from castiron._ir.dynamic import all_nodes
from castiron._ir.graph import Guard, Origin
from castiron._ir.sizes import symbols
from castiron._passes.merge_graphs import condition_of, merge_graphs
from castiron._reference.model import Inputs, Model
from castiron._reference.torch_private import size_oblivious
from castiron._support.errors import CompileError
from castiron._verify.probes import Point, describe_point, example_point, inputs_at, pinned_sizes
from castiron._verify.reference import Reference, ReferenceFails

Retrace = Callable[[Arguments, bool], TorchModel]

_MOST_EXPORTS = 12
_NARROW = "Narrow the range in dynamic_shapes, or derive the size, as in 32 * Dim(...)."
_NO_BROADCAST = (
    "A call in which {} differ will be refused, though the model would broadcast a 1: no one "
    "program could be made for that. If they are always equal, give them one named Dim."
)
_NOT_EXPORTED = "the model fails at these sizes, or cannot be exported for them"


@dataclass(frozen=True)
class Gap:
    """A size that `guard` rules out, though the model works there."""

    guard: Guard
    point: Point

    @property
    def is_declared(self) -> bool:
        """A Dim with no `min` starts at 0, and does not say that the model is meant for 1."""
        return not any(self.point[s] == 1 and s.lower == 0 for s in symbols(self.guard.holds))

    def refusal(self, cause: str, fix: str = _NARROW) -> CompileError:
        if min(self.point[symbol] for symbol in symbols(self.guard.holds)) == 1:
            fix = "Give the Dim min=2, or make the model treat a size of 1 like any other."
        return CompileError(
            f"The export does not hold at {describe_point(self.point)}: {self.guard.message}.\n"
            f"{cause}\n{fix}"
        )


def capture_model(
    model: Any,
    args: Sequence[Any] | None,
    kwargs: Mapping[str, Any] | None,
    dynamic_shapes: Any,
    outputs: Sequence[str] | None,
    opened: Callable[[Source], object] = lambda _: None,
    **options: bool,
) -> TorchModel:
    """`opened` sees each export. `options` are those of `capture`."""

    def trace(
        shared: SharedState, args: Any, kwargs: Any, shapes: Any, ranges: Ranges | None = None
    ) -> TorchModel:
        with recording_decisions() as decisions:
            source = open_source(model, args, kwargs, shapes, shared.paths)
        opened(source)
        return capture(
            [source], outputs, decisions=decisions, ranges=ranges, written=shared.written, **options
        )[0]

    if not (isinstance(model, nn.Module) and dynamic_shapes):
        return covered(trace(SharedState(), args, kwargs, dynamic_shapes))
    return with_shared_state(
        lambda shared: _at_all_sizes(
            functools.partial(trace, shared), model, args, kwargs, dynamic_shapes
        )
    )


def _at_all_sizes(
    trace: Callable[..., TorchModel], model: nn.Module, args: Any, kwargs: Any, dynamic_shapes: Any
) -> Merged:
    failure = None
    try:
        first = without_idle_decisions(trace(args, kwargs, dynamic_shapes))
    except CompileError as error:
        first, failure = None, error
    ranges = declared_ranges(model, args, kwargs, dynamic_shapes, first.graph if first else None)
    if not ranges:
        if not first:
            raise failure or AssertionError
        return first, [first]

    def covering(ranges: Ranges, may_copy_layers: bool = True) -> Merged:
        def retrace(arguments: Arguments, fix_ones: bool) -> TorchModel:
            with size_oblivious():
                return trace(*arguments, ranges.unbounded(model, arguments, fix_ones), ranges)

        try:
            whole = retrace(ranges.example, False)
        except CompileError as error:
            raise failure or error from (failure or error).__cause__
        return _filled(whole, retrace, failure, may_copy_layers)

    if not first:
        whole, parts = covering(ranges)
        if failure and pinned_sizes(whole):
            raise failure
        return whole, parts
    own = with_own_weights(first)
    broadcast = [x for x in ranges.equated if any(_broadcasts(own, axis) for axis in x)]
    if broadcast:
        # Few mean a mask to broadcast, and layers in a branch could not be quantised.
        with contextlib.suppress(CompileError):
            return covering(ranges.parted(broadcast), may_copy_layers=False)
    is_partial = ranges.are_wider or next(gaps(own), None) or next(_empty_gaps(own), None)
    whole, parts = covering(ranges) if is_partial else (first, [first])
    names = (" and ".join(map(str, group.values())) for group in broadcast)
    return replace(whole, notes=tuple(map(_NO_BROADCAST.format, names))), parts


def covered(captured: TorchModel) -> TorchModel:
    """An exported program refuses what its own guards rule out. The graph must take the rest."""
    if gap := next((x for x in gaps(captured) if x.is_declared and not x.guard.is_traced), None):
        raise gap.refusal(
            "PyTorch traced the model for other sizes, and an exported program cannot be traced "
            "again. Given the module itself, castiron would do that."
        )
    return captured


def gaps(captured: Model) -> Iterator[Gap]:
    """At most one for each guard. An empty input is no gap: few models take one."""
    points, example = _points(captured), example_point(captured)
    for guard in captured.graph.guards if example else ():
        holds = holds_at(guard.holds, points)
        broken = select(points, ~holds)
        for point in (*spread(broken, example or {}), *_with_ones(broken, example or {})):
            if _works(captured, inputs_at(captured, point)):
                yield Gap(guard, point)
                break
        points = select(points, holds)


def _with_ones(points: Points, example: Point) -> Iterator[Point]:
    """For each choice of sizes that are 1, the nearest point, since a 1 broadcasts."""
    choices = np.asarray(sum((values == 1) << bit for bit, values in enumerate(points.values())))
    for choice in np.unique(choices[choices > 0]):
        yield next(spread(select(points, choices == choice), example))


def _empty_gaps(captured: Model, outgrown: Collection[str] = ()) -> Iterator[Gap]:
    """Sizes of 0 that the model takes, where the graph is wrong or a guard is there by chance."""
    example = example_point(captured) or {}
    for symbol in (s for s in example if s.lower == 0):
        point = {**example, symbol: 0}
        broken = {x.text for x in captured.graph.guards if not evaluate(x.holds, point)}
        if _works(captured, inputs := inputs_at(captured, point)) and (
            broken.intersection(outgrown) or Reference(captured, inputs).fits_graph is False
        ):
            text = f"the model cannot be exported for {symbol} == 0"
            yield Gap(Guard(at_most(1, symbol), text, is_traced=True), point)


def _broadcasts(captured: TorchModel, where: Axis) -> bool:
    """Whether the model takes a size of 1 there alone."""
    place, axis = captured.signature.taken.index(where[0]), where[1]
    if not (example := example_point(captured)):
        return False
    inputs = list(inputs_at(captured, {s: min(max(n, 2), s.upper) for s, n in example.items()}))
    inputs[place] = inputs[place].narrow(axis, 0, 1)
    return _works(captured, inputs)


def _points(captured: Model) -> Points:
    graph = captured.graph
    used = {s for guard in graph.guards for s in symbols(guard.holds)}
    return points_of(used, [guard.holds for guard in graph.guards])


def _works(captured: Model, inputs: Inputs) -> bool:
    try:
        return bool(Reference(captured, inputs).answers)
    except ReferenceFails:
        return False


def _filled(
    whole: TorchModel, retrace: Retrace, failure: CompileError | None, may_copy_layers: bool
) -> Merged:
    """`failure` is why PyTorch would not make one export of it."""
    pinned, abandoned, outgrown, parts = 0, set[Guard](), set[str](), [whole]
    for count in itertools.count(1):
        open_gaps = (
            x for x in gaps(with_own_weights(whole)) if x.is_declared or x.guard not in abandoned
        )
        if not (gap := next(open_gaps, None)):
            break
        if count == _MOST_EXPORTS or pinned > 2:
            raise failure or gap.refusal("The model takes too many paths by its sizes.")
        try:
            part = _part(whole, gap, retrace)
        except CompileError:
            if gap.is_declared:
                raise
            abandoned.add(gap.guard)  # so a call of that size is refused
            continue
        parts.append(part)
        outgrown.update(x.text for x in whole.graph.guards if not evaluate(x.holds, gap.point))
        points = _merged_points(whole, part, gap)
        taken = select(points, holds_at(condition_of(part.graph), points))
        pinned += any(
            s.upper - s.lower >= _MOST_EXPORTS and set(values) == {gap.point[s]} != {1}
            for s, values in taken.items()
        )
        whole = replace(
            whole, graph=merge_graphs(whole.graph, part.graph, points, gap.guard.origin)
        )
        inside = set(all_nodes(whole.graph)).difference(whole.graph.nodes)
        if not may_copy_layers and any(
            x.op.multiply_adds(x.outputs[0].shape, *x.types) != 0 for x in inside
        ):
            raise gap.refusal("Each path would need layers of its own.")
    for gap in list(_empty_gaps(with_own_weights(whole), outgrown)):
        whole = _with_guards(whole, (gap.guard, *whole.graph.guards))
        with contextlib.suppress(CompileError):  # so a call of that size is refused
            parts.append(part := _part(whole, gap, retrace))
            points = _merged_points(whole, part, gap)
            whole = replace(whole, graph=merge_graphs(whole.graph, part.graph, points, Origin()))
    # What the first export needed is no longer why these refuse a call.
    guards = (
        replace(x, text=_NOT_EXPORTED) if x.text in outgrown else x for x in whole.graph.guards
    )
    return _with_guards(whole, guards), parts


def _merged_points(whole: Model, part: Model, gap: Gap) -> Points:
    guards = [guard.holds for each in (whole, part) for guard in each.graph.guards]
    return points_of(gap.point, guards, least=min(1, *gap.point.values()))


def _with_guards(captured: TorchModel, guards: Iterable[Guard]) -> TorchModel:
    return replace(captured, graph=replace(captured.graph, guards=tuple(guards)))


def _part(whole: TorchModel, gap: Gap, retrace: Retrace) -> TorchModel:
    """An export that holds in the gap. Some operators see a size of 1 only if it is fixed."""
    least = min(gap.point.values())
    for fix_ones in {0: [True], 1: [False, True]}.get(least, [False]):
        try:
            part = retrace(whole.arguments(inputs_at(whole, gap.point)), fix_ones)
        except CompileError as error:
            cause = f"There: {error}"
            continue
        if broken := [x for x in part.graph.guards if not evaluate(x.holds, gap.point)]:
            cause = f"Nor does an export at that size: {broken[0].message}."
        elif _interface(part) != _interface(whole):
            cause = (
                "There the model's results differ in number, rank or dtype, and a program has one "
                "signature."
            )
        else:
            return part
    raise gap.refusal(cause)


def _interface(captured: TorchModel) -> list[Any]:
    return [captured.signature, [(value.dtype, value.rank) for value in captured.graph.outputs]]
