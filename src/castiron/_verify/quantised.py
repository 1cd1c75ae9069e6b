"""Checks quantised programs.

Two right implementations drift apart: a value that rounds the other way changes all that follows,
and soon the difference is as large as the quantisation's own noise. So each step of the program is
compared with PyTorch's result from the program's own earlier results.
"""

import functools
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from castiron._answers import TOLERANCE, decibels, error
from castiron._capture.interpreter import after_call, interpret
from castiron._capture.tensors import to_array, to_tensor
from castiron._dtypes import HALVES
from castiron._errors import VerifyError
from castiron._graph.graph import Graph, Value
from castiron._graph.quantised import is_quantised
from castiron._opened import open_method
from castiron._program import Program
from castiron._quantise.noise import Loss
from castiron._verify.comparable import comparable
from castiron._verify.decisions import Rebuild
from castiron._verify.reference import Answer, Finding, Reference
from castiron._verify.stepping import Stepper

ONE_STEP = 1 / 255

# A step may hold a few roundings, so an element may be a few steps off. Not many may be.
_FURTHEST, _ON_AVERAGE, _IN_ALL = 8 * ONE_STEP, 2 * TOLERANCE, 3 * ONE_STEP
# The user's own scales may be equal on both sides of an average, and then many values are ties.
_WITH_TIES = ONE_STEP / 3
_PLACES_THAT_TIE = 0.01

# Other inputs may lose this many decibels more than those at compile time, or stay above this.
_SLACK, _ALWAYS_ENOUGH = 12, 30


@dataclass(frozen=True, kw_only=True)
class StepByStep(Reference):
    exact: Graph
    graph: Graph

    def prepare(self) -> None:
        _ = self.answers, self._exact_graph_agrees

    def check(self, program: Program, rebuild: Rebuild) -> dict[str, float]:
        if not self._exact_graph_agrees:
            super().check(rebuild(self.captured), rebuild)  # it can tell ties from faults
        try:
            answers = [self.run(program) for _ in self.answers[: 1 + bool(self.graph.state)]]
        finally:
            program.reset()
        graph, ours = self.graph, _ProgramValues(program, self.graph)

        def follow(value: Value, want: torch.Tensor) -> torch.Tensor:
            if (array := ours.take(value)) is None:
                return want
            found = to_tensor(array, value.dtype)
            self._compare(comparable(found), want, value, str(self.graph.producers[value].origin))
            return found

        for answer in answers:
            ours.start(inputs := self.tensors(self.arguments))
            tensors = interpret(graph, inputs, follow, keep=())
            for name, value, array in zip(self.names, self.results(graph), answer, strict=True):
                self._compare(array, tensors[value], value, f"the result {name}")
            graph = after_call(graph, tensors)
        return {}

    @functools.cached_property
    def _exact_graph_agrees(self) -> bool:
        """The graph that was quantised must give the model's answers."""
        if is_quantised(self.exact):  # it drifts from the model too
            return True
        graph = self.exact
        rounds = any(value.dtype in HALVES for value in graph.producers)
        for call in range(len(self.answers)):
            tensors = interpret(graph, self.tensors(self.arguments), keep=())
            answer = [comparable(tensors[value]) for value in self.results(graph)]
            # A model that rounds to half precision, as into a cache, drifts by a step at a time.
            is_near = rounds and max(map(error, answer, self.answers[call]), default=0) <= ONE_STEP
            if not is_near and any(finding.complaint for finding in self.findings(answer, call)):
                return False
            graph = after_call(graph, tensors)
        return True

    def _compare(self, got: np.ndarray, tensor: torch.Tensor, value: Value, place: str) -> None:
        average = _WITH_TIES if is_quantised(self.exact) else _ON_AVERAGE
        if problem := _difference(got, comparable(tensor), average):
            raise VerifyError(
                f"The program differs from the quantised graph {self.where}, first in "
                f"{place or 'forward'}, a {value.type}: {problem}. This is a fault in castiron."
            )


def _difference(got: np.ndarray, want: np.ndarray, average: float) -> str | None:
    if got.shape != want.shape:
        return f"its shape is {got.shape}, and should be {want.shape}"
    if np.array_equal(got, want):
        return None
    if want.dtype.kind == "f":
        if not np.isfinite(error(got.ravel(), want.ravel())):
            return "it differs in NaN, infinity or zeros"
        got, want = (x[np.isfinite(want)] for x in (got, want))
        span = np.abs(want).max(initial=np.finfo(np.float32).tiny)
    elif want.dtype in (np.uint8, np.int8, np.int16):
        span = 256**want.itemsize - 1
    else:  # a place or a truth, which a tie may change
        count = np.sum(got != want)
        return f"{count} values differ" if count > _PLACES_THAT_TIE * want.size else None
    distance = np.abs(np.subtract(got, want, dtype=np.float32)) / np.float32(span)
    furthest, total = distance.max(initial=0), distance.sum(dtype=np.float64)
    if furthest <= _FURTHEST and total <= _IN_ALL + average * distance.size:
        return None
    return f"the error is up to {furthest:.1e} of its range, and {distance.mean():.1e} on average"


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


class Limit(NamedTuple):
    """What an output may lose on other inputs than those at compile time."""

    least_decibels: int
    most_percent_differing: int


def limits_for(outputs: Mapping[str, Loss], enough: int = _ALWAYS_ENOUGH) -> dict[str, Limit]:
    return {
        name: Limit(round(np.clip(loss.decibels - _SLACK, 0, enough)), round(300 * loss.share + 25))
        for name, loss in outputs.items()
    }


def noise_attachment(by_method: Mapping[str, Mapping[str, Loss]]) -> dict[str, bytes]:
    limits = {method: limits_for(outputs) for method, outputs in by_method.items()}
    return {"quantised": json.dumps(limits).encode()} if limits else {}


def noise_limits(program: Program) -> Mapping[str, Limit] | None:
    opened = open_method(program)
    stored = json.loads(opened.bundle.attachments.get("quantised", b"{}")).get(opened.method.name)
    return stored and {name: Limit(*numbers) for name, numbers in stored.items()}


@dataclass(frozen=True, kw_only=True)
class WithinNoise(Reference):
    """Compares a quantised program with a model that rounds differently, or not at all."""

    limits: Mapping[str, Limit]

    def findings(self, answer: Answer, call: int) -> Iterator[Finding]:
        results = zip(self.names, self.results(self.captured.graph), strict=True)
        for (name, value), got, want in zip(results, answer, self.answers[call], strict=True):
            limit = self.limits.get(name, Limit(0, 100))
            if got.shape != want.shape:  # rounding may decide how many boxes there are
                found, is_wrong = 1.0, all(isinstance(size, int) for size in value.shape)
                complaint = f"shape {got.shape}, where PyTorch has {want.shape}"
            elif want.dtype.kind != "f":
                found = np.sum(got != want) / max(want.size, 1)
                is_wrong = np.sum(got != want) > 1 + limit.most_percent_differing / 100 * want.size
                complaint = f"{found:.0%} differ, where quantisation should change fewer"
            else:
                found, ratio = error(got, want), decibels(got, want)
                is_wrong = ratio < limit.least_decibels
                complaint = f"{ratio:.0f} dB above the noise, and {limit.least_decibels} are needed"
            yield Finding(name, float(found), complaint if is_wrong else "")

    def culprit(self, program: Program, call: int) -> str:
        return "The file is quantised. Inputs unlike its calibration data lose more."
