"""Checks quantised programs.

Two right implementations drift apart: a value that rounds the other way changes all that follows,
and soon the difference is as large as the quantisation's own noise. So each step of the program is
compared with PyTorch's result from the program's own earlier results.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from castiron._ir.graph import Graph, Node, Value
from castiron._ir.quantised import HALF_SUMS, Dequantize, LowPrecision, Quantize, is_quantised
from castiron._reference.answers import TOLERANCE, error, informative, units
from castiron._reference.interpreter import after_call, interpret
from castiron._reference.tensors import comparable, to_array, to_tensor
from castiron._runtime.opened import open_method
from castiron._runtime.program import Program
from castiron._support.dtypes import HALVES, DType
from castiron._support.errors import OUR_FAULT, VerifyError
from castiron._verify.decisions import Rebuild
from castiron._verify.factorisations import are_equivalent, is_spectral
from castiron._verify.reference import Reference
from castiron._verify.stepping import Stepper

_BYTE_STEP, _SHORT_STEP = 1 / 255, 1 / 65535
_PLACES_THAT_TIE = 0.01
_MOST_CALLS = 2


class _Allowed(NamedTuple):
    """As shares of a value's range. A kernel may round a few times, so a few steps are allowed."""

    step: float
    on_average: float

    def holds(self, distance: np.ndarray, count: int) -> bool:
        is_near = distance.max(initial=0) <= 8 * self.step
        return bool(is_near and distance.sum() <= 3 * self.step + self.on_average * count)


_BYTES = _Allowed(_BYTE_STEP, 2 * TOLERANCE)
# The user's own scales may be equal on both sides of an average, and then many values are ties.
_BYTES_WITH_TIES = _Allowed(_BYTE_STEP, _BYTE_STEP / 3)
_SHORTS = _Allowed(_SHORT_STEP, _SHORT_STEP / 3)
_FLOATS_FROM_SHORTS = _Allowed(16 * _SHORT_STEP, 16 * _SHORT_STEP / 3)  # of a narrower range
# The reference sums in floats. On average a half's step, but far more in a row with an outlier.
_HALF_SUMS = _Allowed(1 / 64, 2**-10)


@dataclass(frozen=True, kw_only=True)
class StepByStep(Reference):
    exact: Graph
    graph: Graph

    def prepare(self) -> None:
        _ = self.answers, self._exact_graph_agrees

    def check(self, program: Program, rebuild: Rebuild) -> dict[str, float]:
        if not self._exact_graph_agrees:
            super().check(rebuild(self.model), rebuild)  # it can tell ties from faults
        graph, ours = self.graph, _ProgramValues(program, self.graph)
        answers = self.runs(program)
        for call, answer in enumerate(answers[:_MOST_CALLS]):
            ours.start(inputs := self.inputs(call))
            tensors = interpret(graph, inputs, functools.partial(self._follow, ours, call), keep=())
            for name, value, array in zip(self.names, self.results(graph), answer, strict=True):
                place = f"the result {name}"
                self._compare(array, tensors[value], value, place, call, value in ours.in_halves)
            graph = after_call(graph, tensors)
        return dict(zip(self.names, map(_distance, answers[0], self.answers[0]), strict=True))

    def _follow(
        self, ours: "_ProgramValues", call: int, value: Value, want: torch.Tensor
    ) -> torch.Tensor:
        if (array := ours.take(value)) is None:
            return want
        found, node = to_tensor(array, value.dtype), self.graph.producers[value]
        if is_spectral(node) and are_equivalent(node, found, want):
            want = found
        self._compare(
            comparable(found), want, value, str(node.origin), call, value in ours.in_halves
        )
        return found

    @functools.cached_property
    def _exact_graph_agrees(self) -> bool:
        """The graph that was quantised must give the model's answers."""
        if is_quantised(self.exact):  # it drifts from the model too
            return True
        graph = self.exact
        rounds = any(value.dtype in HALVES for value in graph.producers)
        for call in range(len(self.answers)):
            tensors = interpret(graph, self.inputs(call), keep=())
            answer = [comparable(tensors[value]) for value in self.results(graph)]
            # A model that rounds to half precision, as into a cache, drifts by a step at a time.
            worst = max(map(error, answer, self.answers[call]), default=0)
            if not (rounds and worst <= _BYTE_STEP) and not self._passes(answer, call):
                return False
            graph = after_call(graph, tensors)
        return True

    @functools.cached_property
    def _followed(self) -> set[Value]:
        """Values that were the program's own, so that no rounding before them matters."""
        return set()

    def _compare(
        self,
        got: np.ndarray,
        tensor: torch.Tensor,
        value: Value,
        place: str,
        call: int = 0,
        in_halves: bool = False,
    ) -> None:
        allowed, span = self._allowed(value, in_halves), self._quantised_range(value)
        if allowed is _HALF_SUMS and tensor.is_floating_point():
            # A channel that its activation makes faint keeps the noise of its sums.
            span = float(tensor[tensor.isfinite()].double().square().mean().nan_to_num().sqrt())
        if problem := _difference(got, comparable(tensor), allowed, span):
            raise VerifyError(
                f"The program differs from the quantised graph {self.calls[call].where}, first in "
                f"{place or 'forward'}, a {value.type}: {problem}. {OUR_FAULT}"
            )
        self._followed.add(value)

    def _quantised_range(self, value: Value) -> float:
        """Of floats that were just rounded, or else 0. One call may fill little of it."""
        producers = self.graph.producers
        while (node := producers.get(value)) and node.op.is_view:
            value = node.inputs[0]
        if not node or not isinstance(node.op, Dequantize) or node.inputs[0] in self._followed:
            return 0
        source = producers.get(node.inputs[0])
        steps = source.op.high - source.op.low if source and isinstance(source.op, Quantize) else 0
        return steps * (node.inputs[1].number or 0)

    def _allowed(self, value: Value, in_halves: bool) -> _Allowed:
        """By the coarsest rounding on the way from the values that were followed."""
        nodes, pending = set[Node](), [value]
        while pending:
            if (node := self.graph.producers.get(pending.pop())) and node not in nodes:
                nodes.add(node)
                pending += (x for x in node.inputs if x not in self._followed)
        has_shorts = any(x.dtype == DType.int16 for n in nodes for x in (*n.inputs, *n.outputs))
        if has_shorts and not any(map(_rounds_coarsely, nodes)):
            return _SHORTS if value.dtype == DType.int16 else _FLOATS_FROM_SHORTS
        if is_quantised(self.exact):
            return _BYTES_WITH_TIES
        return _HALF_SUMS if in_halves else _BYTES


def _distance(got: np.ndarray, want: np.ndarray) -> float:
    """As in a Finding: of integers and booleans, the share that differs."""
    found = error(got, want)
    is_share = found and want.dtype.kind != "f" and got.shape == want.shape
    return float(np.mean(got != want)) if is_share else found


def _rounds_coarsely(node: Node) -> bool:
    if isinstance(node.op, Quantize):
        return node.op.dtype.itemsize == 1
    is_half = any(value.dtype in HALVES for value in node.outputs)
    return is_half or node.op.rounds_input


def _after_half_sums(graph: Graph, stored: set[Value]) -> set[Value]:
    """Their results, and what follows from those as far as the next value that is stored."""
    found = set[Value]()
    for node in graph.nodes:
        is_summed = isinstance(node.op, LowPrecision) and node.op.sums_in_halves
        if is_summed or any(x in found and x not in stored for x in node.inputs):
            found.update(node.outputs)
    return found


def _difference(
    got: np.ndarray, want: np.ndarray, allowed: _Allowed, least_span: float = 0
) -> str | None:
    if got.shape != want.shape:
        return f"its shape is {got.shape}, and should be {want.shape}"
    if np.array_equal(got, want):
        return None
    if want.dtype.kind == "f":
        if not np.isfinite(error(got.ravel(), want.ravel())):
            return "it differs in NaN, infinity or zeros"
        got, want = (np.where(np.isfinite(want), x, 0) for x in (got, want))
        span, count = np.maximum(units(want), least_span), int(np.count_nonzero(want))
    elif want.dtype in (np.uint8, np.int8, np.int16):
        span, count = np.array(256**want.itemsize - 1), informative(want)
        if count > 1 and not informative(got):
            return f"every value is {got.flat[0]}"
    else:  # a place or a truth, which a tie may change
        count = np.sum(got != want)
        return f"{count} values differ" if count > _PLACES_THAT_TIE * informative(want) else None
    distance = np.abs(np.subtract(got, want, dtype=np.float32)) / span
    if allowed.holds(distance, count):
        return None
    average = distance.sum() / max(count, 1)
    return f"the error is up to {distance.max():.1e} of its range, and {average:.1e} on average"


class _ProgramValues:
    """Runs the program only as far as is needed, so that few values are held at once."""

    def __init__(self, program: Program, graph: Graph) -> None:
        opened = open_method(program)
        step_map = opened.step_map()
        assert step_map
        self._results = [step.results for step in step_map.steps]
        self._values, self._stepper = list(graph.producers), Stepper(opened)
        self._due = {self._values[x.number] for results in self._results for x in results}
        self._steps: Iterator[int] = iter(())
        self._read: dict[Value, np.ndarray] = {}
        # A build sums in halves wherever the graph lets it, or else nowhere.
        has_half_sums = any(HALF_SUMS in layer.kernel for layer in opened.routine.layers)
        self.in_halves = _after_half_sums(graph, self._due) if has_half_sums else set()

    def start(self, inputs: Sequence[torch.Tensor]) -> None:
        for _ in self._steps:  # the last call's, which may write its state
            pass
        self._steps, self._read = self._stepper.call(list(map(to_array, inputs))), {}

    def take(self, value: Value) -> np.ndarray | None:
        for step in self._steps if value in self._due and value not in self._read else ():
            for result in self._results[step]:
                self._read[self._values[result.number]] = self._stepper.read(result).copy()
            if value in self._read:
                break
        return self._read.pop(value, None)
