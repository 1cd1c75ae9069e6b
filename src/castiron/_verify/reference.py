"""PyTorch's answers for one set of arguments, and the comparison of a program's with them."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from castiron._answers import CONDITIONING_FACTOR, TOLERANCE, error
from castiron._capture import Captured
from castiron._capture.sources import Arguments, copy_arguments, copy_module
from castiron._capture.tensors import to_tensor
from castiron._errors import Error, VerifyError
from castiron._graph.graph import Graph, Value
from castiron._program import Program, run_ports
from castiron._verify.comparable import comparable
from castiron._verify.decisions import Rebuild, differs_only_by_close_decisions
from castiron._verify.float64 import run_in_float64
from castiron._verify.layers import first_difference
from castiron._verify.repeats import fingerprint
from castiron._verify.ties import differs_only_at_ties

Answer = list[np.ndarray]  # of one call: the outputs, then the inputs that it changes

_FORGETS = (
    "The first call is right. A program remembers only what the model writes into tensors: keep "
    "the rest in buffers, made with register_buffer."
)
_OTHERWISE = "If the model is deterministic, this is a fault in castiron."


class ReferenceFails(VerifyError):
    """PyTorch has no answer for these arguments."""


@dataclass(frozen=True)
class Finding:
    name: str
    error: float  # of integers and booleans, the share that differs
    complaint: str  # empty if it passes


@dataclass(frozen=True)
class Reference:
    captured: Captured
    arguments: Arguments
    where: str = "on the example inputs"
    advice: str = _OTHERWISE
    calls: int = 1  # a second shows what the model remembers

    @functools.cached_property
    def answers(self) -> list[Answer]:
        try:
            return self._calls(_run_eagerly)
        except Exception as failure:
            raise ReferenceFails(f"PyTorch itself fails {self.where}: {failure}") from failure

    @functools.cached_property
    def _precise(self) -> list[Answer]:
        try:
            return self._calls(run_in_float64)
        except Exception:
            return []

    def prepare(self) -> None:
        """Does now the part of `check` that reads the model's weights."""
        _ = self.answers

    def check(self, program: Program, rebuild: Rebuild) -> dict[str, float]:
        """Return each result's error, or raise VerifyError. The program's state is reset."""
        inputs = self.tensors(self.arguments)
        errors: dict[str, float] = {}
        try:
            for call, want in enumerate(self.answers):
                got = self.run(program)
                findings = list(self.findings(got, call))
                errors |= {x.name: max(x.error, errors.get(x.name, 0.0)) for x in findings}
                if any(x.complaint for x in findings) and not differs_only_by_close_decisions(
                    self.captured, rebuild, inputs, got, want
                ):
                    raise VerifyError(self._mismatch(program, findings, call))
        finally:
            program.reset()
        return errors

    def run(self, program: Program) -> Answer:
        inputs = self.tensors(copy_arguments(self.arguments))
        try:
            outputs = run_ports(program, inputs)
        except Error as failure:
            raise VerifyError(f"The program fails {self.where}: {failure}") from failure
        results = map(to_tensor, outputs, (value.dtype for value in self.captured.graph.outputs))
        return list(map(comparable, [*results, *(inputs[i] for i in self._written)]))

    def tensors(self, arguments: Arguments) -> list[torch.Tensor]:
        return self.captured.tensors(arguments)

    @property
    def names(self) -> list[str]:
        signature = self.captured.signature
        changed = (f"{signature.input_names[i]} (changed input)" for i in self._written)
        return [*signature.output_names, *changed]

    def results(self, graph: Graph) -> list[Value]:
        """What makes up an Answer, in the captured graph or in one made from it."""
        written = {write.target: write.value for write in graph.writes}
        return [*graph.outputs, *(written[graph.inputs[i]] for i in self._written)]

    def culprit(self, program: Program, call: int) -> str:
        inputs = self.tensors(self.arguments)
        try:
            return first_difference(program, self.captured.graph, inputs, call + 1)
        except Exception as failure:  # the mismatch itself must still be told
            return f"The search for the first layer that differs failed: {failure!r}"

    def _mismatch(self, program: Program, findings: Sequence[Finding], call: int) -> str:
        graph = self.captured.graph
        when = " in a second call" if call else ""
        lines = [
            f"The program's answers differ from PyTorch's {self.where}{when}:",
            *(
                f"  {x.name}: {x.complaint or f'error {x.error:.1e}, which passes'}"
                for x in findings
            ),
            self.culprit(program, call),
            _FORGETS if call and not graph.state else self.advice,
        ]
        return "\n".join(lines)

    def findings(self, answer: Answer, call: int) -> Iterator[Finding]:
        graph, names = self.captured.graph, self.names
        values: list[Value] = [*graph.outputs, *(graph.inputs[i] for i in self._written)]
        for place, (name, value, got) in enumerate(zip(names, values, answer, strict=True)):
            want, complaint = self.answers[call][place], ""
            if (found := error(got, want)) <= TOLERANCE:
                pass
            elif got.shape != want.shape:
                complaint = f"shape {got.shape}, where PyTorch has {want.shape}"
            elif want.dtype.kind == "f":
                allowed = max(TOLERANCE, CONDITIONING_FACTOR * self._own_error(call, place))
                if found > allowed:
                    complaint = f"error {found:.1e}, where {allowed:.1e} is allowed"
            else:
                found = float(np.mean(got != want))
                if not differs_only_at_ties(graph, self.tensors(self.arguments), value, got, want):
                    complaint = f"{np.sum(got != want)} of {want.size} values differ"
            yield Finding(name, found, complaint)

    def _own_error(self, call: int, place: int) -> float:
        """How far PyTorch is from itself in float64; zero where that cannot be found."""
        if call >= len(self._precise):
            return 0.0
        found = error(self.answers[call][place], self._precise[call][place])
        return found if np.isfinite(found) else 0.0

    @property
    def _written(self) -> list[int]:
        targets = {write.target for write in self.captured.graph.writes}
        return [i for i, value in enumerate(self.captured.graph.inputs) if value in targets]

    def _calls(self, run: Callable[[Any, Arguments], tuple[Any, Arguments]]) -> list[Answer]:
        eager = self.captured.source.eager()
        model = copy_module(eager, not _writes_parameters(eager, self.captured.graph))
        before = fingerprint(model) if self.calls > 1 else None
        answers = [self._gather(*run(model, copy_arguments(self.arguments)))]
        if before is not None and before == fingerprint(model):
            return answers * self.calls
        try:
            while len(answers) < self.calls:
                answers.append(self._gather(*run(model, copy_arguments(self.arguments))))
        except (RuntimeError, IndexError, AssertionError):  # as when one call fills a cache
            return answers
        return answers

    def _gather(self, result: object, arguments: Arguments) -> Answer:
        leaves: Sequence[Any] = pytree.tree_leaves(result)
        inputs = self.tensors(arguments)
        kept = [
            *(leaves[i] for i in self.captured.signature.kept),
            *(inputs[i] for i in self._written),
        ]
        # A result may be a view of state, which the next call changes.
        return [comparable(x).copy() if torch.is_tensor(x) else np.array(x) for x in kept]


def _writes_parameters(model: torch.nn.Module, graph: Graph) -> bool:
    known = {x for state in graph.state for x in (state.value.name, state.initial.ctypes.data)}
    parameters = model.named_parameters(remove_duplicate=False)
    return any(name in known or tensor.data_ptr() in known for name, tensor in parameters)


def _run_eagerly(model: torch.nn.Module, arguments: Arguments) -> tuple[Any, Arguments]:
    with torch.no_grad():
        return model(*arguments[0], **arguments[1]), arguments
