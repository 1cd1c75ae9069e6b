"""Clones of one program, whose calls run in step, so that they read the weights once."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from castiron._runtime.arguments import unflatten
from castiron._runtime.program import Program, describe

Call = tuple[Program, tuple[Any, ...]]  # a clone's method, and its arguments


class Batcher:
    """It serves one caller at a time, and methods that write to none of their inputs."""

    def __init__(self, program: Program) -> None:
        self._host = program.clone()
        self._is_host_given = False
        self._takes_turns = self._host.device != "cpu" or bool(describe(program).bundle.regions)

    def clone(self) -> Program:
        """The first has the threads, and the others use them."""
        if not self._is_host_given:
            self._is_host_given = True
            return self._host
        return self._host.clone(threads=None if self._takes_turns else 1)

    def run(self, calls: Sequence[Call]) -> list[Any]:
        """Each clone makes at most one call, and all call one method."""
        if self._takes_turns or all(x._loaded is self._host._loaded for x, _ in calls):
            return [method(*arguments) for method, arguments in calls]
        first, clones = calls[0][0], [method._instance() for method, _ in calls]
        outputs = self._host._instance().run_batch(first._index, clones, list(map(_dense, calls)))
        return [unflatten(first._method.result, each) for each in outputs]


def _dense(call: Call) -> list[np.ndarray]:
    method, arguments = call
    return method._inputs.dense(method._inputs.views(method._signature.flatten(arguments, {})))
