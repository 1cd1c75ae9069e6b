"""Finds the first layer at which a program's file parts from a model.

The two need not have one graph: the model may have been edited, or traced at other sizes. So a
step's result agrees if it equals any of its twins, the model's values of that module and type.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from castiron._format.bundle import Layer
from castiron._format.step_map import Result
from castiron._ir import ops
from castiron._ir.graph import Graph, Origin, Value
from castiron._ir.sizes import upper
from castiron._ir.symbols import is_static
from castiron._passes.optimise import optimise
from castiron._reference.answers import CONDITIONING_FACTOR, TOLERANCE, error
from castiron._reference.interpreter import after_call, interpret
from castiron._reference.tensors import comparable, to_array, to_tensor
from castiron._runtime.opened import open_method
from castiron._runtime.program import Program
from castiron._support.dtypes import DType
from castiron._support.dump import Dump
from castiron._verify.stepping import Stepper


@dataclass(frozen=True)
class _Compared:
    step: int
    layer: Layer
    result: Result
    overall: float  # the error over the whole tensor
    by_slices: float
    sibling: Origin | None  # the one that is wrong, if the step merges layers or has no name


def first_difference(
    program: Program, graph: Graph, calls: Sequence[Sequence[torch.Tensor]]
) -> str:
    """Says where these calls from the initial state go wrong. `graph` is as captured."""
    opened = open_method(program)
    routine, step_map = opened.routine, opened.step_map()
    if step_map is None:
        return "The file does not say where its layers' results lie, so no layer can be named."

    stepper = Stepper(opened)
    for inputs, twins in zip(calls, _twins_of_calls(graph, calls), strict=True):
        compared = [
            _Compared(step, routine.layers[step], result, *errors)
            for step in stepper.call(list(map(to_array, inputs)))
            for result in step_map.steps[step].results
            if (errors := twins.compare(result, stepper.read(result)))
        ]
        if culprit := _culprit(compared):
            return _describe(culprit, compared[: compared.index(culprit)], routine.layers)
    return "No layer that has a twin in the model differs from it."


class _Twins:
    """The values of one call of the model."""

    def __init__(self, graph: Graph, optimised: Graph, inputs: Sequence[torch.Tensor]) -> None:
        self._graph, self._optimised = graph, optimised
        # Steps store values that the passes made. A pass may be at fault, so captured values win.
        captured = interpret(graph, inputs)
        self.tensors = interpret(optimised, inputs, captured.get) | captured
        self._alike: dict[object, list[Value]] = defaultdict(list)
        for value, node in optimised.producers.items():
            shape = tuple(self.tensors[value].shape)
            for module in {node.origin.module, None}:
                self._alike[module, value.dtype.name, shape].append(value)

    def compare(
        self, result: Result, array: np.ndarray
    ) -> tuple[float, float, Origin | None] | None:
        """The fields of `_Compared` against the nearest twin, if there is any."""
        module = result.module if result.module or result.source else None  # a stripped file
        alike, producers = self._alike[module, result.dtype, array.shape], self._optimised.producers
        twins = [x for x in alike if producers[x].op.name == result.operator] or alike
        if not twins:
            return None
        got = comparable(to_tensor(array.copy(), DType[result.dtype]))
        errors = {}
        for twin in twins:
            want = comparable(self.tensors[twin])
            errors[twin] = error(got.ravel(), want.ravel()), error(got, want)
            if errors[twin][1] <= TOLERANCE:
                # The next result is most likely the next twin, so that one is tried first.
                after = alike.index(twin) + 1
                alike[:] = alike[after:] + alike[:after]
                return *errors[twin], None
        nearest = min(errors, key=errors.__getitem__)
        unnamed = producers[nearest].origin if module is None else None
        return *errors[nearest], next(self._wrong_siblings(nearest, got), unnamed)

    def _wrong_siblings(self, twin: Value, got: np.ndarray) -> Iterator[Origin]:
        """Layers that were merged, as Q, K and V are, each have a slice of the result."""
        merged = self._optimised.producers[twin]
        for user in self._optimised.users[twin]:
            if user and isinstance(op := user.op, ops.Slice) and is_static(op):
                want = comparable(self.tensors[user.output])
                places = np.arange(want.shape[op.axis]) * op.step + upper(op.start)
                if error(got.take(places, op.axis).ravel(), want.ravel()) > TOLERANCE:
                    yield from (
                        node.origin
                        for node in self._graph.nodes
                        if node.op == merged.op and node.output.type == user.output.type
                        if error(comparable(self.tensors[node.output]), want) <= TOLERANCE
                    )


def _twins_of_calls(graph: Graph, calls: Sequence[Sequence[torch.Tensor]]) -> Iterator[_Twins]:
    optimised = optimise(graph, Dump())
    for inputs in calls:
        yield (twins := _Twins(graph, optimised, inputs))
        graph = after_call(graph, twins.tensors)
        optimised = replace(optimised, state=graph.state)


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
    lines = [f"The first layer that differs is {culprit.sibling or _place(layer)}, {work}."]
    ending = (
        "" if result.module == layer.module or culprit.sibling else f", after {_place(result)},"
    )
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
