"""Finds the first layer at which a program's file parts from a model.

The two need not have one graph: the model may have been edited, or traced at other sizes. So a
step's result agrees if it equals any of its twins, the model's values of that module and type.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from castiron._answers import CONDITIONING_FACTOR, TOLERANCE, error
from castiron._capture.interpreter import interpret
from castiron._capture.tensors import to_array, to_tensor
from castiron._container.bundle import Layer
from castiron._debug import Dump
from castiron._dtypes import DType
from castiron._graph.graph import Graph, Origin, Value
from castiron._opened import open_method
from castiron._optimise import optimise
from castiron._program import Program
from castiron._step_map import Result
from castiron._verify.comparable import comparable
from castiron._verify.stepping import Stepper


@dataclass(frozen=True)
class _Compared:
    step: int
    layer: Layer
    result: Result
    overall: float  # the error over the whole tensor
    by_slices: float


def first_difference(
    program: Program, graph: Graph, inputs: Sequence[torch.Tensor], calls: int
) -> str:
    """Says where `calls` calls from the initial state go wrong. `graph` is as captured."""
    opened = open_method(program)
    routine, step_map = opened.routine, opened.step_map()
    if step_map is None:
        return "The file does not say where its layers' results lie, so no layer can be named."

    stepper = Stepper(opened)
    arrays = list(map(to_array, inputs))
    for twins in _twins_of_calls(graph, inputs, calls):
        compared = [
            _Compared(step, routine.layers[step], result, *errors)
            for step in stepper.call(arrays)
            for result in step_map.steps[step].results
            if (errors := twins.errors(result, stepper.read(result)))
        ]
        if culprit := _culprit(compared):
            return _describe(culprit, compared[: compared.index(culprit)], routine.layers)
    return "No layer that has a twin in the model differs from it."


class _Twins:
    def __init__(self, graph: Graph, tensors: dict[Value, torch.Tensor]) -> None:
        self._found: dict[object, list[tuple[str, torch.Tensor]]] = defaultdict(list)
        for value, node in graph.producers.items():
            kind = (node.origin.module, value.dtype.name, tuple(tensors[value].shape))
            self._found[kind].append((node.op.name, tensors[value]))

    def errors(self, result: Result, array: np.ndarray) -> tuple[float, float] | None:
        """Against the nearest twin, overall and by slices. None if there is no twin."""
        alike = self._found[result.module, result.dtype, array.shape]
        twins = [twin for twin in alike if twin[0] == result.operator] or alike
        if not twins:
            return None
        got = comparable(to_tensor(array.copy(), DType[result.dtype]))
        errors = []
        for twin in twins:
            want = comparable(twin[1])
            errors.append((error(got.ravel(), want.ravel()), error(got, want)))
            if errors[-1][1] <= TOLERANCE:
                # The next result is most likely the next twin, so that one is tried first.
                after = next(n for n, other in enumerate(alike, 1) if other is twin)
                alike[:] = alike[after:] + alike[:after]
                break
        return min(errors)


def _twins_of_calls(graph: Graph, inputs: Sequence[torch.Tensor], calls: int) -> Iterator[_Twins]:
    """Steps store values that the passes made. A pass may be at fault, so captured values win."""
    optimised = optimise(graph, Dump())
    for _ in range(calls):
        captured = interpret(graph, inputs)
        yield _Twins(optimised, interpret(optimised, inputs, captured.get))
        written = {write.target: to_array(captured[write.value]) for write in graph.writes}
        state = tuple(replace(s, initial=written.get(s.value, s.initial)) for s in graph.state)
        graph, optimised = replace(graph, state=state), replace(optimised, state=state)


def _culprit(compared: Sequence[_Compared]) -> _Compared | None:
    """Rounding grows slowly from layer to layer, and looms large in a slice that is nearly zero.

    So the best sign of a fault is a leap in the overall error.
    """
    worst = 0.0
    for each in compared:
        if each.overall > max(TOLERANCE, CONDITIONING_FACTOR * worst):
            return each
        worst = max(worst, each.overall)
    return next((each for each in compared if each.by_slices > TOLERANCE), None)


def _describe(culprit: _Compared, before: Sequence[_Compared], layers: Sequence[Layer]) -> str:
    layer, result = culprit.layer, culprit.result
    work = f"step {culprit.step}, {layer.kernel}: {' + '.join(layer.operators)}"
    lines = [f"The first layer that differs is {_place(layer)}, {work}."]
    ending = "" if result.module == layer.module else f", after {_place(result)},"
    if np.isfinite(culprit.by_slices):
        lines.append(f"Its result{ending} has an error of {culprit.by_slices:.1e}.")
    else:
        lines.append(f"Its result{ending} differs in integers, booleans, zeros or NaN.")
    unseen = layers[before[-1].step + 1 if before else 1 : culprit.step]
    if others := [x for x in dict.fromkeys(map(_place, unseen)) if x != _place(layer)]:
        lines.append(f"Just before it, these could not be compared: {', '.join(others)}.")
    return "\n".join(lines)


def _place(made: Layer | Result) -> str:
    return str(Origin(made.module, made.source)) or "forward"
