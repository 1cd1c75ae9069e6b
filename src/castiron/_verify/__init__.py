"""Checks a compiled program against eager PyTorch."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch.utils import _pytree as pytree

from castiron._answers import CONDITIONING_FACTOR, TOLERANCE, error
from castiron._capture import Captured
from castiron._capture.sources import Arguments, copy_arguments, copy_module
from castiron._capture.tensors import to_tensor
from castiron._errors import Error, VerifyError
from castiron._program import Program, run_ports
from castiron._verify.float64 import run_in_float64
from castiron._verify.ties import differs_only_at_ties


@dataclass(frozen=True)
class Reference:
    """PyTorch's answers for one set of arguments: the outputs, then the inputs that it changes."""

    captured: Captured
    arguments: Arguments

    @functools.cached_property
    def answers(self) -> list[np.ndarray]:
        args, kwargs = arguments = copy_arguments(self.arguments)
        try:
            with torch.no_grad():
                return self._gather(self._fresh_model()(*args, **kwargs), arguments)
        except Exception as failure:
            message = f"PyTorch itself fails on the example inputs: {failure}"
            raise VerifyError(message) from failure

    @functools.cached_property
    def own_errors(self) -> list[float]:
        """How far PyTorch is from itself in float64; zero where that cannot be found."""
        try:
            precise = self._gather(
                *run_in_float64(self._fresh_model(), copy_arguments(self.arguments))
            )
        except Exception:
            return [0.0] * len(self.answers)
        errors = map(error, self.answers, precise)
        return [found if np.isfinite(found) else 0.0 for found in errors]

    def check(self, program: Program) -> dict[str, float]:
        """Return each result's error, or raise VerifyError. The program's state is reset."""
        graph, signature = self.captured.graph, self.captured.signature
        inputs = self._tensors(copy_arguments(self.arguments))
        try:
            outputs = run_ports(program, inputs)
        except Error as failure:
            raise VerifyError(f"The program fails on the example inputs: {failure}") from failure
        finally:
            program.reset()
        names = [*signature.output_names, *(signature.input_names[i] for i in self._written)]
        values = [*graph.outputs, *(graph.inputs[i] for i in self._written)]
        results = [
            *map(to_tensor, outputs, (v.dtype for v in values)),
            *(inputs[i] for i in self._written),
        ]

        errors, complaints = {}, []
        for place, (name, value, got) in enumerate(
            zip(names, values, map(_comparable, results), strict=True)
        ):
            want = self.answers[place]
            errors[name] = found = error(got, want)
            if found <= TOLERANCE:
                continue
            if got.shape != want.shape:
                complaints.append(f"  {name}: shape {got.shape}, where PyTorch has {want.shape}")
            elif want.dtype.kind == "f":
                if found > (
                    allowed := max(TOLERANCE, CONDITIONING_FACTOR * self.own_errors[place])
                ):
                    complaints.append(
                        f"  {name}: error {found:.1e}, where {allowed:.1e} is allowed"
                    )
            elif not differs_only_at_ties(graph, self._tensors(self.arguments), value, got, want):
                complaints.append(f"  {name}: {np.sum(got != want)} of {want.size} values differ")
        if complaints:
            advice = (
                "Try strict_math=True. If the model is deterministic, this is a fault in castiron."
            )
            raise VerifyError(
                "\n".join(["The program's answers differ from PyTorch's:", *complaints, advice])
            )
        return errors

    @property
    def _written(self) -> list[int]:
        targets = {write.target for write in self.captured.graph.writes}
        return [i for i, value in enumerate(self.captured.graph.inputs) if value in targets]

    def _fresh_model(self) -> torch.nn.Module:
        return copy_module(self.captured.source.eager(), not self.captured.graph.state)

    def _tensors(self, arguments: Arguments) -> list[torch.Tensor]:
        return [x for x in pytree.tree_leaves(arguments) if isinstance(x, torch.Tensor)]

    def _gather(self, result: object, arguments: Arguments) -> list[np.ndarray]:
        leaves: Sequence[torch.Tensor] = pytree.tree_leaves(result)
        inputs = self._tensors(arguments)
        kept = [
            *(leaves[i] for i in self.captured.signature.kept),
            *(inputs[i] for i in self._written),
        ]
        return [_comparable(torch.as_tensor(tensor)) for tensor in kept]


def _comparable(tensor: torch.Tensor) -> np.ndarray:
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)
