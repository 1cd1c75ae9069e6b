"""PyTorch's answers for some calls in a row, and the comparison of a program's with them."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from castiron._ir import ops
from castiron._ir.dynamic import all_nodes
from castiron._ir.graph import Graph, Value
from castiron._reference.answers import CONDITIONING_FACTOR, TOLERANCE, error
from castiron._reference.interpreter import after_call, interpret
from castiron._reference.model import Answer, Inputs, Model
from castiron._reference.tensors import comparable, to_tensor
from castiron._runtime.program import Program, run_ports
from castiron._support.errors import OUR_FAULT, Error, VerifyError
from castiron._verify.decisions import Rebuild, with_own_decisions
from castiron._verify.factorisations import ill_posed
from castiron._verify.inputs import variations
from castiron._verify.layers import first_difference
from castiron._verify.loops import loops_end
from castiron._verify.reruns import Rescaled, StableTies
from castiron._verify.ties import differs_only_at_ties, has_no_fixed_answer

_Answers = Callable[[Iterable[Inputs]], Iterator[Answer]]

_MANY_FLOPS = 1 << 30  # such a model gets one probe
_RESCALINGS = (0.57, 0.67, 0.77, 0.87, 0.97)  # any that are no powers of two

_NOT_DETERMINISTIC = (
    "Two runs in {} differ too, so the model is not deterministic. Take the random numbers, "
    "or whatever else varies, as an input."
)
_FORGETS = (
    "The model remembers something from earlier calls that its export does not. Keep it in a "
    "buffer, made with register_buffer, and change that in place."
)
_WRONG_EXPORT = (
    "torch.export's own program differs from the model in the same way. Look near that layer for "
    "code that tracing cannot follow, such as NumPy, or a test of whether it is being exported."
)


class ReferenceFails(VerifyError):
    """PyTorch has no answer for these arguments."""


@dataclass(frozen=True)
class Finding:
    name: str
    error: float  # of integers and booleans, the share that differs
    complaint: str  # empty if it passes


@dataclass(frozen=True)
class Call:
    inputs: Inputs
    where: str
    is_probe: bool = False  # we made it up, so it may be no valid input


@dataclass(frozen=True)
class Reference:
    model: Model
    first_inputs: Inputs
    where: str = "on the example inputs"
    advice: str = ""
    is_made_up: bool = False
    varies: bool = False  # probes follow the first call
    repeats: bool = False  # if none does, the first call is made again
    has_stable_ties: bool = False

    @property
    def calls(self) -> list[Call]:
        return self._answered[0]

    @property
    def answers(self) -> list[Answer]:
        return self._answered[1]

    @property
    def fits_graph(self) -> bool | None:
        """Whether the captured graph gives the first answer. None if it, or PyTorch, has none."""
        graph = self.model.graph
        try:
            tensors = interpret(graph, self.first_inputs, keep=())
            return self._passes([comparable(tensors[value]) for value in self.results(graph)], 0)
        except (ReferenceFails, RuntimeError, IndexError):
            return None

    def prepare(self) -> None:
        """Does now the part of `check` that reads the model's weights."""
        _ = self.answers

    def check(self, program: Program, rebuild: Rebuild) -> dict[str, float]:
        """Return each result's error, or raise VerifyError. The program's state is reset."""
        errors: dict[str, float] = {}
        for call, got in enumerate(self.runs(program)):
            findings = self.findings(got, call)
            if call == 0 or not self.calls[call].is_probe:
                errors |= {x.name: max(x.error, errors.get(x.name, 0.0)) for x in findings}
            if any(x.complaint for x in findings):
                if not self._is_excused(got, call, rebuild):
                    raise VerifyError(self._mismatch(program, findings, call))
                if self.model.graph.state:  # which now differs too
                    break
        return errors

    def runs(self, program: Program) -> list[Answer]:
        """The program's answers, up to any probe that it refuses. Its state is reset."""
        answers, dtypes = [], [value.dtype for value in self.model.graph.outputs]
        calls = self.calls
        try:
            for call in calls:
                inputs = [x.clone() for x in call.inputs]
                results = map(to_tensor, run_ports(program, inputs), dtypes)
                changed = (inputs[i] for i in self.model.written_inputs)
                answers.append(list(map(comparable, [*results, *changed])))
        except Error as failure:
            if not call.is_probe:
                raise VerifyError(f"The program fails {call.where}: {failure}") from failure
        finally:
            program.reset()
        return answers

    def inputs(self, call: int) -> Inputs:
        return self.calls[call].inputs

    @property
    def names(self) -> list[str]:
        signature, written = self.model.signature, self.model.written_inputs
        changed = (f"{signature.input_names[i]} (changed input)" for i in written)
        return [*signature.output_names, *changed]

    def results(self, graph: Graph) -> list[Value]:
        """What makes up an Answer, in the captured graph or in one made from it."""
        written = {write.target: write.value for write in graph.writes}
        changed = (graph.inputs[i] for i in self.model.written_inputs)
        return [*graph.outputs, *(written[value] for value in changed)]

    def findings(self, answer: Answer, call: int) -> list[Finding]:
        """PyTorch orders equal values as it likes, so the order of their indices is right too."""
        found = list(self._findings(answer, call))
        if any(x.complaint for x in found) and self._stable and self._stable._passes(answer, call):
            return self._stable.findings(answer, call)
        return found

    def _findings(self, answer: Answer, call: int) -> Iterator[Finding]:
        graph = self.model.graph
        values = [*graph.outputs, *(graph.inputs[i] for i in self.model.written_inputs)]
        for place, (name, value, got) in enumerate(zip(self.names, values, answer, strict=True)):
            want, complaint = self.answers[call][place], ""
            if (found := error(got, want)) <= TOLERANCE:
                pass
            elif got.shape != want.shape:
                complaint = f"shape {got.shape}, where {self.model.framework} has {want.shape}"
            elif want.dtype.kind == "f":
                if not self._is_rounding(got, call, place):
                    complaint = f"error {found:.1e}, where {TOLERANCE:.1e} is allowed"
            else:
                found = float(np.mean(got != want))
                if not differs_only_at_ties(self._graph(call), self.inputs(call), value, got, want):
                    complaint = f"{np.sum(got != want)} of {want.size} values differ"
            yield Finding(name, found, complaint)

    def _is_rounding(self, got: np.ndarray, call: int, place: int) -> bool:
        """Whether PyTorch's own rounding error accounts for the difference.

        Where few elements are sensitive, as in a saturated sigmoid, one run may be right in them
        by luck. So that error is also measured in runs that round otherwise.
        """
        if not self._precise:
            return False
        want, precise = self.answers[call][place], self._precise[call][place]
        if error(got, want, precise) <= TOLERANCE:
            return True
        usual, rounding = error(want, precise), np.zeros(want.shape)
        if error(got, want) > CONDITIONING_FACTOR * usual or precise.shape != want.shape:
            return False
        with np.errstate(invalid="ignore"):
            for again in (want, *(answers[call][place] for answers in self._rescaled)):
                if (
                    error(again, precise) <= CONDITIONING_FACTOR * usual
                    and again.shape == want.shape
                ):
                    rounding = np.fmax(rounding, np.abs(again - precise))
        return error(got, want, want + rounding) <= TOLERANCE

    def culprit(self, program: Program, call: int) -> str:
        calls = list(map(self.inputs, range(call + 1)))
        try:
            return first_difference(program, self.model.graph, calls)
        except Exception as failure:  # the mismatch itself must still be told
            return f"The search for the first layer that differs failed: {failure!r}"

    @functools.cached_property
    def _answered(self) -> tuple[list[Call], list[Answer]]:
        first = Call(self.first_inputs, self.where, self.is_made_up)
        is_large = sum(node.flops for node in self.model.graph.nodes) > _MANY_FLOPS
        probes = self._probes()
        calls = [first, *itertools.islice(probes, 1 if is_large else None)]
        may_repeat = self.repeats
        while True:
            if len(calls) == 1 and may_repeat:
                calls.append(replace(first, where=f"{self.where} in a second call"))
                may_repeat = False
            if len(answers := self._while_valid(calls)) == len(calls):
                return calls, answers
            del calls[len(answers)]
            calls += itertools.islice(probes, 1)

    def _probes(self) -> Iterator[Call]:
        example, tried = self.first_inputs, list[Inputs]()
        for words, inputs in variations(self.model) if self.varies else ():
            inputs = self.model.following([example, *tried][-1], inputs)
            if loops_end(self.model.graph, example, [example, *tried, inputs]):
                tried.append(inputs)
                yield Call(inputs, f"in a later call, on made-up inputs {words}", True)

    def _while_valid(self, calls: Sequence[Call]) -> list[Answer]:
        """PyTorch's answers, up to the first later call that it cannot answer."""
        answers: list[Answer] = []
        try:
            for answer in self._answers(self.model.answers, calls):
                if answers and calls[len(answers)].is_probe and left_domain(answer, answers[0]):
                    break
                answers.append(answer)
        except Exception as failure:  # as when offsets are out of order, or a cache is full
            if not answers:
                raise ReferenceFails(
                    f"{self.model.framework} itself fails {self.where}: {failure}"
                ) from failure
        return answers

    @functools.cached_property
    def _precise(self) -> list[Answer]:
        try:
            again = itertools.chain(*self._answers(self.model.answers, self.calls))
            if any(x > TOLERANCE for x in map(error, again, itertools.chain(*self.answers))):
                return []  # chance would pass for rounding
            return list(self._answers(self.model.float64_answers, self.calls))
        except Exception:
            return []

    @functools.cached_property
    def _rescaled(self) -> list[list[Answer]]:
        runs = []
        for factor in _RESCALINGS:
            with contextlib.suppress(Exception), Rescaled(factor):
                runs.append(list(self._answers(self.model.answers, self.calls)))
        return runs

    @functools.cached_property
    def _stable(self) -> "Reference | None":
        nodes = all_nodes(self.model.graph)
        if self.has_stable_ties or not any(isinstance(node.op, ops.Argsort) for node in nodes):
            return None
        stable = replace(self, has_stable_ties=True)
        try:
            return (
                stable if [x.where for x in stable.calls] == [x.where for x in self.calls] else None
            )
        except ReferenceFails:
            return None

    def _answers(self, source: _Answers, calls: Sequence[Call]) -> Iterator[Answer]:
        answers = source(call.inputs for call in calls)
        while True:
            with StableTies() if self.has_stable_ties else contextlib.nullcontext():
                if (answer := next(answers, None)) is None:
                    return
            yield answer

    def _graph(self, call: int) -> Graph:
        """With the state that this call starts from."""
        graph = self.model.graph
        for earlier in range(call) if graph.state else ():
            graph = after_call(graph, interpret(graph, self.inputs(earlier), keep=()))
        return graph

    def _passes(self, answer: Answer, call: int) -> bool:
        return not any(finding.complaint for finding in self.findings(answer, call))

    def _is_excused(self, got: Answer, call: int, rebuild: Rebuild) -> bool:
        """Whether a near tie has sent the program another way than PyTorch."""
        graph, inputs = self._graph(call), self.inputs(call)
        results = self.results(graph)
        if self.calls[call].is_probe and ill_posed(graph, inputs, self.model.example):
            return True
        try:
            tensors = interpret(graph, inputs, keep=())
        except (RuntimeError, IndexError):
            return False
        if not self._passes([comparable(tensors[value]) for value in results], call):
            is_probe = self.calls[call].is_probe
            return is_probe and (
                has_no_fixed_answer(graph, inputs) or ill_posed(graph, inputs) != ""
            )
        own = with_own_decisions(replace(self.model, graph=graph), rebuild, inputs, results)
        return own is not None and all(x <= TOLERANCE for x in map(error, got, own))

    def _mismatch(self, program: Program, findings: Sequence[Finding], call: int) -> str:
        lines = [
            f"The program's answers differ from {self.model.framework}'s {self.calls[call].where}:",
            *(
                f"  {x.name}: {x.complaint or f'error {x.error:.1e}, which passes'}"
                for x in findings
            ),
            self.culprit(program, call),
            self._cause(call),
        ]
        return "\n".join(lines)

    def _cause(self, call: int) -> str:
        def agrees(answers: _Answers, start: int = 0) -> bool:
            try:
                *_, answer = answers(map(self.inputs, range(start, call + 1)))
            except Exception:
                return False
            return self._passes(answer, call)

        if flaw := ill_posed(self._graph(call), self.inputs(call)):
            return f"{flaw}, so rounding decides the answer. Give inputs for which it does not."
        if not agrees(self.model.answers):
            return _NOT_DETERMINISTIC.format(self.model.framework)
        if agrees(self.model.traced_answers):
            return self.advice or OUR_FAULT
        if call and not agrees(self.model.answers, start=call):
            return _FORGETS
        return self.advice or _WRONG_EXPORT


def left_domain(answer: Answer, first: Answer) -> bool:
    """Whether NaN or an overflow is new. Minus infinity is an ordinary answer to padding."""
    pairs = zip(answer, first, strict=True)
    return any((x < np.inf).all() < (y < np.inf).all() for x, y in pairs)
