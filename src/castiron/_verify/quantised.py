"""Checks quantised programs.

Two right implementations drift apart: a value that rounds the other way changes all that follows,
and soon the difference is as large as the quantisation's own noise. So each step of the program is
compared with PyTorch's result from the program's own earlier results.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from castiron._answers import TOLERANCE, decibels, error
from castiron._capture.interpreter import interpret
from castiron._capture.tensors import to_array, to_tensor
from castiron._errors import VerifyError
from castiron._graph.graph import Graph, Value
from castiron._graph.quantised import is_quantised
from castiron._opened import open_method
from castiron._program import Program
from castiron._verify.comparable import comparable
from castiron._verify.decisions import Rebuild
from castiron._verify.reference import Answer, Finding, Reference
from castiron._verify.stepping import Stepper

ONE_STEP = 1 / 255

# A step may hold a few roundings, so an element may be a few steps off. Not many may be.
_FURTHEST, _ON_AVERAGE, _IN_ALL = 8 * ONE_STEP, 2 * TOLERANCE, 16 * ONE_STEP

# Other inputs may lose this many decibels more than those at compile time, or stay above this.
_SLACK, _ALWAYS_ENOUGH = 12, 30


@dataclass(frozen=True, kw_only=True)
class StepByStep(Reference):
    exact: Graph
    graph: Graph

    def check(self, program: Program, rebuild: Rebuild) -> dict[str, float]:
        self._check_exact_graph(rebuild)
        try:
            got = self.run(program)
        finally:
            program.reset()
        ours = _ProgramValues(program, self.graph, self.tensors(self.arguments))

        def follow(value: Value, want: torch.Tensor) -> torch.Tensor:
            if (array := ours.take(value)) is None:
                return want
            found = to_tensor(array, value.dtype)
            self._compare(comparable(found), want, value, str(self.graph.producers[value].origin))
            return found

        tensors = interpret(self.graph, self.tensors(self.arguments), follow, keep=())
        for name, value, array in zip(self.names, self.results(self.graph), got, strict=True):
            self._compare(array, tensors[value], value, f"the result {name}")
        return {}

    def _check_exact_graph(self, rebuild: Rebuild) -> None:
        """The graph that was quantised must give the model's answers."""
        if is_quantised(self.exact):  # it drifts from the model too
            return
        tensors = interpret(self.exact, self.tensors(self.arguments), keep=())
        answer = [comparable(tensors[value]) for value in self.results(self.exact)]
        if any(finding.complaint for finding in self.findings(answer, 0)):
            super().check(rebuild(self.captured), rebuild)  # it can tell ties from faults

    def _compare(self, got: np.ndarray, tensor: torch.Tensor, value: Value, place: str) -> None:
        if problem := _difference(got, comparable(tensor)):
            raise VerifyError(
                f"The program differs from the quantised graph {self.where}, first in "
                f"{place or 'forward'}, a {value.type}: {problem}. This is a fault in castiron."
            )


def _difference(got: np.ndarray, want: np.ndarray) -> str | None:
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
        got, want, span = (got != want) * ONE_STEP, np.zeros(()), 1
    distance = np.abs(np.subtract(got, want, dtype=np.float32)) / np.float32(span)
    furthest, total = distance.max(initial=0), distance.sum(dtype=np.float64)
    if furthest <= _FURTHEST and total <= _IN_ALL + _ON_AVERAGE * distance.size:
        return None
    return f"the error is up to {furthest:.1e} of its range, and {distance.mean():.1e} on average"


class _ProgramValues:
    """Runs the program only as far as is needed, so that few values are held at once."""

    def __init__(self, program: Program, graph: Graph, inputs: Sequence[torch.Tensor]) -> None:
        opened = open_method(program)
        step_map = opened.step_map()
        assert step_map
        self._results = [step.results for step in step_map.steps]
        self._values, self._stepper = list(graph.producers), Stepper(opened)
        self._due = {self._values[x.number] for results in self._results for x in results}
        self._steps = self._stepper.call(list(map(to_array, inputs)))
        self._read: dict[Value, np.ndarray] = {}

    def take(self, value: Value) -> np.ndarray | None:
        for step in self._steps if value in self._due and value not in self._read else ():
            for result in self._results[step]:
                self._read[self._values[result.number]] = self._stepper.read(result).copy()
            if value in self._read:
                break
        return self._read.pop(value, None)


def noise_attachment(by_method: Mapping[str, Mapping[str, float]]) -> dict[str, bytes]:
    """The fewest decibels that `castiron.verify` is to accept for each output."""
    floors = {
        method: {x: round(np.clip(y - _SLACK, 0, _ALWAYS_ENOUGH)) for x, y in outputs.items()}
        for method, outputs in by_method.items()
    }
    return {"quantised": json.dumps(floors).encode()} if floors else {}


def noise_floors(program: Program) -> Mapping[str, float] | None:
    opened = open_method(program)
    floors: dict[str, dict[str, float]] = json.loads(
        opened.bundle.attachments.get("quantised", b"{}")
    )
    return floors.get(opened.method.name)


@dataclass(frozen=True)
class WithinNoise(Reference):
    """For a file whose quantised graph is not at hand: it must stay near the float model."""

    floors: Mapping[str, float] = field(default_factory=dict)

    def findings(self, answer: Answer, call: int) -> Iterator[Finding]:
        for name, got, want in zip(self.names, answer, self.answers[call], strict=True):
            if got.shape != want.shape or want.dtype.kind != "f":  # rounding may decide these
                yield Finding(
                    name, float(np.mean(got != want)) if got.shape == want.shape else 1, ""
                )
                continue
            found, floor = decibels(got, want), self.floors.get(name, 0)
            complaint = f"{found:.0f} dB above the noise, where quantisation should leave {floor}"
            yield Finding(name, error(got, want), complaint if found < floor else "")

    def culprit(self, program: Program, call: int) -> str:
        return "The file is quantised. Inputs unlike its calibration data lose more."
