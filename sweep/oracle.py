"""PyTorch's answers for an input that no compiler saw."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from benchmarks.answers import Answers
from benchmarks.results import flatten
from castiron._frontends.torch.float64 import run_in_float64
from castiron._frontends.torch.sources import copy_module
from castiron._reference.answers import error
from sweep.workloads import Workload

EXAMPLE_SEED = 0
_UNSEEN_SEED = 1


class Oracle:
    def __init__(self, workload: Workload) -> None:
        self._workload = workload
        self.inputs = workload.draw(_UNSEEN_SEED)
        outputs = self._answer(self.inputs)
        self._answers = Answers([x.numpy() for x in self.inputs], outputs, [0.0] * len(outputs))
        self._ran_in_float64 = False

    def check(self, got: list[np.ndarray]) -> tuple[bool, float]:
        """Return whether `got` is the same answer, and its largest error."""
        same, _ = self._answers.check(got)
        # Float64 is slow, and can only widen the limit.
        if not same:
            self.allow_for_rounding()
        return self._answers.check(got)

    def allow_for_rounding(self) -> None:
        """Widen the limit for outputs on which PyTorch's own float32 is far from float64."""
        if not self._ran_in_float64:
            self._answers = replace(self._answers, own_errors=self._own_errors())
            self._ran_in_float64 = True

    def contrast(self) -> float:
        """Return the error of answering this input with the example's answer."""
        return self._answers.check(self._answer(self._workload.draw(EXAMPLE_SEED)))[1]

    def save(self, folder: Path) -> None:
        """Keep the answers for the timing, which has no PyTorch."""
        self._answers.save(folder)

    def _answer(self, tensors: list[torch.Tensor]) -> list[np.ndarray]:
        args, kwargs = self._workload.arguments(tensors)
        # A call may leave caches in the model, and the compiler should meet it fresh.
        with torch.no_grad():
            result = copy_module(self._workload.model)(*args, **kwargs)
        return [tensor.numpy(force=True) for tensor in flatten(result)]

    def _own_errors(self) -> list[float]:
        model, arguments = copy_module(self._workload.model), self._workload.arguments(self.inputs)
        exact = [tensor.numpy() for tensor in flatten(run_in_float64(model, arguments)[0])]
        errors = map(error, self._answers.outputs, exact)
        return [found if np.isfinite(found) else 0.0 for found in errors]
