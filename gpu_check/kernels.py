"""Checks one of `cases.py` against PyTorch in float64, in a child process."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

import castiron
from castiron._reference.answers import TOLERANCE, error
from castiron._runtime.program import poison
from gpu_check import device, weights
from gpu_check.cases import CASES, Case

# float16 rounds by up to 5e-4, and a layer here does so a few times.
_TOLERANCES = {"float32": TOLERANCE, "float16": 2e-3}

Route = Callable[[castiron.Program, Sequence[Tensor]], list[np.ndarray]]


def check_case(name: str, folder: Path) -> tuple[float, list[str]]:
    """The largest error, and what is wrong."""
    build, precision = CASES[name]
    case = build()
    weights.restore(case.model, folder / f"{name}.npz")
    program, answers = castiron.load(folder / f"{name}.iron"), _answers(case)
    largest, problems = 0.0, {}
    for how, route in {"NumPy": _with_numpy, "a side stream": _on_a_side_stream}.items():
        program.reset()
        poison(program)
        for problem in _missed_fault(case, program, route):
            problems[how] = f"{problem}, with {how}"
        for number, (call, want) in enumerate(zip(case.calls, answers, strict=True)):
            for label, *pair in zip(case.labels, route(program, call), want, strict=True):
                largest = max(largest, found := _error(*pair, precision))
                if found > _TOLERANCES[precision]:
                    problems.setdefault(label, f"{label}: {found:.1e} in call {number}, with {how}")
    return largest, list(problems.values())


def _error(got: np.ndarray, want: np.ndarray, precision: str) -> float:
    """In float16 the scale is the result's peak. `error` takes a far smaller one if a value happens
    to lie very near zero, and eager float16 then seems ten times worse too."""
    found = error(got, want)
    if precision == "float32" or not 0 < found < math.inf:
        return found
    return float(np.abs(got - want).max() / np.abs(want).max())


def _answers(case: Case) -> list[list[np.ndarray]]:
    model = copy.deepcopy(case.model).double()
    calls = ([x.double() if x.is_floating_point() else x for x in call] for call in case.calls)
    with torch.no_grad():
        return [[y.numpy() for y in model(*call)] for call in calls]


def _with_numpy(program: castiron.Program, call: Sequence[Tensor]) -> list[np.ndarray]:
    return program(*(x.numpy() for x in call))


def _on_a_side_stream(program: castiron.Program, call: Sequence[Tensor]) -> list[np.ndarray]:
    with device.side_stream():
        results = [y.clone() for y in program(*device.arriving_late(call))]
    if any(y.device.type != device.name() for y in results):
        raise ValueError("the results are not on the device of the inputs")
    return [y.cpu().numpy() for y in results]


def _missed_fault(case: Case, program: castiron.Program, route: Route) -> Iterator[str]:
    if not case.fault:
        return
    call, layer = case.fault
    try:
        route(program, call)
        yield "a fault raises no error"
    except castiron.RunError as raised:
        if layer not in str(raised):
            yield f"a fault does not name {layer}: {raised}"
